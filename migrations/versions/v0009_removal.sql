-- A run that is `removing` takes no command, so nothing can restore or hold it while its folder is emptied.
ALTER TABLE ledger_state.runs DROP CONSTRAINT runs_mode_check,
    ADD CONSTRAINT runs_mode_check CHECK (mode IN ('live', 'imported', 'archived', 'removing'));
COMMENT ON COLUMN ledger.runs.mode IS 'live, or one of the read-only modes: imported, archived, removing.';
COMMENT ON COLUMN ledger.archives.run IS 'The run''s name, which stays taken until the run is removed.';

-- These two records now leave as events do: only in the transaction that is erasing their run.
DROP TRIGGER append_only ON ledger_state.identities;
CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON ledger_state.identities
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();
CREATE TRIGGER only_erasing_deletes BEFORE DELETE ON ledger_state.identities
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();
CREATE TRIGGER only_the_erased_run AFTER DELETE ON ledger_state.identities REFERENCING OLD TABLE AS erased
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();
ALTER TABLE ledger_state.identities
    ENABLE ALWAYS TRIGGER append_only,
    ENABLE ALWAYS TRIGGER only_erasing_deletes,
    ENABLE ALWAYS TRIGGER only_the_erased_run;

DROP TRIGGER append_only ON ledger_state.archives;
CREATE TRIGGER append_only BEFORE UPDATE OF run, at, role, host, file, events, hash OR TRUNCATE ON ledger_state.archives
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();
CREATE TRIGGER only_erasing_deletes BEFORE DELETE ON ledger_state.archives
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();
CREATE TRIGGER only_the_erased_run BEFORE DELETE ON ledger_state.archives
    FOR EACH ROW WHEN (OLD.erasing IS NULL) EXECUTE FUNCTION ledger_state.refuse_change();
ALTER TABLE ledger_state.archives
    ENABLE ALWAYS TRIGGER append_only,
    ENABLE ALWAYS TRIGGER only_erasing_deletes,
    ENABLE ALWAYS TRIGGER only_the_erased_run;

-- Why a run must stay, or NULL. One that is not live was judged before, or is a copy that nobody can finish.
CREATE FUNCTION ledger_state.obstacle_to_removal(run_id integer) RETURNS text LANGUAGE sql STABLE
RETURN CASE
    WHEN NOT EXISTS (SELECT FROM ledger_state.runs WHERE id = run_id AND mode = 'live')
        THEN NULL
    WHEN NOT EXISTS (SELECT FROM ledger_state.runs WHERE id = run_id AND finished)
        THEN 'it is not finished'
    WHEN EXISTS (SELECT FROM ledger_state.holds WHERE run = run_id)
        THEN 'it is on hold'
    WHEN 'finish' IS DISTINCT FROM (
        SELECT op FROM ledger_state.events
        WHERE run = run_id AND code IS NULL AND op IN ('finish', 'restore') ORDER BY position DESC LIMIT 1)
        THEN 'its events say that it is not finished'
END;

-- Deletes every row of a run that is not live. It has its caller's rights, so only the tables' owner can use it.
CREATE FUNCTION ledger_state.erase_run(run_id integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    of_runs regclass;
BEGIN
    DELETE FROM ledger_state.runs WHERE id = run_id AND mode <> 'live';
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the run is live, or does not exist';
    END IF;
    -- This row is what lets the triggers pass the deletes, so it goes last.
    INSERT INTO ledger_state.archives (run, host, file, events, hash, erasing)
    VALUES (run_id, '', '', 0, '', pg_current_xact_id()::text)
    ON CONFLICT (run) DO UPDATE SET erasing = excluded.erasing;
    FOR of_runs IN
        SELECT c.oid FROM pg_class AS c JOIN pg_attribute AS a ON a.attrelid = c.oid AND a.attname = 'run'
        WHERE c.relnamespace = 'ledger_state'::regnamespace AND c.relkind = 'r' ORDER BY c.relname = 'archives'
    LOOP
        EXECUTE format('DELETE FROM %s WHERE run = $1', of_runs) USING run_id;
    END LOOP;
END
$$;
REVOKE ALL ON FUNCTION ledger_state.erase_run FROM PUBLIC;

-- Lets whoever may start runs take back a `start` that nothing has followed, if the run never got its folder.
-- The caller holds the run's lock.
CREATE FUNCTION ledger_state.undo_start(run_id integer) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE ledger_state.runs SET mode = 'removing'
    WHERE id = run_id AND mode = 'live' AND store IS NOT NULL
      AND has_table_privilege(session_user, 'ledger_state.runs', 'INSERT')
      AND NOT EXISTS (SELECT FROM ledger_state.marked_stores WHERE run = run_id)
      AND NOT EXISTS (SELECT FROM ledger_state.events WHERE run = run_id AND position > 1);
    IF FOUND THEN
        PERFORM ledger_state.erase_run(run_id);
    END IF;
END
$$;
