"""Runs whose events have left the database: the record of each, and the step that makes one."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from datetime import datetime

from prefix_ledger.core.errors import UsageError
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.transaction import Transaction

_FIND = "SELECT run, file, events, hash, at, host FROM ledger.archives WHERE run = :run"
_ARCHIVE = "SELECT ledger_state.archive_run(%(run)s::integer, %(host)s, %(file)s, %(events)s::bigint, %(hash)s)"


@dataclass(frozen=True)
class Archive:
    run: str
    file: str
    events: int
    hash: str
    at: datetime
    host: str


def find_archive(database: Database, run: str) -> Archive | None:
    return next((Archive(*row) for row in database.rows(_FIND, {"run": run})), None)


def get_archive(database: Database, run: str) -> Archive:
    [row] = database.rows(_FIND, {"run": run})
    return Archive(*row)


def gone_to(archive: Archive) -> UsageError:
    return UsageError(
        f"run {archive.run!r} was archived to {archive.file} on {archive.host}. "
        "Give that file to `replay`, `verify` or `report` with --file, or import it into another ledger.",
        {"file": archive.file, "host": archive.host, "hash": archive.hash},
    )


def require_not_archived(database: Database, run: str) -> None:
    """Tells the reader of an archived run where it went."""
    if archive := find_archive(database, run):
        raise gone_to(archive)


def obstacle_to_archiving(database: Database, run: int) -> str | None:
    [(obstacle,)] = database.rows("SELECT ledger_state.obstacle_to_archiving(CAST(:run AS integer))", {"run": run})
    return None if obstacle is None else str(obstacle)


def erase_events(transaction: Transaction, run: int, file: str, events: int, last_hash: str) -> None:
    """The database checks the conditions again, and leaves the record."""
    parameters = {"run": run, "host": socket.gethostname(), "file": file, "events": events, "hash": last_hash}
    transaction.run([(_ARCHIVE, parameters)])
