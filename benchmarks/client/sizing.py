"""One run with 1,000 shards and 65,536 running calls behind PgBouncer, with flush_seconds="auto"."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg

from benchmarks.client.flushing import lock_share
from benchmarks.harness import SERVER_SETTINGS, Bench, report, table_bytes, timed
from prefix_ledger import CallRequest, Ledger
from prefix_ledger.postgres import schema
from tests.support.services.pgbouncer import pgbouncer
from tests.support.services.servers import TcpServer

_PROCESSES = 4
_CUTS = "SELECT count(*) FROM ledger.events WHERE op = 'cut' AND code IS NULL"


def _generate(url: str, shards: dict[str, int], poll_seconds: float, ready: Any, checkpoint: Any, stop: Any) -> None:
    """Each call gains a token a second. A fragment is sent when the parent says so, which no poll has to find out."""
    with Ledger.connect(url, poll_seconds=poll_seconds) as ledger:
        joined = {ledger.join("job", name, flush_seconds="auto"): count for name, count in shards.items()}
        calls = [
            call
            for shard, count in joined.items()
            for call in shard.calls(
                CallRequest(f"{shard.name}.{n}", "turn-0", [1], max_tokens=10**6) for n in range(count)
            )
        ]
        ready.wait()
        while not stop.wait(1):
            for call in calls:
                call.append([1], [-1.0])
        ready.wait()
        for shard in joined:
            shard.contribute(checkpoint.value)


@contextmanager
def _behind_pgbouncer(bench: Bench) -> Iterator[tuple[str, str]]:
    """The direct URL and the pooler's. It needs a server with TCP, so this one is its own."""
    settings = SERVER_SETTINGS | {"shared_buffers": bench.size("2GB", "32MB")}
    server = TcpServer(bench.new_folder(), settings=settings)
    server.start()
    try:
        schema.migrate(server.url())
        with pgbouncer(server, "postgres", connections=20) as pooled:
            yield server.url(), pooled
    finally:
        server.kill()


def _observe(url: str, calls: int, seconds: float) -> None:
    with psycopg.connect(url, autocommit=True) as sql:
        [(before,)], size = sql.execute(_CUTS), table_bytes(url, "events", "flushes")
        started = time.monotonic()
        share = lock_share(sql, seconds)
        seconds = time.monotonic() - started
        [(after,)], size = sql.execute(_CUTS), table_bytes(url, "events", "flushes") - size
    report("The time between a call's cuts", [calls * seconds / (after - before)], "s")
    report("The run's lock", [100 * share], "% busy")
    report(
        "The log's growth", [size / seconds * 86_400 / 1e9], "GB a day", f"{size / (after - before):.0f} bytes a cut"
    )


def run(bench: Bench) -> None:
    count, calls, settling, seconds = bench.size((1000, 65_536, 90, 90), (4, 16, 0, 3))
    names: Sequence[str] = [f"w{n}" for n in range(count)]
    sizes = {name: len(range(n, calls, count)) for n, name in enumerate(names)}
    spawn, processes = multiprocessing.get_context("spawn"), bench.size(_PROCESSES, 1)
    ready, number, stop = spawn.Barrier(processes + 1), spawn.Value("q"), spawn.Event()
    with _behind_pgbouncer(bench) as (direct, pooled), Ledger.connect(pooled) as ledger:
        job = ledger.start_or_restore("job", names, bench.new_folder())
        shares = [{name: sizes[name] for name in names[n::processes]} for n in range(processes)]
        workers = [
            spawn.Process(target=_generate, args=(pooled, each, 10, ready, number, stop), daemon=True)
            for each in shares
        ]
        for worker in workers:
            worker.start()
        ready.wait(600)
        time.sleep(settling)
        _observe(direct, calls, seconds)
        stop.set()

        def save() -> None:
            checkpoint = job.prepare(0)
            number.value = checkpoint.number
            ready.wait(600)
            checkpoint.commit(timeout=600)

        report(f"A checkpoint of {calls:,} calls on {count:,} shards", [timed(save)], "s")
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            raise RuntimeError("a shard failed")
