"""The database's part in removing a run. Each step that writes belongs in a transaction with the run's lock."""

from __future__ import annotations

from typing import NamedTuple

from prefix_ledger.core.errors import DatabaseRefused, NotRemovable
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import RunRecord
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.postgres.write.transaction import Transaction

_OWNER = """
SELECT pg_get_userbyid(relowner), pg_has_role(relowner, 'USAGE') FROM pg_class
WHERE relnamespace = 'ledger_state'::regnamespace AND relname = 'runs'
"""
_STANDING = """
SELECT ledger_state.obstacle_to_removal(id), launch FROM ledger_state.runs WHERE id = %(run)s FOR UPDATE
"""
_CLOSE = "UPDATE ledger_state.runs SET mode = 'removing' WHERE id = %(run)s AND mode = 'live'"
_CONTENTS = """
SELECT (SELECT imported FROM ledger_state.identities WHERE run = :run) IS NOT FALSE,
    EXISTS (SELECT FROM ledger_state.undeleted WHERE run = :run),
    ARRAY(SELECT checkpoint FROM ledger_state.checkpoints WHERE run = :run AND ended IS NULL AND pinned ORDER BY 1),
    (SELECT count(*) FROM ledger_state.checkpoints WHERE run = :run AND ended IS NULL)
"""


class Contents(NamedTuple):
    imported: bool  # even if it has been archived since
    has_condemned: bool  # keys that await deletion
    pinned: list[int]
    checkpoints: int  # that are not released


def require_owner(database: Database) -> None:
    [(owner, allowed)] = database.rows(_OWNER)
    if not allowed:
        raise DatabaseRefused(f"only the owner of the ledger's schema, the role {owner}, may remove a run")


def require_removable(database: Database, run: RunRecord) -> None:
    [(obstacle,)] = database.rows("SELECT ledger_state.obstacle_to_removal(CAST(:run AS integer))", {"run": run.id})
    _refuse_for(run, obstacle)


def _refuse_for(run: RunRecord, obstacle: str | None) -> None:
    if obstacle:
        raise NotRemovable(f"run {run.name!r} cannot be removed: {obstacle}. See `prefix-ledger status {run.name}`")


def contents(database: Database, run: RunRecord) -> Contents:
    return Contents(*database.rows(_CONTENTS, {"run": run.id})[0])


def close_run(transaction: Transaction, run: RunRecord) -> None:
    """Makes the run read-only for good, if it is still the launch that was looked at and may still be removed."""
    [found] = transaction.run([(_STANDING, {"run": run.id})])
    for obstacle, launch in found:
        _refuse_for(run, obstacle or (None if launch == run.launch else "it has had another launch meanwhile"))
    transaction.run([(_CLOSE, {"run": run.id})])


def note_folder_emptied(transaction: Transaction, run: RunRecord) -> None:
    """From now on, a folder without the run's marker is not taken for one that is not mounted."""
    transaction.run([("DELETE FROM ledger_state.marked_stores WHERE run = %(run)s", {"run": run.id})])


def still_exists(transaction: Transaction, run: RunRecord) -> bool:
    return bool(transaction.run([("SELECT FROM ledger_state.runs WHERE id = %(run)s", {"run": run.id})])[0])


def erase_run(transaction: Transaction, run: RunRecord) -> None:
    transaction.run([("SELECT ledger_state.erase_run(%(run)s::integer)", {"run": run.id})])


def undo_start(database: Database, run: RunRecord) -> None:
    """Does nothing to a run that has marked its folder, or has any event after its `start`."""
    with Journal(database).locked(run.name) as transaction:
        transaction.run([("SELECT ledger_state.undo_start(%(run)s::integer)", {"run": run.id})])
