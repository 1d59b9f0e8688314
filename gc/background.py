"""Collecting one run beside a job, in the job's own process."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prefix_ledger.core.errors import DatabaseRefused, LedgerError
from prefix_ledger.gc.collector import Collector
from prefix_ledger.gc.report import Report

_log = logging.getLogger("prefix_ledger")


class _JobsCollector(Collector):
    _outage_level = logging.INFO  # the job warns of an outage itself


class BackgroundCollector:
    """It works on a thread until it is stopped, or finds that the job's role may not collect. It never raises."""

    def __init__(self, url: str | None, run: str, interval: float = 2) -> None:
        self._url, self._run, self._interval = url, run, interval
        self._stopping, self._wants_last_pass, self._advanced_at = threading.Event(), False, 0.0
        self._thread = threading.Thread(target=self._collect, name="prefix-ledger-gc", daemon=True)
        self._thread.start()

    def stop(self, *, last_pass: bool) -> None:
        """A run that has finished needs a `last_pass`, since no later launch will come to delete what that freed."""
        self._wants_last_pass, self._advanced_at = last_pass, time.monotonic()
        self._stopping.set()

    def wait(self, patience: float = math.inf) -> None:
        """Returns once it has stopped, or has come no further for so many seconds, as on a frozen store."""
        while self._thread.is_alive() and (left := self._advanced_at + patience - time.monotonic()) > 0:
            self._thread.join(min(left, threading.TIMEOUT_MAX))
        if self._thread.is_alive() and self._wants_last_pass:
            self._leave("the store does not answer")

    def _collect(self) -> None:
        def give_up_if_refused(report: Report) -> None:
            if DatabaseRefused.code in report.problems:
                self._stopping.set()

        def note_advance(_: Report) -> None:
            self._advanced_at = time.monotonic()

        try:
            with _JobsCollector(self._url) as collector:
                collector.watch(self._stopping, self._interval, run=self._run, on_report=give_up_if_refused)
                reports = collector.collect(self._run, progress=note_advance) if self._wants_last_pass else []
            if problems := [problem.message for report in reports for problem in report.problems.values()]:
                self._leave(problems[0])
        except LedgerError as error:
            self._leave(str(error))

    def _leave(self, why: str) -> None:
        _log.warning(
            "The run's store was not emptied (%s). To do that: prefix-ledger gc %s", why.rstrip("."), self._run
        )


@contextmanager
def collecting(url: str | None, run: str, interval: float = 2, *, last_pass: bool = True) -> Iterator[None]:
    """Collects beside the block, and once more after a block that ends well."""
    collector, has_ended_well = BackgroundCollector(url, run, interval), False
    try:
        yield
        has_ended_well = True
    finally:
        collector.stop(last_pass=last_pass and has_ended_well)
        collector.wait()
