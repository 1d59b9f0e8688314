CREATE FUNCTION ledger_state.refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'the ledger is append-only: % on % is refused', TG_OP, TG_TABLE_NAME
        USING ERRCODE = 'insufficient_privilege';
END
$$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger_state.events
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger_state.writers
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();
-- ALWAYS, so that session_replication_role does not switch them off.
ALTER TABLE ledger_state.events ENABLE ALWAYS TRIGGER append_only;
ALTER TABLE ledger_state.writers ENABLE ALWAYS TRIGGER append_only;

-- No server timeout frees a lock whose holder froze in the middle of a message. So a waiter ends a holder of a run's
-- lock that has been waiting on its client for 3 s. It looks several times, because a healthy holder may be sending the
-- result of a long statement just then. The holder's transaction rolls back, and its client sends it again on waking.
CREATE FUNCTION ledger_state.end_stalled_writers(lock_ids integer[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stalled integer[];
BEGIN
    FOR look IN 1..5 LOOP
        PERFORM pg_stat_clear_snapshot();
        SELECT array_agg(holder.pid) INTO stalled
        FROM pg_locks AS held JOIN pg_stat_activity AS holder USING (pid)
        WHERE held.locktype = 'advisory' AND held.granted AND held.objsubid = 2
          AND held.classid = 1886153831 AND held.objid::bigint = ANY (lock_ids)
          AND holder.datname = current_database() AND holder.wait_event_type = 'Client'
          -- A time in the future means that the clock has gone back, and must not make the others wait for it.
          AND holder.state_change NOT BETWEEN clock_timestamp() - interval '3 seconds' AND clock_timestamp()
          AND (look = 1 OR holder.pid = ANY (stalled));
        IF stalled IS NULL THEN
            RETURN false;
        END IF;
        PERFORM pg_sleep(0.04);
    END LOOP;
    PERFORM pg_terminate_backend(pid) FROM unnest(stalled) AS pid;
    RETURN true;
EXCEPTION WHEN insufficient_privilege THEN
    RETURN false;
END
$$;

-- A role sees and ends only its own sessions. Across roles, this works where the owner is a superuser or has
-- pg_read_all_stats and pg_signal_backend.
CREATE FUNCTION ledger_state.end_stalled_writers_of_any_role(lock_ids integer[]) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN ledger_state.end_stalled_writers(lock_ids);
REVOKE ALL ON FUNCTION ledger_state.end_stalled_writers_of_any_role FROM PUBLIC;
