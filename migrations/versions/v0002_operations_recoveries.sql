-- Work after a checkpoint's `prepare` that the checkpoint still has, because it came before its shard's fragment.
-- This is that work for each checkpoint at which `line` leaves a launch and `other` does not.
CREATE FUNCTION ledger_state.captured_late(run_id integer, line bigint[], other bigint[]) RETURNS int8multirange
LANGUAGE sql STABLE SET enable_nestloop = off AS $$
    SELECT coalesce(range_agg(int8range(late.position, late.position + 1)), '{}')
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
            WHERE run = run_id AND position BETWEEN c.prepared AND c.committed AND call IS NOT NULL AND code IS NULL)
        SELECT work.position FROM work
        JOIN ledger_state.homes(run_id, ARRAY(SELECT DISTINCT rollout FROM work), c.lineage || c.prepared) AS home
            ON home.rollout = work.rollout AND home.until = ledger_state.never()
        JOIN ledger_state.fragments AS f ON f.run = run_id AND f.checkpoint = c.checkpoint AND f.shard = home.shard
        WHERE work.position < f.position OFFSET 0
    ) AS late
$$;

-- The work that is on the line `before` and not on the line `after`.
CREATE FUNCTION ledger_state.rolled_back(run_id integer, before bigint[], after bigint[], OUT calls bigint, OUT tokens numeric)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT count(DISTINCT (e.rollout, e.call)), coalesce(sum(e.tokens), 0)
    FROM unnest(
        (ledger_state.stretches(before) + ledger_state.captured_late(run_id, before, after))
        - (ledger_state.stretches(after) + ledger_state.captured_late(run_id, after, before))) AS lost
    CROSS JOIN LATERAL (
        SELECT rollout, call, (data ->> 'tokens')::bigint - coalesce((data ->> 'prefix_tokens')::bigint, 0) AS tokens
        FROM ledger_state.events
        WHERE run = run_id AND position >= lower(lost) AND position < upper(lost)
          AND op IN ('begin', 'cut', 'seal') AND code IS NULL OFFSET 0
    ) AS e
$$;

-- What became of calls after a launch's restore and after each of its rejoins. `line` ends with the launch.
CREATE FUNCTION ledger_state.takeovers(run_id integer, opened bigint, closed bigint, line bigint[])
RETURNS TABLE (recovery bigint, outcome text, calls bigint, tokens numeric)
LANGUAGE sql STABLE SET enable_nestloop = off AS $$
    WITH steps AS (
        SELECT position, rollout, op, data, answer, lag(position) OVER of_call AS previous,
            CASE WHEN lead(data ->> 'attempt') OVER of_call = data ->> 'attempt' THEN lead(op) OVER of_call END AS next,
            lag(data ->> 'attempt') OVER of_call IS DISTINCT FROM data ->> 'attempt' AS first_of_attempt,
            min(position) FILTER (WHERE call IS NULL) OVER (PARTITION BY rollout ORDER BY position DESC) AS attempt_over
        FROM ledger_state.events
        WHERE run = run_id AND position > opened AND position < closed AND code IS NULL
          AND op IN ('begin', 'consume', 'cut', 'seal', 'supersede', 'complete', 'retire')
        WINDOW of_call AS (PARTITION BY rollout, call ORDER BY position)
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
        FROM ledger_state.homes(run_id, ARRAY(SELECT DISTINCT rollout FROM outcomes), line) JOIN rejoins USING (shard)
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

CREATE FUNCTION ledger_state.recoveries_in(run_id integer, opened bigint, closed bigint, line bigint[])
RETURNS TABLE (
    "position" bigint, at timestamptz, type text, shard text, incarnation bigint, checkpoint bigint,
    calls_recovered bigint, tokens_recovered numeric, calls_restarted bigint, tokens_restarted numeric,
    calls_forgotten bigint)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off ROWS 5 AS $$
    WITH recoveries AS (
        SELECT position, at, op, data ->> 'shard' AS shard, (answer ->> 'incarnation')::bigint AS incarnation,
            (answer ->> 'checkpoint')::bigint AS checkpoint
        FROM ledger_state.events
        WHERE run = run_id AND op IN ('restore', 'join') AND code IS NULL AND position >= opened AND position < closed
          AND answer ->> 'incarnation' IS DISTINCT FROM '1')
    SELECT r.position, r.at, CASE r.op WHEN 'join' THEN 'rejoin' ELSE r.op END, r.shard, r.incarnation, r.checkpoint,
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'recovered'), 0),
        coalesce(max(t.tokens) FILTER (WHERE t.outcome = 'recovered'), 0),
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'restarted'), 0),
        coalesce(max(t.tokens) FILTER (WHERE t.outcome = 'restarted'), 0),
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'lost'), 0)
    FROM recoveries AS r
    -- A full join cannot be a nested loop.
    FULL JOIN (
        SELECT * FROM ledger_state.takeovers(run_id, opened, closed, line) WHERE EXISTS (SELECT FROM recoveries)
    ) AS t ON t.recovery = r.position
    GROUP BY r.position, r.at, r.op, r.shard, r.incarnation, r.checkpoint HAVING max(r.position) IS NOT NULL
$$;

-- A launch at a time, so that a filter on `run` and `launch` spares the rest of the log.
CREATE VIEW ledger.recoveries AS
SELECT r.name AS run, l.launch, each.position, each.at, each.type, each.shard, each.incarnation, each.checkpoint,
    each.calls_recovered, each.tokens_recovered, each.calls_restarted, each.tokens_restarted,
    coalesce(lost.calls, each.calls_forgotten) AS calls_lost, coalesce(lost.tokens, 0) AS tokens_lost
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (
    SELECT launch, position AS opened, lead(position, 1, ledger_state.never()) OVER in_order AS closed, inherited,
        lag(inherited || position) OVER in_order || position AS line_before
    FROM (
        SELECT e.launch, e.position, coalesce(
            (SELECT lineage || (prepared + 1) FROM ledger_state.checkpoints
             WHERE run = r.id AND checkpoint = (e.answer ->> 'checkpoint')::bigint), '{}') AS inherited
        FROM ledger_state.events AS e WHERE e.run = r.id AND e.op IN ('start', 'restore') AND e.code IS NULL
    ) AS launches
    WINDOW in_order AS (ORDER BY position)
) AS l
CROSS JOIN ledger_state.recoveries_in(r.id, l.opened, l.closed, l.inherited || l.opened || l.closed) AS each
LEFT JOIN LATERAL (
    SELECT * FROM ledger_state.rolled_back(r.id, l.line_before, l.inherited) WHERE each.type = 'restore' OFFSET 0
) AS lost ON true;
