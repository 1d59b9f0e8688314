-- The rule in SQL, for keys that are not condemned. The views below and the collector all ask this one.
-- PostgreSQL works out only the columns that a query uses, and OFFSET 0 keeps each test a look-up in an index.
CREATE OR REPLACE VIEW ledger_state.judged_keys AS
SELECT k.*, k.ctid AS place,
    CASE WHEN k.died IS NULL OR h.in_redo_log THEN true ELSE h.checkpoints <> '{}' END AS protected,
    h.in_redo_log, h.checkpoints
FROM ledger_state.keys AS k
CROSS JOIN LATERAL (
    SELECT ledger_state.in_redo_log(k.ground, k.died, (SELECT redo_from FROM ledger_state.runs WHERE id = k.run))
            AS in_redo_log,
        CASE
            WHEN k.checkpoint IS NOT NULL THEN ARRAY(
                SELECT c.checkpoint FROM ledger_state.checkpoints AS c
                WHERE c.run = k.run AND c.checkpoint = k.checkpoint AND c.ended IS NULL OFFSET 0)
            ELSE ARRAY(
                SELECT c.checkpoint FROM ledger_state.captures AS c
                WHERE c.run = k.run AND c.rollout = k.rollout
                  AND ledger_state.was_held_at(k.born, k.died, k.earlier, c.at) OFFSET 0)
        END AS checkpoints
) AS h;

CREATE OR REPLACE VIEW ledger.holders AS
SELECT r.name AS run, k.key, k.kind, k.bytes, k.rollout, k.call,
    CASE WHEN k.died IS NULL THEN 'call' ELSE 'redo_log' END AS holder, NULL::bigint AS checkpoint
FROM ledger_state.judged_keys AS k JOIN ledger_state.runs AS r ON r.id = k.run
WHERE k.died IS NULL OR k.in_redo_log
UNION ALL
SELECT r.name, k.key, k.kind, k.bytes, k.rollout, k.call, 'checkpoint', holding.checkpoint
FROM ledger_state.judged_keys AS k JOIN ledger_state.runs AS r ON r.id = k.run
CROSS JOIN LATERAL (SELECT unnest(k.checkpoints) AS checkpoint) AS holding;

DROP VIEW ledger_state.checkpoint_holds;

-- Each launch states its `keep_for` in the `meta` of the event that opens it. So that holds while the job is down, which
-- is when a post-mortem needs it, and ends with a launch that does not state it.
CREATE OR REPLACE VIEW ledger.runs AS
SELECT r.name AS run, r.mode, r.finished, r.launch, r.head, r.open AS open_checkpoint, r.keep,
    (SELECT count(*) FROM ledger_state.shards WHERE run = r.id AND active) AS shards,
    (SELECT count(*) FROM ledger_state.rollouts WHERE run = r.id) AS rollouts,
    (SELECT count(*) FROM ledger_state.holds WHERE run = r.id) AS holds,
    (SELECT coalesce(max(position), 0) FROM ledger_state.events WHERE run = r.id) AS position,
    (SELECT at FROM ledger_state.events WHERE run = r.id AND position = 1) AS started_at,
    (SELECT at FROM ledger_state.events WHERE run = r.id AND position = r.lineage[cardinality(r.lineage)])
        AS launched_at,
    (SELECT at FROM ledger_state.events WHERE run = r.id ORDER BY position DESC LIMIT 1) AS last_event_at,
    r.store, EXISTS (SELECT FROM ledger_state.marked_stores WHERE run = r.id) AS store_marked, r.uid,
    (SELECT data::jsonb -> 'meta' FROM ledger_state.events WHERE run = r.id AND position = 1) AS meta,
    r.redo_from IS NOT NULL AS redo, r.forwarded_at IS NOT NULL AS went_forward,
    (SELECT count(*) FROM ledger_state.redo_entries WHERE run = r.id AND retired > r.redo_from) AS redo_rollouts,
    coalesce((
        SELECT least(greatest(given::text::numeric, 0), 1e10)::float
        FROM ledger_state.events, LATERAL (SELECT data -> 'meta' -> 'prefix_ledger.keep_for' AS given) AS asked
        WHERE run = r.id AND position = r.lineage[cardinality(r.lineage)] AND json_typeof(given) = 'number'
    ), 0) AS keep_for
FROM ledger_state.runs AS r;

-- Deleted keys have a branch of their own, which `state <> 'deleted'` removes from the plan: only it grows with age.
CREATE OR REPLACE VIEW ledger.storage AS
SELECT r.name AS run, s.kind,
    CASE WHEN s.holder IS NOT NULL OR s.checkpoint IS NOT NULL THEN 'protected' ELSE 'collectable' END AS state,
    CASE
        WHEN s.holder IS NOT NULL THEN s.holder
        WHEN s.checkpoint IS NOT NULL THEN 'checkpoint'
        WHEN s.kept THEN 'keep_for'
        WHEN EXISTS (SELECT FROM ledger_state.holds WHERE run = r.id) THEN 'hold'
    END AS holder,
    s.checkpoint, s.keys, s.bytes
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (SELECT keep_for FROM ledger.runs WHERE run = r.name OFFSET 0) AS asked
CROSS JOIN LATERAL (
    SELECT kind, holder, checkpoint,
        CASE WHEN holder IS NULL AND checkpoint IS NULL AND ground = 'retired' AND asked.keep_for > 0 THEN EXISTS (
            SELECT FROM ledger_state.events WHERE run = r.id AND position = k.died
                AND extract(epoch FROM statement_timestamp() - at) < asked.keep_for OFFSET 0)
        ELSE false END AS kept,
        count(*) AS keys, coalesce(sum(bytes), 0) AS bytes
    FROM (
        SELECT kind, bytes, ground, died,
            CASE WHEN died IS NULL THEN 'call' WHEN in_redo_log THEN 'redo_log' END AS holder,
            CASE WHEN died IS NOT NULL AND NOT in_redo_log THEN (SELECT max(n) FROM unnest(checkpoints) AS n) END
                AS checkpoint
        FROM ledger_state.judged_keys WHERE run = r.id OFFSET 0
    ) AS k
    GROUP BY 1, 2, 3, 4
) AS s
UNION ALL
SELECT r.name, s.kind, 'condemned', NULL, NULL, s.keys, s.bytes
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (
    SELECT kind, count(*) AS keys, coalesce(sum(bytes), 0) AS bytes
    FROM ledger_state.undeleted_keys WHERE run = r.id GROUP BY kind
) AS s
UNION ALL
SELECT r.name, s.kind, 'deleted', NULL, NULL, s.keys, s.bytes
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (
    SELECT kind, sum(sign) AS keys, coalesce(sum(sign * bytes), 0) AS bytes
    FROM (
        SELECT kind, bytes, 1 AS sign FROM ledger_state.all_tombstones WHERE run = r.id
        UNION ALL
        SELECT kind, bytes, -1 FROM ledger_state.undeleted_keys WHERE run = r.id
    ) AS all_but_undeleted
    GROUP BY kind HAVING sum(sign) > 0
) AS s;

COMMENT ON COLUMN ledger.runs.keep_for IS
    'For how many seconds the current launch wants its retired rollouts kept, or 0.';
COMMENT ON COLUMN ledger.storage.holder IS
    'The first of call, redo_log and checkpoint that holds the keys. For collectable keys: keep_for or hold if that '
    'keeps them, and null if they only wait for the collector.';
