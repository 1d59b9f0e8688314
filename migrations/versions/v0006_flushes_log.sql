-- A flush is a series of accepted cuts whose keys and ids count up. Each cut keeps its own row in the log, so that the
-- indexes find it by position and by rollout. That row has numbers in place of `id`, `data` and `answer`, and the rest
-- is here, once. `cut_nth` is its distance from the flush's first.
CREATE TABLE ledger_state.flushes (
    run integer NOT NULL,
    cuts integer NOT NULL,
    position bigint NOT NULL,
    incarnation bigint,
    first_member bigint NOT NULL,
    pack text COLLATE "C" NOT NULL,  -- it has no `#`, and nothing that JSON escapes
    first_id text COLLATE "C",  -- a name without a dot, a dot, and eight hex digits
    last_id text COLLATE "C",
    PRIMARY KEY (run, position)
);
CREATE INDEX flushes_by_key ON ledger_state.flushes (run, pack, first_member);
CREATE INDEX flushes_by_id ON ledger_state.flushes (run, last_id) WHERE last_id IS NOT NULL;
ALTER TABLE ledger_state.flushes ALTER COLUMN run SET STATISTICS 0;

-- It is a part of the log, and is guarded as `events` is.
CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON ledger_state.flushes
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();
CREATE TRIGGER only_archiving_deletes BEFORE DELETE ON ledger_state.flushes
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();
CREATE TRIGGER only_the_archived_run AFTER DELETE ON ledger_state.flushes REFERENCING OLD TABLE AS erased
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();
ALTER TABLE ledger_state.flushes
    ENABLE ALWAYS TRIGGER append_only,
    ENABLE ALWAYS TRIGGER only_archiving_deletes,
    ENABLE ALWAYS TRIGGER only_the_archived_run;

-- In the order that needs the least padding.
ALTER TABLE ledger_state.events ALTER data DROP NOT NULL, ALTER answer DROP NOT NULL,
    ADD cut_digest bytea, ADD cut_nth smallint, ADD cut_attempt integer, ADD cut_offset integer,
    ADD cut_tokens integer, ADD cut_bytes integer, ADD cut_weights integer;

CREATE FUNCTION ledger_state.id_number(id text) RETURNS bigint LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN id COLLATE "C" ~ '^[^.]+\.[0-9a-f]{8}$' THEN ('x' || right(id, 8))::bit(32)::bigint END;

-- Every event as it was sent and answered. Subqueries cost nothing where their column is not asked for.
CREATE VIEW ledger_state.whole_events AS
SELECT e.run, e.version, e.position, e.at, e.writer, e.launch, e.op, e.code, e.rollout, e.call,
    CASE WHEN e.cut_nth IS NULL THEN e.id ELSE (
        SELECT left(f.first_id, -8) || lpad(to_hex(('x' || right(f.first_id, 8))::bit(32)::bigint + e.cut_nth), 8, '0')
        FROM ledger_state.flushes AS f WHERE f.run = e.run AND f.position = e.position - e.cut_nth) END AS id,
    coalesce(e.data, (
        SELECT concat(
            '{"launch":', e.launch, ',"incarnation":' || f.incarnation, ',"attempt":', e.cut_attempt,
            ',"key":"', f.pack, '#', f.first_member + e.cut_nth, '","digest":"', encode(e.cut_digest, 'hex'),
            '","weight_version":', e.cut_weights, ',"bytes":' || e.cut_bytes, ',"offset":', e.cut_offset,
            ',"tokens":', e.cut_tokens, '}')::json
        FROM ledger_state.flushes AS f WHERE f.run = e.run AND f.position = e.position - e.cut_nth)) AS data,
    coalesce(e.answer, ('{"ok":true,"tokens":' || e.cut_offset::bigint + e.cut_tokens || '}')::json) AS answer
FROM ledger_state.events AS e;

CREATE OR REPLACE VIEW ledger.events AS
SELECT r.name AS run, e.position, CASE WHEN e.code IS NULL THEN e.op ELSE 'refused' END AS type,
    e.launch, e.rollout, e.call, e.at,
    e.data::jsonb || jsonb_strip_nulls(
        jsonb_build_object('op', e.op, 'code', e.code, 'rollout', e.rollout, 'call', e.call)) AS data,
    e.answer::jsonb AS answer, e.op, e.code, e.id, e.version, w.role, w.host, w.pid
FROM ledger_state.whole_events AS e
JOIN ledger_state.runs AS r ON r.id = e.run
LEFT JOIN ledger_state.writers AS w ON w.id = e.writer;

CREATE OR REPLACE VIEW ledger.raw_events AS
SELECT r.name AS run, e.position, e.version, e.launch, e.op, e.code, e.rollout, e.call, e.id, e.at,
    w.role, w.host, w.pid, e.data, e.answer
FROM ledger_state.whole_events AS e
JOIN ledger_state.runs AS r ON r.id = e.run
LEFT JOIN ledger_state.writers AS w ON w.id = e.writer;

-- As before, but it reads the keys of a flush too.
CREATE OR REPLACE FUNCTION ledger_state.keys_out_of_order(run_id integer) RETURNS SETOF ledger_state.violation
LANGUAGE sql STABLE AS $$
    WITH mentions AS (
        SELECT key COLLATE "C", position, op,
            CASE WHEN op IN ('cut', 'seal', 'fragment') THEN 'record' WHEN op IN ('consume', 'join') THEN 'hand_out'
                ELSE op END AS act
        FROM ledger_state.whole_events, json_array_elements_text(CASE op
            WHEN 'consume' THEN answer -> 'keys'
            WHEN 'condemn' THEN answer -> 'condemned'
            WHEN 'deleted' THEN data -> 'keys'
            WHEN 'join' THEN json_build_array(answer -> 'state' -> 'key')
            WHEN 'fragment' THEN json_build_array(data -> 'state' -> 'key')
            ELSE json_build_array(data -> 'key') END) AS key
        WHERE run = run_id AND code IS NULL AND op IN ('cut', 'seal', 'fragment', 'consume', 'join', 'condemn', 'deleted')
          AND key IS NOT NULL
    ), judged AS (
        SELECT *, min(position) FILTER (WHERE act = 'condemn') OVER so_far AS condemned,
            min(position) FILTER (WHERE act IN ('record', 'condemn')) OVER so_far AS first
        FROM mentions WINDOW so_far AS (PARTITION BY key ORDER BY position)
    )
    SELECT 'handed_out_after_condemn', position, key, NULL::bigint,
        format('%s gave it out, and it was condemned at position %s', op, condemned)
    FROM judged WHERE act = 'hand_out' AND condemned IS NOT NULL
    UNION ALL
    SELECT 'key_reused', position, key, NULL, format('it was recorded or condemned at position %s', first)
    FROM judged WHERE act = 'record' AND first < position
    UNION ALL
    SELECT 'deleted_without_condemn', position, key, NULL, 'nothing had condemned it'
    FROM judged WHERE act = 'deleted' AND condemned IS NULL
$$;
