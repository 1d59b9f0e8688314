"""One run with 65,536 running calls on 125 shards, which end as in a real job, 2 ms away from PgBouncer.

A call lasts for 137 s on average, so about 480 end each second. Its rollout is then complete, and a new one takes its
place. A trainer retires the complete ones, and a collector follows it.
"""

from __future__ import annotations

import itertools
import multiprocessing
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import psycopg

from benchmarks.client.flushing import lock_share
from benchmarks.distance import at_a_distance
from benchmarks.harness import SERVER_SETTINGS, Bench, report, table_bytes, timed
from prefix_ledger import Call, CallRequest, Ledger, Rollout, Run
from prefix_ledger.gc import Collector
from prefix_ledger.postgres import schema
from tests.support.services.pgbouncer import pgbouncer
from tests.support.services.servers import TcpServer

_MILLISECONDS = 2
_CUTS_AND_ENDS = """
SELECT count(*) FILTER (WHERE op = 'cut'), count(*) FILTER (WHERE op = 'seal') FROM ledger_state.events
WHERE code IS NULL
"""


class _Load(NamedTuple):
    shards: int
    calls: int
    processes: int
    seconds_a_call: float
    settling: float
    watched: float
    flush_seconds: float | Literal["auto"] = "auto"


class _Signals(NamedTuple):
    ready: Any
    watching: Any
    stop: Any
    losses: Any  # takes each shard's samples


class _Node:
    """A shard with its own connection. Its engine steps once a second, and each call then gains a token."""

    def __init__(self, url: str, name: str, calls: int, load: _Load) -> None:
        self._shard = Ledger.connect(url, poll_seconds=2).join("job", name, flush_seconds=load.flush_seconds)
        self._load, self._random, self._numbers = load, random.Random(name), itertools.count()
        self._steps: list[float] = []  # when each was made
        self._running: dict[Call, tuple[Rollout, int]] = {}  # each with the step of its first token
        self._start(calls)

    def _start(self, count: int) -> None:
        rollouts = self._shard.rollouts([f"{self._shard.name}.{next(self._numbers)}" for _ in range(count)])
        calls = self._shard.calls(CallRequest(each, "turn-0", [1], max_tokens=10**6) for each in rollouts)
        self._running |= {call: (rollout, len(self._steps)) for call, rollout in zip(calls, rollouts, strict=True)}

    def _step(self, seconds: float) -> None:
        """A step that comes late ends more calls, so that a slow ledger does not lighten its own load."""
        self._steps.append(time.monotonic())
        for call in self._running:
            call.append([1], [-1.0])
        if ended := [call for call in self._running if self._random.random() < seconds / self._load.seconds_a_call]:
            self._shard.seal(dict.fromkeys(ended, "stop"))
            self._shard.complete([self._running.pop(call)[0] for call in ended])
            self._start(len(ended))
        if (checkpoint := self._shard.checkpoint_due) is not None:
            self._shard.contribute(checkpoint)

    def _losses(self) -> list[float]:
        """What a crash would now cost each of some calls: the age of its oldest token that is not durable."""
        now = time.monotonic()
        some = itertools.islice(self._running.items(), self._random.randrange(16), None, 16)
        unsaved = (first + call._state.durable for call, (_, first) in some)
        return [now - self._steps[step] if step < len(self._steps) else 0.0 for step in unsaved]

    def run(self, signals: _Signals) -> None:
        losses: list[float] = []
        last = time.monotonic() - self._random.random()
        while not signals.stop.is_set():
            time.sleep(max(last + self._random.random() - time.monotonic(), 0))
            losses += self._losses() if signals.watching.is_set() else ()
            time.sleep(max(last + 1 - time.monotonic(), 0))
            before, last = last, time.monotonic()
            self._step(last - before)
        signals.losses.put(losses)


def _generate(url: str, shards: dict[str, int], load: _Load, signals: _Signals) -> None:
    try:
        nodes = [_Node(url, name, calls, load) for name, calls in shards.items()]
    except BaseException:
        signals.ready.abort()
        raise
    signals.ready.wait()
    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(lambda node: node.run(signals), nodes))


def _train(url: str, run: Run, stop: threading.Event) -> None:
    with Collector(url) as collector:
        while not stop.wait(2):
            run.retire(run.completed())
            collector.collect("job")


@contextmanager
def _far_behind_pgbouncer(bench: Bench) -> Iterator[tuple[str, str]]:
    """The direct URL and the job's. PgBouncer needs a server with TCP, so this one is its own."""
    server = TcpServer(bench.new_folder(), settings=SERVER_SETTINGS | {"shared_buffers": bench.size("2GB", "32MB")})
    server.start()
    try:
        schema.migrate(server.url())
        with pgbouncer(server, "postgres", connections=20) as pooled, at_a_distance(pooled, _MILLISECONDS) as far:
            yield server.url(), far
    finally:
        server.kill()


def _observe(url: str, load: _Load, what: str) -> None:
    with psycopg.connect(url, autocommit=True) as sql:
        [before], size = sql.execute(_CUTS_AND_ENDS), table_bytes(url, "events", "flushes")
        started = time.monotonic()
        share = lock_share(sql, load.watched)
        seconds = time.monotonic() - started
        [after], size = sql.execute(_CUTS_AND_ENDS), table_bytes(url, "events", "flushes") - size
    cuts, ends = ((b - a) / seconds for a, b in zip(before, after, strict=True))
    report(f"Calls that end, {what}", [ends], "a second", f"beside {cuts:,.0f} cuts a second")
    report(f"The run's lock, {what}", [100 * share], "% busy")
    report(f"The log's growth, {what}", [size / seconds * 86_400 / 1e9], "GB a day")


def _measure(bench: Bench, load: _Load) -> None:
    what, spawn = f"flush_seconds={load.flush_seconds}", multiprocessing.get_context("spawn")
    sizes = [(f"w{n}", len(range(n, load.calls, load.shards))) for n in range(load.shards)]
    signals = _Signals(spawn.Barrier(load.processes + 1), spawn.Event(), spawn.Event(), spawn.Queue())
    with _far_behind_pgbouncer(bench) as (direct, url), Ledger.connect(url) as ledger, ThreadPoolExecutor() as pool:
        run, stop = ledger.start_or_restore("job", list(dict(sizes)), bench.new_folder()), threading.Event()
        shares = [dict(sizes[n :: load.processes]) for n in range(load.processes)]
        workers = [spawn.Process(target=_generate, args=(url, each, load, signals), daemon=True) for each in shares]
        for worker in workers:
            worker.start()
        signals.ready.wait(600)
        training = pool.submit(_train, url, run, stop)
        try:
            time.sleep(load.settling)
            signals.watching.set()
            _observe(direct, load, what)
            signals.watching.clear()
            seconds = timed(lambda: run.prepare(0).commit(timeout=600))
        finally:
            stop.set()
            signals.stop.set()
        losses = [loss for _ in sizes for loss in signals.losses.get(timeout=120)]
        training.result()
        for worker in workers:
            worker.kill()
    report(f"What a crash costs a call, {what}", [statistics.fmean(losses)], "s", f"at worst {max(losses):.1f} s")
    report(f"A checkpoint while they go on, {what}", [seconds], "s")


def run(bench: Bench) -> None:
    # It settles for long enough that each shard's interval rests on flushes that it has timed.
    load = bench.size(_Load(125, 65_536, 4, 137, 100, 30), _Load(2, 64, 1, 5, 0, 3))
    _measure(bench, load)
    if not bench.tiny:
        _measure(bench, load._replace(flush_seconds=4.0, settling=10, watched=20))
