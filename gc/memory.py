"""What a collector remembers of a run between passes. No deletion rests on it alone: `condemn` decides."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from prefix_ledger.gc.report import Problem
from prefix_ledger.postgres.queries.collector import RunStatus

_MOST_NAMES = 200_000
_LONGEST_PAUSE = 3600.0
_PAUSE_PER_SECOND_LISTED = 20
_LONGEST_REST = 60.0
_REST_OF_A_FINISHED_RUN = 6 * 3600.0
_SECONDS_BETWEEN_MARKS = 60.0
_REST_PER_SECOND_SEARCHED = 4


@dataclass
class Listing:
    """When to list the store again.

    Orphans appear when a writer ends, and a zombie's writes grow rarer from then on. So the pause doubles, from the
    last time that a writer ended or an orphan was found.
    """

    run_status: RunStatus | None = None
    quiet_since: float = 0.0
    next: float = 0.0
    problems: dict[str, Problem] = field(default_factory=dict)  # they stand until a listing no longer meets them

    def is_due(self, run_status: RunStatus) -> bool:
        return run_status != self.run_status or time.monotonic() >= self.next

    def note_done(self, run_status: RunStatus, started: float, *, found: bool) -> None:
        now = time.monotonic()
        if found or run_status != self.run_status:
            self.run_status, self.quiet_since = run_status, now
        self.next = now + min(max(now - self.quiet_since, (now - started) * _PAUSE_PER_SECOND_LISTED), _LONGEST_PAUSE)


@dataclass
class Memory:
    position: int = 0  # the furthest that the log was seen to reach
    first_position: int = 0  # where it stood when this collector first met it
    rewound: bool = False
    rests_until: float = 0.0
    rests_at: int | None = None  # if given, the rest ends once the log is anywhere else
    next_high_water: float = 0.0
    listing: Listing = field(default_factory=Listing)
    member_counts: dict[str, int] = field(default_factory=dict)  # by pack; an index never changes
    # Keys and packs that `condemn` listed and that would not delete. Trying them again then appends no event.
    stuck_keys: set[str] = field(default_factory=set)
    stuck_packs: set[str] = field(default_factory=set)

    def rest_after_search(self, seconds: float) -> None:
        """The search visits every key that only a checkpoint or the redo log holds, so it must not run all day."""
        self.rests_at = None
        self.rests_until = time.monotonic() + min(seconds * _REST_PER_SECOND_SEARCHED, _LONGEST_REST)

    def rest_while_unchanged(self, position: int) -> None:
        """For a finished run with nothing to collect. One that ended lately may still get a fenced process's writes."""
        self.rests_at, self.rests_until = position, time.monotonic() + _REST_OF_A_FINISHED_RUN
        if position != self.first_position:
            self.rests_until = min(self.rests_until, self.listing.next)

    def is_resting(self, position: int, until: float | None = None) -> bool:
        return (until or time.monotonic()) < self.rests_until and self.rests_at in (None, position)

    def high_water_is_due(self) -> bool:
        return time.monotonic() >= self.next_high_water

    def note_high_water(self) -> None:
        """Looking costs an object store a listing, which an idle run should not pay every pass."""
        self.next_high_water = time.monotonic() + _SECONDS_BETWEEN_MARKS

    def note_member_count(self, pack: str, count: int) -> None:
        if len(self.member_counts) >= _MOST_NAMES:
            self.member_counts.clear()
        self.member_counts[pack] = count


def note_stuck(stuck: set[str], tried: Iterable[str], failed: Iterable[str]) -> None:
    stuck.difference_update(tried)
    stuck.update(islice(failed, _MOST_NAMES - len(stuck)))
