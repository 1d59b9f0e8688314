"""Announcing a collector's minimum age. Without that, a job's own collector would delete what this one keeps."""

from __future__ import annotations

import math
import time

from prefix_ledger.gc.visit import PassOptions
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.min_ages import announce_min_age

_SECONDS_BETWEEN_ANNOUNCEMENTS = 60.0
_SHORTEST_MARGIN = 300.0
_LONGEST_MARGIN = 86400.0


class Announcer:
    """An announcement is never taken back, so that restarting the collector opens no gap. It lapses instead.

    It outlasts the pause between passes by about the minimum age itself. That bridges single passes from cron, and an
    outage of the database too: after a longer one, whatever was being kept is old enough to go.
    """

    def __init__(self, run: str | None, options: PassOptions, interval: float = 0) -> None:
        self._run, self._min_age = run, options.min_age
        self._lasts = interval + min(max(options.min_age, _SHORTEST_MARGIN), _LONGEST_MARGIN)
        self._next = 0.0 if options.min_age and not options.dry_run else math.inf

    def announce_if_due(self, database: Database) -> None:
        if time.monotonic() >= self._next:
            announce_min_age(database, self._run, self._min_age, self._lasts)
            self._next = time.monotonic() + _SECONDS_BETWEEN_ANNOUNCEMENTS
