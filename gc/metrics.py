"""Prometheus metrics. A scrape reads what the latest passes saw, so it never waits for the database."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from prefix_ledger.core.errors import LedgerError, UnknownRun, UsageError
from prefix_ledger.gc.logs import log_event
from prefix_ledger.gc.report import Report
from prefix_ledger.gc.visit import Visit
from prefix_ledger.postgres.queries.runs import RunRecord

_PAUSE_PER_SECOND_MEASURED = 10


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        self._gauges: list[Gauge] = []

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            self._gauges.append(Gauge(f"prefix_ledger_{name}", text, ["run", *labels], registry=registry))
            return self._gauges[-1]

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"prefix_ledger_{name}", text, ["run", *labels], registry=registry)

        self._up = Gauge("prefix_ledger_gc_database_up", "Whether the database last answered.", registry=registry)
        self._passes = counter("gc_passes", "Passes that have ended, well or not.")
        self._freed_keys = counter("gc_freed_keys", "Keys that this collector deleted.")
        self._freed_bytes = counter("gc_freed_bytes", "Bytes that this collector deleted.")
        self._errors = counter("gc_errors", "Passes that met a problem.", "cause")
        self._problems = gauge("gc_problems", "Cases of a problem in the latest pass.", "cause")
        self._last_pass = gauge("gc_last_pass_timestamp_seconds", "When the latest pass ended, or the first began.")
        self._backlog_keys = gauge("gc_backlog_keys", "Keys that wait for the collector.")
        self._backlog_bytes = gauge("gc_backlog_bytes", "Their bytes, as recorded.")
        self._oldest = gauge("gc_oldest_collectable_age_seconds", "How long a key has been collectable; 0 if none is.")
        self._keys = gauge("keys", "Keys that are not deleted.", "state")
        self._bytes = gauge("bytes", "Their bytes, as recorded.", "state")
        self._head_age = gauge("head_age_seconds", "Time since the head was committed; 0 if there is none.")
        self._open_age = gauge("open_checkpoint_age_seconds", "Time since its prepare; 0 if none is open.")
        self._redo_rollouts = gauge("redo_log_rollouts", "Retired rollouts that the redo log holds.")
        self._redo_bytes = gauge("redo_log_bytes", "Their bytes, as recorded.")
        self._redo_age = gauge("redo_log_age_seconds", "Time since a checkpoint last trimmed it; 0 if it is empty.")
        self._holds = gauge("holds", "Holds that stop collection.")
        self._finished = gauge("run_finished", "Whether the run is finished.")
        self._causes: dict[str, set[str]] = {}
        self._next_measure: dict[str, float] = {}

    def note_runs(self, records: list[RunRecord], error: LedgerError | None) -> None:
        self._up.set(answered := error is None or isinstance(error, UnknownRun))
        if answered:
            for run in self._causes.keys() - {record.name for record in records if record.mode == "live"}:
                self._forget(run)
        for record in records:
            if record.mode == "live" and record.name not in self._causes:
                self._causes[record.name] = set()
                self._last_pass.labels(record.name).set_to_current_time()  # so that a first pass that hangs shows

    def note_pass(self, visit: Visit) -> None:
        run = visit.record.name
        if visit.record.mode != "live" or visit.report.skipped == "removing":
            return
        if not visit.report.interrupted and time.monotonic() >= self._next_measure.get(run, 0):
            self._measure(visit)
        self._count(visit.report)

    def _count(self, report: Report) -> None:
        run = report.run
        self._freed_keys.labels(run).inc(0 if report.dry_run else report.keys_freed)
        self._freed_bytes.labels(run).inc(0 if report.dry_run else report.bytes_freed)
        causes = self._causes.setdefault(run, set())
        causes.update(report.problems)
        for cause in causes:
            problem = report.problems.get(cause)
            self._problems.labels(run, cause).set(problem.count if problem else 0)
            self._errors.labels(run, cause).inc(problem is not None)
        self._last_pass.labels(run).set_to_current_time()
        self._passes.labels(run).inc()

    def _measure(self, visit: Visit) -> None:
        """It reads every key that is not deleted, so a large run is measured less often than it is collected."""
        run, started = visit.record.name, time.monotonic()
        try:
            usage = visit.queries.usage(visit.keep_for)
        except LedgerError as error:
            log_event(logging.WARNING, "not_measured", run=run, cause=error.code, message=str(error))
            return
        self._next_measure[run] = started + (time.monotonic() - started) * _PAUSE_PER_SECOND_MEASURED
        for state, count in usage.keys.items():
            self._keys.labels(run, state).set(count)
            self._bytes.labels(run, state).set(usage.bytes[state])
        self._backlog_keys.labels(run).set(usage.backlog_keys)
        self._backlog_bytes.labels(run).set(usage.backlog_bytes)
        self._oldest.labels(run).set(usage.oldest_collectable_age or 0)
        self._head_age.labels(run).set(usage.head_age or 0)
        self._open_age.labels(run).set(usage.open_checkpoint_age or 0)
        self._redo_rollouts.labels(run).set(usage.redo_rollouts)
        self._redo_bytes.labels(run).set(usage.redo_bytes)
        self._redo_age.labels(run).set((usage.save_age or 0) if usage.redo_rollouts else 0)
        self._holds.labels(run).set(usage.holds)
        self._finished.labels(run).set(visit.record.finished)

    def _forget(self, run: str) -> None:
        """An archived or removed run's last figures would keep its alerts firing."""
        del self._causes[run]
        for gauge in self._gauges:
            for labels in [sample.labels for family in gauge.collect() for sample in family.samples]:
                if labels["run"] == run:
                    gauge.remove(*labels.values())


@contextmanager
def serving_metrics(host: str, port: int) -> Iterator[Metrics]:
    metrics = Metrics()
    if not 0 <= port <= 65535:
        raise UsageError(f"the metrics port must be from 0 to 65535, not {port}")
    try:
        server, _ = start_http_server(port, host, metrics.registry)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot serve metrics on {host!r}, port {port}: {error}") from None
    log_event(logging.INFO, "serving_metrics", host=host, port=server.server_port)
    try:
        yield metrics
    finally:
        server.shutdown()
        server.server_close()
