-- The current schema, without its grants. `make schema` writes this file from the migrations, whose comments say why
-- each thing is as it is. It is for reading: only `prefix-ledger migrate` makes a database that the package accepts.

SET check_function_bodies = false;

CREATE SCHEMA ledger;

COMMENT ON SCHEMA ledger IS 'The public views of prefix-ledger.';

CREATE SCHEMA ledger_state;

CREATE TYPE ledger_state.violation AS (
	rule text,
	"position" bigint,
	key text,
	checkpoint bigint,
	detail text
);

CREATE FUNCTION ledger_state.has_key(stem text, bitmap bytea, key text) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN (key = stem) THEN (get_bit(bitmap, (0)::bigint) = 1) WHEN (((split_part(key, '#'::text, '-1'::integer))::integer % 256) >= (8 * length(bitmap))) THEN false ELSE (get_bit(bitmap, (((split_part(key, '#'::text, '-1'::integer))::integer % 256))::bigint) = 1) END;

CREATE FUNCTION ledger_state.in_redo_log(ground text, died bigint, redo_from bigint) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (((ground = 'retired'::text) AND (died > redo_from)) IS TRUE);

CREATE FUNCTION ledger_state.is_numbered(key text) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (("right"(key, 11) COLLATE "C") ~ '.#(0|[1-9][0-9]{0,8})$'::text);

CREATE FUNCTION ledger_state.stem_of(key text) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN ledger_state.is_numbered(key) THEN (rtrim(key, '0123456789'::text) || ((((split_part(key, '#'::text, '-1'::integer))::integer / 256) * 256))::text) ELSE key END;

CREATE FUNCTION ledger_state.was_held_at(born bigint, died bigint, earlier bigint[], at bigint) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN (born < at) THEN ((died IS NULL) OR (at <= died)) ELSE ((earlier IS NOT NULL) AND ((width_bucket((at - 1), earlier) % 2) = 1)) END;

CREATE TABLE ledger_state.chunk_tombstones (
    run integer NOT NULL,
    rollout text NOT NULL COLLATE pg_catalog."C",
    ground text NOT NULL,
    condemned bigint NOT NULL,
    died bigint NOT NULL,
    recorded bigint[] NOT NULL
);
ALTER TABLE ONLY ledger_state.chunk_tombstones ALTER COLUMN run SET STATISTICS 0;

CREATE TABLE ledger_state.events (
    run integer NOT NULL,
    version integer NOT NULL,
    "position" bigint NOT NULL,
    at timestamp with time zone DEFAULT statement_timestamp() NOT NULL,
    writer bigint NOT NULL,
    launch bigint NOT NULL,
    op text NOT NULL COLLATE pg_catalog."C",
    code text COLLATE pg_catalog."C",
    rollout text COLLATE pg_catalog."C",
    call text COLLATE pg_catalog."C",
    id text COLLATE pg_catalog."C",
    data json,
    answer json,
    cut_digest bytea,
    cut_nth smallint,
    cut_attempt integer,
    cut_offset integer,
    cut_tokens integer,
    cut_bytes integer,
    cut_weights integer
);
ALTER TABLE ONLY ledger_state.events ALTER COLUMN run SET STATISTICS 0;

CREATE TABLE ledger_state.flushes (
    run integer NOT NULL,
    cuts integer NOT NULL,
    "position" bigint NOT NULL,
    incarnation bigint,
    first_member bigint NOT NULL,
    pack text NOT NULL COLLATE pg_catalog."C",
    first_id text COLLATE pg_catalog."C",
    last_id text COLLATE pg_catalog."C"
);
ALTER TABLE ONLY ledger_state.flushes ALTER COLUMN run SET STATISTICS 0;

CREATE TABLE ledger_state.runs (
    id integer NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    uid uuid DEFAULT gen_random_uuid() NOT NULL,
    mode text DEFAULT 'live'::text NOT NULL,
    launch bigint DEFAULT 0 NOT NULL,
    finished boolean DEFAULT false NOT NULL,
    keep bigint,
    store text,
    head bigint,
    open bigint,
    last_checkpoint bigint DEFAULT 0 NOT NULL,
    newest_weights bigint DEFAULT 0 NOT NULL,
    lineage bigint[] DEFAULT '{}'::bigint[] NOT NULL,
    redo_from bigint,
    forwarded_at bigint,
    CONSTRAINT runs_mode_check CHECK ((mode = ANY (ARRAY['live'::text, 'imported'::text, 'archived'::text, 'removing'::text])))
);

CREATE TABLE ledger_state.tombstones (
    run integer NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    ground text,
    condemned bigint NOT NULL,
    rollout text COLLATE pg_catalog."C",
    call text COLLATE pg_catalog."C",
    checkpoint bigint,
    bytes bigint,
    recorded bigint,
    died bigint
);
ALTER TABLE ONLY ledger_state.tombstones ALTER COLUMN run SET STATISTICS 0;

CREATE VIEW ledger_state.all_tombstones AS
 SELECT tombstones.run,
    tombstones.key,
    tombstones.kind,
    tombstones.ground,
    tombstones.condemned,
    tombstones.rollout,
    tombstones.call,
    tombstones.checkpoint,
    tombstones.bytes,
    tombstones.recorded,
    tombstones.died,
    false AS grouped,
    r.name
   FROM (ledger_state.tombstones
     LEFT JOIN ledger_state.runs r ON ((r.id = tombstones.run)))
UNION ALL
 SELECT t.run,
    ( SELECT ((flushes.pack || '#'::text) || (flushes.first_member + e.cut_nth))
           FROM ledger_state.flushes
          WHERE ((flushes.run = t.run) AND (flushes."position" = (cut."position" - e.cut_nth)))) AS key,
    'chunk'::text AS kind,
    t.ground,
    t.condemned,
    t.rollout,
    e.call,
    NULL::bigint AS checkpoint,
    e.cut_bytes AS bytes,
    cut."position" AS recorded,
    t.died,
    true AS grouped,
    r.name
   FROM (((ledger_state.chunk_tombstones t
     LEFT JOIN ledger_state.runs r ON ((r.id = t.run)))
     CROSS JOIN LATERAL unnest(t.recorded) cut("position"))
     CROSS JOIN LATERAL ( SELECT events.call,
            events.cut_nth,
            events.cut_bytes
           FROM ledger_state.events
          WHERE ((events.run = t.run) AND (events."position" = cut."position"))
         OFFSET 0) e);

CREATE TABLE ledger_state.captures (
    run integer NOT NULL,
    rollout text NOT NULL COLLATE pg_catalog."C",
    checkpoint bigint NOT NULL,
    at bigint NOT NULL,
    shard text NOT NULL COLLATE pg_catalog."C",
    attempt bigint NOT NULL,
    admitted bigint NOT NULL,
    completed bigint
);
ALTER TABLE ONLY ledger_state.captures ALTER COLUMN run SET STATISTICS 0;

CREATE TABLE ledger_state.checkpoints (
    run integer NOT NULL,
    checkpoint bigint NOT NULL,
    launch bigint NOT NULL,
    label text COLLATE pg_catalog."C",
    weight_version bigint NOT NULL,
    meta json,
    parent bigint,
    prepared bigint NOT NULL,
    lineage bigint[] NOT NULL,
    state text NOT NULL,
    pinned boolean NOT NULL,
    committed bigint,
    ended bigint
);
ALTER TABLE ONLY ledger_state.checkpoints ALTER COLUMN run SET STATISTICS 0;

CREATE TABLE ledger_state.deletions (
    run integer NOT NULL,
    stem text NOT NULL COLLATE pg_catalog."C",
    "position" bigint NOT NULL,
    bitmap bytea NOT NULL
);
ALTER TABLE ONLY ledger_state.deletions ALTER COLUMN run SET STATISTICS 0;

CREATE VIEW ledger_state.condemned_keys AS
 SELECT t.run,
    t.key,
    t.kind,
    t.ground,
    t.condemned,
    t.rollout,
    t.call,
    t.checkpoint,
    t.bytes,
    t.recorded,
    t.died,
    d.deleted,
    t.grouped,
    t.name
   FROM (ledger_state.all_tombstones t
     LEFT JOIN LATERAL ( SELECT of_stem."position" AS deleted
           FROM ( SELECT deletions.run,
                    deletions.stem,
                    deletions."position",
                    deletions.bitmap
                   FROM ledger_state.deletions
                  WHERE ((deletions.run = t.run) AND (deletions.stem = ( SELECT ledger_state.stem_of(t.key) AS stem_of)))
                 OFFSET 0) of_stem
          WHERE ledger_state.has_key(of_stem.stem, of_stem.bitmap, t.key)
         LIMIT 1) d ON (true));

CREATE TABLE ledger_state.keys (
    run integer NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    digest text NOT NULL,
    recorded bigint NOT NULL,
    born bigint NOT NULL,
    rollout text COLLATE pg_catalog."C",
    call text COLLATE pg_catalog."C",
    attempt bigint NOT NULL,
    tokens bigint NOT NULL,
    weight_version bigint NOT NULL,
    bytes bigint,
    admission text NOT NULL,
    prompt_tokens bigint NOT NULL,
    max_tokens bigint NOT NULL,
    ending json,
    checkpoint bigint,
    died bigint,
    ground text,
    earlier bigint[]
);
ALTER TABLE ONLY ledger_state.keys ALTER COLUMN run SET STATISTICS 0;

CREATE VIEW ledger_state.judged_keys AS
 SELECT k.run,
    k.key,
    k.kind,
    k.digest,
    k.recorded,
    k.born,
    k.rollout,
    k.call,
    k.attempt,
    k.tokens,
    k.weight_version,
    k.bytes,
    k.admission,
    k.prompt_tokens,
    k.max_tokens,
    k.ending,
    k.checkpoint,
    k.died,
    k.ground,
    k.earlier,
    k.ctid AS place,
        CASE
            WHEN ((k.died IS NULL) OR h.in_redo_log) THEN true
            ELSE (h.checkpoints <> '{}'::bigint[])
        END AS protected,
    h.in_redo_log,
    h.checkpoints
   FROM (ledger_state.keys k
     CROSS JOIN LATERAL ( SELECT ledger_state.in_redo_log(k.ground, k.died, ( SELECT runs.redo_from
                   FROM ledger_state.runs
                  WHERE (runs.id = k.run))) AS in_redo_log,
                CASE
                    WHEN (k.checkpoint IS NOT NULL) THEN ARRAY( SELECT c.checkpoint
                       FROM ledger_state.checkpoints c
                      WHERE ((c.run = k.run) AND (c.checkpoint = k.checkpoint) AND (c.ended IS NULL))
                     OFFSET 0)
                    ELSE ARRAY( SELECT c.checkpoint
                       FROM ledger_state.captures c
                      WHERE ((c.run = k.run) AND (c.rollout = k.rollout) AND ledger_state.was_held_at(k.born, k.died, k.earlier, c.at))
                     OFFSET 0)
                END AS checkpoints) h);

CREATE VIEW ledger.protection AS
 SELECT r.name AS run,
    k.key,
    k.kind,
    k.bytes,
        CASE
            WHEN k.protected THEN 'protected'::text
            ELSE 'collectable'::text
        END AS state,
        CASE
            WHEN (k.died IS NULL) THEN
            CASE k.kind
                WHEN 'chunk'::text THEN 'prefix'::text
                ELSE 'terminal_row'::text
            END
            WHEN ledger_state.in_redo_log(k.ground, k.died, r.redo_from) THEN 'redo_log'::text
            WHEN k.protected THEN 'checkpoint'::text
            ELSE k.ground
        END AS reason,
    k.rollout,
    k.call
   FROM (ledger_state.judged_keys k
     JOIN ledger_state.runs r ON ((r.id = k.run)))
UNION ALL
 SELECT t.name AS run,
    t.key,
    t.kind,
    t.bytes,
    'condemned'::text AS state,
    t.ground AS reason,
    t.rollout,
    t.call
   FROM ledger_state.condemned_keys t
  WHERE (t.deleted IS NULL)
UNION ALL
 SELECT t.name AS run,
    t.key,
    t.kind,
    t.bytes,
    'deleted'::text AS state,
    t.ground AS reason,
    t.rollout,
    t.call
   FROM ledger_state.condemned_keys t
  WHERE (t.deleted IS NOT NULL);

COMMENT ON VIEW ledger.protection IS 'Every recorded or condemned key, and where it stands.';

COMMENT ON COLUMN ledger.protection.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.protection.key IS 'The payload''s key in the run''s store.';

COMMENT ON COLUMN ledger.protection.kind IS 'chunk, terminal (a call''s complete output), state (a shard''s) or orphan (stored, but never recorded).';

COMMENT ON COLUMN ledger.protection.bytes IS 'The payload''s size, if its writer gave it.';

COMMENT ON COLUMN ledger.protection.state IS 'protected, collectable, condemned or deleted. It only moves in that order.';

COMMENT ON COLUMN ledger.protection.reason IS 'While protected: prefix, terminal_row, redo_log or checkpoint, the first that applies. Afterwards the ground, as in deletions.ground.';

COMMENT ON COLUMN ledger.protection.rollout IS 'The rollout''s name, if one is concerned.';

COMMENT ON COLUMN ledger.protection.call IS 'The call''s name within its rollout, if one is concerned.';

CREATE FUNCTION ledger.find_keys(run text, name text) RETURNS SETOF ledger.protection
    LANGUAGE sql STABLE SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $_$
    SELECT found.* FROM ledger_state.runs AS r
    CROSS JOIN LATERAL (
        -- A pack's keys are its name, `#` and a number, and `$` is the character after `#`.
        SELECT $2 COLLATE "C" AS key
        UNION
        SELECT key FROM ledger_state.keys WHERE run = r.id AND key >= $2 || '#' AND key < $2 || '$'
        UNION
        SELECT key FROM ledger_state.tombstones WHERE run = r.id AND key >= $2 || '#' AND key < $2 || '$'
        UNION
        SELECT pack || '#' || generate_series(first_member, first_member + cuts - 1) FROM ledger_state.flushes
        WHERE run = r.id AND pack = $2
    ) AS w
    CROSS JOIN LATERAL (
        SELECT * FROM ledger.protection WHERE state IN ('protected', 'collectable') AND run = $1 AND key = w.key
        UNION ALL
        SELECT r.name, key, kind, bytes, CASE WHEN deleted IS NULL THEN 'condemned' ELSE 'deleted' END, ground,
            rollout, call
        FROM ledger_state.find_condemned(r.id, w.key)
        LIMIT 1
    ) AS found
    WHERE r.name = $1
$_$;

COMMENT ON FUNCTION ledger.find_keys(run text, name text) IS 'The rows of ledger.protection for one key, or for the keys of one pack. It stays quick however many keys are deleted.';

CREATE FUNCTION ledger.key_history(run text, key text) RETURNS TABLE("position" bigint, at timestamp with time zone, change text, ground text, checkpoint bigint, event text, launch bigint, role text, host text, pid integer)
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $_$
    WITH k AS (
        SELECT found.* FROM ledger_state.runs AS r
        CROSS JOIN LATERAL (
            SELECT run, rollout, call, checkpoint, recorded, NULL::bigint AS condemned, NULL::bigint AS deleted, ground
            FROM ledger_state.keys WHERE run = r.id AND key = $2
            UNION ALL
            SELECT run, rollout, call, checkpoint, recorded, condemned, deleted, ground
            FROM ledger_state.find_condemned(r.id, $2)
            LIMIT 1
        ) AS found
        WHERE r.name = $1
    ), changes (position, rank, change, ground, checkpoint) AS (
        SELECT recorded, 0::bigint, 'recorded', NULL, NULL::bigint FROM k
        UNION ALL
        SELECT f.happened, f.ordinality, f.change, f.reason, f.checkpoint
        FROM k, ledger_state.follow(k.run, k.rollout, $2, (
            SELECT jsonb_object_agg(position, calls) FROM ledger_state.logged_losses WHERE run = k.run AND rollout = k.rollout
        )) WITH ORDINALITY AS f
        WHERE k.rollout IS NOT NULL AND f.change <> 'left_out'
        UNION ALL
        SELECT recorded, 1, 'captured', NULL, checkpoint FROM k WHERE checkpoint IS NOT NULL
        UNION ALL
        SELECT c.ended, 1, 'checkpoint_' || c.state, NULL, c.checkpoint
        FROM k JOIN ledger_state.checkpoints AS c USING (run, checkpoint)
        UNION ALL
        SELECT handed.position, 0, 'handed_out', NULL, NULL FROM k
        CROSS JOIN LATERAL (
            SELECT position FROM ledger_state.events
            WHERE run = k.run AND rollout = k.rollout AND call = k.call AND op = 'consume' AND code IS NULL
              AND (answer -> 'keys')::jsonb ? $2
            UNION ALL
            SELECT position FROM ledger_state.events
            WHERE k.checkpoint IS NOT NULL AND run = k.run AND op = 'join' AND code IS NULL
              AND position BETWEEN k.recorded AND coalesce(k.condemned, ledger_state.never())
              AND answer -> 'state' ->> 'key' = $2
            OFFSET 0
        ) AS handed
        UNION ALL
        SELECT condemned, 0, 'condemned', ground, NULL FROM k
        UNION ALL
        SELECT deleted, 0, 'deleted', NULL, NULL FROM k
    )
    SELECT c.position, e.at, c.change, c.ground, c.checkpoint, e.op, e.launch, e.role, e.host, e.pid
    FROM k CROSS JOIN changes AS c
    LEFT JOIN LATERAL (
        SELECT at, op, launch, role, host, pid FROM ledger_state.signed_events
        WHERE run = k.run AND position = c.position LIMIT 1
    ) AS e ON true
    WHERE c.position IS NOT NULL ORDER BY c.position, c.rank
$_$;

COMMENT ON FUNCTION ledger.key_history(run text, key text) IS 'A key''s life in order. change is recorded, captured, restored, came_forward, handed_out, let_go, entered_redo_log, left_redo_log, checkpoint_aborted, checkpoint_released, condemned or deleted; event is the type of the event that did it.';

CREATE FUNCTION ledger_state.append_draft(lock_id integer, run_id integer, read_at bigint, writer_id bigint, last_writer_id bigint, rollouts text[], levels integer[], reads text[], checksums text[], writes text[], OUT outcome text, OUT last_position bigint, OUT locked_at numeric) RETURNS record
    LANGUAGE plpgsql
    AS $$
DECLARE
    news integer;
    is_late boolean;
    given record;
    now_given bigint[];
    statement text;
BEGIN
    outcome := 'busy';
    IF NOT ledger_state.take_lock(lock_id) THEN
        RETURN;
    END IF;
    outcome := 'outdated';
    locked_at := extract(epoch FROM clock_timestamp());
    SELECT max(e.position), bool_or(e.position > read_at AND e.writer BETWEEN writer_id AND last_writer_id),
        max(CASE WHEN e.position = read_at THEN 0
            WHEN rollouts IS NULL OR e.rollout IS NULL OR e.rollout IN (SELECT unnest(rollouts)) THEN 2 ELSE 1 END)
    INTO last_position, is_late, news
    FROM ledger_state.events AS e WHERE e.run = run_id AND e.position >= read_at;
    IF last_position IS NULL OR is_late THEN
        RETURN;
    END IF;
    FOR nth IN 1..cardinality(reads) LOOP
        CONTINUE WHEN levels[nth] > news;
        now_given := '{}';
        FOR given IN EXECUTE reads[nth] LOOP
            now_given := now_given || given.checksum;
        END LOOP;
        IF now_given <> checksums[nth]::bigint[] THEN
            RETURN;
        END IF;
    END LOOP;
    PERFORM set_config('prefix_ledger.last_position', last_position::text, true);
    FOREACH statement IN ARRAY writes LOOP
        EXECUTE statement;
    END LOOP;
    outcome := 'appended';
END
$$;

CREATE FUNCTION ledger_state.archive_run(run_id integer, host text, file text, exported bigint, hash text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
DECLARE
    obstacle text;
    projection text;
BEGIN
    -- Only `restore` can bring a finished run back to life, and it writes this row. Other writers are kept out by the
    -- run's lock, which `prefix-ledger archive` holds.
    PERFORM FROM ledger_state.runs WHERE id = run_id FOR UPDATE;
    obstacle := coalesce(ledger_state.obstacle_to_archiving(run_id), CASE
        WHEN exported IS DISTINCT FROM (SELECT max(position) FROM ledger_state.events WHERE run = run_id)
            THEN 'it has events that the export lacks'
        WHEN 'finish' IS DISTINCT FROM (
            SELECT op FROM ledger_state.events
            WHERE run = run_id AND code IS NULL AND op IN ('finish', 'restore') ORDER BY position DESC LIMIT 1)
            THEN 'its events say that it is not finished'
        WHEN hash !~ '^[0-9a-f]{64}$' OR file = ''
            THEN 'no export is named'
    END);
    IF obstacle IS NOT NULL THEN
        RAISE EXCEPTION 'the run cannot be archived: %', obstacle;
    END IF;

    UPDATE ledger_state.runs SET mode = 'archived' WHERE id = run_id;
    INSERT INTO ledger_state.archives (run, host, file, events, hash, erasing)
    VALUES (run_id, host, file, exported, hash, pg_current_xact_id()::text);
    DELETE FROM ledger_state.events WHERE run = run_id AND position <= exported;
    DELETE FROM ledger_state.flushes WHERE run = run_id AND position <= exported;
    UPDATE ledger_state.archives SET erasing = NULL WHERE run = run_id;
    FOREACH projection IN ARRAY ARRAY[
        'shards', 'retired', 'redo_entries', 'tombstones', 'chunk_tombstones', 'deletions', 'checkpoints', 'fragments',
        'contacts', 'collectors'
    ] LOOP
        EXECUTE format('DELETE FROM ledger_state.%I WHERE run = $1', projection) USING run_id;
    END LOOP;
END
$_$;

CREATE FUNCTION ledger_state.captured_late(run_id integer, line bigint[], other bigint[]) RETURNS int8multirange
    LANGUAGE sql STABLE
    AS $$
    SELECT coalesce(range_agg(int8range(position, position + 1)), '{}') FROM ledger_state.late_events(run_id, line, other)
$$;

CREATE FUNCTION ledger_state.condemned_too_early(run_id integer) RETURNS SETOF ledger_state.violation
    LANGUAGE sql STABLE
    AS $$
    WITH RECURSIVE condemnations AS (
        SELECT * FROM ledger_state.logged_condemnations(run_id)
    ), captures AS (
        SELECT * FROM ledger_state.logged_captures(run_id) AS c WHERE NOT EXISTS (
            SELECT FROM ledger_state.left_out(run_id) AS l WHERE l.rollout = c.rollout AND l.checkpoint = c.checkpoint)
    ), redo AS (
        SELECT * FROM ledger_state.logged_redo(run_id)
    ), revivals AS MATERIALIZED (
        SELECT c.rollout, c.at, r.position FROM captures AS c JOIN ledger_state.logged_restores AS r USING (checkpoint)
        WHERE r.run = run_id AND r.position > c.at AND NOT r.forward
        UNION ALL
        SELECT rollout, at, ended FROM redo WHERE shards IS NOT NULL
    ), sorted AS MATERIALIZED (
        SELECT ledger_state.logged_clearings(run_id) AS clearings
    ), lives AS (
        SELECT c.key, c.condemned, e.rollout, e.call, ends.endings, e.position AS born, least(
            ledger_state.next_after(e.position, ends.endings),
            (SELECT clearings FROM sorted)[width_bucket(e.position, (SELECT clearings FROM sorted)) + 1]) AS died
        FROM (
            SELECT position, rollout, call, data ->> 'key' AS key FROM ledger_state.whole_events
            WHERE run = run_id AND code IS NULL AND op IN ('cut', 'seal') OFFSET 0
        ) AS e
        JOIN condemnations AS c ON c.key = e.key COLLATE "C"
        LEFT JOIN ledger_state.logged_endings(run_id) AS ends ON ends.rollout = e.rollout AND ends.call = e.call
        UNION ALL
        SELECT l.key, l.condemned, l.rollout, l.call, l.endings, r.position, least(
            ledger_state.next_after(r.position, l.endings),
            (SELECT clearings FROM sorted)[width_bucket(r.position, (SELECT clearings FROM sorted)) + 1])
        FROM lives AS l JOIN revivals AS r ON r.rollout = l.rollout AND l.born < r.at AND r.at <= l.died
        WHERE r.position < l.condemned
    )
    SELECT 'condemned_while_live', condemned, key, NULL::bigint,
        format('call %L of %L had held it since position %s', call, rollout, born)
    FROM lives WHERE born < condemned AND condemned < died
    UNION ALL
    SELECT 'condemned_while_captured', condemned, key, checkpoint,
        format('checkpoint %s had held it since position %s', checkpoint, at)
    FROM (
        SELECT l.key, l.condemned, c.checkpoint, c.at, c.ended
        FROM lives AS l JOIN captures AS c ON c.rollout = l.rollout AND l.born < c.at AND c.at <= l.died
        UNION ALL
        SELECT d.key, d.condemned, c.checkpoint, f.position, c.ended
        FROM (SELECT checkpoint, state_key, position FROM ledger_state.logged_fragments WHERE run = run_id OFFSET 0) AS f
        JOIN condemnations AS d ON d.key = f.state_key COLLATE "C"
        JOIN ledger_state.logged_checkpoints(run_id) AS c USING (checkpoint)
    ) AS held
    WHERE at < condemned AND condemned < ended
    UNION ALL
    SELECT 'condemned_in_redo_log', l.condemned, l.key, NULL, format('the redo log had held it since position %s', r.at)
    FROM lives AS l JOIN redo AS r ON r.rollout = l.rollout AND r.at = l.died
    WHERE r.at < l.condemned AND l.condemned < r.ended
    UNION ALL
    SELECT 'condemned_under_hold', condemned, key, NULL, 'the run had a hold' FROM condemnations
    WHERE condemned <@ (
        SELECT range_agg(stretch) FILTER (WHERE held) FROM (
            SELECT data ->> 'held' = 'true' AS held,
                int8range(position, lead(position) OVER (PARTITION BY data ->> 'name' ORDER BY position)) AS stretch
            FROM ledger_state.events WHERE run = run_id AND code IS NULL AND op = 'hold'
        ) AS holds)
$$;

CREATE FUNCTION ledger_state.end_stalled_writers(lock_ids integer[]) RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    stalled integer[];
BEGIN
    FOR look IN 1..5 LOOP
        PERFORM pg_stat_clear_snapshot();
        SELECT array_agg(holder.pid) INTO stalled
        FROM pg_locks AS held JOIN pg_stat_activity AS holder USING (pid)
        WHERE held.locktype = 'advisory' AND held.granted AND held.objsubid = 2
          AND held.classid = 1886153831 AND held.objid::bigint = ANY (lock_ids)
          AND holder.datname = current_database() AND holder.wait_event_type = 'Client'
          -- A time in the future means that the clock has gone back, and must not make the others wait for it.
          AND holder.state_change NOT BETWEEN clock_timestamp() - interval '3 seconds' AND clock_timestamp()
          AND (look = 1 OR holder.pid = ANY (stalled));
        IF stalled IS NULL THEN
            RETURN false;
        END IF;
        PERFORM pg_sleep(0.04);
    END LOOP;
    PERFORM pg_terminate_backend(pid) FROM unnest(stalled) AS pid;
    RETURN true;
EXCEPTION WHEN insufficient_privilege THEN
    RETURN false;
END
$$;

CREATE FUNCTION ledger_state.end_stalled_writers_of_any_role(lock_ids integer[]) RETURNS boolean
    LANGUAGE sql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    RETURN ledger_state.end_stalled_writers(lock_ids);

CREATE FUNCTION ledger_state.erase_run(run_id integer) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
DECLARE
    of_runs regclass;
BEGIN
    DELETE FROM ledger_state.runs WHERE id = run_id AND mode <> 'live';
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the run is live, or does not exist';
    END IF;
    -- This row is what lets the triggers pass the deletes, so it goes last.
    INSERT INTO ledger_state.archives (run, host, file, events, hash, erasing)
    VALUES (run_id, '', '', 0, '', pg_current_xact_id()::text)
    ON CONFLICT (run) DO UPDATE SET erasing = excluded.erasing;
    FOR of_runs IN
        SELECT c.oid FROM pg_class AS c JOIN pg_attribute AS a ON a.attrelid = c.oid AND a.attname = 'run'
        WHERE c.relnamespace = 'ledger_state'::regnamespace AND c.relkind = 'r' ORDER BY c.relname = 'archives'
    LOOP
        EXECUTE format('DELETE FROM %s WHERE run = $1', of_runs) USING run_id;
    END LOOP;
END
$_$;

CREATE FUNCTION ledger_state.find_condemned(run_id integer, of_key text) RETURNS SETOF ledger_state.condemned_keys
    LANGUAGE sql STABLE ROWS 1
    AS $$
    SELECT * FROM ledger_state.condemned_keys WHERE NOT grouped AND run = run_id AND key = of_key
    UNION ALL
    SELECT t.* FROM ledger_state.flushed_cut(run_id, of_key) AS cut
    CROSS JOIN LATERAL (
        SELECT * FROM ledger_state.condemned_keys
        WHERE grouped AND run = run_id AND rollout = cut.rollout AND recorded = cut.recorded OFFSET 0
    ) AS t
$$;

CREATE FUNCTION ledger_state.flushed_cut(run_id integer, of_key text) RETURNS TABLE(recorded bigint, rollout text)
    LANGUAGE sql STABLE ROWS 1
    AS $$
    SELECT e.position, e.rollout
    FROM (
        SELECT split_part(of_key, '#', 1) AS pack,
            CASE WHEN ledger_state.is_numbered(of_key) THEN split_part(of_key, '#', -1)::bigint END AS member OFFSET 0
    ) AS w
    CROSS JOIN LATERAL (
        SELECT position, first_member, cuts FROM ledger_state.flushes
        WHERE run = run_id AND pack = w.pack AND first_member <= w.member ORDER BY first_member DESC LIMIT 1
    ) AS f
    CROSS JOIN LATERAL (
        SELECT position, rollout FROM ledger_state.events
        WHERE run = run_id AND position = f.position + w.member - f.first_member OFFSET 0
    ) AS e
    WHERE w.member < f.first_member + f.cuts AND of_key = w.pack || '#' || w.member
$$;

CREATE FUNCTION ledger_state.follow(run_id integer, of_rollout text, of_key text, losses jsonb) RETURNS TABLE(happened bigint, change text, reason text, checkpoint bigint, calls bigint, tokens bigint)
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    redo CONSTANT boolean := ledger_state.has_redo(run_id);
    first_event bigint;
    last_event bigint;
    e record;
    number bigint;
    live boolean := false;
    home text;
    held jsonb := '{}';  -- by call: its tokens, and the weights of its newest payload
    of_call text;  -- the key's call
    has_key boolean := false;  -- whether the rollout has the key, live or in the redo log
    in_redo_since bigint;
    saved jsonb := '{}';  -- by retained checkpoint: the rollout as it was captured
    open_number bigint;
    prepared bigint;
    weights bigint;
    capture_at bigint;  -- where the open checkpoint captures the rollout, unless it is retired first
    ends_calls text;
BEGIN
    SELECT min(position), max(position) INTO first_event, last_event
    FROM (SELECT position FROM ledger_state.events WHERE run = run_id AND rollout = of_rollout OFFSET 0) AS own;
    FOR e IN
        SELECT position, op, call, data::jsonb, answer::jsonb FROM ledger_state.whole_events
        WHERE run = run_id AND rollout = of_rollout AND code IS NULL AND op <> 'consume'
        UNION ALL
        SELECT position, op, NULL, data::jsonb, answer::jsonb FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND position > first_event
          AND op IN ('restore', 'finish', 'reshard', 'prepare', 'commit', 'abort', 'release')
        UNION ALL
        SELECT key::bigint, 'end_redo', NULL, value, NULL FROM jsonb_each(losses)
        UNION ALL
        SELECT ledger_state.never(), 'end', NULL, NULL, NULL
        ORDER BY 1
    LOOP
        IF capture_at < e.position OR (capture_at IS NOT NULL AND e.op = 'retire') THEN
            capture_at := least(capture_at, e.position);
            IF EXISTS (SELECT FROM jsonb_each(held) WHERE (value ->> 'weights')::bigint > weights) THEN
                RETURN QUERY SELECT capture_at, 'left_out', NULL, open_number, count(*) FILTER (WHERE n > 0), sum(n)::bigint
                    FROM (SELECT (value ->> 'tokens')::bigint AS n FROM jsonb_each(held)) AS lengths;
                saved := saved || jsonb_build_object(open_number, jsonb_build_array(home, '{}'::jsonb, false));
            ELSE
                saved := saved || jsonb_build_object(open_number, jsonb_build_array(home, held, has_key));
                RETURN QUERY SELECT capture_at, 'captured', NULL, open_number, 0::bigint, 0::bigint WHERE has_key;
            END IF;
            capture_at := NULL;
        END IF;
        EXIT WHEN e.position > last_event AND NOT live AND in_redo_since IS NULL AND saved = '{}';
        happened := e.position;
        reason := NULL;
        checkpoint := NULL;

        IF e.op IN ('commit', 'release', 'abort', 'restore', 'finish') THEN
            change := CASE WHEN e.op IN ('commit', 'release') THEN 'checkpoint_released' ELSE 'checkpoint_aborted' END;
            FOR number IN SELECT jsonb_array_elements_text(CASE e.op
                WHEN 'commit' THEN e.answer -> 'released'
                WHEN 'release' THEN jsonb_build_array(e.data -> 'checkpoint')
                ELSE jsonb_build_array(open_number) END)
            LOOP
                CONTINUE WHEN number IS NULL;
                checkpoint := number;
                IF saved -> number::text -> 2 = 'true' THEN RETURN NEXT; END IF;
                saved := saved - number::text;
            END LOOP;
            checkpoint := NULL;
            IF e.op <> 'release' THEN
                open_number := NULL;
                capture_at := NULL;
            END IF;
        END IF;

        IF e.op = 'restore' AND e.answer -> 'forward' = 'true' THEN
            live := live OR in_redo_since IS NOT NULL;
            in_redo_since := NULL;
            IF NOT e.answer -> 'shards' ? home THEN
                home := (SELECT min(shard COLLATE "C") FROM jsonb_array_elements_text(e.answer -> 'shards') AS shard);
            END IF;
            change := 'came_forward';
            IF has_key THEN RETURN NEXT; END IF;
            CONTINUE;
        END IF;
        IF in_redo_since IS NOT NULL AND (e.op IN ('restore', 'finish') OR (e.op = 'commit' AND in_redo_since < prepared)) THEN
            change := 'left_redo_log';
            IF has_key THEN RETURN NEXT; END IF;
            in_redo_since := NULL;
            has_key := false;
        END IF;

        ends_calls := CASE
            WHEN e.op = 'begin' AND e.call = of_call THEN 'restarted'
            WHEN e.op = 'seal' AND e.call = of_call THEN 'sealed'
            WHEN e.op = 'supersede' AND e.data -> 'carry' = 'false' THEN 'superseded'
            WHEN e.op = 'complete' AND NOT e.data -> 'calls' ? of_call THEN 'forgotten'
            WHEN e.op = 'retire' THEN 'retired'
            WHEN e.op = 'withdraw' THEN 'withdrawn'
            WHEN e.op = 'end_redo' AND e.data ? of_call THEN 'redo_ended'
            WHEN e.op = 'finish' THEN 'finished'
            WHEN e.op = 'restore' AND saved -> (e.answer ->> 'checkpoint') -> 2 IS DISTINCT FROM 'true' THEN 'abandoned'
        END;
        IF has_key AND ends_calls IS NOT NULL THEN
            change := 'let_go';
            reason := ends_calls;
            RETURN NEXT;
            reason := NULL;
            has_key := redo AND e.op = 'retire';
            change := 'entered_redo_log';
            IF has_key THEN RETURN NEXT; END IF;
        END IF;

        CASE e.op
        WHEN 'admit' THEN
            live := true;
            home := e.data ->> 'shard';
            held := '{}';
        WHEN 'reshard' THEN
            home := coalesce(e.data -> 'moves' ->> of_rollout, home);
        WHEN 'begin' THEN
            held := held - e.call;
        WHEN 'cut', 'seal' THEN
            held := held || jsonb_build_object(e.call, jsonb_build_object(
                'tokens', coalesce((e.data ->> 'offset')::bigint, 0) + (e.data ->> 'tokens')::bigint,
                'weights', e.data -> 'weight_version'));
            IF e.data ->> 'key' = of_key THEN
                has_key := true;
                of_call := e.call;
            END IF;
        WHEN 'supersede' THEN
            held := CASE WHEN e.data -> 'carry' = 'true' THEN held ELSE '{}' END;
        WHEN 'complete' THEN
            held := (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(held) WHERE e.data -> 'calls' ? key);
        WHEN 'retire' THEN
            live := false;
            in_redo_since := CASE WHEN redo THEN e.position END;
        WHEN 'withdraw' THEN
            live := false;
        WHEN 'end_redo' THEN
            held := held - ARRAY(SELECT jsonb_array_elements_text(e.data));
        WHEN 'prepare' THEN
            open_number := e.answer ->> 'checkpoint';
            prepared := e.position;
            weights := e.data ->> 'weight_version';
            IF live THEN
                capture_at := coalesce((
                    SELECT position FROM ledger_state.events
                    WHERE run = run_id AND code IS NULL AND op = 'fragment' AND position > prepared
                      AND data ->> 'shard' = home ORDER BY position LIMIT 1), ledger_state.never());
            END IF;
        WHEN 'restore', 'finish' THEN
            checkpoint := e.answer ->> 'checkpoint';
            live := coalesce(saved ? checkpoint::text, false);
            home := saved -> checkpoint::text ->> 0;
            held := coalesce(saved -> checkpoint::text -> 1, '{}');
            has_key := coalesce(saved -> checkpoint::text -> 2 = 'true', false);
            change := 'restored';
            IF has_key THEN RETURN NEXT; END IF;
        ELSE
        END CASE;
    END LOOP;
END
$$;

CREATE FUNCTION ledger_state.gaps(run_id integer) RETURNS SETOF ledger_state.violation
    LANGUAGE sql STABLE
    AS $$
    SELECT 'gap', previous + 1, NULL, NULL::bigint, format('positions %s to %s are missing', previous + 1, position - 1)
    FROM (
        SELECT position, lag(position, 1, 0) OVER (ORDER BY position) AS previous
        FROM ledger_state.events WHERE run = run_id
    ) AS steps
    WHERE position <> previous + 1
    UNION ALL
    SELECT 'gap', 1, NULL, NULL, 'the log is empty' WHERE NOT EXISTS (SELECT FROM ledger_state.events WHERE run = run_id)
$$;

CREATE FUNCTION ledger_state.has_redo(run_id integer) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN (EXISTS (SELECT FROM ledger_state.events WHERE ((events.run = has_redo.run_id) AND (events."position" = 1) AND ((events.data ->> 'redo'::text) = 'true'::text))));

CREATE FUNCTION ledger_state.homes(run_id integer, names text[], ending bigint) RETURNS TABLE(rollout text, shard text, since bigint, until bigint)
    LANGUAGE sql STABLE
    AS $$
    WITH admits AS (
        SELECT admitted.* FROM unnest(names) AS name
        CROSS JOIN LATERAL (
            SELECT rollout, coalesce(data ->> 'shard', '') AS shard, position FROM ledger_state.events
            WHERE run = run_id AND rollout = name AND op IN ('admit', 'withdraw') AND code IS NULL OFFSET 0
        ) AS admitted
    ), reshards AS (
        SELECT position, data FROM ledger_state.events
        WHERE run = run_id AND op = 'reshard' AND code IS NULL
          AND position > (SELECT min(position) FROM admits) AND position < ending
    ), placed AS (
        SELECT rollout, shard, NULL::text[] AS shards, position FROM admits
        UNION ALL
        SELECT move.key, move.value, NULL, position FROM reshards, json_each_text(data -> 'moves') AS move
        WHERE (move.key IN (SELECT unnest(names))) IS TRUE
        UNION ALL
        SELECT unnest(names), NULL, shards, position FROM (
            SELECT DISTINCT next.* FROM reshards CROSS JOIN LATERAL (
                SELECT position, forward, shards FROM ledger_state.logged_restores
                WHERE run = run_id AND position > reshards.position ORDER BY position LIMIT 1
            ) AS next
        ) AS after_reshards WHERE forward
    ), on_the_line AS (
        SELECT rollout, position, ledger_state.home_after(shard, shards) OVER in_order AS shard
        FROM placed
        WHERE width_bucket(position, (SELECT ledger_state.line_to(run_id, ending, min(position)) FROM admits)) % 2 = 1
        WINDOW in_order AS (PARTITION BY rollout ORDER BY position)
    )
    SELECT rollout, shard, position,
        lead(position, 1, ledger_state.never()) OVER (PARTITION BY rollout ORDER BY position)
    FROM (SELECT *, lag(shard) OVER (PARTITION BY rollout ORDER BY position) AS before FROM on_the_line) AS steps
    WHERE shard IS DISTINCT FROM before
$$;

CREATE FUNCTION ledger_state.id_number(id text) RETURNS bigint
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN ((id COLLATE "C") ~ '^[^.]+\.[0-9a-f]{8}$'::text) THEN ((('x'::text || "right"(id, 8)))::bit(32))::bigint ELSE NULL::bigint END;

CREATE FUNCTION ledger_state.is_result(call text) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN ((call ~ '#once-[0-9a-f]{16}$'::text) IS TRUE);

CREATE FUNCTION ledger_state.key_after(stem text, n integer) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN (n = 0) THEN stem ELSE (rtrim(stem, '0123456789'::text) || (((split_part(stem, '#'::text, '-1'::integer))::integer + n))::text) END;

CREATE FUNCTION ledger_state.keys_out_of_order(run_id integer) RETURNS SETOF ledger_state.violation
    LANGUAGE sql STABLE
    AS $$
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

CREATE FUNCTION ledger_state.late_events(run_id integer, line bigint[], other bigint[]) RETURNS TABLE("position" bigint, rollout text)
    LANGUAGE sql STABLE
    SET enable_nestloop TO 'off'
    AS $$
    SELECT late.position, late.rollout
    FROM (
        SELECT line[n] FROM generate_series(2, cardinality(line), 2) AS n
        EXCEPT SELECT other[n] FROM generate_series(2, cardinality(other), 2) AS n
    ) AS exits (position)
    CROSS JOIN LATERAL (
        SELECT * FROM ledger_state.checkpoints WHERE run = run_id AND checkpoint = (
            SELECT (answer ->> 'checkpoint')::bigint FROM ledger_state.events
            WHERE run = run_id AND position = exits.position - 1 AND op = 'prepare') OFFSET 0
    ) AS c
    CROSS JOIN LATERAL (
        WITH work AS (
            SELECT position, rollout FROM ledger_state.events
            WHERE run = run_id AND position BETWEEN c.prepared AND c.committed AND rollout IS NOT NULL AND code IS NULL
            UNION ALL
            SELECT position, rollout FROM ledger_state.logged_losses
            WHERE run = run_id AND position BETWEEN c.prepared AND c.committed)
        SELECT work.position, work.rollout FROM work
        JOIN ledger_state.homes(run_id, ARRAY(SELECT DISTINCT rollout FROM work), c.prepared) AS home
            ON home.rollout = work.rollout AND home.until = ledger_state.never()
        JOIN ledger_state.fragments AS f ON f.run = run_id AND f.checkpoint = c.checkpoint AND f.shard = home.shard
        WHERE work.position < f.position OFFSET 0
    ) AS late
$$;

CREATE FUNCTION ledger_state.left_out(run_id integer) RETURNS TABLE(rollout text, checkpoint bigint, calls bigint, tokens bigint)
    LANGUAGE sql STABLE
    AS $$
    WITH prepares AS (
        SELECT position, min((data ->> 'weight_version')::bigint) OVER (ORDER BY position DESC) AS oldest_from_here
        FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op = 'prepare'
          AND position > (SELECT min(position) FROM ledger_state.logged_restores WHERE run = run_id AND forward)
    ), sorted AS MATERIALIZED (
        SELECT array_agg(position ORDER BY position) AS positions, array_agg(oldest_from_here ORDER BY position) AS oldest
        FROM prepares
    ), suspects AS (
        SELECT DISTINCT rollout FROM ledger_state.events
        WHERE EXISTS (SELECT FROM prepares) AND run = run_id AND code IS NULL AND op IN ('cut', 'seal')
          AND coalesce(cut_weights, (data ->> 'weight_version')::bigint)
              > (SELECT oldest FROM sorted)[width_bucket(position, (SELECT positions FROM sorted)) + 1]
    ), with_losses AS (
        -- Grouped and not joined, so that the planner cannot choose a nested loop.
        SELECT rollout, jsonb_object_agg(position, calls) FILTER (WHERE position IS NOT NULL) AS losses FROM (
            SELECT rollout, NULL AS position, NULL AS calls FROM suspects
            UNION ALL
            SELECT rollout, position, calls FROM ledger_state.logged_losses WHERE run = run_id
        ) AS either GROUP BY rollout HAVING bool_or(position IS NULL)
    )
    SELECT rollout, checkpoint, calls, tokens FROM with_losses, ledger_state.follow(run_id, rollout, NULL, losses)
$$;

CREATE FUNCTION ledger_state.line_to(run_id integer, until bigint, earliest bigint) RETURNS bigint[]
    LANGUAGE sql STABLE
    SET enable_sort TO 'off'
    AS $$
    WITH RECURSIVE spans (opened, closed, continues) AS (
        SELECT NULL::bigint, NULL::bigint, until
        UNION ALL
        SELECT coalesce(r.position, 1), s.continues, CASE WHEN r.forward THEN r.position ELSE (
            SELECT prepared + 1 FROM ledger_state.checkpoints WHERE run = run_id AND checkpoint = r.checkpoint) END
        FROM spans AS s
        LEFT JOIN LATERAL (
            SELECT position, forward, checkpoint FROM ledger_state.logged_restores
            WHERE run = run_id AND position < s.continues ORDER BY position DESC LIMIT 1
        ) AS r ON true
        WHERE s.continues > earliest
    )
    SELECT ARRAY(SELECT unnest(ARRAY[opened, closed]) FROM spans WHERE opened IS NOT NULL ORDER BY 1)
$$;

CREATE FUNCTION ledger_state.logged_captures(run_id integer) RETURNS TABLE(rollout text, checkpoint bigint, at bigint, ended bigint)
    LANGUAGE sql STABLE
    AS $$
    WITH RECURSIVE checkpoints AS (
        SELECT * FROM ledger_state.logged_checkpoints(run_id)
    ), sorted AS MATERIALIZED (
        SELECT ARRAY(SELECT prepared FROM checkpoints ORDER BY nth) AS prepares,
            ledger_state.logged_clearings(run_id) AS clearings
    ), comebacks AS MATERIALIZED (
        SELECT c.nth AS source, r.position, NULL::text[] AS shards
        FROM ledger_state.logged_restores AS r JOIN checkpoints AS c USING (checkpoint)
        WHERE r.run = run_id AND r.position > c.prepared AND NOT r.forward
        UNION ALL
        SELECT -at, ended, shards FROM ledger_state.logged_redo(run_id) WHERE shards IS NOT NULL
    ), turns AS (
        SELECT *, array_agg(position) OVER (
            PARTITION BY rollout ORDER BY position ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING) AS turns
        FROM (
            SELECT rollout, position, data ->> 'shard' AS shard FROM ledger_state.events
            WHERE run = run_id AND code IS NULL AND op IN ('admit', 'retire', 'withdraw')
            UNION ALL
            SELECT move.key, position, move.value FROM ledger_state.events, json_each_text(data -> 'moves') AS move
            WHERE run = run_id AND code IS NULL AND op = 'reshard'
        ) AS placed
    ), stays AS (
        SELECT rollout, shard, turns, position AS born, least(
            ledger_state.next_after(position, turns),
            (SELECT clearings FROM sorted)[width_bucket(position, (SELECT clearings FROM sorted)) + 1]) AS died
        FROM turns WHERE shard IS NOT NULL
        UNION ALL
        SELECT s.rollout, ledger_state.next_home(s.shard, NULL, r.shards), s.turns, r.position, least(
            ledger_state.next_after(r.position, s.turns),
            (SELECT clearings FROM sorted)[width_bucket(r.position, (SELECT clearings FROM sorted)) + 1])
        FROM (
            SELECT *, unnest(-died || ARRAY(SELECT generate_series(
                width_bucket(born, (SELECT prepares FROM sorted)) + 1,
                width_bucket(died, (SELECT prepares FROM sorted)))::bigint)) AS source
            FROM stays
        ) AS s JOIN comebacks AS r USING (source)
    )
    SELECT s.rollout, c.checkpoint, least(f.position, s.died), c.ended
    FROM (
        SELECT rollout, shard, died, generate_series(
            width_bucket(born, (SELECT prepares FROM sorted)) + 1, width_bucket(died, (SELECT prepares FROM sorted))) AS nth
        FROM stays
    ) AS s
    JOIN checkpoints AS c USING (nth)
    LEFT JOIN (SELECT checkpoint, shard, position FROM ledger_state.logged_fragments WHERE run = run_id OFFSET 0) AS f
        ON f.checkpoint = c.checkpoint AND f.shard = s.shard
    WHERE least(f.position, s.died) < c.closed
$$;

CREATE FUNCTION ledger_state.logged_checkpoints(run_id integer) RETURNS TABLE(checkpoint bigint, nth bigint, prepared bigint, closed bigint, ended bigint)
    LANGUAGE sql STABLE
    AS $$
    WITH steps AS (
        SELECT op, position, answer, lead(op) OVER in_order AS next_op,
            lead(position, 1, ledger_state.never()) OVER in_order AS closed
        FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('prepare', 'commit', 'abort', 'restore', 'finish')
        WINDOW in_order AS (ORDER BY position)
    ), releases AS (
        SELECT number::bigint AS checkpoint, min(position) AS position FROM (
            SELECT json_array_elements_text(answer -> 'released') AS number, position FROM steps WHERE op = 'commit'
            UNION ALL
            SELECT data ->> 'checkpoint', position FROM ledger_state.events
            WHERE run = run_id AND code IS NULL AND op = 'release'
        ) AS released GROUP BY 1
    )
    SELECT (s.answer ->> 'checkpoint')::bigint, row_number() OVER (ORDER BY s.position), s.position, s.closed,
        CASE WHEN s.next_op = 'commit' THEN coalesce(r.position, ledger_state.never()) ELSE s.closed END
    FROM steps AS s LEFT JOIN releases AS r ON r.checkpoint = (s.answer ->> 'checkpoint')::bigint
    WHERE s.op = 'prepare'
$$;

CREATE FUNCTION ledger_state.never() RETURNS bigint
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN '9223372036854775807'::bigint;

CREATE FUNCTION ledger_state.logged_clearings(run_id integer) RETURNS bigint[]
    LANGUAGE sql STABLE
    RETURN (ARRAY(SELECT events."position" FROM ledger_state.events WHERE ((events.run = logged_clearings.run_id) AND (events.code IS NULL) AND (events.op = ANY (ARRAY['restore'::text, 'finish'::text])) AND ((events.answer ->> 'forward'::text) IS DISTINCT FROM 'true'::text)) ORDER BY events."position") || ledger_state.never());

CREATE FUNCTION ledger_state.logged_condemnations(run_id integer) RETURNS TABLE(key text, condemned bigint)
    LANGUAGE sql STABLE
    AS $$
    SELECT key COLLATE "C", min(position)
    FROM ledger_state.events, json_array_elements_text(answer -> 'condemned') AS key
    WHERE run = run_id AND code IS NULL AND op = 'condemn' GROUP BY 1
$$;

CREATE FUNCTION ledger_state.logged_endings(run_id integer) RETURNS TABLE(rollout text, call text, endings bigint[])
    LANGUAGE sql STABLE
    AS $$
    WITH of_calls AS (
        SELECT rollout, call, position FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('begin', 'seal')
    ), of_rollouts AS MATERIALIZED (
        SELECT rollout, position, coalesce((data -> 'calls')::jsonb, '[]') AS spared FROM ledger_state.events
        WHERE run = run_id AND code IS NULL
          AND (op IN ('complete', 'retire', 'withdraw') OR (op = 'supersede' AND data ->> 'carry' = 'false'))
    )
    SELECT rollout, call, array_agg(position ORDER BY position) FROM (
        SELECT * FROM of_calls
        UNION ALL
        SELECT rollout, call, position
        FROM (SELECT DISTINCT rollout, call FROM of_calls) AS calls JOIN of_rollouts USING (rollout)
        WHERE NOT spared ? call
        UNION ALL
        SELECT rollout, jsonb_array_elements_text(calls), position FROM ledger_state.logged_losses WHERE run = run_id
    ) AS endings GROUP BY rollout, call
$$;

CREATE FUNCTION ledger_state.logged_redo(run_id integer) RETURNS TABLE(rollout text, at bigint, ended bigint, shards text[])
    LANGUAGE sql STABLE
    AS $$
    WITH steps AS (
        SELECT op, position, lead(op) OVER in_order AS next_op, lead(position) OVER in_order AS next
        FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('prepare', 'commit', 'abort', 'restore', 'finish')
        WINDOW in_order AS (ORDER BY position)
    ), trims AS MATERIALIZED (
        -- What was retired before `cutoffs[n]` leaves at `ends[n]`.
        SELECT array_agg(position ORDER BY position) AS cutoffs,
            array_agg(CASE op WHEN 'prepare' THEN next ELSE position END ORDER BY position) AS ends
        FROM steps WHERE op IN ('restore', 'finish') OR (op = 'prepare' AND next_op = 'commit')
    ), entries AS (
        SELECT rollout, position, coalesce(
            (SELECT ends FROM trims)[width_bucket(position, (SELECT cutoffs FROM trims)) + 1], ledger_state.never()) AS ended
        FROM ledger_state.events
        WHERE ledger_state.has_redo(run_id) AND run = run_id AND code IS NULL AND op = 'retire'
    )
    SELECT e.rollout, e.position, e.ended, r.shards FROM entries AS e
    LEFT JOIN (SELECT position, shards FROM ledger_state.logged_restores WHERE run = run_id AND forward OFFSET 0) AS r
        ON r.position = e.ended
$$;

CREATE FUNCTION ledger_state.lost_at(run_id integer, restored bigint, OUT calls bigint, OUT tokens numeric) RETURNS record
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $$
    SELECT lost.calls + coalesce(left_out.calls, 0)::bigint, lost.tokens + coalesce(left_out.tokens, 0)
    FROM ledger_state.launches AS l
    CROSS JOIN ledger_state.line_to(run_id, l.opened, 0) AS before
    CROSS JOIN ledger_state.line_to(run_id, l.continues, 0) AS after
    CROSS JOIN ledger_state.work_in(run_id,
        (ledger_state.stretches(before) + ledger_state.captured_late(run_id, before, after))
        - (ledger_state.stretches(after) + ledger_state.captured_late(run_id, after, before))) AS lost
    CROSS JOIN LATERAL (
        SELECT sum(calls) AS calls, sum(tokens) AS tokens FROM ledger_state.left_out(run_id)
        WHERE checkpoint = l.checkpoint AND (
            SELECT forward FROM ledger_state.logged_restores
            WHERE run = run_id AND position < l.saved ORDER BY position DESC LIMIT 1
        ) AND NOT EXISTS (
            SELECT FROM ledger_state.logged_restores
            WHERE run = run_id AND position > l.saved AND position < l.opened AND checkpoint = l.checkpoint AND NOT forward)
    ) AS left_out
    WHERE l.run = run_id AND l.opened = restored AND NOT l.forward
$$;

CREATE FUNCTION ledger_state.next_after(point bigint, sorted bigint[]) RETURNS bigint
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (sorted)[(width_bucket(point, sorted) + 1)];

CREATE FUNCTION ledger_state.next_home(home text, shard text, shards text[]) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN COALESCE(shard, CASE WHEN ((home <> ''::text) AND (home <> ALL (shards))) THEN (shards)[1] ELSE home END);

CREATE FUNCTION ledger_state.note_identity() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    INSERT INTO ledger_state.identities VALUES (NEW.id, NEW.name, NEW.uid, NEW.mode = 'imported')
    ON CONFLICT (run) DO NOTHING;
    RETURN NULL;
EXCEPTION WHEN unique_violation THEN
    RAISE EXCEPTION 'run % has lost its row, but not its events. Run `prefix-ledger rebuild`', NEW.name
        USING ERRCODE = 'unique_violation';
END
$$;

CREATE TABLE ledger_state.archives (
    run integer NOT NULL,
    at timestamp with time zone DEFAULT statement_timestamp() NOT NULL,
    role text DEFAULT SESSION_USER NOT NULL,
    host text NOT NULL,
    file text NOT NULL,
    events bigint NOT NULL,
    hash text NOT NULL,
    erasing text
);

CREATE TABLE ledger_state.holds (
    run integer NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    "position" bigint NOT NULL
);

CREATE TABLE ledger_state.undeleted (
    run integer NOT NULL,
    stem text NOT NULL COLLATE pg_catalog."C",
    bitmap bytea NOT NULL
);
ALTER TABLE ONLY ledger_state.undeleted ALTER COLUMN run SET STATISTICS 0;

CREATE FUNCTION ledger_state.obstacle_to_archiving(run_id integer) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN (EXISTS (SELECT FROM ledger_state.archives WHERE (archives.run = obstacle_to_archiving.run_id))) THEN 'it is archived already'::text WHEN (NOT (EXISTS (SELECT FROM ledger_state.runs WHERE ((runs.id = obstacle_to_archiving.run_id) AND runs.finished)))) THEN 'it is not finished'::text WHEN (EXISTS (SELECT FROM ledger_state.holds WHERE (holds.run = obstacle_to_archiving.run_id))) THEN 'it is on hold'::text WHEN (EXISTS (SELECT FROM ledger_state.checkpoints WHERE ((checkpoints.run = obstacle_to_archiving.run_id) AND (checkpoints.ended IS NULL)))) THEN 'it has a checkpoint that is not released'::text WHEN ((EXISTS (SELECT FROM ledger_state.keys WHERE (keys.run = obstacle_to_archiving.run_id))) OR (EXISTS (SELECT FROM ledger_state.undeleted WHERE (undeleted.run = obstacle_to_archiving.run_id)))) THEN 'it is not fully collected'::text ELSE NULL::text END;

CREATE FUNCTION ledger_state.obstacle_to_removal(run_id integer) RETURNS text
    LANGUAGE sql STABLE
    RETURN CASE WHEN (NOT (EXISTS (SELECT FROM ledger_state.runs WHERE ((runs.id = obstacle_to_removal.run_id) AND (runs.mode = 'live'::text))))) THEN NULL::text WHEN (NOT (EXISTS (SELECT FROM ledger_state.runs WHERE ((runs.id = obstacle_to_removal.run_id) AND runs.finished)))) THEN 'it is not finished'::text WHEN (EXISTS (SELECT FROM ledger_state.holds WHERE (holds.run = obstacle_to_removal.run_id))) THEN 'it is on hold'::text WHEN ('finish'::text IS DISTINCT FROM (SELECT events.op FROM ledger_state.events WHERE ((events.run = obstacle_to_removal.run_id) AND (events.code IS NULL) AND (events.op = ANY (ARRAY['finish'::text, 'restore'::text]))) ORDER BY events."position" DESC LIMIT 1)) THEN 'its events say that it is not finished'::text ELSE NULL::text END;

CREATE FUNCTION ledger_state.placed(number bigint) RETURNS bigint
    LANGUAGE sql STABLE
    RETURN CASE WHEN (number >= '2305843009213693952'::bigint) THEN ((number - '2305843009213693952'::bigint) + (current_setting('prefix_ledger.last_position'::text))::bigint) ELSE number END;

CREATE FUNCTION ledger_state.recoveries_in(run_id integer, opened bigint, closed bigint) RETURNS TABLE("position" bigint, at timestamp with time zone, type text, shard text, incarnation bigint, checkpoint bigint, forward boolean, calls_recovered bigint, tokens_recovered numeric, calls_restarted bigint, tokens_restarted numeric, calls_forgotten bigint)
    LANGUAGE sql STABLE SECURITY DEFINER ROWS 5
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $$
    WITH recoveries AS (
        SELECT position, at, op, data ->> 'shard' AS shard, (answer ->> 'incarnation')::bigint AS incarnation,
            (answer ->> 'checkpoint')::bigint AS checkpoint,
            CASE op WHEN 'restore' THEN coalesce((answer ->> 'forward')::boolean, false) END AS forward
        FROM ledger_state.events
        WHERE run = run_id AND op IN ('restore', 'join') AND code IS NULL AND position >= opened AND position < closed
          AND answer ->> 'incarnation' IS DISTINCT FROM '1')
    SELECT r.position, r.at, CASE r.op WHEN 'join' THEN 'rejoin' ELSE r.op END, r.shard, r.incarnation, r.checkpoint,
        r.forward,
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'recovered'), 0),
        coalesce(max(t.tokens) FILTER (WHERE t.outcome = 'recovered'), 0),
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'restarted'), 0),
        coalesce(max(t.tokens) FILTER (WHERE t.outcome = 'restarted'), 0),
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'lost'), 0)
    FROM recoveries AS r
    -- A full join cannot be a nested loop.
    FULL JOIN (
        SELECT * FROM ledger_state.takeovers(run_id, opened, closed) WHERE EXISTS (SELECT FROM recoveries)
    ) AS t ON t.recovery = r.position
    GROUP BY r.position, r.at, r.op, r.shard, r.incarnation, r.checkpoint, r.forward HAVING max(r.position) IS NOT NULL
$$;

CREATE FUNCTION ledger_state.refuse_change() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE EXCEPTION 'the ledger is append-only: % on % is refused', TG_OP, TG_TABLE_NAME
        USING ERRCODE = 'insufficient_privilege';
END
$$;

CREATE FUNCTION ledger_state.refuse_unless_archiving() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    archiving integer := (SELECT run FROM ledger_state.archives WHERE erasing = pg_current_xact_id()::text);
    refused boolean := archiving IS NULL;
BEGIN
    IF TG_WHEN = 'AFTER' AND NOT refused THEN
        refused := EXISTS (SELECT FROM erased WHERE run <> archiving);
    END IF;
    IF refused THEN
        RAISE EXCEPTION 'the ledger is append-only: % on % is refused', TG_OP, TG_TABLE_NAME
            USING ERRCODE = 'insufficient_privilege';
    END IF;
    RETURN NULL;
END
$$;

CREATE FUNCTION ledger_state.refuse_writers_event() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE EXCEPTION 'role % may only send condemn and deleted: % needs prefix_ledger_writer', current_user, NEW.op
        USING ERRCODE = 'insufficient_privilege';
END
$$;

CREATE FUNCTION ledger_state.reused_in(run_id integer, opened bigint, closed bigint, saved bigint, OUT rollouts bigint, OUT tokens numeric, OUT tokens_since_save numeric, OUT generating interval) RETURNS record
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $$
    WITH carried_on AS (
        SELECT rollout, max(position) FILTER (WHERE op <> 'admit') AS advanced FROM ledger_state.events
        WHERE run = run_id AND position > opened AND position < closed AND code IS NULL
          AND op IN ('admit', 'cut', 'seal', 'complete', 'retire')
        GROUP BY rollout HAVING NOT bool_or(op = 'admit')
    ), own AS MATERIALIZED (
        SELECT e.*, c.advanced FROM carried_on AS c
        CROSS JOIN LATERAL (
            SELECT rollout, call, position, op, at, data, cut_tokens, cut_weights FROM ledger_state.events
            WHERE run = run_id AND rollout = c.rollout AND code IS NULL OFFSET 0
        ) AS e
        WHERE e.position < closed
    ), line AS MATERIALIZED (
        SELECT line AS bounds, ledger_state.stretches(line) + ledger_state.captured_late(run_id, line, '{}') AS spans,
            ARRAY(
                SELECT ARRAY[line[n], (
                    SELECT (data ->> 'weight_version')::bigint FROM ledger_state.events
                    WHERE run = run_id AND position = line[n] - 1)]
                FROM generate_series(2, cardinality(line), 2) AS n WHERE line[n] < line[n + 1]
            ) AS rollbacks  -- where each checkpoint that the line went back to was prepared, and its weights
        FROM ledger_state.line_to(run_id, closed, (SELECT min(position) FROM own)) AS line
    ), losses AS (
        -- A checkpoint that was open at an `end_redo` has captured some rollouts before it, and others after.
        SELECT rollout, position, calls FROM ledger_state.logged_losses
        WHERE run = run_id AND position > (SELECT min(position) FROM own) AND position < closed AND (
            position <@ (SELECT ledger_state.stretches(bounds) FROM line)
            OR (position, rollout) IN (SELECT late.* FROM line, ledger_state.late_events(run_id, bounds, '{}') AS late))
    ), on_the_line AS (
        SELECT * FROM own WHERE position <@ (SELECT spans FROM line)
        UNION ALL
        SELECT rollout, jsonb_array_elements_text(calls), position, 'end_redo', NULL, NULL, NULL, NULL, NULL FROM losses
    ), steps AS (
        SELECT *, lag(at) OVER (PARTITION BY rollout, call ORDER BY position) AS began,
            max(position) FILTER (WHERE op IN ('begin', 'end_redo')) OVER of_call AS begun,
            bool_or(op = 'consume' AND position > opened AND position < advanced) OVER of_call AS consumed,
            -- A `begin` shows that the rollout is under way again, also where a rollback undid its completion.
            max(position) FILTER (WHERE op IN ('begin', 'supersede', 'withdraw', 'end_redo')) OVER of_rollout AS reopened,
            max(position) FILTER (WHERE op = 'withdraw' OR (op = 'supersede' AND data ->> 'carry' = 'false'))
                OVER of_rollout AS emptied,
            max(position) FILTER (WHERE op = 'complete') OVER of_rollout AS completed,
            jsonb_agg(jsonb_build_object('at', position, 'calls', data -> 'calls'))
                FILTER (WHERE op = 'complete') OVER of_rollout AS trajectories
        FROM on_the_line
        WINDOW of_call AS (PARTITION BY rollout, call), of_rollout AS (PARTITION BY rollout)
    ), held AS (
        -- A rollback to a checkpoint of older weights than one of its payloads leaves a rollout empty, and not complete.
        SELECT *, completed > reopened AND NOT bool_or(EXISTS (
                SELECT FROM line, generate_subscripts(rollbacks, 1) AS n
                WHERE rollbacks[n][1] > position AND rollbacks[n][2] < coalesce(cut_weights, (data ->> 'weight_version')::bigint)
            )) OVER (PARTITION BY rollout) AS complete
        FROM steps
        WHERE op IN ('cut', 'seal') AND position < opened AND position > greatest(begun, emptied) AND NOT EXISTS (
            SELECT FROM jsonb_array_elements(trajectories) AS t WHERE (t ->> 'at')::bigint > position AND NOT t -> 'calls' ? call)
    ), reused AS (
        SELECT rollout, position, tokens, tstzrange(least(began, at), at) AS during
        FROM held, coalesce(cut_tokens, ledger_state.tokens_added(data)) AS tokens
        WHERE (consumed OR complete) AND tokens > 0
    )
    SELECT count(DISTINCT rollout), coalesce(sum(tokens), 0), coalesce(sum(tokens) FILTER (WHERE position > saved), 0),
        (SELECT coalesce(sum(upper(span) - lower(span)), '0') FROM unnest((SELECT range_agg(during) FROM reused)) AS span)
    FROM reused
$$;

CREATE FUNCTION ledger_state.set_up(needed text, settings text[], vals text[], statements text[], definitions text[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    definition text;
BEGIN
    PERFORM set_config(setting, value, true) FROM unnest(settings, vals) AS wanted (setting, value);
    IF needed IS DISTINCT FROM (SELECT version_num FROM ledger_state.alembic_version) THEN
        RAISE invalid_schema_name USING MESSAGE = 'the ledger''s schema does not have version ' || needed;
    END IF;
    IF statements <> '{}' THEN
        FOR definition IN
            SELECT wanted.definition FROM unnest(statements, definitions) AS wanted (name, definition)
            WHERE wanted.name NOT IN (SELECT name FROM pg_prepared_statements)
        LOOP
            EXECUTE definition;
        END LOOP;
    END IF;
END
$$;

CREATE FUNCTION ledger_state.stretches(line bigint[]) RETURNS int8multirange
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (SELECT COALESCE(range_agg(int8range((stretches.line)[n.n], (stretches.line)[(n.n + 1)])), '{}'::int8multirange) AS "coalesce" FROM generate_series(1, cardinality(stretches.line), 2) n(n));

CREATE FUNCTION ledger_state.take_lock(lock_id integer) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    BEGIN
        PERFORM pg_advisory_xact_lock(1886153831, lock_id);
    EXCEPTION WHEN lock_not_available THEN
        PERFORM ledger_state.end_stalled_writers(ARRAY[lock_id])
            OR ledger_state.end_stalled_writers_of_any_role(ARRAY[lock_id]);
        RETURN false;
    END;
    -- A lost commit could bring back a key that is already deleted. A stronger setting than `on` is left as it is.
    IF current_setting('synchronous_commit') IN ('off', 'local') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN true;
END
$$;

CREATE FUNCTION ledger_state.takeovers(run_id integer, opened bigint, closed bigint) RETURNS TABLE(recovery bigint, outcome text, calls bigint, tokens numeric)
    LANGUAGE sql STABLE
    SET enable_nestloop TO 'off'
    AS $$
    WITH own AS (
        SELECT position, rollout, call, op, answer, coalesce(cut_attempt::text, data ->> 'attempt') AS attempt
        FROM ledger_state.events
        WHERE run = run_id AND position > opened AND position < closed AND code IS NULL AND NOT ledger_state.is_result(call)
          AND op IN ('begin', 'consume', 'cut', 'seal', 'supersede', 'complete', 'retire', 'withdraw')
        UNION ALL
        SELECT position, rollout, NULL, 'end_redo', NULL, NULL FROM ledger_state.logged_losses
        WHERE run = run_id AND position > opened AND position < closed
    ), steps AS (
        SELECT position, rollout, op, answer, lag(position) OVER of_call AS previous,
            CASE WHEN lead(attempt) OVER of_call = attempt THEN lead(op) OVER of_call END AS next,
            lag(attempt) OVER of_call IS DISTINCT FROM attempt AS first_of_attempt,
            min(position) FILTER (WHERE call IS NULL) OVER (PARTITION BY rollout ORDER BY position DESC) AS attempt_over
        FROM (
            -- A name that is admitted again counts its attempts from 1, so its lives must be kept apart.
            SELECT *, count(*) FILTER (WHERE op = 'withdraw') OVER (PARTITION BY rollout ORDER BY position DESC) AS life
            FROM own
        ) AS e
        WINDOW of_call AS (PARTITION BY rollout, life, call ORDER BY position)
    ), outcomes AS (
        SELECT position, rollout, coalesce(previous, 0) AS since, position AS until,
            CASE WHEN op = 'begin' OR next = 'begin' THEN 'restarted' ELSE 'recovered' END AS outcome,
            coalesce(answer ->> 'tokens', answer ->> 'declined_tokens')::bigint AS tokens
        FROM steps
        WHERE op = 'consume' OR (op = 'begin' AND first_of_attempt AND answer ->> 'declined_tokens' IS NOT NULL)
        UNION ALL
        SELECT position, rollout, position, coalesce(attempt_over, closed), 'lost', 0
        FROM steps WHERE op = 'begin' AND next IS NULL
    ), rejoins AS (
        SELECT data ->> 'shard' AS shard, array_agg(position ORDER BY position) AS at FROM ledger_state.events
        WHERE run = run_id AND op = 'join' AND code IS NULL AND position > opened AND position < closed
          AND answer ->> 'incarnation' <> '1'
        GROUP BY 1
    ), homes AS (
        SELECT rollout, since, until, rejoins.at
        FROM ledger_state.homes(run_id, ARRAY(SELECT DISTINCT rollout FROM outcomes), closed) JOIN rejoins USING (shard)
    ), blamed AS (
        -- An empty call is lost to the first rejoin after it. A takeover counts for the last one before it.
        SELECT o.outcome, o.tokens, coalesce(
            CASE WHEN o.outcome = 'lost' THEN min(hit.first) ELSE max(hit.last) END,
            CASE WHEN o.since = 0 THEN opened END) AS recovery
        FROM outcomes AS o
        LEFT JOIN homes AS home ON home.rollout = o.rollout AND (o.outcome <> 'lost' OR home.since < o.position)
        LEFT JOIN LATERAL (
            SELECT home.at[low + 1] AS first, home.at[high] AS last
            FROM width_bucket(greatest(o.since, home.since), home.at) AS low,
                width_bucket(least(o.until, home.until), home.at) AS high
            WHERE low < high OFFSET 0
        ) AS hit ON true
        GROUP BY o.position, o.outcome, o.tokens, o.since
    )
    SELECT recovery, outcome, count(*), sum(tokens) FROM blamed WHERE recovery IS NOT NULL GROUP BY recovery, outcome
$$;

CREATE FUNCTION ledger_state.tokens_added(data json) RETURNS bigint
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (((data ->> 'tokens'::text))::bigint - COALESCE(((data ->> 'prefix_tokens'::text))::bigint, (0)::bigint));

CREATE FUNCTION ledger_state.tokens_since_save(run_id integer, opened bigint, saved bigint) RETURNS numeric
    LANGUAGE sql STABLE SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET jit TO 'off'
    AS $_$
    SELECT tokens FROM ledger_state.line_to(run_id, opened, saved) AS before,
        ledger_state.work_in(run_id, int8multirange(int8range(saved, opened)) * (
            ledger_state.stretches(before)
            + ledger_state.captured_late(run_id, before, '{}')
            + ledger_state.captured_late(run_id, ledger_state.line_to(run_id, (
                SELECT continues FROM ledger_state.launches AS l WHERE run = run_id AND l.opened = $2), saved), before)))
$_$;

CREATE FUNCTION ledger_state.undo_start(run_id integer) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    UPDATE ledger_state.runs SET mode = 'removing'
    WHERE id = run_id AND mode = 'live' AND store IS NOT NULL
      AND has_table_privilege(session_user, 'ledger_state.runs', 'INSERT')
      AND NOT EXISTS (SELECT FROM ledger_state.marked_stores WHERE run = run_id)
      AND NOT EXISTS (SELECT FROM ledger_state.events WHERE run = run_id AND position > 1);
    IF FOUND THEN
        PERFORM ledger_state.erase_run(run_id);
    END IF;
END
$$;

CREATE FUNCTION ledger_state.unsound_checkpoints(run_id integer) RETURNS SETOF ledger_state.violation
    LANGUAGE sql STABLE
    AS $$
    WITH steps AS (
        SELECT op, position, data, answer,
            max(position) FILTER (WHERE op IN ('start', 'restore', 'reshard')) OVER (ORDER BY position) AS shards_set
        FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('start', 'restore', 'reshard', 'prepare', 'commit')
    ), commits AS (
        SELECT position, (data ->> 'checkpoint')::bigint AS checkpoint FROM steps WHERE op = 'commit'
    ), awaited AS (
        SELECT (p.answer ->> 'checkpoint')::bigint AS checkpoint,
            json_array_elements_text(coalesce(s.data -> 'shards', s.answer -> 'shards')) AS shard
        FROM steps AS p JOIN steps AS s ON s.position = p.shards_set WHERE p.op = 'prepare'
    )
    SELECT 'commit_without_fragment', c.position, NULL, c.checkpoint, format('shard %s had not contributed', a.shard)
    FROM commits AS c JOIN awaited AS a USING (checkpoint)
    LEFT JOIN (SELECT checkpoint, shard, position FROM ledger_state.logged_fragments WHERE run = run_id OFFSET 0) AS f
        ON f.checkpoint = c.checkpoint AND f.shard = a.shard AND f.position < c.position
    WHERE f.position IS NULL
    UNION ALL
    SELECT 'checkpoint_unavailable', c.position, NULL, c.checkpoint, 'it was committed when it was not open'
    FROM commits AS c LEFT JOIN ledger_state.logged_checkpoints(run_id) AS k USING (checkpoint)
    WHERE k.closed IS DISTINCT FROM c.position
    UNION ALL
    SELECT 'checkpoint_unavailable', r.position, NULL, r.checkpoint, 'it was restored when it was not committed'
    FROM ledger_state.logged_restores AS r LEFT JOIN ledger_state.logged_checkpoints(run_id) AS k USING (checkpoint)
    WHERE r.run = run_id AND r.checkpoint IS NOT NULL AND (k.closed < r.position AND r.position < k.ended) IS NOT TRUE
$$;

CREATE FUNCTION ledger_state.violations_in(run_id integer) RETURNS SETOF ledger_state.violation
    LANGUAGE sql STABLE SECURITY DEFINER ROWS 1
    SET search_path TO 'pg_catalog', 'pg_temp'
    SET enable_nestloop TO 'off'
    SET jit TO 'off'
    AS $$
    SELECT * FROM ledger_state.condemned_too_early(run_id)
    UNION ALL SELECT * FROM ledger_state.keys_out_of_order(run_id)
    UNION ALL SELECT * FROM ledger_state.unsound_checkpoints(run_id)
    UNION ALL SELECT * FROM ledger_state.gaps(run_id)
$$;

CREATE FUNCTION ledger_state.work_in(run_id integer, spans int8multirange, OUT calls bigint, OUT tokens numeric) RETURNS record
    LANGUAGE sql STABLE
    AS $$
    SELECT count(DISTINCT (e.rollout, e.call)), coalesce(sum(e.tokens), 0) FROM unnest(spans) AS span
    CROSS JOIN LATERAL (
        SELECT rollout, call, coalesce(cut_tokens, ledger_state.tokens_added(data)) AS tokens FROM ledger_state.events
        WHERE run = run_id AND position >= lower(span) AND position < upper(span)
          AND op IN ('begin', 'cut', 'seal') AND code IS NULL AND NOT ledger_state.is_result(call) OFFSET 0
    ) AS e
$$;

CREATE AGGREGATE ledger_state.home_after(shard text, shards text[]) (
    SFUNC = ledger_state.next_home,
    STYPE = text
);

CREATE TABLE ledger_state.identities (
    run integer NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    uid uuid NOT NULL,
    imported boolean NOT NULL
);

CREATE VIEW ledger.archives AS
 SELECT i.name AS run,
    a.file,
    a.events,
    a.hash,
    a.at,
    a.role,
    a.host
   FROM (ledger_state.archives a
     JOIN ledger_state.identities i USING (run));

COMMENT ON VIEW ledger.archives IS 'Each run whose events have left the database, and where they went.';

COMMENT ON COLUMN ledger.archives.run IS 'The run''s name, which stays taken until the run is removed.';

COMMENT ON COLUMN ledger.archives.file IS 'The absolute path that the export was written to, on `host`.';

COMMENT ON COLUMN ledger.archives.events IS 'How many events the file holds.';

COMMENT ON COLUMN ledger.archives.hash IS 'The running hash on the file''s last line, which covers every line.';

COMMENT ON COLUMN ledger.archives.at IS 'When the events were removed.';

COMMENT ON COLUMN ledger.archives.role IS 'The database role that archived the run.';

COMMENT ON COLUMN ledger.archives.host IS 'The machine that wrote the file.';

CREATE TABLE ledger_state.claims (
    run integer NOT NULL,
    rollout text NOT NULL COLLATE pg_catalog."C",
    call text NOT NULL COLLATE pg_catalog."C",
    admission text NOT NULL,
    prompt_tokens bigint NOT NULL,
    max_tokens bigint NOT NULL,
    holder bigint NOT NULL,
    consumed bigint,
    unsealed boolean NOT NULL
);
ALTER TABLE ONLY ledger_state.claims ALTER COLUMN run SET STATISTICS 0;

CREATE TABLE ledger_state.rollouts (
    run integer NOT NULL,
    rollout text NOT NULL COLLATE pg_catalog."C",
    shard text NOT NULL COLLATE pg_catalog."C",
    attempt bigint NOT NULL,
    admitted bigint NOT NULL,
    completed bigint,
    redo_position bigint,
    redo_outcome text,
    redo_batch bigint
);
ALTER TABLE ONLY ledger_state.rollouts ALTER COLUMN run SET STATISTICS 0;

CREATE VIEW ledger.calls AS
 SELECT r.name AS run,
    o.rollout,
    c.call,
        CASE
            WHEN c.sealed THEN 'sealed'::text
            WHEN c.held THEN 'running'::text
            ELSE 'offered'::text
        END AS state,
    c.tokens
   FROM ((ledger_state.rollouts o
     JOIN ledger_state.runs r ON ((r.id = o.run)))
     CROSS JOIN LATERAL ( SELECT traces.call,
            bool_or(traces.sealed) AS sealed,
            bool_or(traces.held) AS held,
            max(traces.tokens) AS tokens
           FROM ( SELECT keys.call,
                    (keys.kind = 'terminal'::text) AS sealed,
                    false AS held,
                    keys.tokens
                   FROM ledger_state.keys
                  WHERE ((keys.run = o.run) AND (keys.rollout = o.rollout) AND (keys.died IS NULL))
                UNION ALL
                 SELECT claims.call,
                    false,
                    true,
                    0
                   FROM ledger_state.claims
                  WHERE ((claims.run = o.run) AND (claims.rollout = o.rollout) AND (claims.holder = o.attempt))) traces
          GROUP BY traces.call) c);

COMMENT ON VIEW ledger.calls IS 'The calls of live rollouts.';

COMMENT ON COLUMN ledger.calls.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.calls.rollout IS 'The rollout''s name.';

COMMENT ON COLUMN ledger.calls.call IS 'The call''s name within its rollout.';

COMMENT ON COLUMN ledger.calls.state IS 'running, offered (an earlier attempt left it, and nobody has taken it over) or sealed.';

COMMENT ON COLUMN ledger.calls.tokens IS 'Generated tokens that are durable.';

CREATE TABLE ledger_state.fragments (
    run integer NOT NULL,
    checkpoint bigint NOT NULL,
    shard text NOT NULL COLLATE pg_catalog."C",
    "position" bigint,
    digest text,
    state_key text COLLATE pg_catalog."C",
    state_digest text
);
ALTER TABLE ONLY ledger_state.fragments ALTER COLUMN run SET STATISTICS 0;

CREATE VIEW ledger.checkpoints AS
 SELECT r.name AS run,
    c.checkpoint,
    c.label,
    c.weight_version,
    c.parent,
    c.pinned,
    c.state,
    c.launch,
    (NOT (c.checkpoint IS DISTINCT FROM r.head)) AS head,
    (c.meta)::jsonb AS meta,
    (c.ended IS NULL) AS retained,
    ( SELECT count(*) AS count
           FROM ledger_state.fragments
          WHERE ((fragments.run = c.run) AND (fragments.checkpoint = c.checkpoint))) AS shards,
    ( SELECT count(*) AS count
           FROM ledger_state.fragments
          WHERE ((fragments.run = c.run) AND (fragments.checkpoint = c.checkpoint) AND (fragments."position" IS NULL))) AS missing_fragments,
    ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = c.run) AND (events."position" = c.prepared))) AS prepared_at,
    ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = c.run) AND (events."position" = c.committed))) AS committed_at,
    ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = c.run) AND (events."position" = c.ended))) AS ended_at
   FROM (ledger_state.checkpoints c
     JOIN ledger_state.runs r ON ((r.id = c.run)));

COMMENT ON VIEW ledger.checkpoints IS 'Every checkpoint.';

COMMENT ON COLUMN ledger.checkpoints.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.checkpoints.checkpoint IS 'The checkpoint''s number, from 1.';

COMMENT ON COLUMN ledger.checkpoints.label IS 'The trainer''s name for it. Labels may repeat.';

COMMENT ON COLUMN ledger.checkpoints.weight_version IS 'The version of the policy that goes with it.';

COMMENT ON COLUMN ledger.checkpoints.parent IS 'The head when it was prepared.';

COMMENT ON COLUMN ledger.checkpoints.pinned IS 'Whether it is exempt from the run''s keep.';

COMMENT ON COLUMN ledger.checkpoints.state IS 'open, committed, aborted or released.';

COMMENT ON COLUMN ledger.checkpoints.launch IS 'The launch that prepared it.';

COMMENT ON COLUMN ledger.checkpoints.head IS 'Whether a plain restore would choose it.';

COMMENT ON COLUMN ledger.checkpoints.meta IS 'What the trainer gave with prepare.';

COMMENT ON COLUMN ledger.checkpoints.retained IS 'Whether it is open or committed, and so protects keys.';

COMMENT ON COLUMN ledger.checkpoints.shards IS 'How many shards it has.';

COMMENT ON COLUMN ledger.checkpoints.missing_fragments IS 'How many of them have not contributed.';

COMMENT ON COLUMN ledger.checkpoints.prepared_at IS 'When it was opened.';

COMMENT ON COLUMN ledger.checkpoints.committed_at IS 'When it was committed, if it was.';

COMMENT ON COLUMN ledger.checkpoints.ended_at IS 'When it was aborted or released, if it was.';

CREATE TABLE ledger_state.collectors (
    run integer NOT NULL,
    host text NOT NULL COLLATE pg_catalog."C",
    pid integer NOT NULL,
    passed timestamp with time zone NOT NULL,
    error text,
    terminal_missing bigint NOT NULL
);

CREATE VIEW ledger.collectors AS
 SELECT r.name AS run,
    c.host,
    c.pid,
    c.passed AS last_pass,
    (statement_timestamp() - c.passed) AS age,
    c.error,
    c.terminal_missing
   FROM (ledger_state.collectors c
     JOIN ledger_state.runs r ON ((r.id = c.run)));

COMMENT ON VIEW ledger.collectors IS 'The latest pass over each run from each host. A run with no row has never met a collector. Dry runs leave none.';

COMMENT ON COLUMN ledger.collectors.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.collectors.host IS 'The machine that the collector ran on.';

COMMENT ON COLUMN ledger.collectors.pid IS 'Its process id there.';

COMMENT ON COLUMN ledger.collectors.last_pass IS 'When the pass ended, well or not, by the database''s clock.';

COMMENT ON COLUMN ledger.collectors.age IS 'The time since then.';

COMMENT ON COLUMN ledger.collectors.error IS 'Each problem that the pass met, as "cause: message"; NULL if none.';

COMMENT ON COLUMN ledger.collectors.terminal_missing IS 'Chunks that the pass kept because the store lacks the terminal row that replaced them.';

CREATE TABLE ledger_state.writers (
    id bigint NOT NULL,
    role text DEFAULT SESSION_USER NOT NULL,
    host text NOT NULL,
    pid integer NOT NULL
);

CREATE VIEW ledger_state.signed_events AS
 SELECT e.run,
    e.version,
    e."position",
    e.at,
    e.writer,
    e.launch,
    e.op,
    e.code,
    e.rollout,
    e.call,
    e.id,
    e.data,
    e.answer,
    w.role,
    w.host,
    w.pid
   FROM (ledger_state.events e
     LEFT JOIN ledger_state.writers w ON ((w.id = e.writer)));

CREATE VIEW ledger.deletions AS
 SELECT t.name AS run,
    t.key,
    t.kind,
    t.bytes,
    t.rollout,
    t.call,
        CASE
            WHEN (t.deleted IS NULL) THEN 'condemned'::text
            ELSE 'deleted'::text
        END AS state,
    t.ground,
    t.given AS ground_position,
    ( SELECT events.op
           FROM ledger_state.events
          WHERE ((events.run = t.run) AND (events."position" = t.given))) AS ground_event,
    ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = t.run) AND (events."position" = t.given))) AS ground_at,
    t.condemned AS condemned_position,
    ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = t.run) AND (events."position" = t.condemned))) AS condemned_at,
    t.deleted AS deleted_position,
    ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = t.run) AND (events."position" = t.deleted))) AS deleted_at,
    ( SELECT signed_events.role
           FROM ledger_state.signed_events
          WHERE ((signed_events.run = t.run) AND (signed_events."position" = t.latest))) AS role,
    ( SELECT signed_events.host
           FROM ledger_state.signed_events
          WHERE ((signed_events.run = t.run) AND (signed_events."position" = t.latest))) AS host,
    ( SELECT signed_events.pid
           FROM ledger_state.signed_events
          WHERE ((signed_events.run = t.run) AND (signed_events."position" = t.latest))) AS pid
   FROM ( SELECT gone.run,
            gone.key,
            gone.kind,
            gone.ground,
            gone.condemned,
            gone.rollout,
            gone.call,
            gone.checkpoint,
            gone.bytes,
            gone.recorded,
            gone.died,
            gone.deleted,
            gone.grouped,
            gone.name,
            COALESCE(gone.deleted, gone.condemned) AS latest,
                CASE gone.kind
                    WHEN 'orphan'::text THEN gone.condemned
                    WHEN 'state'::text THEN ( SELECT checkpoints.ended
                       FROM ledger_state.checkpoints
                      WHERE ((checkpoints.run = gone.run) AND (checkpoints.checkpoint = gone.checkpoint)))
                    ELSE gone.died
                END AS given
           FROM ledger_state.condemned_keys gone) t;

COMMENT ON VIEW ledger.deletions IS 'Each condemned or deleted key, with its ground, the event that gave it, and who deleted it.';

COMMENT ON COLUMN ledger.deletions.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.deletions.key IS 'The payload''s key in the run''s store.';

COMMENT ON COLUMN ledger.deletions.kind IS 'chunk, terminal (a call''s complete output), state (a shard''s) or orphan (stored, but never recorded).';

COMMENT ON COLUMN ledger.deletions.bytes IS 'The payload''s size, if its writer gave it.';

COMMENT ON COLUMN ledger.deletions.rollout IS 'The rollout''s name, if one is concerned.';

COMMENT ON COLUMN ledger.deletions.call IS 'The call''s name within its rollout, if one is concerned.';

COMMENT ON COLUMN ledger.deletions.state IS 'condemned or deleted.';

COMMENT ON COLUMN ledger.deletions.ground IS 'Why no call needed it: sealed, restarted, superseded, forgotten, retired, withdrawn, redo_ended, abandoned, finished, checkpoint_gone or orphan.';

COMMENT ON COLUMN ledger.deletions.ground_position IS 'The event that gave the ground.';

COMMENT ON COLUMN ledger.deletions.ground_event IS 'That event''s type.';

COMMENT ON COLUMN ledger.deletions.ground_at IS 'That event''s time.';

COMMENT ON COLUMN ledger.deletions.condemned_position IS 'The event that authorised deleting it.';

COMMENT ON COLUMN ledger.deletions.condemned_at IS 'That event''s time.';

COMMENT ON COLUMN ledger.deletions.deleted_position IS 'The event that recorded it as gone from the store.';

COMMENT ON COLUMN ledger.deletions.deleted_at IS 'That event''s time.';

COMMENT ON COLUMN ledger.deletions.role IS 'The database role that deleted it, or until then the one that condemned it.';

COMMENT ON COLUMN ledger.deletions.host IS 'The machine that did so.';

COMMENT ON COLUMN ledger.deletions.pid IS 'The process that did so.';

CREATE VIEW ledger.drift AS
 SELECT r.name AS run,
    e.launch,
    e."position",
    e.at,
    (GREATEST('-100000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000'::numeric, LEAST((((e.data -> 'evidence'::text) ->> 'drift'::text))::numeric, '100000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000'::numeric)))::double precision AS drift,
    (e.op = 'end_redo'::text) AS ended_redo,
    (e.data ->> 'reason'::text) AS reason,
    ((e.data ->> 'weight_version'::text))::bigint AS weight_version
   FROM (ledger_state.events e
     JOIN ledger_state.runs r ON ((r.id = e.run)))
  WHERE ((e.code IS NULL) AND (e.op = ANY (ARRAY['retire'::text, 'end_redo'::text])) AND (json_typeof(((e.data -> 'evidence'::text) -> 'drift'::text)) = 'number'::text));

COMMENT ON VIEW ledger.drift IS 'How far the weights that a redo rebuilt were from the first ones, at each retire or end_redo that recorded it.';

COMMENT ON COLUMN ledger.drift.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.drift.launch IS 'The launch that measured it.';

COMMENT ON COLUMN ledger.drift."position" IS 'The event that recorded it.';

COMMENT ON COLUMN ledger.drift.at IS 'That event''s time.';

COMMENT ON COLUMN ledger.drift.drift IS 'The distance between the two, as a share of how far the weights had moved since they were loaded. 0 is the same.';

COMMENT ON COLUMN ledger.drift.ended_redo IS 'Whether the event is an end_redo.';

COMMENT ON COLUMN ledger.drift.reason IS 'Why the redo ended, in the job''s words. Null for a retire.';

COMMENT ON COLUMN ledger.drift.weight_version IS 'The newest weights that the job had rebuilt by then. Null for a retire.';

CREATE VIEW ledger_state.whole_events AS
 SELECT e.run,
    e.version,
    e."position",
    e.at,
    e.writer,
    e.launch,
    e.op,
    e.code,
    e.rollout,
    e.call,
        CASE
            WHEN (e.cut_nth IS NULL) THEN e.id
            ELSE ( SELECT ("left"(f.first_id, '-8'::integer) || lpad(to_hex((((('x'::text || "right"(f.first_id, 8)))::bit(32))::bigint + e.cut_nth)), 8, '0'::text))
               FROM ledger_state.flushes f
              WHERE ((f.run = e.run) AND (f."position" = (e."position" - e.cut_nth))))
        END AS id,
    COALESCE(e.data, ( SELECT (concat('{"launch":', e.launch, (',"incarnation":'::text || f.incarnation), ',"attempt":', e.cut_attempt, ',"key":"', f.pack, '#', (f.first_member + e.cut_nth), '","digest":"', encode(e.cut_digest, 'hex'::text), '","weight_version":', e.cut_weights, (',"bytes":'::text || e.cut_bytes), ',"offset":', e.cut_offset, ',"tokens":', e.cut_tokens, '}'))::json AS concat
           FROM ledger_state.flushes f
          WHERE ((f.run = e.run) AND (f."position" = (e."position" - e.cut_nth))))) AS data,
    COALESCE(e.answer, ((('{"ok":true,"tokens":'::text || ((e.cut_offset)::bigint + e.cut_tokens)) || '}'::text))::json) AS answer
   FROM ledger_state.events e;

CREATE VIEW ledger.events AS
 SELECT r.name AS run,
    e."position",
        CASE
            WHEN (e.code IS NULL) THEN e.op
            ELSE 'refused'::text
        END AS type,
    e.launch,
    e.rollout,
    e.call,
    e.at,
    ((e.data)::jsonb || jsonb_strip_nulls(jsonb_build_object('op', e.op, 'code', e.code, 'rollout', e.rollout, 'call', e.call))) AS data,
    (e.answer)::jsonb AS answer,
    e.op,
    e.code,
    e.id,
    e.version,
    w.role,
    w.host,
    w.pid
   FROM ((ledger_state.whole_events e
     JOIN ledger_state.runs r ON ((r.id = e.run)))
     LEFT JOIN ledger_state.writers w ON ((w.id = e.writer)));

COMMENT ON VIEW ledger.events IS 'The log: one row for each accepted or refused command. It is never changed.';

COMMENT ON COLUMN ledger.events.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.events."position" IS 'The event''s place in the run''s log: 1, 2, 3, … in commit order.';

COMMENT ON COLUMN ledger.events.type IS 'The command''s op, or refused.';

COMMENT ON COLUMN ledger.events.launch IS 'The launch that the command named, else the run''s after it.';

COMMENT ON COLUMN ledger.events.rollout IS 'The rollout''s name, if one is concerned.';

COMMENT ON COLUMN ledger.events.call IS 'The call''s name within its rollout, if one is concerned.';

COMMENT ON COLUMN ledger.events.at IS 'When the event was written, by the database''s clock.';

COMMENT ON COLUMN ledger.events.data IS 'The command''s fields, with its op and a refusal''s code.';

COMMENT ON COLUMN ledger.events.answer IS 'What the ledger answered.';

COMMENT ON COLUMN ledger.events.op IS 'The command that was sent.';

COMMENT ON COLUMN ledger.events.code IS 'Why the command was refused. Null if it was accepted.';

COMMENT ON COLUMN ledger.events.id IS 'The sender''s id for retries, if it gave one.';

COMMENT ON COLUMN ledger.events.version IS 'The version of the event''s format.';

COMMENT ON COLUMN ledger.events.role IS 'The database role that wrote the event.';

COMMENT ON COLUMN ledger.events.host IS 'The machine that wrote the event, as it names itself.';

COMMENT ON COLUMN ledger.events.pid IS 'The process that wrote the event.';

CREATE VIEW ledger.fragments AS
 SELECT r.name AS run,
    f.checkpoint,
    c.state AS checkpoint_state,
    f.shard,
    (f."position" IS NULL) AS missing,
    f."position",
    sent.at,
    (COALESCE(sent.at, ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = c.run) AND (events."position" = c.ended))), now()) - ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = c.run) AND (events."position" = c.prepared)))) AS waited,
    json_array_length((sent.data -> 'calls'::text)) AS calls,
    f.state_key,
    f.digest,
    NULLIF(((sent.answer -> 'report'::text))::jsonb, 'null'::jsonb) AS report
   FROM (((ledger_state.fragments f
     JOIN ledger_state.checkpoints c USING (run, checkpoint))
     JOIN ledger_state.runs r ON ((r.id = f.run)))
     LEFT JOIN LATERAL ( SELECT events.at,
            events.data,
            events.answer
           FROM ledger_state.events
          WHERE ((events.run = f.run) AND (events."position" = f."position"))
         LIMIT 1) sent ON (true));

COMMENT ON VIEW ledger.fragments IS 'One row for each shard of each checkpoint, whether it has contributed or not.';

COMMENT ON COLUMN ledger.fragments.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.fragments.checkpoint IS 'The checkpoint''s number, from 1.';

COMMENT ON COLUMN ledger.fragments.checkpoint_state IS 'open, committed, aborted or released.';

COMMENT ON COLUMN ledger.fragments.shard IS 'The shard''s name.';

COMMENT ON COLUMN ledger.fragments.missing IS 'Whether the shard has yet to contribute, or never did.';

COMMENT ON COLUMN ledger.fragments."position" IS 'The fragment''s event. Null while it is missing.';

COMMENT ON COLUMN ledger.fragments.at IS 'When the fragment came.';

COMMENT ON COLUMN ledger.fragments.waited IS 'From prepare to the fragment, or without one to the checkpoint''s end, or to now.';

COMMENT ON COLUMN ledger.fragments.calls IS 'How many running calls it listed.';

COMMENT ON COLUMN ledger.fragments.state_key IS 'The key of the shard''s own saved state, if any.';

COMMENT ON COLUMN ledger.fragments.digest IS 'The fragment''s digest.';

COMMENT ON COLUMN ledger.fragments.report IS 'The shard''s own figures: cut (calls cut for it), fell_back (calls whose cut failed), hold_seconds.';

CREATE VIEW ledger.holders AS
 SELECT r.name AS run,
    k.key,
    k.kind,
    k.bytes,
    k.rollout,
    k.call,
        CASE
            WHEN (k.died IS NULL) THEN 'call'::text
            ELSE 'redo_log'::text
        END AS holder,
    NULL::bigint AS checkpoint
   FROM (ledger_state.judged_keys k
     JOIN ledger_state.runs r ON ((r.id = k.run)))
  WHERE ((k.died IS NULL) OR k.in_redo_log)
UNION ALL
 SELECT r.name AS run,
    k.key,
    k.kind,
    k.bytes,
    k.rollout,
    k.call,
    'checkpoint'::text AS holder,
    holding.checkpoint
   FROM ((ledger_state.judged_keys k
     JOIN ledger_state.runs r ON ((r.id = k.run)))
     CROSS JOIN LATERAL ( SELECT unnest(k.checkpoints) AS checkpoint) holding);

COMMENT ON VIEW ledger.holders IS 'Each protected key, once for the live call or the redo log, and once for each checkpoint that protects it.';

COMMENT ON COLUMN ledger.holders.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.holders.key IS 'The payload''s key in the run''s store.';

COMMENT ON COLUMN ledger.holders.kind IS 'chunk, terminal (a call''s complete output), state (a shard''s) or orphan (stored, but never recorded).';

COMMENT ON COLUMN ledger.holders.bytes IS 'The payload''s size, if its writer gave it.';

COMMENT ON COLUMN ledger.holders.rollout IS 'The rollout''s name, if one is concerned.';

COMMENT ON COLUMN ledger.holders.call IS 'The call''s name within its rollout, if one is concerned.';

COMMENT ON COLUMN ledger.holders.holder IS 'call, redo_log or checkpoint.';

COMMENT ON COLUMN ledger.holders.checkpoint IS 'The checkpoint that holds it. Null for any other holder.';

CREATE VIEW ledger.holds AS
 SELECT r.name AS run,
    h.name,
    (e.data ->> 'reason'::text) AS reason,
    h."position",
    e.at,
    e.role,
    e.host,
    e.pid
   FROM ((ledger_state.holds h
     JOIN ledger_state.runs r ON ((r.id = h.run)))
     LEFT JOIN LATERAL ( SELECT signed_events.at,
            signed_events.data,
            signed_events.role,
            signed_events.host,
            signed_events.pid
           FROM ledger_state.signed_events
          WHERE ((signed_events.run = h.run) AND (signed_events."position" = h."position"))
         LIMIT 1) e ON (true));

COMMENT ON VIEW ledger.holds IS 'Holds in force. While a run has any, nothing more of it is condemned.';

COMMENT ON COLUMN ledger.holds.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.holds.name IS 'The hold''s name.';

COMMENT ON COLUMN ledger.holds.reason IS 'Why it was set, if that was said.';

COMMENT ON COLUMN ledger.holds."position" IS 'The event''s place in the run''s log: 1, 2, 3, … in commit order.';

COMMENT ON COLUMN ledger.holds.at IS 'When the event was written, by the database''s clock.';

COMMENT ON COLUMN ledger.holds.role IS 'The database role that wrote the event.';

COMMENT ON COLUMN ledger.holds.host IS 'The machine that wrote the event, as it names itself.';

COMMENT ON COLUMN ledger.holds.pid IS 'The process that wrote the event.';

CREATE VIEW ledger_state.logged_restores AS
 SELECT events.run,
    events."position",
    ((events.answer ->> 'checkpoint'::text))::bigint AS checkpoint,
    COALESCE(((events.answer ->> 'forward'::text))::boolean, false) AS forward,
    ARRAY( SELECT shard.value AS shard
           FROM json_array_elements_text((events.answer -> 'shards'::text)) shard(value)
          ORDER BY (shard.value COLLATE "C")) AS shards
   FROM ledger_state.events
  WHERE ((events.code IS NULL) AND (events.op = 'restore'::text));

CREATE VIEW ledger_state.launches AS
 SELECT r.run,
    r."position" AS opened,
    r.forward,
    r.checkpoint,
    COALESCE(c.prepared, (0)::bigint) AS saved,
        CASE
            WHEN r.forward THEN r."position"
            ELSE COALESCE((c.prepared + 1), (0)::bigint)
        END AS continues
   FROM (ledger_state.logged_restores r
     LEFT JOIN LATERAL ( SELECT checkpoints.prepared
           FROM ledger_state.checkpoints
          WHERE ((checkpoints.run = r.run) AND (checkpoints.checkpoint = r.checkpoint))
         LIMIT 1) c ON (true));

CREATE VIEW ledger.last_restore AS
 SELECT r.name AS run,
    r.launch,
    l.opened AS "position",
    l.forward,
    l.checkpoint,
    reused.rollouts AS rollouts_reused,
    reused.tokens AS tokens_reused,
        CASE
            WHEN ((l.opened - l.saved) <= events.bound) THEN ((reused.tokens_since_save / NULLIF(ledger_state.tokens_since_save(r.id, l.opened, l.saved), (0)::numeric)))::double precision
            ELSE NULL::double precision
        END AS share_reused,
    reused.generating AS time_saved,
    (EXISTS ( SELECT
           FROM ledger_state.events events_1
          WHERE ((events_1.run = r.id) AND (events_1."position" = (l.opened + events.bound))))) AS partial
   FROM (((ledger_state.runs r
     CROSS JOIN ( VALUES (100000)) events(bound))
     CROSS JOIN LATERAL ( SELECT launches.run,
            launches.opened,
            launches.forward,
            launches.checkpoint,
            launches.saved,
            launches.continues
           FROM ledger_state.launches
          WHERE ((launches.run = r.id) AND (launches.opened = r.lineage[cardinality(r.lineage)]))
         LIMIT 1) l)
     CROSS JOIN LATERAL ledger_state.reused_in(r.id, l.opened, (l.opened + events.bound), l.saved) reused(rollouts, tokens, tokens_since_save, generating));

COMMENT ON VIEW ledger.last_restore IS 'What the current launch of each restored run has reused, as in recoveries, from its first 100,000 events.';

COMMENT ON COLUMN ledger.last_restore.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.last_restore.launch IS 'Its current launch.';

COMMENT ON COLUMN ledger.last_restore."position" IS 'The restore that opened it.';

COMMENT ON COLUMN ledger.last_restore.forward IS 'Whether that went forward.';

COMMENT ON COLUMN ledger.last_restore.checkpoint IS 'The checkpoint that it started from, if any.';

COMMENT ON COLUMN ledger.last_restore.rollouts_reused IS 'As in recoveries.';

COMMENT ON COLUMN ledger.last_restore.tokens_reused IS 'As in recoveries.';

COMMENT ON COLUMN ledger.last_restore.share_reused IS 'As in recoveries, but null if over 100,000 events lie between the checkpoint and the restore.';

COMMENT ON COLUMN ledger.last_restore.time_saved IS 'As in recoveries.';

COMMENT ON COLUMN ledger.last_restore.partial IS 'Whether the launch has more events, so that recoveries may show more.';

CREATE TABLE ledger_state.min_ages (
    run_name text NOT NULL COLLATE pg_catalog."C",
    seconds double precision NOT NULL,
    host text NOT NULL,
    lapses timestamp with time zone NOT NULL
);

CREATE VIEW ledger.min_ages AS
 SELECT NULLIF(min_ages.run_name, ''::text) AS run,
    min_ages.seconds,
    min_ages.host,
    min_ages.lapses AS lapses_at
   FROM ledger_state.min_ages
  WHERE (min_ages.lapses > statement_timestamp());

COMMENT ON VIEW ledger.min_ages IS 'The minimum ages that collectors have announced. A job''s own collector keeps to the longest for its run.';

COMMENT ON COLUMN ledger.min_ages.run IS 'The run''s name, or null for every run.';

COMMENT ON COLUMN ledger.min_ages.seconds IS 'For how long collectable data is to stay.';

COMMENT ON COLUMN ledger.min_ages.host IS 'The machine of the collector that announced it last.';

COMMENT ON COLUMN ledger.min_ages.lapses_at IS 'When it stops counting, unless it is announced again.';

CREATE VIEW ledger.missing_grants AS
 WITH everyone(role) AS (
         VALUES ('auditor'::text), ('writer'::text), ('collector'::text)
        ), appenders(role) AS (
         VALUES ('writer'::text), ('collector'::text)
        ), relations AS (
         SELECT c.oid,
            n.nspname,
            c.relname,
            format('TABLE %I.%I'::text, n.nspname, c.relname) AS object
           FROM (pg_class c
             JOIN pg_namespace n ON ((n.oid = c.relnamespace)))
          WHERE ((n.nspname = ANY (ARRAY['ledger'::name, 'ledger_state'::name])) AND (c.relkind = ANY (ARRAY['r'::"char", 'v'::"char"])))
        ), changes(role, privilege, tables) AS (
         VALUES ('writer'::text,'INSERT'::text,'{runs,writers,events,shards,rollouts,retired,claims,keys,tombstones,undeleted,deletions,checkpoints,fragments,captures,holds,contacts,marked_stores,collectors,redo_entries,flushes,chunk_tombstones}'::text[]), ('writer'::text,'UPDATE'::text,'{shards,rollouts,claims,keys,undeleted,checkpoints,fragments,holds,contacts,collectors}'::text[]), ('writer'::text,'DELETE'::text,'{shards,rollouts,claims,keys,undeleted,captures,holds}'::text[]), ('collector'::text,'INSERT'::text,'{writers,events,tombstones,undeleted,deletions,marked_stores,collectors,chunk_tombstones}'::text[]), ('collector'::text,'UPDATE'::text,'{undeleted,collectors}'::text[]), ('collector'::text,'DELETE'::text,'{keys,undeleted}'::text[])
        UNION ALL
         SELECT appenders.role,
            unnest('{INSERT,UPDATE,DELETE}'::text[]) AS unnest,
            '{min_ages}'::text[]
           FROM appenders
        ), wanted(role, kind, privilege, field, oid, object) AS (
         SELECT everyone.role,
            'schema'::text AS "?column?",
            'USAGE'::text AS "?column?",
            NULL::text AS "?column?",
            pg_namespace.oid,
            ('SCHEMA '::text || (pg_namespace.nspname)::text) AS "?column?"
           FROM everyone,
            pg_namespace
          WHERE ((pg_namespace.nspname = 'ledger'::name) OR ((pg_namespace.nspname = 'ledger_state'::name) AND (everyone.role <> 'auditor'::text)))
        UNION ALL
         SELECT everyone.role,
            'table'::text,
            'SELECT'::text,
            NULL::text,
            relations.oid,
            relations.object
           FROM everyone,
            relations
          WHERE ((relations.nspname = 'ledger'::name) OR (everyone.role <> 'auditor'::text))
        UNION ALL
         SELECT changes.role,
            'table'::text,
            changes.privilege,
            NULL::text,
            relations.oid,
            relations.object
           FROM (changes
             JOIN relations ON (((relations.nspname = 'ledger_state'::name) AND (relations.relname = ANY (changes.tables)))))
        UNION ALL
         SELECT 'writer'::text,
            'column'::text,
            'UPDATE'::text,
            field.field,
            relations.oid,
            relations.object
           FROM relations,
            unnest('{launch,finished,keep,store,head,open,last_checkpoint,newest_weights,lineage,redo_from,forwarded_at}'::text[]) field(field)
          WHERE ((relations.nspname = 'ledger_state'::name) AND (relations.relname = 'runs'::name))
        UNION ALL
         SELECT everyone.role,
            'function'::text,
            'EXECUTE'::text,
            NULL::text,
            p.oid,
            'FUNCTION ledger.key_history'::text
           FROM everyone,
            (pg_proc p
             JOIN pg_namespace n ON ((n.oid = p.pronamespace)))
          WHERE ((n.nspname = 'ledger'::name) AND (p.proname = 'key_history'::name))
        UNION ALL
         SELECT appenders.role,
            'function'::text,
            'EXECUTE'::text,
            NULL::text,
            p.oid,
            'FUNCTION ledger_state.end_stalled_writers_of_any_role'::text
           FROM appenders,
            (pg_proc p
             JOIN pg_namespace n ON ((n.oid = p.pronamespace)))
          WHERE ((n.nspname = 'ledger_state'::name) AND (p.proname = 'end_stalled_writers_of_any_role'::name))
        )
 SELECT ('prefix_ledger_'::text || w.role) AS role,
    (w.privilege || COALESCE(((' ('::text || w.field) || ')'::text), ''::text)) AS privilege,
    w.object
   FROM (wanted w
     LEFT JOIN pg_roles r ON ((r.rolname = ('prefix_ledger_'::text || w.role))))
  WHERE (
        CASE w.kind
            WHEN 'schema'::text THEN has_schema_privilege(r.oid, w.oid, w.privilege)
            WHEN 'table'::text THEN has_table_privilege(r.oid, w.oid, w.privilege)
            WHEN 'column'::text THEN has_column_privilege(r.oid, w.oid, w.field, w.privilege)
            ELSE has_function_privilege(r.oid, w.oid, w.privilege)
        END IS NOT TRUE);

COMMENT ON VIEW ledger.missing_grants IS 'What the three roles need and lack. Empty once the script from `prefix-ledger roles` has run.';

COMMENT ON COLUMN ledger.missing_grants.role IS 'The role, which may not exist yet.';

COMMENT ON COLUMN ledger.missing_grants.privilege IS 'The privilege, as GRANT spells it.';

COMMENT ON COLUMN ledger.missing_grants.object IS 'What it is needed on, as GRANT spells it.';

CREATE VIEW ledger.raw_events AS
 SELECT r.name AS run,
    e."position",
    e.version,
    e.launch,
    e.op,
    e.code,
    e.rollout,
    e.call,
    e.id,
    e.at,
    w.role,
    w.host,
    w.pid,
    e.data,
    e.answer
   FROM ((ledger_state.whole_events e
     JOIN ledger_state.runs r ON ((r.id = e.run)))
     LEFT JOIN ledger_state.writers w ON ((w.id = e.writer)));

COMMENT ON VIEW ledger.raw_events IS 'The log exactly as written, which replay and export read. For queries, ledger.events is handier.';

COMMENT ON COLUMN ledger.raw_events.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.raw_events."position" IS 'The event''s place in its run: 1, 2, 3, and so on.';

COMMENT ON COLUMN ledger.raw_events.version IS 'The version of the event''s schema.';

COMMENT ON COLUMN ledger.raw_events.launch IS 'The launch that the command names, else the run''s after the event.';

COMMENT ON COLUMN ledger.raw_events.op IS 'The command''s op, whether accepted or refused.';

COMMENT ON COLUMN ledger.raw_events.code IS 'The refusal''s code; NULL if the command was accepted.';

COMMENT ON COLUMN ledger.raw_events.rollout IS 'The rollout that the command names, if any.';

COMMENT ON COLUMN ledger.raw_events.call IS 'The call that the command names, if any.';

COMMENT ON COLUMN ledger.raw_events.id IS 'The command''s id, if it had one.';

COMMENT ON COLUMN ledger.raw_events.at IS 'When the event was written, by the database''s clock.';

COMMENT ON COLUMN ledger.raw_events.role IS 'The database role that wrote it.';

COMMENT ON COLUMN ledger.raw_events.host IS 'The machine of the process that wrote it.';

COMMENT ON COLUMN ledger.raw_events.pid IS 'That process''s id.';

COMMENT ON COLUMN ledger.raw_events.data IS 'The command''s other fields, as json, which keeps numbers as they were.';

COMMENT ON COLUMN ledger.raw_events.answer IS 'The answer, as json.';

CREATE VIEW ledger.recoveries AS
 SELECT r.name AS run,
    l.launch,
    each."position",
    each.at,
    each.type,
    each.shard,
    each.incarnation,
    each.checkpoint,
    each.calls_recovered,
    each.tokens_recovered,
    each.calls_restarted,
    each.tokens_restarted,
    COALESCE(lost.calls, each.calls_forgotten) AS calls_lost,
    COALESCE(lost.tokens, (0)::numeric) AS tokens_lost,
    each.forward,
    saving.rollouts AS rollouts_reused,
    saving.tokens AS tokens_reused,
    saving.work AS tokens_since_save,
    ((saving.tokens_since_save / NULLIF(saving.work, (0)::numeric)))::double precision AS share_reused,
    saving.generating AS time_saved
   FROM ((((ledger_state.runs r
     CROSS JOIN LATERAL ( SELECT events.launch,
            events."position" AS opened,
            lead(events."position", 1, ledger_state.never()) OVER (ORDER BY events."position") AS closed
           FROM ledger_state.events
          WHERE ((events.run = r.id) AND (events.op = ANY (ARRAY['start'::text, 'restore'::text])) AND (events.code IS NULL))) l)
     CROSS JOIN LATERAL ledger_state.recoveries_in(r.id, l.opened, l.closed) each("position", at, type, shard, incarnation, checkpoint, forward, calls_recovered, tokens_recovered, calls_restarted, tokens_restarted, calls_forgotten))
     LEFT JOIN LATERAL ( SELECT lost_at.calls,
            lost_at.tokens
           FROM ledger_state.lost_at(r.id, l.opened) lost_at(calls, tokens)
          WHERE (each.forward IS FALSE)
         OFFSET 0) lost ON (true))
     LEFT JOIN LATERAL ( SELECT reused.rollouts,
            reused.tokens,
            reused.tokens_since_save,
            reused.generating,
            ledger_state.tokens_since_save(r.id, l.opened, launches.saved) AS work
           FROM ledger_state.launches,
            LATERAL ledger_state.reused_in(r.id, l.opened, l.closed, launches.saved) reused(rollouts, tokens, tokens_since_save, generating)
          WHERE ((each.type = 'restore'::text) AND (launches.run = r.id) AND (launches.opened = l.opened))
         OFFSET 0) saving ON (true));

COMMENT ON VIEW ledger.recoveries IS 'What each restore, and each rejoin of one shard, saved and cost. It reads the log: filter by run and launch.';

COMMENT ON COLUMN ledger.recoveries.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.recoveries.launch IS 'The launch that the restore opened, or that the shard rejoined in.';

COMMENT ON COLUMN ledger.recoveries."position" IS 'The event''s place in the run''s log: 1, 2, 3, … in commit order.';

COMMENT ON COLUMN ledger.recoveries.at IS 'When the event was written, by the database''s clock.';

COMMENT ON COLUMN ledger.recoveries.type IS 'restore or rejoin.';

COMMENT ON COLUMN ledger.recoveries.shard IS 'The shard that rejoined.';

COMMENT ON COLUMN ledger.recoveries.incarnation IS 'Its new incarnation.';

COMMENT ON COLUMN ledger.recoveries.checkpoint IS 'The checkpoint restored, or the head at a rejoin.';

COMMENT ON COLUMN ledger.recoveries.calls_recovered IS 'Calls left from before it, sealed or not, that have since been consumed and not declined.';

COMMENT ON COLUMN ledger.recoveries.tokens_recovered IS 'The tokens that those calls had.';

COMMENT ON COLUMN ledger.recoveries.calls_restarted IS 'Calls left from before it that have since been declined, by begin with restart.';

COMMENT ON COLUMN ledger.recoveries.tokens_restarted IS 'The tokens that those calls had.';

COMMENT ON COLUMN ledger.recoveries.calls_lost IS 'Restore: calls with a begin, cut or seal that it rolled back. Rejoin: running calls with nothing cut.';

COMMENT ON COLUMN ledger.recoveries.tokens_lost IS 'Recorded tokens that a restore rolled back. Tokens that were never cut are unknown to the ledger.';

COMMENT ON COLUMN ledger.recoveries.forward IS 'Whether the restore went forward. Null for a rejoin, as are the columns after it.';

COMMENT ON COLUMN ledger.recoveries.rollouts_reused IS 'Rollouts with tokens that the launch reused.';

COMMENT ON COLUMN ledger.recoveries.tokens_reused IS 'Tokens from before the launch that it carried on from, completed or retired, and so did not generate again.';

COMMENT ON COLUMN ledger.recoveries.tokens_since_save IS 'Tokens recorded between the checkpoint''s prepare and the restore, whether they were kept or not.';

COMMENT ON COLUMN ledger.recoveries.share_reused IS 'The part of those that the launch reused, from 0 to 1. Null if there were none.';

COMMENT ON COLUMN ledger.recoveries.time_saved IS 'An estimate: for how long at least one of the reused calls was being generated.';

CREATE VIEW ledger.redo AS
 SELECT r.name AS run,
    o.rollout,
    o.redo_position AS "position",
    o.redo_outcome AS outcome,
    o.redo_batch AS batch
   FROM (ledger_state.rollouts o
     JOIN ledger_state.runs r ON ((r.id = o.run)))
  WHERE (o.redo_position IS NOT NULL);

COMMENT ON VIEW ledger.redo IS 'The live rollouts that came back from the redo log, which the trainer has yet to learn from again.';

COMMENT ON COLUMN ledger.redo.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.redo.rollout IS 'The rollout''s name.';

COMMENT ON COLUMN ledger.redo."position" IS 'The position of its first retirement that going forward undid. Sort by this for the order of learning.';

COMMENT ON COLUMN ledger.redo.outcome IS 'That retirement''s outcome: trained or dropped.';

COMMENT ON COLUMN ledger.redo.batch IS 'The number that it shared with the rollouts retired with it, if it had one.';

CREATE VIEW ledger.refusals AS
 SELECT r.name AS run,
    e."position",
    e.at,
    e.launch,
    e.op,
    e.code,
    (e.data ->> 'shard'::text) AS shard,
    e.rollout,
    e.call,
    (e.answer ->> 'message'::text) AS message,
    ((e.answer -> 'details'::text))::jsonb AS details,
    e.role,
    e.host,
    e.pid
   FROM (ledger_state.signed_events e
     JOIN ledger_state.runs r ON ((r.id = e.run)))
  WHERE (e.code IS NOT NULL);

COMMENT ON VIEW ledger.refusals IS 'Commands that the ledger refused.';

COMMENT ON COLUMN ledger.refusals.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.refusals."position" IS 'The event''s place in the run''s log: 1, 2, 3, … in commit order.';

COMMENT ON COLUMN ledger.refusals.at IS 'When the event was written, by the database''s clock.';

COMMENT ON COLUMN ledger.refusals.launch IS 'The launch that the command named, else the run''s.';

COMMENT ON COLUMN ledger.refusals.op IS 'The command that was sent.';

COMMENT ON COLUMN ledger.refusals.code IS 'Why it was refused.';

COMMENT ON COLUMN ledger.refusals.shard IS 'The shard that the command named, if any.';

COMMENT ON COLUMN ledger.refusals.rollout IS 'The rollout''s name, if one is concerned.';

COMMENT ON COLUMN ledger.refusals.call IS 'The call''s name within its rollout, if one is concerned.';

COMMENT ON COLUMN ledger.refusals.message IS 'The reason in words.';

COMMENT ON COLUMN ledger.refusals.details IS 'The facts, such as expected and actual.';

COMMENT ON COLUMN ledger.refusals.role IS 'The database role that wrote the event.';

COMMENT ON COLUMN ledger.refusals.host IS 'The machine that wrote the event, as it names itself.';

COMMENT ON COLUMN ledger.refusals.pid IS 'The process that wrote the event.';

CREATE VIEW ledger.rollouts AS
 SELECT r.name AS run,
    o.rollout,
    o.shard,
    o.attempt,
    (o.completed IS NOT NULL) AS complete
   FROM (ledger_state.rollouts o
     JOIN ledger_state.runs r ON ((r.id = o.run)));

COMMENT ON VIEW ledger.rollouts IS 'Live rollouts: admitted and not yet retired.';

COMMENT ON COLUMN ledger.rollouts.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.rollouts.rollout IS 'The rollout''s name.';

COMMENT ON COLUMN ledger.rollouts.shard IS 'Its home shard.';

COMMENT ON COLUMN ledger.rollouts.attempt IS 'Its current attempt, from 1.';

COMMENT ON COLUMN ledger.rollouts.complete IS 'Whether it only waits to be trained on.';

CREATE TABLE ledger_state.marked_stores (
    run integer NOT NULL
);

CREATE TABLE ledger_state.redo_entries (
    run integer NOT NULL,
    retired bigint NOT NULL,
    rollout text NOT NULL COLLATE pg_catalog."C",
    shard text NOT NULL COLLATE pg_catalog."C",
    attempt bigint NOT NULL,
    admitted bigint NOT NULL,
    completed bigint,
    redo_position bigint NOT NULL,
    redo_outcome text NOT NULL,
    redo_batch bigint
);
ALTER TABLE ONLY ledger_state.redo_entries ALTER COLUMN run SET STATISTICS 0;

CREATE TABLE ledger_state.shards (
    run integer NOT NULL,
    shard text NOT NULL COLLATE pg_catalog."C",
    active boolean NOT NULL,
    incarnation bigint NOT NULL,
    joined bigint
);
ALTER TABLE ONLY ledger_state.shards ALTER COLUMN run SET STATISTICS 0;

CREATE VIEW ledger.runs AS
 SELECT r.name AS run,
    r.mode,
    r.finished,
    r.launch,
    r.head,
    r.open AS open_checkpoint,
    r.keep,
    ( SELECT count(*) AS count
           FROM ledger_state.shards
          WHERE ((shards.run = r.id) AND shards.active)) AS shards,
    ( SELECT count(*) AS count
           FROM ledger_state.rollouts
          WHERE (rollouts.run = r.id)) AS rollouts,
    ( SELECT count(*) AS count
           FROM ledger_state.holds
          WHERE (holds.run = r.id)) AS holds,
    ( SELECT COALESCE(max(events."position"), (0)::bigint) AS "coalesce"
           FROM ledger_state.events
          WHERE (events.run = r.id)) AS "position",
    ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = r.id) AND (events."position" = 1))) AS started_at,
    ( SELECT events.at
           FROM ledger_state.events
          WHERE ((events.run = r.id) AND (events."position" = r.lineage[cardinality(r.lineage)]))) AS launched_at,
    ( SELECT events.at
           FROM ledger_state.events
          WHERE (events.run = r.id)
          ORDER BY events."position" DESC
         LIMIT 1) AS last_event_at,
    r.store,
    (EXISTS ( SELECT
           FROM ledger_state.marked_stores
          WHERE (marked_stores.run = r.id))) AS store_marked,
    r.uid,
    ( SELECT ((events.data)::jsonb -> 'meta'::text)
           FROM ledger_state.events
          WHERE ((events.run = r.id) AND (events."position" = 1))) AS meta,
    (r.redo_from IS NOT NULL) AS redo,
    (r.forwarded_at IS NOT NULL) AS went_forward,
    ( SELECT count(*) AS count
           FROM ledger_state.redo_entries
          WHERE ((redo_entries.run = r.id) AND (redo_entries.retired > r.redo_from))) AS redo_rollouts,
    COALESCE(( SELECT (LEAST(GREATEST(((asked.given)::text)::numeric, (0)::numeric), '10000000000'::numeric))::double precision AS "least"
           FROM ledger_state.events,
            LATERAL ( SELECT ((events.data -> 'meta'::text) -> 'prefix_ledger.keep_for'::text) AS given) asked
          WHERE ((events.run = r.id) AND (events."position" = r.lineage[cardinality(r.lineage)]) AND (json_typeof(asked.given) = 'number'::text))), (0)::double precision) AS keep_for
   FROM ledger_state.runs r;

COMMENT ON VIEW ledger.runs IS 'Every run.';

COMMENT ON COLUMN ledger.runs.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.runs.mode IS 'live, or one of the read-only modes: imported, archived, removing.';

COMMENT ON COLUMN ledger.runs.finished IS 'Whether finish has ended it. A restore reopens it.';

COMMENT ON COLUMN ledger.runs.launch IS 'Its current launch.';

COMMENT ON COLUMN ledger.runs.head IS 'The checkpoint that a plain restore would choose.';

COMMENT ON COLUMN ledger.runs.open_checkpoint IS 'The checkpoint that is prepared and not yet committed, if any.';

COMMENT ON COLUMN ledger.runs.keep IS 'How many unpinned checkpoints a commit keeps. Null keeps all.';

COMMENT ON COLUMN ledger.runs.shards IS 'How many shards it has now.';

COMMENT ON COLUMN ledger.runs.rollouts IS 'How many live rollouts it has.';

COMMENT ON COLUMN ledger.runs.holds IS 'How many holds it has. Any one stops collection.';

COMMENT ON COLUMN ledger.runs."position" IS 'Its last event''s position. 0 once it is archived.';

COMMENT ON COLUMN ledger.runs.started_at IS 'When it was started.';

COMMENT ON COLUMN ledger.runs.launched_at IS 'When its current launch was opened.';

COMMENT ON COLUMN ledger.runs.last_event_at IS 'When its last event was written.';

COMMENT ON COLUMN ledger.runs.store IS 'The URL of its payload store.';

COMMENT ON COLUMN ledger.runs.store_marked IS 'Whether its folder in the store is known to bear its uid.';

COMMENT ON COLUMN ledger.runs.uid IS 'Tells it from a run of the same name in another database.';

COMMENT ON COLUMN ledger.runs.meta IS 'What the trainer gave with start.';

COMMENT ON COLUMN ledger.runs.redo IS 'Whether the run keeps a redo log.';

COMMENT ON COLUMN ledger.runs.went_forward IS 'Whether the current launch was opened by a restore that went forward.';

COMMENT ON COLUMN ledger.runs.redo_rollouts IS 'How many retired rollouts the redo log holds now.';

COMMENT ON COLUMN ledger.runs.keep_for IS 'For how many seconds the current launch wants its retired rollouts kept, or 0.';

CREATE TABLE ledger_state.alembic_version (
    version_num character varying(32) NOT NULL
);

CREATE VIEW ledger.schema_version AS
 SELECT DISTINCT (alembic_version.version_num)::text AS version
   FROM ledger_state.alembic_version;

COMMENT ON VIEW ledger.schema_version IS 'The migration that this database has reached.';

COMMENT ON COLUMN ledger.schema_version.version IS 'Its number.';

CREATE TABLE ledger_state.contacts (
    run integer NOT NULL,
    shard text NOT NULL COLLATE pg_catalog."C",
    at timestamp with time zone NOT NULL
);

CREATE VIEW ledger.shards AS
 SELECT r.name AS run,
    s.shard,
    s.active,
    s.incarnation,
    ( SELECT count(*) AS count
           FROM ledger_state.rollouts
          WHERE ((rollouts.run = s.run) AND (rollouts.shard = s.shard))) AS rollouts,
    joined.at AS joined_at,
    GREATEST(joined.at, ( SELECT contacts.at
           FROM ledger_state.contacts
          WHERE ((contacts.run = s.run) AND (contacts.shard = s.shard)))) AS last_heard,
    joined.role,
    joined.host,
    joined.pid
   FROM ((ledger_state.shards s
     JOIN ledger_state.runs r ON ((r.id = s.run)))
     LEFT JOIN LATERAL ( SELECT signed_events.at,
            signed_events.role,
            signed_events.host,
            signed_events.pid
           FROM ledger_state.signed_events
          WHERE ((signed_events.run = s.run) AND (signed_events."position" = s.joined))
         LIMIT 1) joined ON (true));

COMMENT ON VIEW ledger.shards IS 'The shards of each run''s current launch.';

COMMENT ON COLUMN ledger.shards.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.shards.shard IS 'The shard''s name.';

COMMENT ON COLUMN ledger.shards.active IS 'False once a reshard has removed it.';

COMMENT ON COLUMN ledger.shards.incarnation IS 'How many times it has joined in this launch. 0: not yet.';

COMMENT ON COLUMN ledger.shards.rollouts IS 'How many live rollouts it hosts.';

COMMENT ON COLUMN ledger.shards.joined_at IS 'When it last joined in this launch.';

COMMENT ON COLUMN ledger.shards.last_heard IS 'When a command of its own was last accepted, in any launch, to within 5 s. An idle shard sends none.';

COMMENT ON COLUMN ledger.shards.role IS 'The database role that it joined with.';

COMMENT ON COLUMN ledger.shards.host IS 'The machine that it joined from.';

COMMENT ON COLUMN ledger.shards.pid IS 'The process that joined.';

CREATE VIEW ledger_state.undeleted_keys AS
 SELECT u.run,
    w.key,
    t.kind,
    t.bytes
   FROM ((ledger_state.undeleted u
     CROSS JOIN LATERAL ( SELECT ledger_state.key_after(u.stem, n.n) AS key
           FROM generate_series(0, ((8 * length(u.bitmap)) - 1)) n(n)
          WHERE (get_bit(u.bitmap, (n.n)::bigint) = 1)
         OFFSET 0) w)
     CROSS JOIN LATERAL (( SELECT tombstones.kind,
            tombstones.bytes
           FROM ledger_state.tombstones
          WHERE ((tombstones.run = u.run) AND ((tombstones.key >= w.key) AND (tombstones.key <= w.key)))
          ORDER BY tombstones.key)
        UNION ALL
         SELECT 'chunk'::text,
            ( SELECT events.cut_bytes
                   FROM ledger_state.events
                  WHERE ((events.run = u.run) AND (events."position" = ((f."position" + (split_part(w.key, '#'::text, '-1'::integer))::bigint) - f.first_member)))) AS cut_bytes
           FROM ( SELECT flushes."position",
                    flushes.first_member
                   FROM ledger_state.flushes
                  WHERE ((flushes.run = u.run) AND (flushes.pack = split_part(w.key, '#'::text, 1)) AND (flushes.first_member <=
                        CASE
                            WHEN ledger_state.is_numbered(w.key) THEN (split_part(w.key, '#'::text, '-1'::integer))::bigint
                            ELSE NULL::bigint
                        END))
                  ORDER BY flushes.first_member DESC
                 LIMIT 1) f
 LIMIT 1) t);

CREATE VIEW ledger.storage AS
 SELECT r.name AS run,
    s.kind,
        CASE
            WHEN ((s.holder IS NOT NULL) OR (s.checkpoint IS NOT NULL)) THEN 'protected'::text
            ELSE 'collectable'::text
        END AS state,
        CASE
            WHEN (s.holder IS NOT NULL) THEN s.holder
            WHEN (s.checkpoint IS NOT NULL) THEN 'checkpoint'::text
            WHEN s.kept THEN 'keep_for'::text
            WHEN (EXISTS ( SELECT
               FROM ledger_state.holds
              WHERE (holds.run = r.id))) THEN 'hold'::text
            ELSE NULL::text
        END AS holder,
    s.checkpoint,
    s.keys,
    s.bytes
   FROM ((ledger_state.runs r
     CROSS JOIN LATERAL ( SELECT runs.keep_for
           FROM ledger.runs
          WHERE (runs.run = r.name)
         OFFSET 0) asked)
     CROSS JOIN LATERAL ( SELECT k.kind,
            k.holder,
            k.checkpoint,
                CASE
                    WHEN ((k.holder IS NULL) AND (k.checkpoint IS NULL) AND (k.ground = 'retired'::text) AND (asked.keep_for > (0)::double precision)) THEN (EXISTS ( SELECT
                       FROM ledger_state.events
                      WHERE ((events.run = r.id) AND (events."position" = k.died) AND ((EXTRACT(epoch FROM (statement_timestamp() - events.at)))::double precision < asked.keep_for))
                     OFFSET 0))
                    ELSE false
                END AS kept,
            count(*) AS keys,
            COALESCE(sum(k.bytes), (0)::numeric) AS bytes
           FROM ( SELECT judged_keys.kind,
                    judged_keys.bytes,
                    judged_keys.ground,
                    judged_keys.died,
                        CASE
                            WHEN (judged_keys.died IS NULL) THEN 'call'::text
                            WHEN judged_keys.in_redo_log THEN 'redo_log'::text
                            ELSE NULL::text
                        END AS holder,
                        CASE
                            WHEN ((judged_keys.died IS NOT NULL) AND (NOT judged_keys.in_redo_log)) THEN ( SELECT max(n.n) AS max
                               FROM unnest(judged_keys.checkpoints) n(n))
                            ELSE NULL::bigint
                        END AS checkpoint
                   FROM ledger_state.judged_keys
                  WHERE (judged_keys.run = r.id)
                 OFFSET 0) k
          GROUP BY k.kind, k.holder, k.checkpoint,
                CASE
                    WHEN ((k.holder IS NULL) AND (k.checkpoint IS NULL) AND (k.ground = 'retired'::text) AND (asked.keep_for > (0)::double precision)) THEN (EXISTS ( SELECT
                       FROM ledger_state.events
                      WHERE ((events.run = r.id) AND (events."position" = k.died) AND ((EXTRACT(epoch FROM (statement_timestamp() - events.at)))::double precision < asked.keep_for))
                     OFFSET 0))
                    ELSE false
                END) s)
UNION ALL
 SELECT r.name AS run,
    s.kind,
    'condemned'::text AS state,
    NULL::text AS holder,
    NULL::bigint AS checkpoint,
    s.keys,
    s.bytes
   FROM (ledger_state.runs r
     CROSS JOIN LATERAL ( SELECT undeleted_keys.kind,
            count(*) AS keys,
            COALESCE(sum(undeleted_keys.bytes), (0)::numeric) AS bytes
           FROM ledger_state.undeleted_keys
          WHERE (undeleted_keys.run = r.id)
          GROUP BY undeleted_keys.kind) s)
UNION ALL
 SELECT r.name AS run,
    s.kind,
    'deleted'::text AS state,
    NULL::text AS holder,
    NULL::bigint AS checkpoint,
    s.keys,
    s.bytes
   FROM (ledger_state.runs r
     CROSS JOIN LATERAL ( SELECT all_but_undeleted.kind,
            sum(all_but_undeleted.sign) AS keys,
            COALESCE(sum((all_but_undeleted.sign * all_but_undeleted.bytes)), (0)::numeric) AS bytes
           FROM ( SELECT all_tombstones.kind,
                    all_tombstones.bytes,
                    1 AS sign
                   FROM ledger_state.all_tombstones
                  WHERE (all_tombstones.run = r.id)
                UNION ALL
                 SELECT undeleted_keys.kind,
                    undeleted_keys.bytes,
                    '-1'::integer
                   FROM ledger_state.undeleted_keys
                  WHERE (undeleted_keys.run = r.id)) all_but_undeleted
          GROUP BY all_but_undeleted.kind
         HAVING (sum(all_but_undeleted.sign) > 0)) s);

COMMENT ON VIEW ledger.storage IS 'Keys and bytes by run, kind, state and holder. Each key counts once. Add state <> ''deleted'' to keep it quick.';

COMMENT ON COLUMN ledger.storage.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.storage.kind IS 'chunk, terminal (a call''s complete output), state (a shard''s) or orphan (stored, but never recorded).';

COMMENT ON COLUMN ledger.storage.state IS 'protected, collectable, condemned or deleted.';

COMMENT ON COLUMN ledger.storage.holder IS 'The first of call, redo_log and checkpoint that holds the keys. For collectable keys: keep_for or hold if that keeps them, and null if they only wait for the collector.';

COMMENT ON COLUMN ledger.storage.checkpoint IS 'Where the holder is checkpoint: the newest that holds the keys.';

COMMENT ON COLUMN ledger.storage.keys IS 'How many keys.';

COMMENT ON COLUMN ledger.storage.bytes IS 'Their size, as far as their writers gave it. A pack stays whole until all its keys are condemned.';

CREATE VIEW ledger.violations AS
 SELECT r.name AS run,
    v.rule,
    v."position",
    v.key,
    v.checkpoint,
    v.detail
   FROM (ledger_state.runs r
     CROSS JOIN LATERAL ledger_state.violations_in(r.id) v(rule, "position", key, checkpoint, detail))
  WHERE (r.mode <> 'archived'::text);

COMMENT ON VIEW ledger.violations IS 'Breaches of the rule, found from the events alone. Empty on a sound ledger. It reads the log: filter by run.';

COMMENT ON COLUMN ledger.violations.run IS 'The run''s name.';

COMMENT ON COLUMN ledger.violations.rule IS 'condemned_while_live, condemned_while_captured, condemned_in_redo_log, condemned_under_hold, handed_out_after_condemn, key_reused, deleted_without_condemn, commit_without_fragment, checkpoint_unavailable or gap.';

COMMENT ON COLUMN ledger.violations."position" IS 'The event at fault, or the first that is missing.';

COMMENT ON COLUMN ledger.violations.key IS 'The key concerned, if any.';

COMMENT ON COLUMN ledger.violations.checkpoint IS 'The checkpoint concerned, if any.';

COMMENT ON COLUMN ledger.violations.detail IS 'What is wrong, in words.';

CREATE VIEW ledger_state.logged_fragments AS
 SELECT events.run,
    events."position",
    ((events.data ->> 'checkpoint'::text))::bigint AS checkpoint,
    (events.data ->> 'shard'::text) AS shard,
    ((events.data -> 'state'::text) ->> 'key'::text) AS state_key
   FROM ledger_state.events
  WHERE ((events.code IS NULL) AND (events.op = 'fragment'::text));

CREATE VIEW ledger_state.logged_losses AS
 SELECT e.run,
    e."position",
    (lost.key COLLATE "C") AS rollout,
    (lost.value)::jsonb AS calls
   FROM ledger_state.events e,
    LATERAL json_each((e.answer -> 'forgotten'::text)) lost(key, value)
  WHERE ((e.code IS NULL) AND (e.op = 'end_redo'::text));

CREATE TABLE ledger_state.retired (
    run integer NOT NULL,
    rollout text NOT NULL COLLATE pg_catalog."C",
    "position" bigint NOT NULL
);
ALTER TABLE ONLY ledger_state.retired ALTER COLUMN run SET STATISTICS 0;

ALTER TABLE ledger_state.runs ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME ledger_state.runs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

ALTER TABLE ONLY ledger_state.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);

ALTER TABLE ONLY ledger_state.archives
    ADD CONSTRAINT archives_pkey PRIMARY KEY (run);

ALTER TABLE ONLY ledger_state.captures
    ADD CONSTRAINT captures_pkey PRIMARY KEY (run, rollout, checkpoint);

ALTER TABLE ONLY ledger_state.checkpoints
    ADD CONSTRAINT checkpoints_pkey PRIMARY KEY (run, checkpoint);

ALTER TABLE ONLY ledger_state.chunk_tombstones
    ADD CONSTRAINT chunk_tombstones_pkey PRIMARY KEY (run, rollout, condemned, died);

ALTER TABLE ONLY ledger_state.claims
    ADD CONSTRAINT claims_pkey PRIMARY KEY (run, rollout, call);

ALTER TABLE ONLY ledger_state.collectors
    ADD CONSTRAINT collectors_pkey PRIMARY KEY (run, host);

ALTER TABLE ONLY ledger_state.contacts
    ADD CONSTRAINT contacts_pkey PRIMARY KEY (run, shard);

ALTER TABLE ONLY ledger_state.deletions
    ADD CONSTRAINT deletions_pkey PRIMARY KEY (run, stem, "position");

ALTER TABLE ONLY ledger_state.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (run, "position");

ALTER TABLE ONLY ledger_state.flushes
    ADD CONSTRAINT flushes_pkey PRIMARY KEY (run, "position");

ALTER TABLE ONLY ledger_state.fragments
    ADD CONSTRAINT fragments_pkey PRIMARY KEY (run, checkpoint, shard);

ALTER TABLE ONLY ledger_state.holds
    ADD CONSTRAINT holds_pkey PRIMARY KEY (run, name);

ALTER TABLE ONLY ledger_state.identities
    ADD CONSTRAINT identities_name_key UNIQUE (name);

ALTER TABLE ONLY ledger_state.identities
    ADD CONSTRAINT identities_pkey PRIMARY KEY (run);

ALTER TABLE ONLY ledger_state.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (run, key);

ALTER TABLE ONLY ledger_state.marked_stores
    ADD CONSTRAINT marked_stores_pkey PRIMARY KEY (run);

ALTER TABLE ONLY ledger_state.min_ages
    ADD CONSTRAINT min_ages_pkey PRIMARY KEY (run_name, seconds);

ALTER TABLE ONLY ledger_state.redo_entries
    ADD CONSTRAINT redo_entries_pkey PRIMARY KEY (run, retired);

ALTER TABLE ONLY ledger_state.retired
    ADD CONSTRAINT retired_pkey PRIMARY KEY (run, rollout, "position");

ALTER TABLE ONLY ledger_state.rollouts
    ADD CONSTRAINT rollouts_pkey PRIMARY KEY (run, rollout);

ALTER TABLE ONLY ledger_state.runs
    ADD CONSTRAINT runs_name_key UNIQUE (name);

ALTER TABLE ONLY ledger_state.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (id);

ALTER TABLE ONLY ledger_state.shards
    ADD CONSTRAINT shards_pkey PRIMARY KEY (run, shard);

ALTER TABLE ONLY ledger_state.tombstones
    ADD CONSTRAINT tombstones_pkey PRIMARY KEY (run, key);

ALTER TABLE ONLY ledger_state.undeleted
    ADD CONSTRAINT undeleted_pkey PRIMARY KEY (run, stem);

ALTER TABLE ONLY ledger_state.writers
    ADD CONSTRAINT writers_pkey PRIMARY KEY (id);

CREATE INDEX captures_by_checkpoint ON ledger_state.captures USING btree (checkpoint, run);

CREATE INDEX checkpoints_by_end ON ledger_state.checkpoints USING btree (run, ended) WHERE (ended IS NOT NULL);

CREATE INDEX checkpoints_retained ON ledger_state.checkpoints USING btree (run) WHERE (ended IS NULL);

CREATE INDEX claims_unsealed ON ledger_state.claims USING btree (run, rollout) WHERE unsealed;

CREATE UNIQUE INDEX events_by_id ON ledger_state.events USING btree (run, id) WHERE (id IS NOT NULL);

CREATE INDEX events_by_rollout ON ledger_state.events USING btree (run, rollout) WHERE (rollout IS NOT NULL);

CREATE INDEX events_of_milestones ON ledger_state.events USING btree (run, op, "position") WHERE ((code IS NULL) AND (op = ANY (ARRAY['start'::text, 'restore'::text, 'finish'::text, 'join'::text, 'reshard'::text, 'prepare'::text, 'fragment'::text, 'commit'::text, 'abort'::text, 'pin'::text, 'release'::text, 'hold'::text])));

CREATE INDEX events_of_redos ON ledger_state.events USING btree (run, op, launch, "position") WHERE ((code IS NULL) AND (op = ANY (ARRAY['retire'::text, 'end_redo'::text])) AND ((op = 'end_redo'::text) OR (json_typeof(((data -> 'evidence'::text) -> 'drift'::text)) = 'number'::text)));

CREATE INDEX events_refused ON ledger_state.events USING btree (run, "position") WHERE (code IS NOT NULL);

CREATE INDEX flushes_by_id ON ledger_state.flushes USING btree (run, last_id) WHERE (last_id IS NOT NULL);

CREATE INDEX flushes_by_key ON ledger_state.flushes USING btree (run, pack, first_member);

CREATE INDEX keys_by_call ON ledger_state.keys USING btree (run, rollout, call, recorded);

CREATE INDEX keys_let_go ON ledger_state.keys USING btree (run, COALESCE(rollout, ''::text), recorded) WHERE (died IS NOT NULL);

CREATE INDEX rollouts_by_shard ON ledger_state.rollouts USING btree (run, shard);

CREATE INDEX tombstones_by_rollout ON ledger_state.tombstones USING btree (run, rollout) WHERE (rollout IS NOT NULL);

CREATE TRIGGER append_only BEFORE UPDATE OF run, at, role, host, file, events, hash OR TRUNCATE ON ledger_state.archives FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();

ALTER TABLE ledger_state.archives ENABLE ALWAYS TRIGGER append_only;

CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON ledger_state.events FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();

ALTER TABLE ledger_state.events ENABLE ALWAYS TRIGGER append_only;

CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON ledger_state.flushes FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();

ALTER TABLE ledger_state.flushes ENABLE ALWAYS TRIGGER append_only;

CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON ledger_state.identities FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();

ALTER TABLE ledger_state.identities ENABLE ALWAYS TRIGGER append_only;

CREATE TRIGGER append_only BEFORE DELETE OR UPDATE OR TRUNCATE ON ledger_state.writers FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();

ALTER TABLE ledger_state.writers ENABLE ALWAYS TRIGGER append_only;

CREATE TRIGGER note_identity AFTER INSERT ON ledger_state.runs FOR EACH ROW EXECUTE FUNCTION ledger_state.note_identity();

CREATE TRIGGER only_archiving_deletes BEFORE DELETE ON ledger_state.events FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();

ALTER TABLE ledger_state.events ENABLE ALWAYS TRIGGER only_archiving_deletes;

CREATE TRIGGER only_archiving_deletes BEFORE DELETE ON ledger_state.flushes FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();

ALTER TABLE ledger_state.flushes ENABLE ALWAYS TRIGGER only_archiving_deletes;

CREATE TRIGGER only_erasing_deletes BEFORE DELETE ON ledger_state.archives FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();

ALTER TABLE ledger_state.archives ENABLE ALWAYS TRIGGER only_erasing_deletes;

CREATE TRIGGER only_erasing_deletes BEFORE DELETE ON ledger_state.identities FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();

ALTER TABLE ledger_state.identities ENABLE ALWAYS TRIGGER only_erasing_deletes;

CREATE TRIGGER only_the_archived_run AFTER DELETE ON ledger_state.events REFERENCING OLD TABLE AS erased FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();

ALTER TABLE ledger_state.events ENABLE ALWAYS TRIGGER only_the_archived_run;

CREATE TRIGGER only_the_archived_run AFTER DELETE ON ledger_state.flushes REFERENCING OLD TABLE AS erased FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();

ALTER TABLE ledger_state.flushes ENABLE ALWAYS TRIGGER only_the_archived_run;

CREATE TRIGGER only_the_erased_run BEFORE DELETE ON ledger_state.archives FOR EACH ROW WHEN ((old.erasing IS NULL)) EXECUTE FUNCTION ledger_state.refuse_change();

ALTER TABLE ledger_state.archives ENABLE ALWAYS TRIGGER only_the_erased_run;

CREATE TRIGGER only_the_erased_run AFTER DELETE ON ledger_state.identities REFERENCING OLD TABLE AS erased FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();

ALTER TABLE ledger_state.identities ENABLE ALWAYS TRIGGER only_the_erased_run;

CREATE TRIGGER only_writers AFTER INSERT ON ledger_state.events FOR EACH ROW WHEN (((new.op <> ALL (ARRAY['condemn'::text, 'deleted'::text])) AND (NOT has_table_privilege(('ledger_state.rollouts'::regclass)::oid, 'INSERT'::text)))) EXECUTE FUNCTION ledger_state.refuse_writers_event();
