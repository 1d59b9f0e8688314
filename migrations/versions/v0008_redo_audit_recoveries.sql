-- A `line` is from, to, from, to, …: the spans of the log whose work leads to a moment, each without its `to`.
-- A restore that goes forward continues the line, and one that rolls back continues its checkpoint's.
-- This is the line that ends at `until`, back to the span that has `earliest`. Without sorting, the planner must step
-- back through the index, and cannot read every restore at each step.
CREATE FUNCTION ledger_state.line_to(run_id integer, until bigint, earliest bigint) RETURNS bigint[]
LANGUAGE sql STABLE SET enable_sort = off AS $$
    WITH RECURSIVE spans (opened, closed, continues) AS (
        SELECT NULL::bigint, NULL::bigint, until
        UNION ALL
        SELECT coalesce(r.position, 1), s.continues, CASE WHEN r.forward THEN r.position ELSE (
            SELECT prepared + 1 FROM ledger_state.checkpoints WHERE run = run_id AND checkpoint = r.checkpoint) END
        FROM spans AS s
        LEFT JOIN LATERAL (
            SELECT position, forward, checkpoint FROM ledger_state.logged_restores
            WHERE run = run_id AND position < s.continues ORDER BY position DESC LIMIT 1
        ) AS r ON true
        WHERE s.continues > earliest
    )
    SELECT ARRAY(SELECT unnest(ARRAY[opened, closed]) FROM spans WHERE opened IS NOT NULL ORDER BY 1)
$$;

-- Each restore, with its checkpoint's `prepare` and the end of the line that it continues. Both are 0 if it has none.
CREATE VIEW ledger_state.launches AS
SELECT r.run, r.position AS opened, r.forward, r.checkpoint, coalesce(c.prepared, 0) AS saved,
    CASE WHEN r.forward THEN r.position ELSE coalesce(c.prepared + 1, 0) END AS continues
FROM ledger_state.logged_restores AS r
LEFT JOIN LATERAL (
    SELECT prepared FROM ledger_state.checkpoints WHERE run = r.run AND checkpoint = r.checkpoint LIMIT 1
) AS c ON true;

-- A rollout is placed on `shard`, or comes forward among `shards`, where it goes to the first if its own has left.
CREATE FUNCTION ledger_state.next_home(home text, shard text, shards text[]) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN coalesce(shard, CASE WHEN home <> ALL (shards) THEN shards[1] ELSE home END);
CREATE AGGREGATE ledger_state.home_after(shard text, shards text[]) (SFUNC = ledger_state.next_home, STYPE = text);

-- The shards that these rollouts have had on the line that ends at `ending`. One that was not admitted on it has none.
CREATE FUNCTION ledger_state.homes(run_id integer, names text[], ending bigint)
RETURNS TABLE (rollout text, shard text, since bigint, until bigint)
LANGUAGE sql STABLE AS $$
    WITH admits AS (
        SELECT admitted.* FROM unnest(names) AS name
        CROSS JOIN LATERAL (
            SELECT rollout, data ->> 'shard' AS shard, position FROM ledger_state.events
            WHERE run = run_id AND rollout = name AND op = 'admit' AND code IS NULL OFFSET 0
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

-- Work after a checkpoint's `prepare` that the checkpoint still has, because it came before its shard's fragment.
-- This is that work for each checkpoint at which `line` leaves a launch and `other` does not.
CREATE OR REPLACE FUNCTION ledger_state.captured_late(run_id integer, line bigint[], other bigint[])
RETURNS int8multirange LANGUAGE sql STABLE SET enable_nestloop = off AS $$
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
            WHERE run = run_id AND position BETWEEN c.prepared AND c.committed AND rollout IS NOT NULL AND code IS NULL)
        SELECT work.position FROM work
        JOIN ledger_state.homes(run_id, ARRAY(SELECT DISTINCT rollout FROM work), c.prepared) AS home
            ON home.rollout = work.rollout AND home.until = ledger_state.never()
        JOIN ledger_state.fragments AS f ON f.run = run_id AND f.checkpoint = c.checkpoint AND f.shard = home.shard
        WHERE work.position < f.position OFFSET 0
    ) AS late
$$;

-- A stored result of `rollout.once` is a call in the log, but no model generated it.
CREATE FUNCTION ledger_state.is_result(call text) RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (call ~ '#once-[0-9a-f]{16}$') IS TRUE;

-- By a cut or a seal.
CREATE FUNCTION ledger_state.tokens_added(data json) RETURNS bigint LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (data ->> 'tokens')::bigint - coalesce((data ->> 'prefix_tokens')::bigint, 0);

CREATE FUNCTION ledger_state.work_in(run_id integer, spans int8multirange, OUT calls bigint, OUT tokens numeric)
LANGUAGE sql STABLE AS $$
    SELECT count(DISTINCT (e.rollout, e.call)), coalesce(sum(e.tokens), 0) FROM unnest(spans) AS span
    CROSS JOIN LATERAL (
        SELECT rollout, call, coalesce(cut_tokens, ledger_state.tokens_added(data)) AS tokens FROM ledger_state.events
        WHERE run = run_id AND position >= lower(span) AND position < upper(span)
          AND op IN ('begin', 'cut', 'seal') AND code IS NULL AND NOT ledger_state.is_result(call) OFFSET 0
    ) AS e
$$;

-- The work that a restore rolled back: what is on the line before it and not on the line after it. The first restore
-- of a checkpoint from the middle of a redo also gives up the calls that the checkpoint left out.
CREATE FUNCTION ledger_state.lost_at(run_id integer, restored bigint, OUT calls bigint, OUT tokens numeric)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT lost.calls + coalesce(left_out.calls, 0)::bigint, lost.tokens + coalesce(left_out.tokens, 0)
    FROM ledger_state.launches AS l
    CROSS JOIN ledger_state.line_to(run_id, l.opened, 0) AS before
    CROSS JOIN ledger_state.line_to(run_id, l.continues, 0) AS after
    CROSS JOIN ledger_state.work_in(run_id,
        (ledger_state.stretches(before) + ledger_state.captured_late(run_id, before, after))
        - (ledger_state.stretches(after) + ledger_state.captured_late(run_id, after, before))) AS lost
    CROSS JOIN LATERAL (
        SELECT sum(calls) AS calls, sum(tokens) AS tokens FROM ledger_state.left_out(run_id)
        WHERE checkpoint = l.checkpoint AND (
            SELECT forward FROM ledger_state.logged_restores
            WHERE run = run_id AND position < l.saved ORDER BY position DESC LIMIT 1
        ) AND NOT EXISTS (
            SELECT FROM ledger_state.logged_restores
            WHERE run = run_id AND position > l.saved AND position < l.opened AND checkpoint = l.checkpoint AND NOT forward)
    ) AS left_out
    WHERE l.run = run_id AND l.opened = restored AND NOT l.forward
$$;

-- What became of calls after a launch's restore and after each of its rejoins.
CREATE FUNCTION ledger_state.takeovers(run_id integer, opened bigint, closed bigint)
RETURNS TABLE (recovery bigint, outcome text, calls bigint, tokens numeric)
LANGUAGE sql STABLE SET enable_nestloop = off AS $$
    WITH steps AS (
        SELECT position, rollout, op, answer, lag(position) OVER of_call AS previous,
            CASE WHEN lead(attempt) OVER of_call = attempt THEN lead(op) OVER of_call END AS next,
            lag(attempt) OVER of_call IS DISTINCT FROM attempt AS first_of_attempt,
            min(position) FILTER (WHERE call IS NULL) OVER (PARTITION BY rollout ORDER BY position DESC) AS attempt_over
        FROM (SELECT *, coalesce(cut_attempt::text, data ->> 'attempt') AS attempt FROM ledger_state.events) AS e
        WHERE run = run_id AND position > opened AND position < closed AND code IS NULL
          AND op IN ('begin', 'consume', 'cut', 'seal', 'supersede', 'complete', 'retire') AND NOT ledger_state.is_result(call)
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

CREATE FUNCTION ledger_state.recoveries_in(run_id integer, opened bigint, closed bigint)
RETURNS TABLE (
    "position" bigint, at timestamptz, type text, shard text, incarnation bigint, checkpoint bigint, forward boolean,
    calls_recovered bigint, tokens_recovered numeric, calls_restarted bigint, tokens_restarted numeric,
    calls_forgotten bigint)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off ROWS 5 AS $$
    WITH recoveries AS (
        SELECT position, at, op, data ->> 'shard' AS shard, (answer ->> 'incarnation')::bigint AS incarnation,
            (answer ->> 'checkpoint')::bigint AS checkpoint,
            CASE op WHEN 'restore' THEN coalesce((answer ->> 'forward')::boolean, false) END AS forward
        FROM ledger_state.events
        WHERE run = run_id AND op IN ('restore', 'join') AND code IS NULL AND position >= opened AND position < closed
          AND answer ->> 'incarnation' IS DISTINCT FROM '1')
    SELECT r.position, r.at, CASE r.op WHEN 'join' THEN 'rejoin' ELSE r.op END, r.shard, r.incarnation, r.checkpoint,
        r.forward,
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'recovered'), 0),
        coalesce(max(t.tokens) FILTER (WHERE t.outcome = 'recovered'), 0),
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'restarted'), 0),
        coalesce(max(t.tokens) FILTER (WHERE t.outcome = 'restarted'), 0),
        coalesce(max(t.calls) FILTER (WHERE t.outcome = 'lost'), 0)
    FROM recoveries AS r
    -- A full join cannot be a nested loop.
    FULL JOIN (
        SELECT * FROM ledger_state.takeovers(run_id, opened, closed) WHERE EXISTS (SELECT FROM recoveries)
    ) AS t ON t.recovery = r.position
    GROUP BY r.position, r.at, r.op, r.shard, r.incarnation, r.checkpoint, r.forward HAVING max(r.position) IS NOT NULL
$$;

-- What a launch did not have to generate, by its events before `closed`. A call from before the launch is reused if the
-- launch took it (by `consume`, or as part of a complete rollout), carried its rollout further, and never discarded it.
CREATE FUNCTION ledger_state.reused_in(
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
        SELECT ledger_state.stretches(line) + ledger_state.captured_late(run_id, line, '{}') AS spans,
            ARRAY(
                SELECT ARRAY[line[n], (
                    SELECT (data ->> 'weight_version')::bigint FROM ledger_state.events
                    WHERE run = run_id AND position = line[n] - 1)]
                FROM generate_series(2, cardinality(line), 2) AS n WHERE line[n] < line[n + 1]
            ) AS rollbacks  -- where each checkpoint that the line went back to was prepared, and its weights
        FROM ledger_state.line_to(run_id, closed, (SELECT min(position) FROM own)) AS line
    ), steps AS (
        SELECT *, lag(at) OVER (PARTITION BY rollout, call ORDER BY position) AS began,
            max(position) FILTER (WHERE op = 'begin') OVER of_call AS begun,
            bool_or(op = 'consume' AND position > opened AND position < advanced) OVER of_call AS consumed,
            max(position) FILTER (WHERE op = 'supersede') OVER of_rollout AS superseded,
            max(position) FILTER (WHERE op = 'supersede' AND data ->> 'carry' = 'false') OVER of_rollout AS emptied,
            max(position) FILTER (WHERE op = 'complete') OVER of_rollout AS completed,
            jsonb_agg(jsonb_build_object('at', position, 'calls', data -> 'calls'))
                FILTER (WHERE op = 'complete') OVER of_rollout AS trajectories
        FROM own WHERE position <@ (SELECT spans FROM line)
        WINDOW of_call AS (PARTITION BY rollout, call), of_rollout AS (PARTITION BY rollout)
    ), held AS (
        -- A rollback to a checkpoint of older weights than one of its payloads leaves a rollout empty, and not complete.
        SELECT *, completed > coalesce(superseded, 0) AND NOT bool_or(EXISTS (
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

-- The tokens that were recorded between a launch's checkpoint and its restore, whether it kept them or not.
CREATE FUNCTION ledger_state.tokens_since_save(run_id integer, opened bigint, saved bigint) RETURNS numeric
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT tokens FROM ledger_state.line_to(run_id, opened, saved) AS before,
        ledger_state.work_in(run_id, int8multirange(int8range(saved, opened)) * (
            ledger_state.stretches(before)
            + ledger_state.captured_late(run_id, before, '{}')
            + ledger_state.captured_late(run_id, ledger_state.line_to(run_id, (
                SELECT continues FROM ledger_state.launches AS l WHERE run = run_id AND l.opened = $2), saved), before)))
$$;

-- A launch at a time, so that a filter on `run` and `launch` spares the rest of the log.
CREATE OR REPLACE VIEW ledger.recoveries AS
SELECT r.name AS run, l.launch, each.position, each.at, each.type, each.shard, each.incarnation, each.checkpoint,
    each.calls_recovered, each.tokens_recovered, each.calls_restarted, each.tokens_restarted,
    coalesce(lost.calls, each.calls_forgotten) AS calls_lost, coalesce(lost.tokens, 0) AS tokens_lost,
    each.forward, saving.rollouts AS rollouts_reused, saving.tokens AS tokens_reused, saving.work AS tokens_since_save,
    (saving.tokens_since_save / nullif(saving.work, 0))::float AS share_reused, saving.generating AS time_saved
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (
    SELECT launch, position AS opened, lead(position, 1, ledger_state.never()) OVER (ORDER BY position) AS closed
    FROM ledger_state.events WHERE run = r.id AND op IN ('start', 'restore') AND code IS NULL
) AS l
CROSS JOIN ledger_state.recoveries_in(r.id, l.opened, l.closed) AS each
LEFT JOIN LATERAL (
    SELECT * FROM ledger_state.lost_at(r.id, l.opened) WHERE each.forward IS FALSE OFFSET 0
) AS lost ON true
LEFT JOIN LATERAL (
    SELECT reused.*, ledger_state.tokens_since_save(r.id, l.opened, saved) AS work
    FROM ledger_state.launches, ledger_state.reused_in(r.id, l.opened, l.closed, saved) AS reused
    WHERE each.type = 'restore' AND run = r.id AND opened = l.opened OFFSET 0
) AS saving ON true;

DROP FUNCTION ledger_state.recoveries_in(integer, bigint, bigint, bigint[]), ledger_state.rolled_back,
    ledger_state.takeovers(integer, bigint, bigint, bigint[]), ledger_state.homes(integer, text[], bigint[]);

-- It reads a bounded part of the log on each side of the restore, so that `status` stays quick however old a launch is.
CREATE VIEW ledger.last_restore AS
SELECT r.name AS run, r.launch, l.opened AS position, l.forward, l.checkpoint,
    reused.rollouts AS rollouts_reused, reused.tokens AS tokens_reused,
    CASE WHEN l.opened - l.saved <= bound THEN
        (reused.tokens_since_save / nullif(ledger_state.tokens_since_save(r.id, l.opened, l.saved), 0))::float
    END AS share_reused,
    reused.generating AS time_saved,
    EXISTS (SELECT FROM ledger_state.events WHERE run = r.id AND position = l.opened + bound) AS partial
FROM ledger_state.runs AS r
CROSS JOIN (VALUES (100000)) AS events (bound)
CROSS JOIN LATERAL (
    SELECT * FROM ledger_state.launches WHERE run = r.id AND opened = r.lineage[cardinality(r.lineage)] LIMIT 1
) AS l
CROSS JOIN ledger_state.reused_in(r.id, l.opened, l.opened + bound, l.saved) AS reused;

COMMENT ON COLUMN ledger.recoveries.forward IS 'Whether the restore went forward. Null for a rejoin, as are the columns after it.';
COMMENT ON COLUMN ledger.recoveries.rollouts_reused IS 'Rollouts with tokens that the launch reused.';
COMMENT ON COLUMN ledger.recoveries.tokens_reused IS
    'Tokens from before the launch that it carried on from, completed or retired, and so did not generate again.';
COMMENT ON COLUMN ledger.recoveries.tokens_since_save IS
    'Tokens recorded between the checkpoint''s prepare and the restore, whether they were kept or not.';
COMMENT ON COLUMN ledger.recoveries.share_reused IS 'The part of those that the launch reused, from 0 to 1. Null if there were none.';
COMMENT ON COLUMN ledger.recoveries.time_saved IS
    'An estimate: for how long at least one of the reused calls was being generated.';

COMMENT ON VIEW ledger.last_restore IS
    'What the current launch of each restored run has reused, as in recoveries, from its first 100,000 events.';
COMMENT ON COLUMN ledger.last_restore.run IS 'The run''s name.';
COMMENT ON COLUMN ledger.last_restore.launch IS 'Its current launch.';
COMMENT ON COLUMN ledger.last_restore.position IS 'The restore that opened it.';
COMMENT ON COLUMN ledger.last_restore.forward IS 'Whether that went forward.';
COMMENT ON COLUMN ledger.last_restore.checkpoint IS 'The checkpoint that it started from, if any.';
COMMENT ON COLUMN ledger.last_restore.rollouts_reused IS 'As in recoveries.';
COMMENT ON COLUMN ledger.last_restore.tokens_reused IS 'As in recoveries.';
COMMENT ON COLUMN ledger.last_restore.share_reused IS
    'As in recoveries, but null if over 100,000 events lie between the checkpoint and the restore.';
COMMENT ON COLUMN ledger.last_restore.time_saved IS 'As in recoveries.';
COMMENT ON COLUMN ledger.last_restore.partial IS 'Whether the launch has more events, so that recoveries may show more.';
