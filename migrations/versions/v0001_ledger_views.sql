-- Whether a call held a key at a position. `earlier` is born, died, born, died… of the lives before a restore.
CREATE FUNCTION ledger_state.was_held_at(born bigint, died bigint, earlier bigint[], at bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN born < at THEN died IS NULL OR at <= died
    ELSE earlier IS NOT NULL AND width_bucket(at - 1, earlier) % 2 = 1
END;

-- The rule, for keys that are not condemned. OFFSET 0 keeps each test a look-up in an index.
CREATE VIEW ledger_state.judged_keys AS
SELECT k.*, k.ctid AS place,
    CASE
        WHEN k.died IS NULL THEN true
        WHEN k.checkpoint IS NOT NULL THEN EXISTS (
            SELECT FROM ledger_state.checkpoints AS c
            WHERE c.run = k.run AND c.checkpoint = k.checkpoint AND c.ended IS NULL OFFSET 0)
        ELSE EXISTS (
            SELECT FROM ledger_state.captures AS c
            WHERE c.run = k.run AND c.rollout = k.rollout
              AND ledger_state.was_held_at(k.born, k.died, k.earlier, c.at) OFFSET 0)
    END AS protected
FROM ledger_state.keys AS k;

-- Keys that differ only in a number after a `#` go in blocks of 256. A block's first key is its stem, and bit n stands
-- for the nth key after that. Any other key is bit 0 of itself.
CREATE FUNCTION ledger_state.is_numbered(key text) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN right(key, 11) COLLATE "C" ~ '.#(0|[1-9][0-9]{0,8})$';

CREATE FUNCTION ledger_state.stem_of(key text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN ledger_state.is_numbered(key)
    THEN rtrim(key, '0123456789') || (split_part(key, '#', -1)::integer / 256 * 256)::text ELSE key END;

-- For a key of the bitmap's stem.
CREATE FUNCTION ledger_state.has_key(stem text, bitmap bytea, key text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN key = stem THEN get_bit(bitmap, 0) = 1
    WHEN split_part(key, '#', -1)::integer % 256 >= 8 * length(bitmap) THEN false
    ELSE get_bit(bitmap, split_part(key, '#', -1)::integer % 256) = 1
END;

CREATE FUNCTION ledger_state.key_after(stem text, n integer) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN n = 0 THEN stem ELSE rtrim(stem, '0123456789') || (split_part(stem, '#', -1)::integer + n)::text END;

-- The keys that are condemned and not yet deleted, at a cost that follows their number and not the run's age.
CREATE VIEW ledger_state.undeleted_keys AS
SELECT u.run, t.key, t.kind, t.bytes
FROM ledger_state.undeleted AS u
CROSS JOIN LATERAL (
    SELECT ledger_state.key_after(u.stem, n) AS key FROM generate_series(0, 8 * length(u.bitmap) - 1) AS n
    WHERE get_bit(u.bitmap, n) = 1 OFFSET 0
) AS w
CROSS JOIN LATERAL (
    SELECT key, kind, bytes FROM ledger_state.tombstones
    WHERE run = u.run AND key BETWEEN w.key AND w.key ORDER BY key OFFSET 0
) AS t;

-- The stem is a subquery so that it is worked out once for each key, and the rest is fenced so that it cannot become a
-- join on `run` alone.
CREATE VIEW ledger_state.condemned_keys AS
SELECT t.*, d.deleted
FROM ledger_state.tombstones AS t
LEFT JOIN LATERAL (
    SELECT position AS deleted FROM (
        SELECT * FROM ledger_state.deletions WHERE run = t.run AND stem = (SELECT ledger_state.stem_of(t.key)) OFFSET 0
    ) AS of_stem
    WHERE ledger_state.has_key(stem, bitmap, t.key) LIMIT 1
) AS d ON true;

CREATE SCHEMA IF NOT EXISTS ledger;

CREATE VIEW ledger.schema_version AS SELECT DISTINCT version_num::text AS version FROM ledger_state.alembic_version;

CREATE VIEW ledger.events AS
SELECT r.name AS run, e.position, CASE WHEN e.code IS NULL THEN e.op ELSE 'refused' END AS type,
    e.launch, e.rollout, e.call, e.at,
    e.data::jsonb || jsonb_strip_nulls(
        jsonb_build_object('op', e.op, 'code', e.code, 'rollout', e.rollout, 'call', e.call)) AS data,
    e.answer::jsonb AS answer, e.op, e.code, e.id, e.version, w.role, w.host, w.pid
FROM ledger_state.events AS e
JOIN ledger_state.runs AS r ON r.id = e.run
LEFT JOIN ledger_state.writers AS w ON w.id = e.writer;

-- Tombstones have a branch for each state, so that asking for another state reads none of them.
CREATE VIEW ledger.protection AS
SELECT r.name AS run, k.key, k.kind, k.bytes,
    CASE WHEN k.protected THEN 'protected' ELSE 'collectable' END AS state,
    CASE
        WHEN k.died IS NULL THEN CASE k.kind WHEN 'chunk' THEN 'prefix' ELSE 'terminal_row' END
        WHEN k.protected THEN 'checkpoint'
        ELSE k.ground
    END AS reason,
    k.rollout, k.call
FROM ledger_state.judged_keys AS k JOIN ledger_state.runs AS r ON r.id = k.run
UNION ALL
SELECT r.name, t.key, t.kind, t.bytes, 'condemned', t.ground, t.rollout, t.call
FROM ledger_state.condemned_keys AS t JOIN ledger_state.runs AS r ON r.id = t.run WHERE t.deleted IS NULL
UNION ALL
SELECT r.name, t.key, t.kind, t.bytes, 'deleted', t.ground, t.rollout, t.call
FROM ledger_state.condemned_keys AS t JOIN ledger_state.runs AS r ON r.id = t.run WHERE t.deleted IS NOT NULL;

CREATE VIEW ledger.rollouts AS
SELECT r.name AS run, o.rollout, o.shard, o.attempt, o.completed IS NOT NULL AS complete
FROM ledger_state.rollouts AS o JOIN ledger_state.runs AS r ON r.id = o.run;

CREATE VIEW ledger.calls AS
SELECT r.name AS run, o.rollout, c.call,
    CASE WHEN c.sealed THEN 'sealed' WHEN c.held THEN 'running' ELSE 'offered' END AS state, c.tokens
FROM ledger_state.rollouts AS o
JOIN ledger_state.runs AS r ON r.id = o.run
CROSS JOIN LATERAL (
    SELECT call, bool_or(sealed) AS sealed, bool_or(held) AS held, max(tokens) AS tokens
    FROM (
        SELECT call, kind = 'terminal' AS sealed, false AS held, tokens
        FROM ledger_state.keys WHERE run = o.run AND rollout = o.rollout AND died IS NULL
        UNION ALL
        SELECT call, false, true, 0
        FROM ledger_state.claims WHERE run = o.run AND rollout = o.rollout AND holder = o.attempt
    ) AS traces
    GROUP BY call
) AS c;

CREATE VIEW ledger.checkpoints AS
SELECT r.name AS run, c.checkpoint, c.label, c.weight_version, c.parent, c.pinned, c.state,
    c.launch, c.checkpoint IS NOT DISTINCT FROM r.head AS head, c.meta::jsonb AS meta
FROM ledger_state.checkpoints AS c JOIN ledger_state.runs AS r ON r.id = c.run;
