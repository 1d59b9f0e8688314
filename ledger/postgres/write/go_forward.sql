-- Makes the redo log's rollouts live again, and supersedes every attempt: the set-based form of `_go_forward` in
-- core/effects.py. A blank line parts the statements.
DELETE FROM ledger_state.claims WHERE run = %(run)s

UPDATE ledger_state.rollouts SET attempt = attempt + 1 WHERE run = %(run)s AND completed IS NULL

INSERT INTO ledger_state.rollouts
    (run, rollout, shard, attempt, admitted, completed, redo_position, redo_outcome, redo_batch)
SELECT run, rollout,
    CASE WHEN shard IN (SELECT unnest(%(shards)s::text[])) THEN shard ELSE (%(shards)s::text[])[1] END,
    attempt + (completed IS NULL)::integer, admitted, completed, redo_position, redo_outcome, redo_batch
FROM ledger_state.redo_entries
WHERE run = %(run)s AND retired > (SELECT redo_from FROM ledger_state.runs WHERE id = %(run)s)

-- lookups.py explains the BETWEEN and the ORDER BY.
UPDATE ledger_state.keys
SET earlier = earlier || ARRAY[born, died], born = %(position)s::bigint, died = NULL, ground = NULL
WHERE ctid = ANY (ARRAY(
    SELECT k.ctid FROM ledger_state.redo_entries AS e, LATERAL (
        SELECT ctid, died FROM ledger_state.keys
        WHERE run = e.run AND rollout BETWEEN e.rollout AND e.rollout ORDER BY rollout OFFSET 0) AS k
    WHERE e.run = %(run)s AND e.retired > (SELECT redo_from FROM ledger_state.runs WHERE id = %(run)s)
      AND k.died = e.retired))
