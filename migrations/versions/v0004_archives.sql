-- Events do not hold a run's name or uid, so `rebuild` could not make a lost row of `runs` again without this.
CREATE TABLE ledger_state.identities (
    run integer PRIMARY KEY,
    name text COLLATE "C" NOT NULL UNIQUE,
    uid uuid NOT NULL,
    imported boolean NOT NULL
);
INSERT INTO ledger_state.identities SELECT id, name, uid, mode = 'imported' FROM ledger_state.runs;

CREATE FUNCTION ledger_state.note_identity() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO ledger_state.identities VALUES (NEW.id, NEW.name, NEW.uid, NEW.mode = 'imported')
    ON CONFLICT (run) DO NOTHING;
    RETURN NULL;
EXCEPTION WHEN unique_violation THEN
    RAISE EXCEPTION 'run % has lost its row, but not its events. Run `prefix-ledger rebuild`', NEW.name
        USING ERRCODE = 'unique_violation';
END
$$;
REVOKE ALL ON FUNCTION ledger_state.note_identity FROM PUBLIC;
CREATE TRIGGER note_identity AFTER INSERT ON ledger_state.runs
    FOR EACH ROW EXECUTE FUNCTION ledger_state.note_identity();

CREATE TABLE ledger_state.archives (
    run integer PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT statement_timestamp(),
    role text NOT NULL DEFAULT session_user,
    host text NOT NULL,
    file text NOT NULL,
    events bigint NOT NULL,
    hash text NOT NULL,
    erasing text  -- the transaction that may delete the run's events; only `archive_run` sets it, and never commits it
);

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON ledger_state.identities
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();
CREATE TRIGGER append_only
    BEFORE UPDATE OF run, at, role, host, file, events, hash OR DELETE OR TRUNCATE ON ledger_state.archives
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();

-- Before a DELETE: some run is being archived by this very transaction. After it: no other run lost an event.
CREATE FUNCTION ledger_state.refuse_unless_archiving() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    archiving integer := (SELECT run FROM ledger_state.archives WHERE erasing = pg_current_xact_id()::text);
    refused boolean := archiving IS NULL;
BEGIN
    IF TG_WHEN = 'AFTER' AND NOT refused THEN
        refused := EXISTS (SELECT FROM erased WHERE run <> archiving);
    END IF;
    IF refused THEN
        RAISE EXCEPTION 'the ledger is append-only: % on % is refused', TG_OP, TG_TABLE_NAME
            USING ERRCODE = 'insufficient_privilege';
    END IF;
    RETURN NULL;
END
$$;

DROP TRIGGER append_only ON ledger_state.events;
CREATE TRIGGER append_only BEFORE UPDATE OR TRUNCATE ON ledger_state.events
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_change();
CREATE TRIGGER only_archiving_deletes BEFORE DELETE ON ledger_state.events
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();
CREATE TRIGGER only_the_archived_run AFTER DELETE ON ledger_state.events REFERENCING OLD TABLE AS erased
    FOR EACH STATEMENT EXECUTE FUNCTION ledger_state.refuse_unless_archiving();
ALTER TABLE ledger_state.events
    ENABLE ALWAYS TRIGGER append_only,
    ENABLE ALWAYS TRIGGER only_archiving_deletes,
    ENABLE ALWAYS TRIGGER only_the_archived_run;
ALTER TABLE ledger_state.identities ENABLE ALWAYS TRIGGER append_only;
ALTER TABLE ledger_state.archives ENABLE ALWAYS TRIGGER append_only;

-- Why a run's events must stay, or NULL.
CREATE FUNCTION ledger_state.obstacle_to_archiving(run_id integer) RETURNS text LANGUAGE sql STABLE
RETURN CASE
    WHEN EXISTS (SELECT FROM ledger_state.archives WHERE run = run_id)
        THEN 'it is archived already'
    WHEN NOT EXISTS (SELECT FROM ledger_state.runs WHERE id = run_id AND finished)
        THEN 'it is not finished'
    WHEN EXISTS (SELECT FROM ledger_state.holds WHERE run = run_id)
        THEN 'it is on hold'
    WHEN EXISTS (SELECT FROM ledger_state.checkpoints WHERE run = run_id AND ended IS NULL)
        THEN 'it has a checkpoint that is not released'
    WHEN EXISTS (SELECT FROM ledger_state.keys WHERE run = run_id)
        OR EXISTS (SELECT FROM ledger_state.undeleted WHERE run = run_id)
        THEN 'it is not fully collected'
END;

-- The one way that events leave. `exported` is how many the file holds.
CREATE FUNCTION ledger_state.archive_run(run_id integer, host text, file text, exported bigint, hash text) RETURNS void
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
    UPDATE ledger_state.archives SET erasing = NULL WHERE run = run_id;
    FOREACH projection IN ARRAY ARRAY[
        'shards', 'retired', 'tombstones', 'deletions', 'checkpoints', 'fragments', 'contacts', 'collectors'
    ] LOOP
        EXECUTE format('DELETE FROM ledger_state.%I WHERE run = $1', projection) USING run_id;
    END LOOP;
END
$$;
REVOKE ALL ON FUNCTION ledger_state.archive_run FROM PUBLIC;

CREATE VIEW ledger.archives AS
SELECT i.name AS run, a.file, a.events, a.hash, a.at, a.role, a.host
FROM ledger_state.archives AS a JOIN ledger_state.identities AS i USING (run);

COMMENT ON VIEW ledger.archives IS 'Each run whose events have left the database, and where they went.';
COMMENT ON COLUMN ledger.archives.run IS 'The run''s name, which is never used again.';
COMMENT ON COLUMN ledger.archives.file IS 'The absolute path that the export was written to, on `host`.';
COMMENT ON COLUMN ledger.archives.events IS 'How many events the file holds.';
COMMENT ON COLUMN ledger.archives.hash IS 'The running hash on the file''s last line, which covers every line.';
COMMENT ON COLUMN ledger.archives.at IS 'When the events were removed.';
COMMENT ON COLUMN ledger.archives.role IS 'The database role that archived the run.';
COMMENT ON COLUMN ledger.archives.host IS 'The machine that wrote the file.';

CREATE VIEW ledger.raw_events AS
SELECT r.name AS run, e.position, e.version, e.launch, e.op, e.code, e.rollout, e.call, e.id, e.at,
    w.role, w.host, w.pid, e.data, e.answer
FROM ledger_state.events AS e
JOIN ledger_state.runs AS r ON r.id = e.run
LEFT JOIN ledger_state.writers AS w ON w.id = e.writer;

COMMENT ON VIEW ledger.raw_events IS
    'The log exactly as written, which replay and export read. For queries, ledger.events is handier.';
COMMENT ON COLUMN ledger.raw_events.run IS 'The run''s name.';
COMMENT ON COLUMN ledger.raw_events.position IS 'The event''s place in its run: 1, 2, 3, and so on.';
COMMENT ON COLUMN ledger.raw_events.version IS 'The version of the event''s schema.';
COMMENT ON COLUMN ledger.raw_events.launch IS 'The launch that the command names, else the run''s after the event.';
COMMENT ON COLUMN ledger.raw_events.op IS 'The command''s op, whether accepted or refused.';
COMMENT ON COLUMN ledger.raw_events.code IS 'The refusal''s code; NULL if the command was accepted.';
COMMENT ON COLUMN ledger.raw_events.rollout IS 'The rollout that the command names, if any.';
COMMENT ON COLUMN ledger.raw_events.call IS 'The call that the command names, if any.';
COMMENT ON COLUMN ledger.raw_events.id IS 'The command''s id, if it had one.';
COMMENT ON COLUMN ledger.raw_events.at IS 'When the event was written, by the database''s clock.';
COMMENT ON COLUMN ledger.raw_events.role IS 'The database role that wrote it.';
COMMENT ON COLUMN ledger.raw_events.host IS 'The machine of the process that wrote it.';
COMMENT ON COLUMN ledger.raw_events.pid IS 'That process''s id.';
COMMENT ON COLUMN ledger.raw_events.data IS 'The command''s other fields, as json, which keeps numbers as they were.';
COMMENT ON COLUMN ledger.raw_events.answer IS 'The answer, as json.';
