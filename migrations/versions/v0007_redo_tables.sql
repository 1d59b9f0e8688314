-- The redo log has what was retired after `redo_from`, which is NULL in a run without one.
ALTER TABLE ledger_state.runs ADD redo_from bigint, ADD forwarded_at bigint;

ALTER TABLE ledger_state.rollouts ADD redo_position bigint, ADD redo_outcome text, ADD redo_batch bigint;

CREATE TABLE ledger_state.redo_entries (
    run integer NOT NULL,
    retired bigint NOT NULL,
    rollout text COLLATE "C" NOT NULL,
    shard text COLLATE "C" NOT NULL,
    attempt bigint NOT NULL,
    admitted bigint NOT NULL,
    completed bigint,
    redo_position bigint NOT NULL,
    redo_outcome text NOT NULL,
    redo_batch bigint,
    PRIMARY KEY (run, retired)
);
ALTER TABLE ledger_state.redo_entries ALTER COLUMN run SET STATISTICS 0;

-- As before, but it erases the rows of the newer tables too.
CREATE OR REPLACE FUNCTION ledger_state.archive_run(run_id integer, host text, file text, exported bigint, hash text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    obstacle text;
    projection text;
BEGIN
    -- Only `restore` can bring a finished run back to life, and it writes this row. Other writers are kept out by the
    -- run's lock, which `prefix-ledger archive` holds.
    PERFORM FROM ledger_state.runs WHERE id = run_id FOR UPDATE;
    obstacle := coalesce(ledger_state.obstacle_to_archiving(run_id), CASE
        WHEN exported IS DISTINCT FROM (SELECT max(position) FROM ledger_state.events WHERE run = run_id)
            THEN 'it has events that the export lacks'
        WHEN 'finish' IS DISTINCT FROM (
            SELECT op FROM ledger_state.events
            WHERE run = run_id AND code IS NULL AND op IN ('finish', 'restore') ORDER BY position DESC LIMIT 1)
            THEN 'its events say that it is not finished'
        WHEN hash !~ '^[0-9a-f]{64}$' OR file = ''
            THEN 'no export is named'
    END);
    IF obstacle IS NOT NULL THEN
        RAISE EXCEPTION 'the run cannot be archived: %', obstacle;
    END IF;

    UPDATE ledger_state.runs SET mode = 'archived' WHERE id = run_id;
    INSERT INTO ledger_state.archives (run, host, file, events, hash, erasing)
    VALUES (run_id, host, file, exported, hash, pg_current_xact_id()::text);
    DELETE FROM ledger_state.events WHERE run = run_id AND position <= exported;
    DELETE FROM ledger_state.flushes WHERE run = run_id AND position <= exported;
    UPDATE ledger_state.archives SET erasing = NULL WHERE run = run_id;
    FOREACH projection IN ARRAY ARRAY[
        'shards', 'retired', 'redo_entries', 'tombstones', 'chunk_tombstones', 'deletions', 'checkpoints', 'fragments',
        'contacts', 'collectors'
    ] LOOP
        EXECUTE format('DELETE FROM ledger_state.%I WHERE run = $1', projection) USING run_id;
    END LOOP;
END
$$;
