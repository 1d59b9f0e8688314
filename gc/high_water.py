"""The collector's part in keeping the store's high-water mark: see `stores.high_water`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from prefix_ledger.core.errors import StoreUnreachable
from prefix_ledger.gc.report import Report, add_error
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import event_stamps
from prefix_ledger.stores.high_water import HighWater
from prefix_ledger.stores.run_folder import RunFolder


class HighWaterKeeper:
    """Each method raises HistoryRewound if the log lacks an event that the store has a mark for."""

    def __init__(self, database: Database, folder: RunFolder, report: Report) -> None:
        self._look = partial(HighWater, folder, partial(event_stamps, database, report.run))
        self._report = report

    def check(self) -> None:
        self._look().check()

    def advance(self) -> StoreUnreachable | None:
        """Gives the error, if the store would not take the mark."""
        marks = self._look()
        try:
            marks.advance()
        except StoreUnreachable as error:
            return error
        marks.remove_passed()
        return None

    def deleting(self, delete: Callable[[list[str]], dict[str, str]], names: list[str]) -> dict[str, str]:
        """Marks first. A store too full even for that gets its mark afterwards, since only deleting makes room."""
        refused = self.advance()
        failed = delete(names)
        if refused and len(failed) < len(names) and (refused := self.advance()):
            add_error(self._report, refused)
        return failed
