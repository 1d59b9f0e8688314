-- Looking back along a line of history. A `line` is from, to, from, to, …: the stretches of the log that lead to a
-- moment, each without its `to`.
CREATE FUNCTION ledger_state.next_after(point bigint, sorted bigint[]) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN sorted[width_bucket(point, sorted) + 1];

CREATE FUNCTION ledger_state.never() RETURNS bigint LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN 9223372036854775807;

CREATE FUNCTION ledger_state.stretches(line bigint[]) RETURNS int8multirange
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (
    SELECT coalesce(range_agg(int8range(line[n], line[n + 1])), '{}') FROM generate_series(1, cardinality(line), 2) AS n);

-- The shards that these rollouts have had on a line. One that was not admitted on it has none.
CREATE FUNCTION ledger_state.homes(run_id integer, names text[], line bigint[])
RETURNS TABLE (rollout text, shard text, since bigint, until bigint)
LANGUAGE sql STABLE AS $$
    WITH placed AS (
        SELECT admitted.* FROM unnest(names) AS name
        CROSS JOIN LATERAL (
            SELECT rollout, data ->> 'shard' AS shard, position FROM ledger_state.events
            WHERE run = run_id AND rollout = name AND op = 'admit' AND code IS NULL OFFSET 0
        ) AS admitted
        UNION ALL
        SELECT move.key, move.value, position FROM ledger_state.events, json_each_text(data -> 'moves') AS move
        WHERE run = run_id AND op = 'reshard' AND code IS NULL AND cardinality(names) > 0
          AND (move.key IN (SELECT unnest(names))) IS TRUE
    ), on_the_line AS (
        SELECT *, lag(shard) OVER (PARTITION BY rollout ORDER BY position) AS before
        FROM placed WHERE width_bucket(position, line) % 2 = 1
    )
    SELECT rollout, shard, position,
        lead(position, 1, ledger_state.never()) OVER (PARTITION BY rollout ORDER BY position)
    FROM on_the_line WHERE shard IS DISTINCT FROM before
$$;
