"""The three roles: the script that sets them up, and what is amiss with them in a database."""

from __future__ import annotations

from importlib.resources import files

from prefix_ledger.postgres.connections import Connection

ADVICE = "Have an administrator run the script that `prefix-ledger roles` prints, in this database."

_ROLES = ["prefix_ledger_auditor", "prefix_ledger_writer", "prefix_ledger_collector"]
_MOST_NAMED = 3
# These go by the catalogs and not by name, because an auditor may not name anything in ledger_state.
_EXCESS = """
SELECT DISTINCT r.rolname || ' may change or remove events' FROM pg_roles AS r, pg_class AS c
WHERE r.rolname = ANY (%(roles)s) AND c.relnamespace = 'ledger_state'::regnamespace
  AND c.relname IN ('events', 'flushes')
  AND (has_table_privilege(r.oid, c.oid, 'DELETE, TRUNCATE, TRIGGER')
    OR has_any_column_privilege(r.oid, c.oid, 'UPDATE'))
UNION ALL
SELECT r.rolname || ' may archive runs' FROM pg_roles AS r, pg_proc AS p
WHERE r.rolname = ANY (%(roles)s) AND p.pronamespace = 'ledger_state'::regnamespace AND p.proname = 'archive_run'
  AND has_function_privilege(r.oid, p.oid, 'EXECUTE')
UNION ALL
SELECT rolname || ' may use the private schema ledger_state' FROM pg_roles
WHERE rolname = 'prefix_ledger_auditor' AND has_schema_privilege(oid, 'ledger_state', 'USAGE')
"""
_OWNER_LACKS = """
SELECT pg_get_userbyid(proowner), needed FROM pg_proc, unnest('{pg_read_all_stats, pg_signal_backend}'::text[]) needed
WHERE pronamespace = 'ledger_state'::regnamespace AND proname = 'end_stalled_writers_of_any_role'
  AND NOT pg_has_role(proowner, needed, 'USAGE')
"""


def setup_script() -> str:
    """The migration's own, for an administrator where the migrating user could not run all of it."""
    return files("prefix_ledger.migrations.versions").joinpath("v0005_roles_setup.sql").read_text("utf-8")


def absent_roles(connection: Connection) -> list[str]:
    existing = {name for (name,) in connection.execute("SELECT rolname::text FROM pg_roles")}
    return [role for role in _ROLES if role not in existing]


def grant_faults(connection: Connection) -> list[str]:
    """Roles that do not exist, and privileges that they lack or should not have."""
    absent = absent_roles(connection)
    faults = [f"the role {role} does not exist" for role in absent]
    lacking = connection.execute(
        "SELECT role, array_agg(privilege || ' on ' || object) FROM ledger.missing_grants GROUP BY role ORDER BY role"
    )
    for role, grants in lacking.fetchall():
        if role not in absent:
            more = f" and {len(grants) - _MOST_NAMED} more" if len(grants) > _MOST_NAMED else ""
            faults.append(f"{role} lacks {', '.join(grants[:_MOST_NAMED])}{more}")
    return faults + [fault for (fault,) in connection.execute(_EXCESS, {"roles": _ROLES})]


def frozen_writer_faults(connection: Connection) -> list[str]:
    """Why a frozen process of one role could keep a run's lock from the processes of another."""
    lacking = connection.execute(_OWNER_LACKS).fetchall()
    if not lacking:
        return []
    needed = " and ".join(role for _, role in lacking)
    return [f"the ledger's owner {lacking[0][0]} lacks {needed}, so a frozen writer can only be ended by its own role"]
