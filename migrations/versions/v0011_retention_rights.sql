-- As before, with the table `min_ages`.
CREATE OR REPLACE VIEW ledger.missing_grants AS
WITH everyone (role) AS (
    VALUES ('auditor'), ('writer'), ('collector')
), appenders (role) AS (
    VALUES ('writer'), ('collector')
), relations AS (
    SELECT c.oid, n.nspname, c.relname, format('TABLE %I.%I', n.nspname, c.relname) AS object
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
    WHERE n.nspname IN ('ledger', 'ledger_state') AND c.relkind IN ('r', 'v')
), changes (role, privilege, tables) AS (
    VALUES
    ('writer', 'INSERT', '{runs, writers, events, shards, rollouts, retired, claims, keys, tombstones, undeleted,
        deletions, checkpoints, fragments, captures, holds, contacts, marked_stores, collectors, redo_entries, flushes,
        chunk_tombstones}'::text[]),
    ('writer', 'UPDATE', '{shards, rollouts, claims, keys, undeleted, checkpoints, fragments, holds, contacts,
        collectors}'),
    ('writer', 'DELETE', '{shards, rollouts, claims, keys, undeleted, captures, holds}'),
    ('collector', 'INSERT', '{writers, events, tombstones, undeleted, deletions, marked_stores, collectors,
        chunk_tombstones}'),
    ('collector', 'UPDATE', '{undeleted, collectors}'),
    ('collector', 'DELETE', '{keys, undeleted}')
    UNION ALL
    SELECT role, unnest('{INSERT, UPDATE, DELETE}'::text[]), '{min_ages}' FROM appenders
), wanted (role, kind, privilege, field, oid, object) AS (
    SELECT role, 'schema', 'USAGE', NULL, oid, 'SCHEMA ' || nspname
    FROM everyone, pg_namespace WHERE nspname = 'ledger' OR (nspname = 'ledger_state' AND role <> 'auditor')
    UNION ALL
    SELECT role, 'table', 'SELECT', NULL, oid, object FROM everyone, relations WHERE nspname = 'ledger' OR role <> 'auditor'
    UNION ALL
    SELECT role, 'table', privilege, NULL, oid, object
    FROM changes JOIN relations ON nspname = 'ledger_state' AND relname = ANY (tables)
    UNION ALL
    -- Not a run's name, uid or mode.
    SELECT 'writer', 'column', 'UPDATE', field, oid, object
    FROM relations, unnest(
        '{launch, finished, keep, store, head, open, last_checkpoint, newest_weights, lineage, redo_from,
        forwarded_at}'::text[]) AS field
    WHERE nspname = 'ledger_state' AND relname = 'runs'
    UNION ALL
    SELECT role, 'function', 'EXECUTE', NULL, p.oid, 'FUNCTION ledger.key_history'
    FROM everyone, pg_proc AS p JOIN pg_namespace AS n ON n.oid = p.pronamespace
    WHERE nspname = 'ledger' AND proname = 'key_history'
    UNION ALL
    SELECT role, 'function', 'EXECUTE', NULL, p.oid, 'FUNCTION ledger_state.end_stalled_writers_of_any_role'
    FROM appenders, pg_proc AS p JOIN pg_namespace AS n ON n.oid = p.pronamespace
    WHERE nspname = 'ledger_state' AND proname = 'end_stalled_writers_of_any_role'
)
SELECT 'prefix_ledger_' || w.role AS role, w.privilege || coalesce(' (' || w.field || ')', '') AS privilege, w.object
FROM wanted AS w LEFT JOIN pg_roles AS r ON r.rolname = 'prefix_ledger_' || w.role
WHERE CASE w.kind
    WHEN 'schema' THEN has_schema_privilege(r.oid, w.oid, w.privilege)
    WHEN 'table' THEN has_table_privilege(r.oid, w.oid, w.privilege)
    WHEN 'column' THEN has_column_privilege(r.oid, w.oid, w.field, w.privilege)
    ELSE has_function_privilege(r.oid, w.oid, w.privilege)
END IS NOT TRUE;
