-- Makes a checkpoint's rollouts the live ones, or none where the checkpoint is null: the set-based form of
-- `_replace_rollouts` in core/effects.py. A blank line parts the statements.
DELETE FROM ledger_state.claims WHERE run = %(run)s

DELETE FROM ledger_state.rollouts WHERE run = %(run)s

INSERT INTO ledger_state.rollouts (run, rollout, shard, attempt, admitted, completed)
SELECT run, rollout, shard, attempt + (completed IS NULL)::integer, admitted, completed
FROM ledger_state.captures WHERE run = %(run)s AND checkpoint = %(checkpoint)s::bigint

-- Only keys whose standing changes are written: a live one dies, and a dead one begins another life.
-- lookups.py explains the BETWEEN and the ORDER BY.
UPDATE ledger_state.keys AS k SET
    earlier = CASE WHEN k.died IS NULL THEN k.earlier ELSE k.earlier || ARRAY[k.born, k.died] END,
    born = CASE WHEN k.died IS NULL THEN k.born ELSE %(position)s::bigint END,
    died = CASE WHEN k.died IS NULL THEN %(position)s::bigint END,
    ground = CASE WHEN k.died IS NULL THEN %(ground)s::text END
WHERE k.run = %(run)s AND k.rollout IS NOT NULL AND (k.died IS NULL) <> EXISTS (
    SELECT FROM ledger_state.captures AS c
    WHERE c.run = k.run AND c.rollout BETWEEN k.rollout AND k.rollout AND c.checkpoint = %(checkpoint)s::bigint
      AND ledger_state.was_held_at(k.born, k.died, k.earlier, c.at)
    ORDER BY c.rollout OFFSET 0)
