"""Collecting one run beside a job, in the job's own process."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from prefix_ledger.core.errors import DatabaseRefused, LedgerError
from prefix_ledger.gc.collector import Collector
from prefix_ledger.gc.report import Report

_log = logging.getLogger("prefix_ledger")


@contextmanager
def watching(collector: Collector, run: str, interval: float = 2) -> Iterator[None]:
    """On a thread, until the block ends or it turns out that the job's role may not collect."""
    stop = threading.Event()

    def give_up_if_refused(report: Report) -> None:
        if DatabaseRefused.code in report.problems:
            stop.set()

    def watch() -> None:
        collector.watch(stop, interval, run=run, on_report=give_up_if_refused)

    thread = threading.Thread(target=watch, name="prefix-ledger-gc", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def collecting(url: str | None, run: str, interval: float = 5) -> Iterator[None]:
    """Collects in the background, and once more after a block that ends well. That pass cannot fail the block."""
    with Collector(url) as collector:
        with watching(collector, run, interval):
            yield
        try:
            collector.collect(run)
        except LedgerError as error:
            _log.warning("run %s is left for `prefix-ledger gc` to collect: %s", run, error)
