-- The projections forget released checkpoints' captures and condemned keys' earlier lives, so these work them out again.

-- The event that made a call let go of a key that it had held since `born`, if there has been one.
CREATE FUNCTION ledger_state.end_of_life(run_id integer, of_rollout text, of_call text, born bigint)
RETURNS TABLE (died bigint, ground text)
LANGUAGE sql STABLE AS $$
    SELECT position, CASE op
        WHEN 'seal' THEN 'sealed' WHEN 'begin' THEN 'restarted' WHEN 'supersede' THEN 'superseded'
        WHEN 'complete' THEN 'forgotten' WHEN 'retire' THEN 'retired' WHEN 'restore' THEN 'abandoned' ELSE 'finished' END
    FROM (
        SELECT * FROM (
            SELECT position, op FROM ledger_state.events
            WHERE run = run_id AND rollout = of_rollout AND code IS NULL AND CASE op
                WHEN 'supersede' THEN data ->> 'carry' = 'false'
                WHEN 'complete' THEN NOT (data -> 'calls')::jsonb ? of_call
                WHEN 'retire' THEN true
                ELSE op IN ('begin', 'seal') AND call = of_call END
            UNION ALL
            SELECT position, op FROM ledger_state.events
            WHERE run = run_id AND op IN ('restore', 'finish') AND code IS NULL
        ) AS any_time OFFSET 0
    ) AS endings
    WHERE position > born ORDER BY position LIMIT 1
$$;

-- The checkpoints that captured a rollout after `born` and no later than `died`.
CREATE FUNCTION ledger_state.captures_between(run_id integer, of_rollout text, born bigint, died bigint)
RETURNS TABLE (checkpoint bigint, at bigint)
LANGUAGE sql STABLE AS $$
    SELECT c.checkpoint, capture.at
    FROM (
        SELECT *, coalesce(committed, ended, ledger_state.never()) AS closed
        FROM ledger_state.checkpoints
        WHERE run = run_id AND prepared < died AND coalesce(committed, ended, ledger_state.never()) > born OFFSET 0
    ) AS c
    CROSS JOIN LATERAL (
        SELECT least(
            (SELECT position FROM ledger_state.fragments
             WHERE run = run_id AND checkpoint = c.checkpoint AND shard = home.shard COLLATE "C"),
            (SELECT min(position) FROM ledger_state.retired
             WHERE run = run_id AND rollout = of_rollout AND position > c.prepared)) AS at
        FROM ledger_state.homes(run_id, ARRAY[of_rollout], c.lineage || c.prepared) AS home
        WHERE home.until = ledger_state.never() OFFSET 0
    ) AS capture
    WHERE capture.at < c.closed AND born < capture.at AND capture.at <= died
    OFFSET 0
$$;

-- Each stretch for which a call held a key: from its recording, and from each restore of a checkpoint that held it.
CREATE FUNCTION ledger_state.lives(run_id integer, of_rollout text, of_call text, recorded bigint)
RETURNS TABLE (born bigint, died bigint, ground text, source bigint)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE lives AS (
        SELECT recorded AS born, ending.*, NULL::bigint AS source
        FROM (SELECT) AS once LEFT JOIN ledger_state.end_of_life(run_id, of_rollout, of_call, recorded) AS ending ON true
        UNION ALL
        SELECT restore.position, ending.*, capture.checkpoint
        FROM lives
        CROSS JOIN ledger_state.captures_between(run_id, of_rollout, lives.born, lives.died) AS capture
        CROSS JOIN LATERAL (
            SELECT position FROM ledger_state.events
            WHERE run = run_id AND op = 'restore' AND code IS NULL
              AND (answer ->> 'checkpoint')::bigint = capture.checkpoint OFFSET 0
        ) AS restore
        LEFT JOIN ledger_state.end_of_life(run_id, of_rollout, of_call, restore.position) AS ending ON true
    )
    SELECT * FROM lives
$$;

CREATE FUNCTION ledger.key_history(run text, key text)
RETURNS TABLE (
    "position" bigint, at timestamptz, change text, ground text, checkpoint bigint, event text, launch bigint,
    role text, host text, pid integer)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH k AS (
        SELECT found.* FROM ledger_state.runs AS r
        CROSS JOIN LATERAL (
            SELECT run, rollout, call, checkpoint, recorded, NULL::bigint AS condemned, NULL::bigint AS deleted, ground
            FROM ledger_state.keys WHERE run = r.id AND key = $2
            UNION ALL
            SELECT run, rollout, call, checkpoint, recorded, condemned, deleted, ground
            FROM ledger_state.condemned_keys WHERE run = r.id AND key = $2
            LIMIT 1
        ) AS found
        WHERE r.name = $1
    ), lives AS (
        SELECT life.* FROM k, ledger_state.lives(k.run, k.rollout, k.call, k.recorded) AS life
        WHERE k.rollout IS NOT NULL
    ), captures AS (
        SELECT capture.* FROM k, lives,
            ledger_state.captures_between(k.run, k.rollout, born, coalesce(died, ledger_state.never())) AS capture
        UNION ALL
        SELECT checkpoint, recorded FROM k WHERE checkpoint IS NOT NULL
    ), changes (position, rank, change, ground, checkpoint) AS (
        SELECT recorded, 1, 'recorded', NULL, NULL::bigint FROM k
        UNION ALL
        SELECT at, 2, 'captured', NULL, checkpoint FROM captures
        UNION ALL
        SELECT born, 3, 'restored', NULL, source FROM lives WHERE source IS NOT NULL
        UNION ALL
        SELECT died, 4, 'let_go', ground, NULL FROM lives WHERE died NOT IN (SELECT born FROM lives)
        UNION ALL
        SELECT c.ended, 5, 'checkpoint_' || c.state, NULL, c.checkpoint
        FROM k, captures, ledger_state.checkpoints AS c WHERE c.run = k.run AND c.checkpoint = captures.checkpoint
        UNION ALL
        SELECT handed.position, 6, 'handed_out', NULL, NULL FROM k
        CROSS JOIN LATERAL (
            SELECT position FROM ledger_state.events
            WHERE run = k.run AND rollout = k.rollout AND call = k.call AND op = 'consume' AND code IS NULL
              AND (answer -> 'keys')::jsonb ? $2
            UNION ALL
            SELECT position FROM ledger_state.events
            WHERE k.checkpoint IS NOT NULL AND run = k.run AND op = 'join' AND code IS NULL
              AND position BETWEEN k.recorded AND coalesce(k.condemned, ledger_state.never())
              AND answer -> 'state' ->> 'key' = $2
            OFFSET 0
        ) AS handed
        UNION ALL
        SELECT condemned, 7, 'condemned', ground, NULL FROM k
        UNION ALL
        SELECT deleted, 8, 'deleted', NULL, NULL FROM k
    )
    SELECT c.position, e.at, c.change, c.ground, c.checkpoint, e.op, e.launch, e.role, e.host, e.pid
    FROM k CROSS JOIN changes AS c
    LEFT JOIN LATERAL (
        SELECT at, op, launch, role, host, pid FROM ledger_state.signed_events
        WHERE run = k.run AND position = c.position LIMIT 1
    ) AS e ON true
    WHERE c.position IS NOT NULL ORDER BY c.position, c.rank, c.checkpoint
$$;
REVOKE ALL ON FUNCTION ledger.key_history FROM PUBLIC;
