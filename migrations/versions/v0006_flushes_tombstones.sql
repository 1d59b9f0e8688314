-- One row for the chunks of a rollout that were let go together and condemned together, if flushes cut them. The log has
-- the rest of each one's tombstone, at its position in `recorded`.
CREATE TABLE ledger_state.chunk_tombstones (
    run integer NOT NULL,
    rollout text COLLATE "C" NOT NULL,
    ground text NOT NULL,
    condemned bigint NOT NULL,
    died bigint NOT NULL,
    recorded bigint[] NOT NULL,
    PRIMARY KEY (run, rollout, condemned, died)
);
ALTER TABLE ledger_state.chunk_tombstones ALTER COLUMN run SET STATISTICS 0;

-- The collector takes keys in this order, so that a rollout's are condemned together.
DROP INDEX ledger_state.keys_let_go;
CREATE INDEX keys_let_go ON ledger_state.keys (run, coalesce(rollout, ''), recorded) WHERE died IS NOT NULL;

-- No index has the keys of the second branch. A condition on `grouped` removes either branch from the plan. Each has
-- the run's `name` itself, because a join outside the union could not narrow what the branches read.
CREATE VIEW ledger_state.all_tombstones AS
SELECT run, key, kind, ground, condemned, rollout, call, checkpoint, bytes, recorded, died, false AS grouped, r.name
FROM ledger_state.tombstones LEFT JOIN ledger_state.runs AS r ON r.id = run
UNION ALL
SELECT t.run, (
        SELECT pack || '#' || first_member + e.cut_nth FROM ledger_state.flushes
        WHERE run = t.run AND position = cut.position - e.cut_nth),
    'chunk', t.ground, t.condemned, t.rollout, e.call, NULL, e.cut_bytes, cut.position, t.died, true, r.name
FROM ledger_state.chunk_tombstones AS t
LEFT JOIN ledger_state.runs AS r ON r.id = t.run
CROSS JOIN unnest(t.recorded) AS cut (position)
CROSS JOIN LATERAL (
    SELECT call, cut_nth, cut_bytes FROM ledger_state.events WHERE run = t.run AND position = cut.position OFFSET 0
) AS e;

CREATE OR REPLACE VIEW ledger_state.condemned_keys AS
SELECT t.run, t.key, t.kind, t.ground, t.condemned, t.rollout, t.call, t.checkpoint, t.bytes, t.recorded, t.died,
    d.deleted, t.grouped, t.name
FROM ledger_state.all_tombstones AS t
LEFT JOIN LATERAL (
    SELECT position AS deleted FROM (
        SELECT * FROM ledger_state.deletions WHERE run = t.run AND stem = (SELECT ledger_state.stem_of(t.key)) OFFSET 0
    ) AS of_stem
    WHERE ledger_state.has_key(stem, bitmap, t.key) LIMIT 1
) AS d ON true;

-- The cut that recorded this key, if a flush did.
CREATE FUNCTION ledger_state.flushed_cut(run_id integer, of_key text)
RETURNS TABLE (recorded bigint, rollout text)
LANGUAGE sql STABLE ROWS 1 AS $$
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

-- One row of `condemned_keys`, through indexes.
CREATE FUNCTION ledger_state.find_condemned(run_id integer, of_key text) RETURNS SETOF ledger_state.condemned_keys
LANGUAGE sql STABLE ROWS 1 AS $$
    SELECT * FROM ledger_state.condemned_keys WHERE NOT grouped AND run = run_id AND key = of_key
    UNION ALL
    SELECT t.* FROM ledger_state.flushed_cut(run_id, of_key) AS cut
    CROSS JOIN LATERAL (
        SELECT * FROM ledger_state.condemned_keys
        WHERE grouped AND run = run_id AND rollout = cut.rollout AND recorded = cut.recorded OFFSET 0
    ) AS t
$$;

CREATE OR REPLACE VIEW ledger_state.undeleted_keys AS
SELECT u.run, w.key, t.kind, t.bytes
FROM ledger_state.undeleted AS u
CROSS JOIN LATERAL (
    SELECT ledger_state.key_after(u.stem, n) AS key FROM generate_series(0, 8 * length(u.bitmap) - 1) AS n
    WHERE get_bit(u.bitmap, n) = 1 OFFSET 0
) AS w
CROSS JOIN LATERAL (
    (SELECT kind, bytes FROM ledger_state.tombstones WHERE run = u.run AND key BETWEEN w.key AND w.key ORDER BY key)
    UNION ALL
    -- As `flushed_cut` does, which an auditor has no right to call.
    SELECT 'chunk', (
        SELECT cut_bytes FROM ledger_state.events
        WHERE run = u.run AND position = f.position + split_part(w.key, '#', -1)::bigint - f.first_member)
    FROM (
        SELECT position, first_member FROM ledger_state.flushes
        WHERE run = u.run AND pack = split_part(w.key, '#', 1)
          AND first_member <= CASE WHEN ledger_state.is_numbered(w.key) THEN split_part(w.key, '#', -1)::bigint END
        ORDER BY first_member DESC LIMIT 1
    ) AS f
    LIMIT 1
) AS t;

-- As before, but with the name from `condemned_keys`.
CREATE OR REPLACE VIEW ledger.deletions AS
SELECT t.name AS run, t.key, t.kind, t.bytes, t.rollout, t.call,
    CASE WHEN t.deleted IS NULL THEN 'condemned' ELSE 'deleted' END AS state,
    t.ground, t.given AS ground_position,
    (SELECT op FROM ledger_state.events WHERE run = t.run AND position = t.given) AS ground_event,
    (SELECT at FROM ledger_state.events WHERE run = t.run AND position = t.given) AS ground_at,
    t.condemned AS condemned_position,
    (SELECT at FROM ledger_state.events WHERE run = t.run AND position = t.condemned) AS condemned_at,
    t.deleted AS deleted_position,
    (SELECT at FROM ledger_state.events WHERE run = t.run AND position = t.deleted) AS deleted_at,
    (SELECT role FROM ledger_state.signed_events WHERE run = t.run AND position = t.latest) AS role,
    (SELECT host FROM ledger_state.signed_events WHERE run = t.run AND position = t.latest) AS host,
    (SELECT pid FROM ledger_state.signed_events WHERE run = t.run AND position = t.latest) AS pid
FROM (
    SELECT gone.*, coalesce(gone.deleted, gone.condemned) AS latest,
        CASE gone.kind
            WHEN 'orphan' THEN gone.condemned
            WHEN 'state' THEN (
                SELECT ended FROM ledger_state.checkpoints WHERE run = gone.run AND checkpoint = gone.checkpoint)
            ELSE gone.died
        END AS given
    FROM ledger_state.condemned_keys AS gone
) AS t;

CREATE FUNCTION ledger.find_keys(run text, name text) RETURNS SETOF ledger.protection
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off ROWS 1 AS $$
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
$$;
COMMENT ON FUNCTION ledger.find_keys IS
    'The rows of ledger.protection for one key, or for the keys of one pack. It stays quick however many keys are deleted.';
