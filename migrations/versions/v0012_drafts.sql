-- These functions have their caller's rights, and nothing in them decides a command.

-- Opens each message of a writer. The settings last for the transaction. Reading the version keeps a migration out until
-- then, so the function's name and arguments must stay as they are in every later version.
-- Behind a pooler a writer cannot know which server process it has met, so it lists every statement that it is about to
-- use. A statement's name is a hash of its text, which lets all writers share what one of them has prepared.
CREATE FUNCTION ledger_state.set_up(needed text, settings text[], vals text[], statements text[], definitions text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    definition text;
BEGIN
    PERFORM set_config(setting, value, true) FROM unnest(settings, vals) AS wanted (setting, value);
    IF needed IS DISTINCT FROM (SELECT version_num FROM ledger_state.alembic_version) THEN
        RAISE invalid_schema_name USING MESSAGE = 'the ledger''s schema does not have version ' || needed;
    END IF;
    IF statements <> '{}' THEN
        FOR definition IN
            SELECT wanted.definition FROM unnest(statements, definitions) AS wanted (name, definition)
            WHERE wanted.name NOT IN (SELECT name FROM pg_prepared_statements)
        LOOP
            EXECUTE definition;
        END LOOP;
    END IF;
END
$$;

-- Waits for a run's lock for as long as `lock_timeout` allows. If that is not enough, it ends a holder that has frozen
-- and returns false. An error would put the whole of the writer's message into the server's log.
CREATE FUNCTION ledger_state.take_lock(lock_id integer) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    BEGIN
        PERFORM pg_advisory_xact_lock(1886153831, lock_id);
    EXCEPTION WHEN lock_not_available THEN
        PERFORM ledger_state.end_stalled_writers(ARRAY[lock_id])
            OR ledger_state.end_stalled_writers_of_any_role(ARRAY[lock_id]);
        RETURN false;
    END;
    -- A lost commit could bring back a key that is already deleted. A stronger setting than `on` is left as it is.
    IF current_setting('synchronous_commit') IN ('off', 'local') THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN true;
END
$$;

-- A draft cannot know which positions its events will get, so it counts them from 2^61, far above any number that a
-- command can carry. This gives the real position for one of those, and leaves every other number as it is.
CREATE FUNCTION ledger_state.placed(number bigint) RETURNS bigint LANGUAGE sql STABLE
RETURN CASE WHEN number >= 2305843009213693952
    THEN number - 2305843009213693952 + current_setting('prefix_ledger.last_position')::bigint ELSE number END;

-- Appends a draft: commands that were decided without the lock, on what `reads` gave when the log ended at `read_at`.
-- It takes the lock, repeats those reads, and runs `writes` only if each gives rows with the same checksums as before.
-- The outcome is `busy`, `outdated` or `appended`. `last_position` is that of the event before the draft's first.
--
-- A read is spared if nothing that could have changed it has happened. Its level says what could:
--   0  anything, even with no new event;
--   1  any event;
--   2  an event on one of `rollouts`, or on the run as a whole. If `rollouts` is null, every event counts as one.
-- A draft may arrive late, after its writer has given up on it and tried again. It is then outdated, because the log has
-- an event whose writer's id is from `writer_id` to `last_writer_id`.
CREATE FUNCTION ledger_state.append_draft(
    lock_id integer, run_id integer, read_at bigint, writer_id bigint, last_writer_id bigint, rollouts text[],
    levels integer[], reads text[], checksums text[], writes text[],
    OUT outcome text, OUT last_position bigint, OUT locked_at numeric)
LANGUAGE plpgsql AS $$
DECLARE
    news integer;
    is_late boolean;
    given record;
    now_given bigint[];
    statement text;
BEGIN
    outcome := 'busy';
    IF NOT ledger_state.take_lock(lock_id) THEN
        RETURN;
    END IF;
    outcome := 'outdated';
    locked_at := extract(epoch FROM clock_timestamp());
    SELECT max(e.position), bool_or(e.position > read_at AND e.writer BETWEEN writer_id AND last_writer_id),
        max(CASE WHEN e.position = read_at THEN 0
            WHEN rollouts IS NULL OR e.rollout IS NULL OR e.rollout IN (SELECT unnest(rollouts)) THEN 2 ELSE 1 END)
    INTO last_position, is_late, news
    FROM ledger_state.events AS e WHERE e.run = run_id AND e.position >= read_at;
    IF last_position IS NULL OR is_late THEN
        RETURN;
    END IF;
    FOR nth IN 1..cardinality(reads) LOOP
        CONTINUE WHEN levels[nth] > news;
        now_given := '{}';
        FOR given IN EXECUTE reads[nth] LOOP
            now_given := now_given || given.checksum;
        END LOOP;
        IF now_given <> checksums[nth]::bigint[] THEN
            RETURN;
        END IF;
    END LOOP;
    PERFORM set_config('prefix_ledger.last_position', last_position::text, true);
    FOREACH statement IN ARRAY writes LOOP
        EXECUTE statement;
    END LOOP;
    outcome := 'appended';
END
$$;
