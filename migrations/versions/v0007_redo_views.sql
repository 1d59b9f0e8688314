-- Whether the redo log holds a key: a `retire` let it go, and nothing has trimmed the log past that since.
CREATE FUNCTION ledger_state.in_redo_log(ground text, died bigint, redo_from bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (ground = 'retired' AND died > redo_from) IS TRUE;

-- The rule, for keys that are not condemned. OFFSET 0 keeps each test a look-up in an index.
CREATE OR REPLACE VIEW ledger_state.judged_keys AS
SELECT k.*, k.ctid AS place,
    CASE
        WHEN k.died IS NULL THEN true
        WHEN ledger_state.in_redo_log(k.ground, k.died, (SELECT redo_from FROM ledger_state.runs WHERE id = k.run))
            THEN true
        WHEN k.checkpoint IS NOT NULL THEN EXISTS (
            SELECT FROM ledger_state.checkpoints AS c
            WHERE c.run = k.run AND c.checkpoint = k.checkpoint AND c.ended IS NULL OFFSET 0)
        ELSE EXISTS (
            SELECT FROM ledger_state.captures AS c
            WHERE c.run = k.run AND c.rollout = k.rollout
              AND ledger_state.was_held_at(k.born, k.died, k.earlier, c.at) OFFSET 0)
    END AS protected
FROM ledger_state.keys AS k;

-- Tombstones have a branch for each state, so that asking for another state reads none of them.
CREATE OR REPLACE VIEW ledger.protection AS
SELECT r.name AS run, k.key, k.kind, k.bytes,
    CASE WHEN k.protected THEN 'protected' ELSE 'collectable' END AS state,
    CASE
        WHEN k.died IS NULL THEN CASE k.kind WHEN 'chunk' THEN 'prefix' ELSE 'terminal_row' END
        WHEN ledger_state.in_redo_log(k.ground, k.died, r.redo_from) THEN 'redo_log'
        WHEN k.protected THEN 'checkpoint'
        ELSE k.ground
    END AS reason,
    k.rollout, k.call
FROM ledger_state.judged_keys AS k JOIN ledger_state.runs AS r ON r.id = k.run
UNION ALL
SELECT t.name, t.key, t.kind, t.bytes, 'condemned', t.ground, t.rollout, t.call
FROM ledger_state.condemned_keys AS t WHERE t.deleted IS NULL
UNION ALL
SELECT t.name, t.key, t.kind, t.bytes, 'deleted', t.ground, t.rollout, t.call
FROM ledger_state.condemned_keys AS t WHERE t.deleted IS NOT NULL;

CREATE OR REPLACE VIEW ledger.holders AS
SELECT r.name AS run, k.key, k.kind, k.bytes, k.rollout, k.call,
    CASE WHEN k.died IS NULL THEN 'call' ELSE 'redo_log' END AS holder, NULL::bigint AS checkpoint
FROM ledger_state.keys AS k JOIN ledger_state.runs AS r ON r.id = k.run
WHERE k.died IS NULL OR ledger_state.in_redo_log(k.ground, k.died, r.redo_from)
UNION ALL
SELECT r.name, h.key, h.kind, h.bytes, h.rollout, h.call, 'checkpoint', h.checkpoint
FROM ledger_state.checkpoint_holds AS h JOIN ledger_state.runs AS r ON r.id = h.run;

-- Deleted keys have a branch of their own, which `state <> 'deleted'` removes from the plan: only it grows with age.
CREATE OR REPLACE VIEW ledger.storage AS
SELECT r.name AS run, s.kind,
    CASE WHEN s.live OR s.redo OR s.checkpoint IS NOT NULL THEN 'protected' ELSE 'collectable' END AS state,
    CASE
        WHEN s.live THEN 'call'
        WHEN s.redo THEN 'redo_log'
        WHEN s.checkpoint IS NOT NULL THEN 'checkpoint'
        WHEN EXISTS (SELECT FROM ledger_state.holds WHERE run = r.id) THEN 'hold'
    END AS holder,
    s.checkpoint, s.keys, s.bytes
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (
    SELECT k.kind, k.died IS NULL AS live, ledger_state.in_redo_log(k.ground, k.died, r.redo_from) AS redo,
        CASE
            WHEN k.died IS NULL OR ledger_state.in_redo_log(k.ground, k.died, r.redo_from) THEN NULL
            WHEN k.checkpoint IS NOT NULL THEN (
                SELECT checkpoint FROM ledger_state.checkpoints
                WHERE run = k.run AND checkpoint = k.checkpoint AND ended IS NULL)
            ELSE (
                SELECT max(checkpoint) FROM ledger_state.captures
                WHERE run = k.run AND rollout = k.rollout AND ledger_state.was_held_at(k.born, k.died, k.earlier, at))
        END AS checkpoint,
        count(*) AS keys, coalesce(sum(k.bytes), 0) AS bytes
    FROM ledger_state.keys AS k WHERE k.run = r.id GROUP BY 1, 2, 3, 4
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
    (SELECT count(*) FROM ledger_state.redo_entries WHERE run = r.id AND retired > r.redo_from) AS redo_rollouts
FROM ledger_state.runs AS r;

CREATE VIEW ledger.redo AS
SELECT r.name AS run, o.rollout, o.redo_position AS position, o.redo_outcome AS outcome, o.redo_batch AS batch
FROM ledger_state.rollouts AS o JOIN ledger_state.runs AS r ON r.id = o.run
WHERE o.redo_position IS NOT NULL;

COMMENT ON VIEW ledger.redo IS
    'The live rollouts that came back from the redo log, which the trainer has yet to learn from again.';
COMMENT ON COLUMN ledger.redo.run IS 'The run''s name.';
COMMENT ON COLUMN ledger.redo.rollout IS 'The rollout''s name.';
COMMENT ON COLUMN ledger.redo.position IS
    'The position of its first retirement that going forward undid. Sort by this for the order of learning.';
COMMENT ON COLUMN ledger.redo.outcome IS 'That retirement''s outcome: trained or dropped.';
COMMENT ON COLUMN ledger.redo.batch IS 'The number that it shared with the rollouts retired with it, if it had one.';

COMMENT ON COLUMN ledger.runs.redo IS 'Whether the run keeps a redo log.';
COMMENT ON COLUMN ledger.runs.went_forward IS 'Whether the current launch was opened by a restore that went forward.';
COMMENT ON COLUMN ledger.runs.redo_rollouts IS 'How many retired rollouts the redo log holds now.';

COMMENT ON COLUMN ledger.protection.reason IS
    'While protected: prefix, terminal_row, redo_log or checkpoint, the first that applies. '
    'Afterwards the ground, as in deletions.ground.';
COMMENT ON VIEW ledger.holders IS
    'Each protected key, once for the live call or the redo log, and once for each checkpoint that protects it.';
COMMENT ON COLUMN ledger.holders.holder IS 'call, redo_log or checkpoint.';
COMMENT ON COLUMN ledger.holders.checkpoint IS 'The checkpoint that holds it. Null for any other holder.';
COMMENT ON COLUMN ledger.storage.holder IS
    'The first of call, redo_log and checkpoint that holds the keys; hold for collectable keys that a hold keeps.';
