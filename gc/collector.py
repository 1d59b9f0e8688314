"""Passes over a ledger's runs, once or until told to stop."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Self

from prefix_ledger.core.errors import DatabaseRefused, UnknownRun, Unreachable, UsageError
from prefix_ledger.gc.logs import PassLog, log_event
from prefix_ledger.gc.memory import Memory
from prefix_ledger.gc.report import UNREACHABLE, Report
from prefix_ledger.gc.visit import PassOptions, Visit
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.min_ages import announce_min_age
from prefix_ledger.postgres.queries.runs import RunRecord, all_runs, get_run
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.runtime.retry import Retry

_RETRY = Retry(timeout=3.0)  # enough for a dropped connection; the next pass is the retry for an outage
_HEAD_START = 0.25  # seconds that a run has to itself before the next one's pass starts beside it
_GRACE = 2.0  # seconds that passes have to reach their next step after a stop
_GLANCE = 0.1
_SECONDS_BETWEEN_CENSUSES = _SECONDS_BETWEEN_ANNOUNCEMENTS = 60.0
_SHORTEST_MARGIN, _LONGEST_MARGIN = 300.0, 86400.0  # by which an announcement outlasts the pause between passes


class Collector:
    """It connects on first use. One thread at a time may call it; several collectors may share a ledger.

    `watch` announces its `min_age` in the ledger, and each pass keeps to any longer one that has been announced. So a
    job's own collector does not delete what an operator wants kept. One `for_operator`, as `prefix-ledger gc` is, keeps
    to its own age alone, so that space can always be freed, and announces that of a single pass too.

    Every collector leaves the retired rollouts that a job's `keep_for` asks for, unless it is to `ignore_keep_for`.
    """

    _outage_level = logging.ERROR

    def __init__(self, url: str | None = None, *, for_operator: bool = False, ignore_keep_for: bool = False) -> None:
        self._url = url
        self._options = partial(PassOptions, for_operator=for_operator, ignore_keep_for=ignore_keep_for)
        self._connected: tuple[Database, Journal] | None = None
        self._memories: defaultdict[str, Memory] = defaultdict(Memory)
        self._passes: dict[str, threading.Thread] = {}  # the latest of each run, by uid
        self._unreachable: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._connected is not None:
            database, _ = self._connected
            database.close()

    def collect(
        self,
        run: str | None = None,
        *,
        dry_run: bool = False,
        min_age: float = 0,
        stop: threading.Event | None = None,
        progress: Callable[[Report], None] | None = None,
    ) -> list[Report]:
        """One pass over the run, or over every run: a report for each, in order of name.

        It raises only if it cannot start. `progress` gets each unfinished report now and then, on another thread.
        """
        stop = stop or threading.Event()
        options = self._options(dry_run, _seconds("min_age", min_age), stop, always_list=True, progress=progress)
        try:
            self._await_passes(stop)
            busy = self._busy()
            records = [record for record in self._records(run) if record.uid not in busy]
            if options.for_operator:
                self._announce(run, options, 0)
            visits = self._start_passes(records, options, lambda visit: None)
            self._await_passes(stop)
        except KeyboardInterrupt:
            stop.set()
            raise
        self._await_stopped()
        for visit in visits:
            visit.report.interrupted |= self._passes[visit.record.uid].is_alive()
        return [visit.report for visit in visits]

    def watch(
        self,
        stop: threading.Event,
        interval: float = 2,
        *,
        run: str | None = None,
        dry_run: bool = False,
        min_age: float = 0,
        on_report: Callable[[Report], None] | None = None,
        metrics_port: int | None = None,
        metrics_host: str = "127.0.0.1",
    ) -> None:
        """Passes every `interval` seconds until `stop` is set. It outlives outages, and waits for a run to be started.

        `on_report` is called after each pass, on another thread.
        """
        if not _seconds("interval", interval):
            raise UsageError("interval must be more than 0 seconds")
        options = self._options(dry_run, _seconds("min_age", min_age), stop, always_list=False)
        log, reporting = PassLog(self._outage_level), threading.Lock()
        with ExitStack() as stack:
            metrics = None
            if metrics_port is not None:
                from prefix_ledger.gc.metrics import serving_metrics

                metrics = stack.enter_context(serving_metrics(metrics_host, metrics_port))

            def passed(visit: Visit) -> None:
                if metrics:
                    metrics.note_pass(visit)
                with reporting:
                    log.passed(visit.report)
                    if on_report:
                        on_report(visit.report)

            log_event(logging.INFO, "started", run=run, interval=interval, min_age=min_age, dry_run=dry_run)
            resting: list[RunRecord] = []  # not read again while their logs stand still
            next_census = next_announcement = 0.0
            while not stop.is_set():
                busy = self._busy()  # first, so that each other run is read after its last pass ended
                if time.monotonic() >= next_census:  # which finds a resting run that has been removed
                    resting, next_census = [], time.monotonic() + _SECONDS_BETWEEN_CENSUSES
                try:
                    if time.monotonic() >= next_announcement:  # first, since the run may be yet to start
                        self._announce(run, options, interval)
                        next_announcement = time.monotonic() + _SECONDS_BETWEEN_ANNOUNCEMENTS
                    records, error = self._records(run, resting), None
                except (Unreachable, DatabaseRefused, UnknownRun) as raised:
                    records, error = [], raised
                log.asked_for_runs(error)
                if metrics:
                    awake = {record.id for record in records}
                    metrics.note_runs([*records, *(each for each in resting if each.id not in awake)], error)
                resting = self._resting(resting, [record for record in records if record.uid not in busy])
                due = [r for r in records if r.uid not in busy and not self._memories[r.uid].is_resting(r.position)]
                self._start_passes(due, options, passed)
                stop.wait(min(interval, threading.TIMEOUT_MAX))
            self._await_stopped()
            log_event(logging.INFO, "stopped")

    def _announce(self, run: str | None, options: PassOptions, interval: float) -> None:
        """An announcement is never taken back, so that restarting the collector opens no gap. It lapses instead.

        It outlasts the pause between passes by about the minimum age itself. That bridges single passes from cron, and
        an outage of the database too: after a longer one, whatever was being kept is old enough to go.
        """
        if options.min_age and not options.dry_run:
            lasts = interval + min(max(options.min_age, _SHORTEST_MARGIN), _LONGEST_MARGIN)
            announce_min_age(self._connect()[0], run, options.min_age, lasts)

    def _connect(self) -> tuple[Database, Journal]:
        if self._connected is None:
            database = Database(self._url, _RETRY, writes=True)
            self._connected = database, Journal(database)
        return self._connected

    def _records(self, run: str | None, resting: Iterable[RunRecord] = ()) -> list[RunRecord]:
        database, _ = self._connect()
        if run is not None:
            return [get_run(database, run)]
        return all_runs(database, {record.id: record.position for record in resting})

    def _resting(self, before: list[RunRecord], read: list[RunRecord]) -> list[RunRecord]:
        """Those that will need no pass before the next census, unless their logs grow."""
        ids, later = {record.id for record in read}, time.monotonic() + _SECONDS_BETWEEN_CENSUSES
        newly = [record for record in read if self._memories[record.uid].is_resting(record.position, until=later)]
        return [*(record for record in before if record.id not in ids), *newly]

    def _busy(self) -> set[str]:
        self._passes = {uid: thread for uid, thread in self._passes.items() if thread.is_alive()}
        return set(self._passes)

    def _start_passes(
        self, records: list[RunRecord], options: PassOptions, passed: Callable[[Visit], None]
    ) -> list[Visit]:
        """One after another, but each on a thread, so that a backlog, a lock or a hung store delays no other run."""

        def make_pass(visit: Visit) -> None:
            visit.run()
            if UNREACHABLE.isdisjoint(visit.report.problems):
                self._unreachable.discard(visit.record.uid)
            else:
                self._unreachable.add(visit.record.uid)
            passed(visit)

        visits = []
        for record in records:
            if options.stop.is_set():
                break
            visits.append(visit := Visit(*self._connect(), record, self._memories[record.uid], options))
            thread = threading.Thread(target=make_pass, args=[visit], name=f"gc-{record.name}", daemon=True)
            self._passes[record.uid] = thread
            thread.start()
            thread.join(_GLANCE if record.uid in self._unreachable else _HEAD_START)
        return visits

    def _await_passes(self, stop: threading.Event) -> None:
        for thread in self._passes.values():
            while thread.is_alive() and not stop.is_set():
                thread.join(_GLANCE)

    def _await_stopped(self) -> None:
        """A pass that outstays this is left behind. It takes no further step, and the next pass finishes its work."""
        deadline = time.monotonic() + _GRACE
        for thread in self._passes.values():
            thread.join(max(0.0, deadline - time.monotonic()))


def collect(
    url: str | None = None, run: str | None = None, *, dry_run: bool = False, min_age: float = 0
) -> list[Report]:
    """One pass over the run, or over every run: a report for each. `min_age` is in seconds."""
    with Collector(url) as collector:
        return collector.collect(run, dry_run=dry_run, min_age=min_age)


def _seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise UsageError(f"{name} must be a number of seconds, 0 or more, not {value!r}")
    return float(value)
