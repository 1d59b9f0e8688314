"""Moving a finished run's events out of the database."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from prefix_ledger.audit.admin.export import Exported, export
from prefix_ledger.audit.admin.export_format import FileHistory
from prefix_ledger.audit.history.source import LedgerHistory, Progress, unobserved
from prefix_ledger.audit.verify.verifier import Verdict, Verifier
from prefix_ledger.core.errors import LedgerError, NotArchivable
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries import archives
from prefix_ledger.postgres.queries.archives import Archive
from prefix_ledger.postgres.queries.runs import RunRecord, get_run
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.runtime.whole_files import holds_something
from prefix_ledger.stores.registry import open_folder


def archive(database: Database, run: str, file: str | os.PathLike[str], progress: Progress = unobserved) -> Archive:
    """Safe to kill and to repeat: the file appears whole, and then one transaction swaps the events for the record."""
    record = get_run(database, run)
    if done := archives.find_archive(database, run):
        if holds_something(Path(file)) and FileHistory(file, progress).final_hash() == done.hash:
            return done  # a repeat, which names the file that is the archive
        raise archives.gone_to(done)
    if obstacle := archives.obstacle_to_archiving(database, record.id) or _left_in_store(record):
        raise NotArchivable(
            f"run {run!r} cannot be archived: {obstacle}. "
            "Finish it, lift its holds, release its checkpoints and run `prefix-ledger gc` first"
        )
    exported = export(LedgerHistory(database, run, progress), file)
    _prove(exported, progress)
    with Journal(database) as journal, journal.locked(run) as transaction:
        archives.erase_events(transaction, record.id, exported.file, exported.events, exported.hash)
    return archives.get_archive(database, run)


def _left_in_store(record: RunRecord) -> str | None:
    """No collector visits an archived run, so a pack that no event names would stay for ever.

    A store that is out of reach does not stand in the way: that of an old run may be long gone.
    """
    if record.store is not None and record.mode == "live":
        with suppress(LedgerError), open_folder(record.store, record.name) as folder:
            folder.check(record.uid)
            if any(found.writer is not None for found in folder.objects()):
                return "its store still has packs"
    return None


def _prove(exported: Exported, progress: Progress) -> None:
    """Reads the file back, and judges the run by the file alone, since the projections may be wrong."""
    verifier = Verifier(FileHistory(exported.file, progress), Verdict(exported.run))
    verifier.check()
    verdict = verifier.verdict
    if verdict.hash != exported.hash:
        raise NotArchivable(f"{exported.file} changed after it was written")
    if not verdict.ok:
        raise NotArchivable(f"the log fails `verify` at position {verdict.position}: {verdict.faults[0].message}")
    if not _is_spent(verifier.fold.state):
        raise NotArchivable(f"by its events, run {exported.run!r} is not finished and fully collected")


def _is_spent(state: RunState) -> bool:
    retained = any(checkpoint.retained for checkpoint in state.checkpoints.values())
    return state.finished and not (retained or state.holds or state.keys or state.tombstones)
