"""Appending beside a long audit query and beside other runs, against appending alone."""

from __future__ import annotations

import multiprocessing
import threading
import time
from contextlib import closing, suppress
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.harness import Bench, report
from benchmarks.traffic import Traffic

_WINDOWS = 4
# One statement, and so one snapshot, that reads the log over and over until it is cancelled.
_AUDIT = """
SELECT max((SELECT count(*) FROM ledger.events WHERE data ->> 'key' = again::text))
FROM (SELECT generate_series(1, 2000000000) AS again) AS rounds
"""


def _write(url: str, run: str, store: Path, calls: int, seconds: float, start: Barrier, results: Any) -> None:
    """Whole lives of rollouts, so that the projections churn. Reports when each batch of `calls` events ended."""
    ends = []
    with closing(Traffic(url, run, store)) as traffic:
        start.wait()
        started = time.monotonic()
        while time.monotonic() - started < seconds:
            traffic.open_calls(calls)
            ends += [time.monotonic() - started] * 2
            for step in (*[traffic.flush] * 4, traffic.seal, traffic.retire):
                step()
                ends.append(time.monotonic() - started)
    results.put(ends)


def _rates(bench: Bench, writers: int, seconds: float, *, audited: bool = False) -> list[float]:
    """All writers' events a second, in each of a few equal windows."""
    calls, context = bench.size(512, 8), multiprocessing.get_context("spawn")
    start, results = context.Barrier(writers + 1), context.SimpleQueue()
    with bench.database() as url, psycopg.connect(url, autocommit=True) as auditor:
        for number in range(writers):
            arguments = (url, f"job{number}", bench.new_folder(), calls, seconds, start, results)
            context.Process(target=_write, args=arguments, daemon=True).start()

        def audit() -> None:
            with suppress(psycopg.errors.QueryCanceled):
                auditor.execute("SET max_parallel_workers_per_gather = 0")
                auditor.execute(_AUDIT)

        auditing = threading.Thread(target=audit if audited else None)
        start.wait(120)
        auditing.start()
        ends = [end for _ in range(writers) for end in results.get()]
        if audited and not auditing.is_alive():
            raise RuntimeError("the audit query ended early")
        auditor.cancel_safe()
        auditing.join()
    width = seconds / _WINDOWS
    return [calls * sum(end // width == window for end in ends) / width for window in range(_WINDOWS)]


def run(bench: Bench) -> None:
    short, long, others = bench.size((20, 120, 16), (1, 1, 1))
    alone = sum(_rates(bench, 1, short)) / _WINDOWS
    for what, rates in (
        (f"Appends during an audit query of {long} s, against none", _rates(bench, 1, long, audited=True)),
        (f"Appends of {others + 1} runs together, against one", _rates(bench, others + 1, short)),
    ):
        detail = f"{sum(rates) / _WINDOWS:,.0f}/s against {alone:,.0f}/s"
        report(what, [rate / alone for rate in rates], "x as fast", detail)
