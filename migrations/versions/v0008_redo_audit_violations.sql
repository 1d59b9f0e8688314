-- The second opinion on the rule, with the redo log. As before, nothing here reads a projection.

-- Where every live rollout ended at once.
CREATE OR REPLACE FUNCTION ledger_state.logged_clearings(run_id integer) RETURNS bigint[]
LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT position FROM ledger_state.events
    WHERE run = run_id AND code IS NULL AND op IN ('restore', 'finish') AND answer ->> 'forward' IS DISTINCT FROM 'true'
    ORDER BY position) || ledger_state.never();

-- Each time that a rollout entered the redo log, and where it left. `shards` are the run's, if it left by going forward.
CREATE FUNCTION ledger_state.logged_redo(run_id integer)
RETURNS TABLE (rollout text, at bigint, ended bigint, shards text[])
LANGUAGE sql STABLE AS $$
    WITH steps AS (
        SELECT op, position, lead(op) OVER in_order AS next_op, lead(position) OVER in_order AS next
        FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('prepare', 'commit', 'abort', 'restore', 'finish')
        WINDOW in_order AS (ORDER BY position)
    ), trims AS MATERIALIZED (
        -- What was retired before `cutoffs[n]` leaves at `ends[n]`.
        SELECT array_agg(position ORDER BY position) AS cutoffs,
            array_agg(CASE op WHEN 'prepare' THEN next ELSE position END ORDER BY position) AS ends
        FROM steps WHERE op IN ('restore', 'finish') OR (op = 'prepare' AND next_op = 'commit')
    ), entries AS (
        SELECT rollout, position, coalesce(
            (SELECT ends FROM trims)[width_bucket(position, (SELECT cutoffs FROM trims)) + 1], ledger_state.never()) AS ended
        FROM ledger_state.events
        WHERE ledger_state.has_redo(run_id) AND run = run_id AND code IS NULL AND op = 'retire'
    )
    SELECT e.rollout, e.position, e.ended, r.shards FROM entries AS e
    LEFT JOIN (SELECT position, shards FROM ledger_state.logged_restores WHERE run = run_id AND forward OFFSET 0) AS r
        ON r.position = e.ended
$$;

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
            WHERE run = run_id AND code IS NULL AND op IN ('admit', 'retire')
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

CREATE OR REPLACE FUNCTION ledger_state.condemned_too_early(run_id integer) RETURNS SETOF ledger_state.violation
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE condemnations AS (
        SELECT * FROM ledger_state.logged_condemnations(run_id)
    ), captures AS (
        SELECT * FROM ledger_state.logged_captures(run_id) AS c WHERE NOT EXISTS (
            SELECT FROM ledger_state.left_out(run_id) AS l WHERE l.rollout = c.rollout AND l.checkpoint = c.checkpoint)
    ), redo AS (
        SELECT * FROM ledger_state.logged_redo(run_id)
    ), revivals AS MATERIALIZED (
        SELECT c.rollout, c.at, r.position FROM captures AS c JOIN ledger_state.logged_restores AS r USING (checkpoint)
        WHERE r.run = run_id AND r.position > c.at AND NOT r.forward
        UNION ALL
        SELECT rollout, at, ended FROM redo WHERE shards IS NOT NULL
    ), sorted AS MATERIALIZED (
        SELECT ledger_state.logged_clearings(run_id) AS clearings
    ), lives AS (
        SELECT c.key, c.condemned, e.rollout, e.call, ends.endings, e.position AS born, least(
            ledger_state.next_after(e.position, ends.endings),
            (SELECT clearings FROM sorted)[width_bucket(e.position, (SELECT clearings FROM sorted)) + 1]) AS died
        FROM (
            SELECT position, rollout, call, data ->> 'key' AS key FROM ledger_state.whole_events
            WHERE run = run_id AND code IS NULL AND op IN ('cut', 'seal') OFFSET 0
        ) AS e
        JOIN condemnations AS c ON c.key = e.key COLLATE "C"
        LEFT JOIN ledger_state.logged_endings(run_id) AS ends ON ends.rollout = e.rollout AND ends.call = e.call
        UNION ALL
        SELECT l.key, l.condemned, l.rollout, l.call, l.endings, r.position, least(
            ledger_state.next_after(r.position, l.endings),
            (SELECT clearings FROM sorted)[width_bucket(r.position, (SELECT clearings FROM sorted)) + 1])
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
    SELECT 'condemned_in_redo_log', l.condemned, l.key, NULL, format('the redo log had held it since position %s', r.at)
    FROM lives AS l JOIN redo AS r ON r.rollout = l.rollout AND r.at = l.died
    WHERE r.at < l.condemned AND l.condemned < r.ended
    UNION ALL
    SELECT 'condemned_under_hold', condemned, key, NULL, 'the run had a hold' FROM condemnations
    WHERE condemned <@ (
        SELECT range_agg(stretch) FILTER (WHERE held) FROM (
            SELECT data ->> 'held' = 'true' AS held,
                int8range(position, lead(position) OVER (PARTITION BY data ->> 'name' ORDER BY position)) AS stretch
            FROM ledger_state.events WHERE run = run_id AND code IS NULL AND op = 'hold'
        ) AS holds)
$$;

COMMENT ON COLUMN ledger.violations.rule IS
    'condemned_while_live, condemned_while_captured, condemned_in_redo_log, condemned_under_hold, '
    'handed_out_after_condemn, key_reused, deleted_without_condemn, commit_without_fragment, checkpoint_unavailable or gap.';
