-- A stay is a span for which a rollout was live on one shard. A checkpoint prepared during it captures the rollout at
-- that shard's fragment or at the stay's end. Restoring that checkpoint begins another stay, and so does coming back
-- from the redo log. A comeback's source is the nth checkpoint, or minus the position of a `retire`.
CREATE OR REPLACE FUNCTION ledger_state.logged_captures(run_id integer)
RETURNS TABLE (rollout text, checkpoint bigint, at bigint, ended bigint)
LANGUAGE sql STABLE AS $$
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

-- Each call, with the events that made it let go of whatever it held.
CREATE OR REPLACE FUNCTION ledger_state.logged_endings(run_id integer) RETURNS TABLE (rollout text, call text, endings bigint[])
LANGUAGE sql STABLE AS $$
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
