"""Whether a commit survives the loss of the server: `doctor`'s checks of fsync and of standbys."""

from __future__ import annotations

import re
from typing import Literal

from prefix_ledger.postgres.connections import Connection

Result = Literal["ok", "warning", "fault", "unreachable"]
Finding = tuple[Result, str]

# Base backups have rows here too, and are no standbys. Without pg_read_all_stats a role sees only the names.
_STANDBYS = "SELECT application_name, sync_state FROM pg_stat_replication WHERE state IS DISTINCT FROM 'backup'"


def setting(connection: Connection, name: str) -> str:
    """Empty if the server has no such setting."""
    return str(connection.execute("SELECT current_setting(%s, true)", [name]).fetchall()[0][0] or "")


def fsync(connection: Connection) -> Finding:
    if setting(connection, "fsync") != "on":
        if setting(connection, "neon.timeline_id"):
            return "ok", "fsync is off, as Neon intends: a commit waits for its safekeepers instead"
        return "fault", "fsync is off: a power cut could lose commits, and bring back keys that are already deleted"
    if setting(connection, "full_page_writes") != "on":
        return "warning", "full_page_writes is off, which is safe only where the file system never tears a page"
    return "ok", "fsync and full_page_writes are on"


def standbys(connection: Connection) -> Finding:
    connected = connection.execute(_STANDBYS).fetchall()
    # A standby usually has its primary's setting, which takes effect only once it is promoted.
    in_recovery = connection.execute("SELECT pg_is_in_recovery()").fetchall()[0][0]
    needed, names = _required("" if in_recovery else setting(connection, "synchronous_standby_names"))
    listed = [state for name, state in connected if names & {"*", name.lower()} and state != "async"]
    if len(listed) < needed:
        found = f"only {len(listed)} of them connected" if listed else "none is connected"
        return "fault", f"commits hang: they wait for {needed} of synchronous_standby_names, and {found}"
    if not connected:
        return "ok", "none"
    if behind := [name for name, state in connected if not needed or state in ("async", "potential")]:
        return "warning", f"asynchronous: {', '.join(behind)}. Never fail over to one: it may lack commits"
    if any(state is None for _, state in connected):
        return "warning", f"{len(connected)} connected. Seeing which are synchronous takes pg_read_all_stats"
    if len(connected) > needed:
        return "warning", (
            f"a commit waits for any {needed} of {len(connected)} standbys, so each may lack commits. "
            f"Fail over only to the one that is furthest ahead among at least {len(connected) - needed + 1}"
        )
    return "ok", f"{len(connected)} connected, all synchronous"


def _required(value: str) -> tuple[int, set[str]]:
    """How many standbys a commit waits for, and from which. The server has already checked the syntax."""
    counted = re.fullmatch(r"\s*(?:any|first)?\s*(\d+)\s*\((.*)\)\s*", value, re.IGNORECASE | re.DOTALL)
    found = re.findall(r'"((?:[^"]|"")*)"|([^\s,]+)', counted[2] if counted else value)
    names = {(quoted.replace('""', '"') or plain).lower() for quoted, plain in found}
    return int(counted[1]) if counted else min(len(names), 1), names
