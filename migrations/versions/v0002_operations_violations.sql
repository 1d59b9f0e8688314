-- A second opinion on the rule, from accepted events alone: nothing here reads a projection. The planner has no
-- statistics on what these functions make, so nested loops are off and a search by position bisects an array.

-- A checkpoint is open from `prepared` to `closed`, and retained until `ended`.
CREATE FUNCTION ledger_state.logged_checkpoints(run_id integer)
RETURNS TABLE (checkpoint bigint, nth bigint, prepared bigint, closed bigint, ended bigint)
LANGUAGE sql STABLE AS $$
    WITH steps AS (
        SELECT op, position, answer, lead(op) OVER in_order AS next_op,
            lead(position, 1, ledger_state.never()) OVER in_order AS closed
        FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('prepare', 'commit', 'abort', 'restore', 'finish')
        WINDOW in_order AS (ORDER BY position)
    ), releases AS (
        SELECT number::bigint AS checkpoint, min(position) AS position FROM (
            SELECT json_array_elements_text(answer -> 'released') AS number, position FROM steps WHERE op = 'commit'
            UNION ALL
            SELECT data ->> 'checkpoint', position FROM ledger_state.events
            WHERE run = run_id AND code IS NULL AND op = 'release'
        ) AS released GROUP BY 1
    )
    SELECT (s.answer ->> 'checkpoint')::bigint, row_number() OVER (ORDER BY s.position), s.position, s.closed,
        CASE WHEN s.next_op = 'commit' THEN coalesce(r.position, ledger_state.never()) ELSE s.closed END
    FROM steps AS s LEFT JOIN releases AS r ON r.checkpoint = (s.answer ->> 'checkpoint')::bigint
    WHERE s.op = 'prepare'
$$;

CREATE VIEW ledger_state.logged_restores AS
SELECT run, position, (answer ->> 'checkpoint')::bigint AS checkpoint
FROM ledger_state.events WHERE code IS NULL AND op = 'restore';

CREATE VIEW ledger_state.logged_fragments AS
SELECT run, position, (data ->> 'checkpoint')::bigint AS checkpoint, data ->> 'shard' AS shard,
    data -> 'state' ->> 'key' AS state_key
FROM ledger_state.events WHERE code IS NULL AND op = 'fragment';

-- Where every live rollout ended at once.
CREATE FUNCTION ledger_state.logged_clearings(run_id integer) RETURNS bigint[]
LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT position FROM ledger_state.events
    WHERE run = run_id AND code IS NULL AND op IN ('restore', 'finish') ORDER BY position) || ledger_state.never();

-- A stay is a stretch for which a rollout was live on one shard. A checkpoint prepared during it captures the rollout at
-- that shard's fragment or at the stay's end, and restoring that checkpoint begins another stay.
CREATE FUNCTION ledger_state.logged_captures(run_id integer)
RETURNS TABLE (rollout text, checkpoint bigint, at bigint, ended bigint)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE checkpoints AS (
        SELECT * FROM ledger_state.logged_checkpoints(run_id)
    ), marks AS MATERIALIZED (
        SELECT ARRAY(SELECT prepared FROM checkpoints ORDER BY nth) AS prepares,
            ledger_state.logged_clearings(run_id) AS clearings
    ), restores AS MATERIALIZED (
        SELECT c.nth, r.position FROM ledger_state.logged_restores AS r JOIN checkpoints AS c USING (checkpoint)
        WHERE r.run = run_id AND r.position > c.prepared
    ), turns AS (
        SELECT *, array_agg(position) OVER (
            PARTITION BY rollout ORDER BY position ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING) AS turns
        FROM (
            SELECT rollout, position, data ->> 'shard' AS shard FROM ledger_state.events
            WHERE run = run_id AND code IS NULL AND op IN ('admit', 'retire')
            UNION ALL
            SELECT move.key, position, move.value FROM ledger_state.events, json_each_text(data -> 'moves') AS move
            WHERE run = run_id AND code IS NULL AND op = 'reshard'
        ) AS placed
    ), stays AS (
        SELECT rollout, shard, turns, position AS born, least(
            ledger_state.next_after(position, turns),
            (SELECT clearings FROM marks)[width_bucket(position, (SELECT clearings FROM marks)) + 1]) AS died
        FROM turns WHERE shard IS NOT NULL
        UNION ALL
        SELECT s.rollout, s.shard, s.turns, r.position, least(
            ledger_state.next_after(r.position, s.turns),
            (SELECT clearings FROM marks)[width_bucket(r.position, (SELECT clearings FROM marks)) + 1])
        FROM (
            SELECT *, generate_series(
                width_bucket(born, (SELECT prepares FROM marks)) + 1, width_bucket(died, (SELECT prepares FROM marks))) AS nth
            FROM stays
        ) AS s JOIN restores AS r USING (nth)
    )
    SELECT s.rollout, c.checkpoint, least(f.position, s.died), c.ended
    FROM (
        SELECT rollout, shard, died, generate_series(
            width_bucket(born, (SELECT prepares FROM marks)) + 1, width_bucket(died, (SELECT prepares FROM marks))) AS nth
        FROM stays
    ) AS s
    JOIN checkpoints AS c USING (nth)
    LEFT JOIN (SELECT checkpoint, shard, position FROM ledger_state.logged_fragments WHERE run = run_id OFFSET 0) AS f
        ON f.checkpoint = c.checkpoint AND f.shard = s.shard
    WHERE least(f.position, s.died) < c.closed
$$;

-- Each call, with the events that made it let go of whatever it held.
CREATE FUNCTION ledger_state.logged_endings(run_id integer) RETURNS TABLE (rollout text, call text, endings bigint[])
LANGUAGE sql STABLE AS $$
    WITH of_calls AS (
        SELECT rollout, call, position FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('begin', 'seal')
    ), of_rollouts AS MATERIALIZED (
        SELECT rollout, position, coalesce((data -> 'calls')::jsonb, '[]') AS spared FROM ledger_state.events
        WHERE run = run_id AND code IS NULL
          AND (op IN ('complete', 'retire') OR (op = 'supersede' AND data ->> 'carry' = 'false'))
    )
    SELECT rollout, call, array_agg(position ORDER BY position) FROM (
        SELECT * FROM of_calls
        UNION ALL
        SELECT rollout, call, position
        FROM (SELECT DISTINCT rollout, call FROM of_calls) AS calls JOIN of_rollouts USING (rollout)
        WHERE NOT spared ? call
    ) AS endings GROUP BY rollout, call
$$;

CREATE FUNCTION ledger_state.logged_condemnations(run_id integer) RETURNS TABLE (key text, condemned bigint)
LANGUAGE sql STABLE AS $$
    SELECT key COLLATE "C", min(position)
    FROM ledger_state.events, json_array_elements_text(answer -> 'condemned') AS key
    WHERE run = run_id AND code IS NULL AND op = 'condemn' GROUP BY 1
$$;

CREATE TYPE ledger_state.violation AS (rule text, position bigint, key text, checkpoint bigint, detail text);

CREATE FUNCTION ledger_state.condemned_too_early(run_id integer) RETURNS SETOF ledger_state.violation
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE condemnations AS (
        SELECT * FROM ledger_state.logged_condemnations(run_id)
    ), captures AS (
        SELECT * FROM ledger_state.logged_captures(run_id)
    ), revivals AS MATERIALIZED (
        SELECT c.rollout, c.at, r.position FROM captures AS c JOIN ledger_state.logged_restores AS r USING (checkpoint)
        WHERE r.run = run_id AND r.position > c.at
    ), marks AS MATERIALIZED (
        SELECT ledger_state.logged_clearings(run_id) AS clearings
    ), lives AS (
        SELECT c.key, c.condemned, e.rollout, e.call, ends.endings, e.position AS born, least(
            ledger_state.next_after(e.position, ends.endings),
            (SELECT clearings FROM marks)[width_bucket(e.position, (SELECT clearings FROM marks)) + 1]) AS died
        FROM (
            SELECT position, rollout, call, data ->> 'key' AS key FROM ledger_state.events
            WHERE run = run_id AND code IS NULL AND op IN ('cut', 'seal') OFFSET 0
        ) AS e
        JOIN condemnations AS c ON c.key = e.key COLLATE "C"
        LEFT JOIN ledger_state.logged_endings(run_id) AS ends ON ends.rollout = e.rollout AND ends.call = e.call
        UNION ALL
        SELECT l.key, l.condemned, l.rollout, l.call, l.endings, r.position, least(
            ledger_state.next_after(r.position, l.endings),
            (SELECT clearings FROM marks)[width_bucket(r.position, (SELECT clearings FROM marks)) + 1])
        FROM lives AS l JOIN revivals AS r ON r.rollout = l.rollout AND l.born < r.at AND r.at <= l.died
        WHERE r.position < l.condemned
    )
    SELECT 'condemned_while_live', condemned, key, NULL::bigint,
        format('call %L of %L had held it since position %s', call, rollout, born)
    FROM lives WHERE born < condemned AND condemned < died
    UNION ALL
    SELECT 'condemned_while_captured', condemned, key, checkpoint,
        format('checkpoint %s had held it since position %s', checkpoint, at)
    FROM (
        SELECT l.key, l.condemned, c.checkpoint, c.at, c.ended
        FROM lives AS l JOIN captures AS c ON c.rollout = l.rollout AND l.born < c.at AND c.at <= l.died
        UNION ALL
        SELECT d.key, d.condemned, c.checkpoint, f.position, c.ended
        FROM (SELECT checkpoint, state_key, position FROM ledger_state.logged_fragments WHERE run = run_id OFFSET 0) AS f
        JOIN condemnations AS d ON d.key = f.state_key COLLATE "C"
        JOIN ledger_state.logged_checkpoints(run_id) AS c USING (checkpoint)
    ) AS held
    WHERE at < condemned AND condemned < ended
    UNION ALL
    SELECT 'condemned_under_hold', condemned, key, NULL, 'the run had a hold' FROM condemnations
    WHERE condemned <@ (
        SELECT range_agg(stretch) FILTER (WHERE held) FROM (
            SELECT data ->> 'held' = 'true' AS held,
                int8range(position, lead(position) OVER (PARTITION BY data ->> 'name' ORDER BY position)) AS stretch
            FROM ledger_state.events WHERE run = run_id AND code IS NULL AND op = 'hold'
        ) AS holds)
$$;

CREATE FUNCTION ledger_state.keys_out_of_order(run_id integer) RETURNS SETOF ledger_state.violation
LANGUAGE sql STABLE AS $$
    WITH mentions AS (
        SELECT key COLLATE "C", position, op,
            CASE WHEN op IN ('cut', 'seal', 'fragment') THEN 'record' WHEN op IN ('consume', 'join') THEN 'hand_out'
                ELSE op END AS act
        FROM ledger_state.events, json_array_elements_text(CASE op
            WHEN 'consume' THEN answer -> 'keys'
            WHEN 'condemn' THEN answer -> 'condemned'
            WHEN 'deleted' THEN data -> 'keys'
            WHEN 'join' THEN json_build_array(answer -> 'state' -> 'key')
            WHEN 'fragment' THEN json_build_array(data -> 'state' -> 'key')
            ELSE json_build_array(data -> 'key') END) AS key
        WHERE run = run_id AND code IS NULL AND op IN ('cut', 'seal', 'fragment', 'consume', 'join', 'condemn', 'deleted')
          AND key IS NOT NULL
    ), judged AS (
        SELECT *, min(position) FILTER (WHERE act = 'condemn') OVER so_far AS condemned,
            min(position) FILTER (WHERE act IN ('record', 'condemn')) OVER so_far AS first
        FROM mentions WINDOW so_far AS (PARTITION BY key ORDER BY position)
    )
    SELECT 'handed_out_after_condemn', position, key, NULL::bigint,
        format('%s gave it out, and it was condemned at position %s', op, condemned)
    FROM judged WHERE act = 'hand_out' AND condemned IS NOT NULL
    UNION ALL
    SELECT 'key_reused', position, key, NULL, format('it was recorded or condemned at position %s', first)
    FROM judged WHERE act = 'record' AND first < position
    UNION ALL
    SELECT 'deleted_without_condemn', position, key, NULL, 'nothing had condemned it'
    FROM judged WHERE act = 'deleted' AND condemned IS NULL
$$;

CREATE FUNCTION ledger_state.unsound_checkpoints(run_id integer) RETURNS SETOF ledger_state.violation
LANGUAGE sql STABLE AS $$
    WITH steps AS (
        SELECT op, position, data, answer,
            max(position) FILTER (WHERE op IN ('start', 'restore', 'reshard')) OVER (ORDER BY position) AS shards_set
        FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('start', 'restore', 'reshard', 'prepare', 'commit')
    ), commits AS (
        SELECT position, (data ->> 'checkpoint')::bigint AS checkpoint FROM steps WHERE op = 'commit'
    ), awaited AS (
        SELECT (p.answer ->> 'checkpoint')::bigint AS checkpoint,
            json_array_elements_text(coalesce(s.data -> 'shards', s.answer -> 'shards')) AS shard
        FROM steps AS p JOIN steps AS s ON s.position = p.shards_set WHERE p.op = 'prepare'
    )
    SELECT 'commit_without_fragment', c.position, NULL, c.checkpoint, format('shard %s had not contributed', a.shard)
    FROM commits AS c JOIN awaited AS a USING (checkpoint)
    LEFT JOIN (SELECT checkpoint, shard, position FROM ledger_state.logged_fragments WHERE run = run_id OFFSET 0) AS f
        ON f.checkpoint = c.checkpoint AND f.shard = a.shard AND f.position < c.position
    WHERE f.position IS NULL
    UNION ALL
    SELECT 'checkpoint_unavailable', c.position, NULL, c.checkpoint, 'it was committed when it was not open'
    FROM commits AS c LEFT JOIN ledger_state.logged_checkpoints(run_id) AS k USING (checkpoint)
    WHERE k.closed IS DISTINCT FROM c.position
    UNION ALL
    SELECT 'checkpoint_unavailable', r.position, NULL, r.checkpoint, 'it was restored when it was not committed'
    FROM ledger_state.logged_restores AS r LEFT JOIN ledger_state.logged_checkpoints(run_id) AS k USING (checkpoint)
    WHERE r.run = run_id AND r.checkpoint IS NOT NULL AND (k.closed < r.position AND r.position < k.ended) IS NOT TRUE
$$;

CREATE FUNCTION ledger_state.gaps(run_id integer) RETURNS SETOF ledger_state.violation
LANGUAGE sql STABLE AS $$
    SELECT 'gap', previous + 1, NULL, NULL::bigint, format('positions %s to %s are missing', previous + 1, position - 1)
    FROM (
        SELECT position, lag(position, 1, 0) OVER (ORDER BY position) AS previous
        FROM ledger_state.events WHERE run = run_id
    ) AS steps
    WHERE position <> previous + 1
    UNION ALL
    SELECT 'gap', 1, NULL, NULL, 'the log is empty' WHERE NOT EXISTS (SELECT FROM ledger_state.events WHERE run = run_id)
$$;

CREATE FUNCTION ledger_state.violations_in(run_id integer) RETURNS SETOF ledger_state.violation
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off
ROWS 1 AS $$
    SELECT * FROM ledger_state.condemned_too_early(run_id)
    UNION ALL SELECT * FROM ledger_state.keys_out_of_order(run_id)
    UNION ALL SELECT * FROM ledger_state.unsound_checkpoints(run_id)
    UNION ALL SELECT * FROM ledger_state.gaps(run_id)
$$;

CREATE VIEW ledger.violations AS
SELECT r.name AS run, v.* FROM ledger_state.runs AS r CROSS JOIN ledger_state.violations_in(r.id) AS v
WHERE r.mode <> 'archived';
