"""The store's own record of how far the log has reached, which gives away a database that has lost events.

A mark is an empty object whose name has a position and the stamp of the event there. So a log that was written past
that position again does not pass for the same, and a mark needs no room on a full disk. No name is used for two things,
and a mark goes only once a later one is there.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from prefix_ledger.core.errors import HistoryRewound
from prefix_ledger.stores.run_folder import RunFolder

Stamps = Callable[[Collection[int]], Mapping[int, int]]
"""The stamps of those of these positions that the log has, and of its last event."""

_MARK = re.compile(r"([1-9][0-9]{0,17})-([0-9]{1,18})")
_MARK_OR_LEFTOVER = re.compile(r"\.?([1-9][0-9]{0,17})-.*")


class Mark(NamedTuple):
    position: int
    stamp: int

    def __str__(self) -> str:
        return f"{self.position}-{self.stamp}"


class HighWater:
    """The marks of a claimed folder, held against the log, as both were when this was made."""

    def __init__(self, folder: RunFolder, stamps: Stamps) -> None:
        self._folder = folder
        self._names = folder.high_water_marks()  # before the log, so that none can be ahead merely by being newer
        self._marks = {Mark(int(match[1]), int(match[2])) for match in map(_MARK.fullmatch, self._names) if match}
        in_log = stamps(sorted({mark.position for mark in self._marks}))
        self.last = Mark(*max(in_log.items(), default=(0, 0)))
        self.lost = sorted(mark for mark in self._marks if in_log.get(mark.position) != mark.stamp)

    def check(self) -> None:
        if self.lost:
            position, last = self.lost[-1].position, self.last.position
            now = f"now ends at {last}" if last < position else "now has another event there"
            raise HistoryRewound(
                f"{self._folder.store} shows that the run's log had reached position {position}, and it {now}",
                {"expected": position, "actual": last},
            )

    def advance(self) -> None:
        """Marks the log's last event, unless the log has lost one."""
        self.check()
        if self.last not in self._marks:
            self._folder.put_high_water_mark(str(self.last))

    def remove_passed(self) -> None:
        """Comes after `advance`. Any that will not go is harmless, and is tried again next time."""
        matches = filter(None, map(_MARK_OR_LEFTOVER.fullmatch, self._names))
        self._folder.delete_high_water_marks(match[0] for match in matches if int(match[1]) < self.last.position)

    def accept_loss(self) -> dict[str, str]:
        """Takes the log as it is for the run's history. Gives the reason for each lost mark that may remain."""
        self._folder.put_high_water_mark(str(self.last))
        return self._folder.delete_high_water_marks(map(str, self.lost))
