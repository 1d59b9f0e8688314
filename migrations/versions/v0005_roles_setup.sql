-- Sets up prefix-ledger's roles. Run it in the ledger's database; running it again is harmless.
-- A step that the current user may not take gives a warning. A superuser may take them all.

-- 1. The roles, which cannot log in: grant them to your own. Needs CREATEROLE.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['prefix_ledger_auditor', 'prefix_ledger_writer', 'prefix_ledger_collector'] LOOP
        CONTINUE WHEN EXISTS (SELECT FROM pg_roles WHERE rolname = name);
        BEGIN
            EXECUTE format('CREATE ROLE %I NOLOGIN', name);
        EXCEPTION
            WHEN duplicate_object OR unique_violation THEN NULL;  -- another database on this server just made it
            WHEN insufficient_privilege THEN RAISE WARNING '% may not create the role %', current_user, name;
        END;
    END LOOP;
END
$$;

-- 2. A process that froze while holding a run's lock is ended by a function that runs as the ledger's owner. For that,
-- the owner must be able to see and end other roles' sessions. Needs the right to grant these two roles.
DO $$
DECLARE
    owner name := (
        SELECT pg_get_userbyid(proowner) FROM pg_proc
        WHERE proname = 'end_stalled_writers_of_any_role' AND pronamespace = 'ledger_state'::regnamespace);
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['pg_read_all_stats', 'pg_signal_backend'] LOOP
        CONTINUE WHEN pg_has_role(owner, name, 'USAGE');
        BEGIN
            EXECUTE format('GRANT %I TO %I', name, owner);
        EXCEPTION
            WHEN unique_violation THEN NULL;
            WHEN insufficient_privilege THEN RAISE WARNING '% may not grant % to %', current_user, name, owner;
        END;
    END LOOP;
END
$$;

-- 3. The grants. Needs the ledger's owner.
DO $$
DECLARE
    missing record;
BEGIN
    -- A restore with --no-acl opens these to everyone.
    REVOKE ALL ON FUNCTION ledger_state.archive_run, ledger_state.note_identity,
        ledger_state.end_stalled_writers_of_any_role, ledger.key_history FROM PUBLIC;
    FOR missing IN SELECT * FROM ledger.missing_grants WHERE role IN (SELECT rolname FROM pg_roles) LOOP
        EXECUTE format('GRANT %s ON %s TO %I', missing.privilege, missing.object, missing.role);
    END LOOP;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING '% may not grant on the ledger''s objects: run this script as their owner too', current_user;
END
$$;
