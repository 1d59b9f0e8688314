-- A rollout is placed on `shard`, or comes forward among `shards`, where it goes to the first if its own has left.
-- A withdrawn one is placed on '', which no shard is called, and stays there until it is admitted again.
CREATE OR REPLACE FUNCTION ledger_state.next_home(home text, shard text, shards text[]) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN coalesce(shard, CASE WHEN home <> '' AND home <> ALL (shards) THEN shards[1] ELSE home END);

-- The shards that these rollouts have had on the line that ends at `ending`. One that was not admitted on it has none.
CREATE OR REPLACE FUNCTION ledger_state.homes(run_id integer, names text[], ending bigint)
RETURNS TABLE (rollout text, shard text, since bigint, until bigint)
LANGUAGE sql STABLE AS $$
    WITH admits AS (
        SELECT admitted.* FROM unnest(names) AS name
        CROSS JOIN LATERAL (
            SELECT rollout, coalesce(data ->> 'shard', '') AS shard, position FROM ledger_state.events
            WHERE run = run_id AND rollout = name AND op IN ('admit', 'withdraw') AND code IS NULL OFFSET 0
        ) AS admitted
    ), reshards AS (
        SELECT position, data FROM ledger_state.events
        WHERE run = run_id AND op = 'reshard' AND code IS NULL
          AND position > (SELECT min(position) FROM admits) AND position < ending
    ), placed AS (
        SELECT rollout, shard, NULL::text[] AS shards, position FROM admits
        UNION ALL
        SELECT move.key, move.value, NULL, position FROM reshards, json_each_text(data -> 'moves') AS move
        WHERE (move.key IN (SELECT unnest(names))) IS TRUE
        UNION ALL
        SELECT unnest(names), NULL, shards, position FROM (
            SELECT DISTINCT next.* FROM reshards CROSS JOIN LATERAL (
                SELECT position, forward, shards FROM ledger_state.logged_restores
                WHERE run = run_id AND position > reshards.position ORDER BY position LIMIT 1
            ) AS next
        ) AS after_reshards WHERE forward
    ), on_the_line AS (
        SELECT rollout, position, ledger_state.home_after(shard, shards) OVER in_order AS shard
        FROM placed
        WHERE width_bucket(position, (SELECT ledger_state.line_to(run_id, ending, min(position)) FROM admits)) % 2 = 1
        WINDOW in_order AS (PARTITION BY rollout ORDER BY position)
    )
    SELECT rollout, shard, position,
        lead(position, 1, ledger_state.never()) OVER (PARTITION BY rollout ORDER BY position)
    FROM (SELECT *, lag(shard) OVER (PARTITION BY rollout ORDER BY position) AS before FROM on_the_line) AS steps
    WHERE shard IS DISTINCT FROM before
$$;

-- What happened to a rollout after a checkpoint's `prepare` and is still in the checkpoint, because it came before its
-- shard's fragment. These are those events, for each checkpoint at which `line` leaves a launch and `other` does not.
CREATE FUNCTION ledger_state.late_events(run_id integer, line bigint[], other bigint[])
RETURNS TABLE ("position" bigint, rollout text) LANGUAGE sql STABLE SET enable_nestloop = off AS $$
    SELECT late.position, late.rollout
    FROM (
        SELECT line[n] FROM generate_series(2, cardinality(line), 2) AS n
        EXCEPT SELECT other[n] FROM generate_series(2, cardinality(other), 2) AS n
    ) AS exits (position)
    CROSS JOIN LATERAL (
        SELECT * FROM ledger_state.checkpoints WHERE run = run_id AND checkpoint = (
            SELECT (answer ->> 'checkpoint')::bigint FROM ledger_state.events
            WHERE run = run_id AND position = exits.position - 1 AND op = 'prepare') OFFSET 0
    ) AS c
    CROSS JOIN LATERAL (
        WITH work AS (
            SELECT position, rollout FROM ledger_state.events
            WHERE run = run_id AND position BETWEEN c.prepared AND c.committed AND rollout IS NOT NULL AND code IS NULL
            UNION ALL
            SELECT position, rollout FROM ledger_state.logged_losses
            WHERE run = run_id AND position BETWEEN c.prepared AND c.committed)
        SELECT work.position, work.rollout FROM work
        JOIN ledger_state.homes(run_id, ARRAY(SELECT DISTINCT rollout FROM work), c.prepared) AS home
            ON home.rollout = work.rollout AND home.until = ledger_state.never()
        JOIN ledger_state.fragments AS f ON f.run = run_id AND f.checkpoint = c.checkpoint AND f.shard = home.shard
        WHERE work.position < f.position OFFSET 0
    ) AS late
$$;

CREATE OR REPLACE FUNCTION ledger_state.captured_late(run_id integer, line bigint[], other bigint[])
RETURNS int8multirange LANGUAGE sql STABLE AS $$
    SELECT coalesce(range_agg(int8range(position, position + 1)), '{}') FROM ledger_state.late_events(run_id, line, other)
$$;

-- What became of calls after a launch's restore and after each of its rejoins.
CREATE OR REPLACE FUNCTION ledger_state.takeovers(run_id integer, opened bigint, closed bigint)
RETURNS TABLE (recovery bigint, outcome text, calls bigint, tokens numeric)
LANGUAGE sql STABLE SET enable_nestloop = off AS $$
    WITH own AS (
        SELECT position, rollout, call, op, answer, coalesce(cut_attempt::text, data ->> 'attempt') AS attempt
        FROM ledger_state.events
        WHERE run = run_id AND position > opened AND position < closed AND code IS NULL AND NOT ledger_state.is_result(call)
          AND op IN ('begin', 'consume', 'cut', 'seal', 'supersede', 'complete', 'retire', 'withdraw')
        UNION ALL
        SELECT position, rollout, NULL, 'end_redo', NULL, NULL FROM ledger_state.logged_losses
        WHERE run = run_id AND position > opened AND position < closed
    ), steps AS (
        SELECT position, rollout, op, answer, lag(position) OVER of_call AS previous,
            CASE WHEN lead(attempt) OVER of_call = attempt THEN lead(op) OVER of_call END AS next,
            lag(attempt) OVER of_call IS DISTINCT FROM attempt AS first_of_attempt,
            min(position) FILTER (WHERE call IS NULL) OVER (PARTITION BY rollout ORDER BY position DESC) AS attempt_over
        FROM (
            -- A name that is admitted again counts its attempts from 1, so its lives must be kept apart.
            SELECT *, count(*) FILTER (WHERE op = 'withdraw') OVER (PARTITION BY rollout ORDER BY position DESC) AS life
            FROM own
        ) AS e
        WINDOW of_call AS (PARTITION BY rollout, life, call ORDER BY position)
    ), outcomes AS (
        SELECT position, rollout, coalesce(previous, 0) AS since, position AS until,
            CASE WHEN op = 'begin' OR next = 'begin' THEN 'restarted' ELSE 'recovered' END AS outcome,
            coalesce(answer ->> 'tokens', answer ->> 'declined_tokens')::bigint AS tokens
        FROM steps
        WHERE op = 'consume' OR (op = 'begin' AND first_of_attempt AND answer ->> 'declined_tokens' IS NOT NULL)
        UNION ALL
        SELECT position, rollout, position, coalesce(attempt_over, closed), 'lost', 0
        FROM steps WHERE op = 'begin' AND next IS NULL
    ), rejoins AS (
        SELECT data ->> 'shard' AS shard, array_agg(position ORDER BY position) AS at FROM ledger_state.events
        WHERE run = run_id AND op = 'join' AND code IS NULL AND position > opened AND position < closed
          AND answer ->> 'incarnation' <> '1'
        GROUP BY 1
    ), homes AS (
        SELECT rollout, since, until, rejoins.at
        FROM ledger_state.homes(run_id, ARRAY(SELECT DISTINCT rollout FROM outcomes), closed) JOIN rejoins USING (shard)
    ), blamed AS (
        -- An empty call is lost to the first rejoin after it. A takeover counts for the last one before it.
        SELECT o.outcome, o.tokens, coalesce(
            CASE WHEN o.outcome = 'lost' THEN min(hit.first) ELSE max(hit.last) END,
            CASE WHEN o.since = 0 THEN opened END) AS recovery
        FROM outcomes AS o
        LEFT JOIN homes AS home ON home.rollout = o.rollout AND (o.outcome <> 'lost' OR home.since < o.position)
        LEFT JOIN LATERAL (
            SELECT home.at[low + 1] AS first, home.at[high] AS last
            FROM width_bucket(greatest(o.since, home.since), home.at) AS low,
                width_bucket(least(o.until, home.until), home.at) AS high
            WHERE low < high OFFSET 0
        ) AS hit ON true
        GROUP BY o.position, o.outcome, o.tokens, o.since
    )
    SELECT recovery, outcome, count(*), sum(tokens) FROM blamed WHERE recovery IS NOT NULL GROUP BY recovery, outcome
$$;

-- What a launch did not have to generate, by its events before `closed`. A call from before the launch is reused if the
-- launch took it (by `consume`, or as part of a complete rollout), carried its rollout further, and never discarded it.
CREATE OR REPLACE FUNCTION ledger_state.reused_in(
    run_id integer, opened bigint, closed bigint, saved bigint,
    OUT rollouts bigint, OUT tokens numeric, OUT tokens_since_save numeric, OUT generating interval)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH carried_on AS (
        SELECT rollout, max(position) FILTER (WHERE op <> 'admit') AS advanced FROM ledger_state.events
        WHERE run = run_id AND position > opened AND position < closed AND code IS NULL
          AND op IN ('admit', 'cut', 'seal', 'complete', 'retire')
        GROUP BY rollout HAVING NOT bool_or(op = 'admit')
    ), own AS MATERIALIZED (
        SELECT e.*, c.advanced FROM carried_on AS c
        CROSS JOIN LATERAL (
            SELECT rollout, call, position, op, at, data, cut_tokens, cut_weights FROM ledger_state.events
            WHERE run = run_id AND rollout = c.rollout AND code IS NULL OFFSET 0
        ) AS e
        WHERE e.position < closed
    ), line AS MATERIALIZED (
        SELECT line AS bounds, ledger_state.stretches(line) + ledger_state.captured_late(run_id, line, '{}') AS spans,
            ARRAY(
                SELECT ARRAY[line[n], (
                    SELECT (data ->> 'weight_version')::bigint FROM ledger_state.events
                    WHERE run = run_id AND position = line[n] - 1)]
                FROM generate_series(2, cardinality(line), 2) AS n WHERE line[n] < line[n + 1]
            ) AS rollbacks  -- where each checkpoint that the line went back to was prepared, and its weights
        FROM ledger_state.line_to(run_id, closed, (SELECT min(position) FROM own)) AS line
    ), losses AS (
        -- A checkpoint that was open at an `end_redo` has captured some rollouts before it, and others after.
        SELECT rollout, position, calls FROM ledger_state.logged_losses
        WHERE run = run_id AND position > (SELECT min(position) FROM own) AND position < closed AND (
            position <@ (SELECT ledger_state.stretches(bounds) FROM line)
            OR (position, rollout) IN (SELECT late.* FROM line, ledger_state.late_events(run_id, bounds, '{}') AS late))
    ), on_the_line AS (
        SELECT * FROM own WHERE position <@ (SELECT spans FROM line)
        UNION ALL
        SELECT rollout, jsonb_array_elements_text(calls), position, 'end_redo', NULL, NULL, NULL, NULL, NULL FROM losses
    ), steps AS (
        SELECT *, lag(at) OVER (PARTITION BY rollout, call ORDER BY position) AS began,
            max(position) FILTER (WHERE op IN ('begin', 'end_redo')) OVER of_call AS begun,
            bool_or(op = 'consume' AND position > opened AND position < advanced) OVER of_call AS consumed,
            -- A `begin` shows that the rollout is under way again, also where a rollback undid its completion.
            max(position) FILTER (WHERE op IN ('begin', 'supersede', 'withdraw', 'end_redo')) OVER of_rollout AS reopened,
            max(position) FILTER (WHERE op = 'withdraw' OR (op = 'supersede' AND data ->> 'carry' = 'false'))
                OVER of_rollout AS emptied,
            max(position) FILTER (WHERE op = 'complete') OVER of_rollout AS completed,
            jsonb_agg(jsonb_build_object('at', position, 'calls', data -> 'calls'))
                FILTER (WHERE op = 'complete') OVER of_rollout AS trajectories
        FROM on_the_line
        WINDOW of_call AS (PARTITION BY rollout, call), of_rollout AS (PARTITION BY rollout)
    ), held AS (
        -- A rollback to a checkpoint of older weights than one of its payloads leaves a rollout empty, and not complete.
        SELECT *, completed > reopened AND NOT bool_or(EXISTS (
                SELECT FROM line, generate_subscripts(rollbacks, 1) AS n
                WHERE rollbacks[n][1] > position AND rollbacks[n][2] < coalesce(cut_weights, (data ->> 'weight_version')::bigint)
            )) OVER (PARTITION BY rollout) AS complete
        FROM steps
        WHERE op IN ('cut', 'seal') AND position < opened AND position > greatest(begun, emptied) AND NOT EXISTS (
            SELECT FROM jsonb_array_elements(trajectories) AS t WHERE (t ->> 'at')::bigint > position AND NOT t -> 'calls' ? call)
    ), reused AS (
        SELECT rollout, position, tokens, tstzrange(least(began, at), at) AS during
        FROM held, coalesce(cut_tokens, ledger_state.tokens_added(data)) AS tokens
        WHERE (consumed OR complete) AND tokens > 0
    )
    SELECT count(DISTINCT rollout), coalesce(sum(tokens), 0), coalesce(sum(tokens) FILTER (WHERE position > saved), 0),
        (SELECT coalesce(sum(upper(span) - lower(span)), '0') FROM unnest((SELECT range_agg(during) FROM reused)) AS span)
    FROM reused
$$;
