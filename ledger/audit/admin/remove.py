"""Removing a finished run: its folder in the store, and then its rows."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Literal

from prefix_ledger.audit.admin.export import Exported, export
from prefix_ledger.audit.admin.export_format import FileHistory
from prefix_ledger.audit.admin.lost_history import require_whole_history
from prefix_ledger.audit.history.source import LedgerHistory, Progress, unobserved
from prefix_ledger.core.errors import NotRemovable, StoreUnreachable, UsageError, WrongStore
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries import removal as rows
from prefix_ledger.postgres.queries.archives import require_not_archived
from prefix_ledger.postgres.queries.runs import RunRecord, get_run, note_store_marked
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores import removal as files
from prefix_ledger.stores.registry import open_folder
from prefix_ledger.stores.run_folder import MARK, RunFolder

Folder = Literal["deleted", "untouched", "written_off"]


@dataclass(frozen=True)
class Removal:
    """What would go, as the run stood."""

    run: RunRecord
    checkpoints: int
    pinned: list[int]
    folder: Folder = "untouched"
    place: str | None = None  # of the folder, unless the run has none of its own
    files: int = 0
    bytes: int = 0


def plan(database: Database, name: str, *, store_is_gone: bool) -> Removal:
    """Changes nothing, and raises every refusal that can be known beforehand."""
    rows.require_owner(database)
    run = get_run(database, name)
    rows.require_removable(database, run)
    imported, has_condemned, pinned, checkpoints = rows.contents(database, run)
    if imported or run.store is None:  # An import has its original's unique id, and so would pass for its folder's run.
        return Removal(run, checkpoints, pinned)
    with open_folder(run.store, name) as folder:
        place = str(folder.store)
        try:
            folder.check(run.uid)
        except (WrongStore, StoreUnreachable) as error:
            if store_is_gone:
                return Removal(run, checkpoints, pinned, "written_off", place)
            if isinstance(error, WrongStore) and not _may_have_files(run, folder, has_condemned):
                return Removal(run, checkpoints, pinned, "untouched", place)
            raise type(error)(f"{error.message.rstrip('.')}{_advice(run, error.message)}", error.details) from None
        if run.mode == "live":  # A database that has lost events may have lost a restore or a hold.
            require_whole_history(database, name, folder)
        sizes = [size for _, size in files.contents(folder, run.uid)]
    return Removal(run, checkpoints, pinned, "deleted", place, len(sizes), sum(sizes))


def _may_have_files(run: RunRecord, folder: RunFolder, has_condemned: bool) -> bool:
    """For a run whose folder does not have its marker."""
    if run.store_marked or run.mode != "live":
        return run.store_marked
    unclaimed_files = not folder.store.sizes([MARK]) and next(folder.objects(), None) is not None
    return run.has_keys or has_condemned or unclaimed_files


def _advice(run: RunRecord, cause: str) -> str:
    unmarked = "" if run.store_marked else f" If the folder is the run's, `prefix-ledger gc {run.name}` marks it."
    return f"{'' if cause.endswith('?') else '.'}{unmarked} If the run's files are gone for good, add --store-is-gone."


def remove(
    database: Database, removal: Removal, file: str | os.PathLike[str] | None = None, progress: Progress = unobserved
) -> Exported | None:
    """Safe to kill, and to plan and run again: the run turns read-only first, and its rows go last, all at once."""
    run = removal.run
    exported = None if file is None else _export(database, removal, file, progress)
    if removal.folder == "deleted":
        note_store_marked(database, run)
    with Journal(database) as journal, ExitStack() as stack:
        with journal.locked(run.name) as transaction:
            rows.close_run(transaction, run)
        if exported and exported.events != get_run(database, run.name).position:  # as when a collector was at work
            exported = _export(database, removal, exported.file, progress)
        folder = None
        if run.store is not None and removal.place is not None:
            folder = stack.enter_context(open_folder(run.store, run.name))
            _empty(folder, removal, progress)
            with journal.locked(run.name) as transaction:
                rows.note_folder_emptied(transaction, run)
        # While the lock is held and the run exists, no new run of this name can take the folder.
        with journal.locked(run.name) as transaction:
            if rows.still_exists(transaction, run):
                if folder is not None:
                    _remove_folder(folder, removal)
                rows.erase_run(transaction, run)
    return exported


def _export(database: Database, removal: Removal, file: str | os.PathLike[str], progress: Progress) -> Exported:
    """The file is read back, since it will be the only copy."""
    run = removal.run
    require_not_archived(database, run.name)
    history = LedgerHistory(database, run.name, progress)
    if history.uid != run.uid:
        raise NotRemovable(f"another run has taken the name {run.name!r} meanwhile")
    if removal.place is not None and os.path.realpath(file).startswith(os.path.realpath(removal.place) + os.sep):
        raise UsageError(f"{file} is in the folder that is to be deleted. Choose another place")
    exported = export(history, file)
    if FileHistory(exported.file, progress).final_hash() != exported.hash:
        raise NotRemovable(f"{exported.file} changed after it was written")
    return exported


def _empty(folder: RunFolder, removal: Removal, progress: Progress) -> None:
    # Snapshots are filed under the run's unique id, and outlast the memory that had the marker.
    if snapshots := folder.store.snapshots(removal.run.uid):
        for checkpoint in snapshots.checkpoints():
            snapshots.remove(checkpoint)
    if removal.folder == "deleted":
        files.empty(folder, removal.run.uid, progress)


def _remove_folder(folder: RunFolder, removal: Removal) -> None:
    if removal.folder == "deleted":
        files.remove_marker(folder, removal.run.uid)
    with suppress(StoreUnreachable, WrongStore):  # An empty folder that stays is in nobody's way.
        if not folder.store.sizes([MARK]):
            folder.store.remove_if_empty()
