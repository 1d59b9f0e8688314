"""How busy a run's lock is with a flush every second, and with flush_seconds="auto"."""

from __future__ import annotations

import multiprocessing
import time
from typing import Any, Literal

import psycopg

from benchmarks.harness import Bench, report
from prefix_ledger import CallRequest, Ledger

_IS_LOCKED = """
SELECT EXISTS (
    SELECT FROM pg_locks JOIN pg_database ON oid = database
    WHERE locktype = 'advisory' AND granted AND datname = current_database()
)
"""
_CUTS = "SELECT count(*) FROM ledger.events WHERE type = 'cut'"


def lock_share(sql: psycopg.Connection[Any], seconds: float) -> float:
    """The part of that time in which some run's lock is held, by sampling."""
    samples, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        samples.append(bool(sql.execute(_IS_LOCKED).fetchall()[0][0]))
        time.sleep(0.02)
    return sum(samples) / len(samples)


def _generate(url: str, name: str, count: int, flush_seconds: Any, ready: Any, stop: Any) -> None:
    with Ledger.connect(url) as ledger:
        shard = ledger.join("job", name, flush_seconds=flush_seconds)
        calls = shard.calls([CallRequest(f"{name}.{n}", "c", [1], max_tokens=10**6) for n in range(count)])
        ready.wait()
        while not stop.wait(0.5):
            for call in calls:
                call.append([1], [-1.0])


def _measure(bench: Bench, shards: int, calls: int, flush_seconds: float | Literal["auto"]) -> None:
    spawn, names, seconds = multiprocessing.get_context("spawn"), [f"w{n}" for n in range(shards)], bench.size(25, 1.5)
    ready, stop = spawn.Barrier(shards + 1), spawn.Event()
    with bench.database() as url, Ledger.connect(url) as ledger, psycopg.connect(url, autocommit=True) as sql:
        ledger.start_or_restore("job", names, bench.new_folder())
        workers = [
            spawn.Process(target=_generate, args=(url, name, calls // shards, flush_seconds, ready, stop), daemon=True)
            for name in names
        ]
        for worker in workers:
            worker.start()
        ready.wait(600)
        time.sleep(bench.size(5, 0))
        [(before,)] = sql.execute(_CUTS)
        share = lock_share(sql, seconds)
        [(after,)] = sql.execute(_CUTS)
        stop.set()
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers) or not sql.execute(_CUTS).fetchall()[0][0]:
            raise RuntimeError("a shard failed, or cut nothing")
    what = f"The lock with {calls:,} running calls on {shards} shards, flush_seconds={flush_seconds}"
    report(
        what,
        [100 * share],
        "% busy",
        f"each call cut {(after - before) / calls:.1f} times in {seconds} s",
    )


def run(bench: Bench) -> None:
    small, large = bench.size((256, 16384), (8, 0))
    _measure(bench, bench.size(4, 1), small, "auto")
    if large:
        _measure(bench, 4, large, 1.0)
        _measure(bench, 4, large, "auto")
