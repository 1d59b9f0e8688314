-- Each rollout that lost calls to an `end_redo`, with their names. The event itself belongs to no rollout.
CREATE VIEW ledger_state.logged_losses AS
SELECT e.run, e.position, lost.key COLLATE "C" AS rollout, lost.value::jsonb AS calls
FROM ledger_state.events AS e, json_each(e.answer -> 'forgotten') AS lost
WHERE e.code IS NULL AND e.op = 'end_redo';

-- Replays one rollout, and gives each change in what holds `of_key`. With or without a key, it also gives a row
-- `left_out` for each checkpoint that captured the rollout without its calls, because they came from newer weights.
-- `losses` has the calls that it lost to each `end_redo`, by position. The caller finds them, because one such event
-- can name thousands of rollouts, and should be parsed once for all of them.
CREATE FUNCTION ledger_state.follow(run_id integer, of_rollout text, of_key text, losses jsonb)
RETURNS TABLE (happened bigint, change text, reason text, checkpoint bigint, calls bigint, tokens bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    redo CONSTANT boolean := ledger_state.has_redo(run_id);
    first_event bigint;
    last_event bigint;
    e record;
    number bigint;
    live boolean := false;
    home text;
    held jsonb := '{}';  -- by call: its tokens, and the weights of its newest payload
    of_call text;  -- the key's call
    has_key boolean := false;  -- whether the rollout has the key, live or in the redo log
    in_redo_since bigint;
    saved jsonb := '{}';  -- by retained checkpoint: the rollout as it was captured
    open_number bigint;
    prepared bigint;
    weights bigint;
    capture_at bigint;  -- where the open checkpoint captures the rollout, unless it is retired first
    ends_calls text;
BEGIN
    SELECT min(position), max(position) INTO first_event, last_event
    FROM (SELECT position FROM ledger_state.events WHERE run = run_id AND rollout = of_rollout OFFSET 0) AS own;
    FOR e IN
        SELECT position, op, call, data::jsonb, answer::jsonb FROM ledger_state.whole_events
        WHERE run = run_id AND rollout = of_rollout AND code IS NULL AND op <> 'consume'
        UNION ALL
        SELECT position, op, NULL, data::jsonb, answer::jsonb FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND position > first_event
          AND op IN ('restore', 'finish', 'reshard', 'prepare', 'commit', 'abort', 'release')
        UNION ALL
        SELECT key::bigint, 'end_redo', NULL, value, NULL FROM jsonb_each(losses)
        UNION ALL
        SELECT ledger_state.never(), 'end', NULL, NULL, NULL
        ORDER BY 1
    LOOP
        IF capture_at < e.position OR (capture_at IS NOT NULL AND e.op = 'retire') THEN
            capture_at := least(capture_at, e.position);
            IF EXISTS (SELECT FROM jsonb_each(held) WHERE (value ->> 'weights')::bigint > weights) THEN
                RETURN QUERY SELECT capture_at, 'left_out', NULL, open_number, count(*) FILTER (WHERE n > 0), sum(n)::bigint
                    FROM (SELECT (value ->> 'tokens')::bigint AS n FROM jsonb_each(held)) AS lengths;
                saved := saved || jsonb_build_object(open_number, jsonb_build_array(home, '{}'::jsonb, false));
            ELSE
                saved := saved || jsonb_build_object(open_number, jsonb_build_array(home, held, has_key));
                RETURN QUERY SELECT capture_at, 'captured', NULL, open_number, 0::bigint, 0::bigint WHERE has_key;
            END IF;
            capture_at := NULL;
        END IF;
        EXIT WHEN e.position > last_event AND NOT live AND in_redo_since IS NULL AND saved = '{}';
        happened := e.position;
        reason := NULL;
        checkpoint := NULL;

        IF e.op IN ('commit', 'release', 'abort', 'restore', 'finish') THEN
            change := CASE WHEN e.op IN ('commit', 'release') THEN 'checkpoint_released' ELSE 'checkpoint_aborted' END;
            FOR number IN SELECT jsonb_array_elements_text(CASE e.op
                WHEN 'commit' THEN e.answer -> 'released'
                WHEN 'release' THEN jsonb_build_array(e.data -> 'checkpoint')
                ELSE jsonb_build_array(open_number) END)
            LOOP
                CONTINUE WHEN number IS NULL;
                checkpoint := number;
                IF saved -> number::text -> 2 = 'true' THEN RETURN NEXT; END IF;
                saved := saved - number::text;
            END LOOP;
            checkpoint := NULL;
            IF e.op <> 'release' THEN
                open_number := NULL;
                capture_at := NULL;
            END IF;
        END IF;

        IF e.op = 'restore' AND e.answer -> 'forward' = 'true' THEN
            live := live OR in_redo_since IS NOT NULL;
            in_redo_since := NULL;
            IF NOT e.answer -> 'shards' ? home THEN
                home := (SELECT min(shard COLLATE "C") FROM jsonb_array_elements_text(e.answer -> 'shards') AS shard);
            END IF;
            change := 'came_forward';
            IF has_key THEN RETURN NEXT; END IF;
            CONTINUE;
        END IF;
        IF in_redo_since IS NOT NULL AND (e.op IN ('restore', 'finish') OR (e.op = 'commit' AND in_redo_since < prepared)) THEN
            change := 'left_redo_log';
            IF has_key THEN RETURN NEXT; END IF;
            in_redo_since := NULL;
            has_key := false;
        END IF;

        ends_calls := CASE
            WHEN e.op = 'begin' AND e.call = of_call THEN 'restarted'
            WHEN e.op = 'seal' AND e.call = of_call THEN 'sealed'
            WHEN e.op = 'supersede' AND e.data -> 'carry' = 'false' THEN 'superseded'
            WHEN e.op = 'complete' AND NOT e.data -> 'calls' ? of_call THEN 'forgotten'
            WHEN e.op = 'retire' THEN 'retired'
            WHEN e.op = 'withdraw' THEN 'withdrawn'
            WHEN e.op = 'end_redo' AND e.data ? of_call THEN 'redo_ended'
            WHEN e.op = 'finish' THEN 'finished'
            WHEN e.op = 'restore' AND saved -> (e.answer ->> 'checkpoint') -> 2 IS DISTINCT FROM 'true' THEN 'abandoned'
        END;
        IF has_key AND ends_calls IS NOT NULL THEN
            change := 'let_go';
            reason := ends_calls;
            RETURN NEXT;
            reason := NULL;
            has_key := redo AND e.op = 'retire';
            change := 'entered_redo_log';
            IF has_key THEN RETURN NEXT; END IF;
        END IF;

        CASE e.op
        WHEN 'admit' THEN
            live := true;
            home := e.data ->> 'shard';
            held := '{}';
        WHEN 'reshard' THEN
            home := coalesce(e.data -> 'moves' ->> of_rollout, home);
        WHEN 'begin' THEN
            held := held - e.call;
        WHEN 'cut', 'seal' THEN
            held := held || jsonb_build_object(e.call, jsonb_build_object(
                'tokens', coalesce((e.data ->> 'offset')::bigint, 0) + (e.data ->> 'tokens')::bigint,
                'weights', e.data -> 'weight_version'));
            IF e.data ->> 'key' = of_key THEN
                has_key := true;
                of_call := e.call;
            END IF;
        WHEN 'supersede' THEN
            held := CASE WHEN e.data -> 'carry' = 'true' THEN held ELSE '{}' END;
        WHEN 'complete' THEN
            held := (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(held) WHERE e.data -> 'calls' ? key);
        WHEN 'retire' THEN
            live := false;
            in_redo_since := CASE WHEN redo THEN e.position END;
        WHEN 'withdraw' THEN
            live := false;
        WHEN 'end_redo' THEN
            held := held - ARRAY(SELECT jsonb_array_elements_text(e.data));
        WHEN 'prepare' THEN
            open_number := e.answer ->> 'checkpoint';
            prepared := e.position;
            weights := e.data ->> 'weight_version';
            IF live THEN
                capture_at := coalesce((
                    SELECT position FROM ledger_state.events
                    WHERE run = run_id AND code IS NULL AND op = 'fragment' AND position > prepared
                      AND data ->> 'shard' = home ORDER BY position LIMIT 1), ledger_state.never());
            END IF;
        WHEN 'restore', 'finish' THEN
            checkpoint := e.answer ->> 'checkpoint';
            live := coalesce(saved ? checkpoint::text, false);
            home := saved -> checkpoint::text ->> 0;
            held := coalesce(saved -> checkpoint::text -> 1, '{}');
            has_key := coalesce(saved -> checkpoint::text -> 2 = 'true', false);
            change := 'restored';
            IF has_key THEN RETURN NEXT; END IF;
        ELSE
        END CASE;
    END LOOP;
END
$$;

-- Each capture that has none of its rollout's calls. Only a launch that went forward can prepare a checkpoint that is
-- older than a live payload, so only the few rollouts with a payload newer than such a checkpoint are followed.
CREATE OR REPLACE FUNCTION ledger_state.left_out(run_id integer)
RETURNS TABLE (rollout text, checkpoint bigint, calls bigint, tokens bigint)
LANGUAGE sql STABLE AS $$
    WITH prepares AS (
        SELECT position, min((data ->> 'weight_version')::bigint) OVER (ORDER BY position DESC) AS oldest_from_here
        FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op = 'prepare'
          AND position > (SELECT min(position) FROM ledger_state.logged_restores WHERE run = run_id AND forward)
    ), sorted AS MATERIALIZED (
        SELECT array_agg(position ORDER BY position) AS positions, array_agg(oldest_from_here ORDER BY position) AS oldest
        FROM prepares
    ), suspects AS (
        SELECT DISTINCT rollout FROM ledger_state.events
        WHERE EXISTS (SELECT FROM prepares) AND run = run_id AND code IS NULL AND op IN ('cut', 'seal')
          AND coalesce(cut_weights, (data ->> 'weight_version')::bigint)
              > (SELECT oldest FROM sorted)[width_bucket(position, (SELECT positions FROM sorted)) + 1]
    ), with_losses AS (
        -- Grouped and not joined, so that the planner cannot choose a nested loop.
        SELECT rollout, jsonb_object_agg(position, calls) FILTER (WHERE position IS NOT NULL) AS losses FROM (
            SELECT rollout, NULL AS position, NULL AS calls FROM suspects
            UNION ALL
            SELECT rollout, position, calls FROM ledger_state.logged_losses WHERE run = run_id
        ) AS either GROUP BY rollout HAVING bool_or(position IS NULL)
    )
    SELECT rollout, checkpoint, calls, tokens FROM with_losses, ledger_state.follow(run_id, rollout, NULL, losses)
$$;

CREATE OR REPLACE FUNCTION ledger.key_history(run text, key text)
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
            FROM ledger_state.find_condemned(r.id, $2)
            LIMIT 1
        ) AS found
        WHERE r.name = $1
    ), changes (position, rank, change, ground, checkpoint) AS (
        SELECT recorded, 0::bigint, 'recorded', NULL, NULL::bigint FROM k
        UNION ALL
        SELECT f.happened, f.ordinality, f.change, f.reason, f.checkpoint
        FROM k, ledger_state.follow(k.run, k.rollout, $2, (
            SELECT jsonb_object_agg(position, calls) FROM ledger_state.logged_losses WHERE run = k.run AND rollout = k.rollout
        )) WITH ORDINALITY AS f
        WHERE k.rollout IS NOT NULL AND f.change <> 'left_out'
        UNION ALL
        SELECT recorded, 1, 'captured', NULL, checkpoint FROM k WHERE checkpoint IS NOT NULL
        UNION ALL
        SELECT c.ended, 1, 'checkpoint_' || c.state, NULL, c.checkpoint
        FROM k JOIN ledger_state.checkpoints AS c USING (run, checkpoint)
        UNION ALL
        SELECT handed.position, 0, 'handed_out', NULL, NULL FROM k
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
        SELECT condemned, 0, 'condemned', ground, NULL FROM k
        UNION ALL
        SELECT deleted, 0, 'deleted', NULL, NULL FROM k
    )
    SELECT c.position, e.at, c.change, c.ground, c.checkpoint, e.op, e.launch, e.role, e.host, e.pid
    FROM k CROSS JOIN changes AS c
    LEFT JOIN LATERAL (
        SELECT at, op, launch, role, host, pid FROM ledger_state.signed_events
        WHERE run = k.run AND position = c.position LIMIT 1
    ) AS e ON true
    WHERE c.position IS NOT NULL ORDER BY c.position, c.rank
$$;

DROP FUNCTION ledger_state.follow(integer, text, text);

COMMENT ON COLUMN ledger.deletions.ground IS
    'Why no call needed it: sealed, restarted, superseded, forgotten, retired, withdrawn, redo_ended, abandoned, '
    'finished, checkpoint_gone or orphan.';
