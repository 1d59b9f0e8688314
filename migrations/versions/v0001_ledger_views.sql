-- Whether a call held a key at a position. `earlier` is born, died, born, died… of the lives before a restore.
CREATE FUNCTION ledger_state.was_held_at(born bigint, died bigint, earlier bigint[], at bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN born < at THEN died IS NULL OR at <= died
    ELSE earlier IS NOT NULL AND width_bucket(at - 1, earlier) % 2 = 1
END;

-- The rule, for keys that are not condemned. OFFSET 0 keeps each test a look-up in an index.
CREATE VIEW ledger_state.judged_keys AS
SELECT k.*,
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
SELECT r.name, t.key, t.kind, t.bytes, CASE WHEN t.deleted IS NULL THEN 'condemned' ELSE 'deleted' END, t.ground,
    t.rollout, t.call
FROM ledger_state.tombstones AS t JOIN ledger_state.runs AS r ON r.id = t.run;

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
