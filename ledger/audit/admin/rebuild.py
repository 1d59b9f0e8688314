"""Making a run's projections from its events: again for a run that has them, or anew for an export."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from prefix_ledger.audit.admin.export_format import FileHistory
from prefix_ledger.audit.history.fold import Fold
from prefix_ledger.audit.history.source import LedgerHistory, PagedHistory, Progress, unobserved
from prefix_ledger.core.errors import NameTaken
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.projections import PROJECTIONS, run_row
from prefix_ledger.postgres.queries import drift, log_pages
from prefix_ledger.postgres.queries.log_pages import RawEvent
from prefix_ledger.postgres.queries.runs import get_run
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.postgres.write.run_row import RunRow
from prefix_ledger.postgres.write.transaction import Transaction

_ROWS_A_WRITE = 8192
_BYTES_A_WRITE = 32 * 2**20


@dataclass(frozen=True)
class Rebuilt:
    run: str
    events: int
    corrected: dict[str, int]  # rows, by projection


def rebuild(database: Database, run: str, progress: Progress = unobserved) -> Rebuilt:
    """The log is folded with no lock. Writers wait only while the rows are compared, and the wrong ones written."""
    if drift.identity_is_lost(database, run):
        return _rebuild_with_identity(database, run, progress)
    history, fold = LedgerHistory(database, run, progress), Fold()
    fold.catch_up(history)
    history.refresh()
    fold.catch_up(history)
    number = get_run(database, run).id
    with Journal(database) as journal, journal.locked(run) as transaction:
        history.refresh()
        fold.catch_up(history)
        return Rebuilt(run, fold.state.position, dict(_project(transaction, number, fold)))


def _rebuild_with_identity(database: Database, run: str, progress: Progress) -> Rebuilt:
    """All in one transaction, since a row of `runs` that is there but blank would let the run be started again."""
    with Journal(database) as journal, journal.locked(run) as transaction:
        number, mode = drift.restore_identity(transaction, run)
        if mode == "archived":
            return Rebuilt(run, 0, {"runs": 1})
        fetch, fold = log_pages.fetch_under_lock(transaction), Fold()
        last = log_pages.last_position(fetch, number)
        fold.catch_up(PagedHistory(run, last, partial(log_pages.page, fetch, run), progress))
        return Rebuilt(run, last, {**_project(transaction, number, fold), "runs": 1})


def import_run(database: Database, history: FileHistory) -> None:
    """One transaction, which commits only after the file's last line has been checked."""
    with Journal(database) as journal, journal.locked(history.run) as transaction:
        if existing := RunRow.find(transaction, history.run):
            raise NameTaken(f"this ledger already has a run {history.run!r}, which is {existing.mode}")
        importer, fold = log_pages.Importer(transaction, history.run, history.uid), Fold()
        page: list[RawEvent] = []
        size = 0
        for raw in history.raw():
            fold.apply(history.event_of(raw))
            page.append(raw)
            size += len(raw.data) + len(raw.answer)
            if len(page) == _ROWS_A_WRITE or size > _BYTES_A_WRITE or raw.position == history.last:
                importer.append(page)
                page, size = [], 0
        _project(transaction, importer.run, fold)


def _project(transaction: Transaction, run: int, fold: Fold) -> Counter[str]:
    fetch = log_pages.fetch_under_lock(transaction)
    written: Counter[str] = Counter()
    if drift.stored_run_row(fetch, run) != run_row(fold.state):
        written["runs"] = 1
    found = chain.from_iterable(drift.differences(fetch, run, each, fold.rows(each)) for each in PROJECTIONS)
    while some := list(islice(found, _ROWS_A_WRITE)):
        drift.correct(transaction, run, some)
        written.update(difference.projection.table.name for difference in some)
    if written:  # even if its own row was right, so that a writer which has read the wrong rows decides again
        drift.write_run_row(transaction, run, fold.state)
    return written
