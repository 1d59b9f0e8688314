-- Makes a checkpoint's rollouts the live ones, or none where the checkpoint is null: the set-based form of
-- `_replace_rollouts` in core/effects.py. A blank line parts the statements.
--
-- Only keys whose state changes are written: a live one is let go, and one that was let go begins another life. They
-- are found by way of the rollouts, since without a collector most of a run's keys belong to rollouts long retired.
-- lookups.py explains the BETWEEN and the ORDER BY.
UPDATE ledger_state.keys SET
    earlier = CASE WHEN died IS NULL THEN earlier ELSE earlier || ARRAY[born, died] END,
    born = CASE WHEN died IS NULL THEN born ELSE %(position)s::bigint END,
    died = CASE WHEN died IS NULL THEN %(position)s::bigint END,
    ground = CASE WHEN died IS NULL THEN %(ground)s::text END
WHERE ctid = ANY (ARRAY(
    SELECT k.ctid FROM (
        SELECT rollout, max(at) AS captured FROM (
            SELECT rollout, NULL AS at FROM ledger_state.rollouts WHERE run = %(run)s
            UNION ALL
            SELECT rollout, at FROM ledger_state.captures WHERE run = %(run)s AND checkpoint = %(checkpoint)s::bigint
        ) AS live_or_captured GROUP BY rollout
    ) AS o, LATERAL (
        SELECT ctid, born, died, earlier FROM ledger_state.keys
        WHERE run = %(run)s AND rollout BETWEEN o.rollout AND o.rollout ORDER BY rollout OFFSET 0) AS k
    WHERE (k.died IS NULL) <> (ledger_state.was_held_at(k.born, k.died, k.earlier, o.captured) IS TRUE)))

DELETE FROM ledger_state.claims WHERE run = %(run)s

DELETE FROM ledger_state.rollouts WHERE run = %(run)s

INSERT INTO ledger_state.rollouts (run, rollout, shard, attempt, admitted, completed)
SELECT run, rollout, shard, attempt + (completed IS NULL)::integer, admitted, completed
FROM ledger_state.captures WHERE run = %(run)s AND checkpoint = %(checkpoint)s::bigint
