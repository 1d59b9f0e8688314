"""A pass over one run, from opening its folder to noting the result. Whatever goes wrong ends up in its report."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from prefix_ledger.core.errors import DatabaseUnreachable, HistoryRewound, LedgerError, WrongStore
from prefix_ledger.gc.deleter import Deleter
from prefix_ledger.gc.high_water import HighWaterKeeper
from prefix_ledger.gc.memory import Memory
from prefix_ledger.gc.report import Report, add_error
from prefix_ledger.gc.snapshots import remove_ended_snapshots
from prefix_ledger.gc.sweep import Stopped, Sweep
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.collector import CollectionQueries
from prefix_ledger.postgres.queries.keep_for import keep_for
from prefix_ledger.postgres.queries.min_ages import announced_min_age
from prefix_ledger.postgres.queries.runs import ExactName, RunRecord, find_run, note_store_marked
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import MARK, RunFolder


@dataclass(frozen=True)
class PassOptions:
    """What all passes of one call have in common."""

    dry_run: bool
    min_age: float
    stop: threading.Event
    for_operator: bool  # then no other collector's minimum age counts
    ignore_keep_for: bool
    always_list: bool
    progress: Callable[[Report], None] | None = None


class Visit:
    def __init__(
        self, database: Database, journal: Journal, record: RunRecord, memory: Memory, options: PassOptions
    ) -> None:
        self._database, self._journal, self._memory, self._options = database, journal, memory, options
        self.record = record
        self.queries = CollectionQueries(database, record.id)
        self.report = Report(record.name, options.dry_run)
        self.keep_for = 0.0

    def run(self) -> None:
        record, report = self.record, self.report
        self._memory.first_position = self._memory.first_position or record.position
        if record.mode != "live":
            report.skipped = record.mode
            self._memory.rest_while_unchanged(record.position)
            return
        try:
            if record.store is None:
                report.skipped = "no_store"
            else:
                self._sweep(record.store)
        except Stopped:
            report.interrupted = True
        except Exception as error:
            if not isinstance(error, DatabaseUnreachable) and self._was_removed():
                report.skipped = "removing"
                return
            self._memory.rewound |= isinstance(error, HistoryRewound)
            add_error(report, error)
        if not (report.dry_run or report.interrupted or DatabaseUnreachable.code in report.problems):
            self._note_pass()
        if record.finished and not (report.problems or report.kept or report.keys_freed or report.interrupted):
            self._memory.rest_while_unchanged(record.position)

    def _was_removed(self) -> bool:
        """Then whatever the pass met is no fault."""
        try:
            now = find_run(self._database, self.record.name)
        except LedgerError:
            return False
        return now is None or now.uid != self.record.uid or now.mode == "removing"

    def _sweep(self, store: str) -> None:
        memory, options, report = self._memory, self._options, self.report
        # What was written since the backup would look like orphans, even once the log has grown past this point again.
        if memory.rewound or self.record.position < memory.position:
            raise HistoryRewound(f"run {self.record.name!r} had reached position {memory.position}, and lost events")
        memory.position = self.record.position
        announced = 0 if options.for_operator else announced_min_age(self._database, self.record.name)
        min_age = max(options.min_age, announced)
        self.keep_for = 0 if options.ignore_keep_for else keep_for(self._database, self.record.name)
        with closing(RunFolder(open_store(store, self.record.name))) as folder:
            if not options.dry_run:  # first, because snapshots outlast the memory that they were saved from
                remove_ended_snapshots(self._database, self.record, folder.store, min_age, self.report)
            self._claim(folder)
            high_water = HighWaterKeeper(self._database, folder, self.report)
            if due := options.always_list or memory.high_water_is_due():
                high_water.check()
            name = ExactName.of(self.record.name, self.record.uid)
            deleter = Deleter(self._journal, name, folder, high_water, memory, report)
            sweep = Sweep(self.queries, folder, deleter, memory, report, min_age, self.keep_for, self._between_steps)
            sweep.run(always_list=options.always_list)
            if due:
                if not options.dry_run:  # so that a lost hold or pin shows too. Nothing rests on it, so it may fail
                    high_water.advance()
                memory.note_high_water()

    def _claim(self, folder: RunFolder) -> None:
        record = self.record
        if record.store_marked:
            folder.check(record.uid)
            return
        must_hold_data = record.has_keys or bool(self.queries.undeleted("", 1))
        if not self._options.dry_run:
            folder.claim(record.uid, may_mark=True, must_hold_data=must_hold_data)
            note_store_marked(self._database, record)
        elif folder.store.sizes([MARK]):
            folder.check(record.uid)
        elif must_hold_data and next(folder.objects(), None) is None:
            raise WrongStore(f"The run has recorded payloads, but {folder.store} is empty. Is the store mounted?")

    def _between_steps(self) -> None:
        if self._options.stop.is_set():
            raise Stopped
        if self._options.progress:
            self._options.progress(self.report)

    def _note_pass(self) -> None:
        problems = self.report.problems
        text = "; ".join(f"{cause}: {problem.message}" for cause, problem in problems.items())
        try:
            self.queries.note_pass(text or None, self.report.kept.get("terminal_missing", 0))
        except Exception as error:
            add_error(self.report, error)
