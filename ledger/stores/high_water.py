"""The store's own record of how far the log has reached, which gives away a database that has lost events.

A mark is an empty object whose name has a position and the stamp of the event there. So a log that was written past
that position again does not pass for the same, and a mark needs no room on a full disk. No name is used for two things,
and a mark goes only once a later one is there.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Set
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
    """The marks of a claimed folder, held against the log, as both were when this was made.

    `checked` is an earlier look's `found`. Those marks were all in one log, so a log that has the last of them has the
    others too, and is not asked for them. If it lacks that one, `lost` may leave out the others.
    """

    def __init__(self, folder: RunFolder, stamps: Stamps, checked: Set[Mark] = frozenset()) -> None:
        self._folder = folder
        self._names = folder.high_water_marks()  # before the log, so that none can be ahead merely by being newer
        self._marks = {Mark(int(match[1]), int(match[2])) for match in map(_MARK.fullmatch, self._names) if match}
        asked = (self._marks - checked).union(sorted(self._marks & checked)[-1:])
        in_log = stamps(sorted({mark.position for mark in asked}))
        self.last = Mark(*max(in_log.items(), default=(0, 0)))
        self.lost = sorted(mark for mark in asked if in_log.get(mark.position) != mark.stamp)
        self.found: Set[Mark] = frozenset() if self.lost else self._marks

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

    def remove_passed(self) -> dict[str, str]:
        """Comes after `advance`. Gives the reason for each that would not go, which is harmless and is tried again."""
        matches = filter(None, map(_MARK_OR_LEFTOVER.fullmatch, self._names))
        passed = sorted((int(match[1]), match[0]) for match in matches if int(match[1]) < self.last.position)
        names = [name for _, name in passed]
        # One goes first, because a bucket that forbids deleting would be asked for each. It is the newest, so that a
        # mark which is stuck does not hold up the others for ever.
        return self._folder.delete_high_water_marks(names[-1:]) or self._folder.delete_high_water_marks(names[:-1])

    def accept_loss(self) -> dict[str, str]:
        """Takes the log as it is for the run's history. Gives the reason for each lost mark that may remain."""
        self._folder.put_high_water_mark(str(self.last))
        return self._folder.delete_high_water_marks(map(str, self.lost))
