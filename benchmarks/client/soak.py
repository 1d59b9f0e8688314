"""Many checkpoints of a job in steady state, with calls of very unequal length: does anything keep growing?"""

from __future__ import annotations

import random
import statistics
from collections.abc import Sequence
from pathlib import Path

import psycopg

from benchmarks.harness import Bench, report, table_bytes, timed
from prefix_ledger import Call, CallRequest, Ledger, Rollout, Run, Shard
from prefix_ledger.gc import Collector

_STEP_TOKENS = 64
_LONGEST_STEPS = 50
_LIVE_TABLES = ("rollouts", "claims", "keys", "undeleted", "captures")
_PROTECTED_BYTES = "SELECT sum(bytes)::float FROM ledger.storage WHERE state = 'protected'"
# At a real job's pace autovacuum comes round between any two checkpoints. Here it would come a few times in all.
_AS_AUTOVACUUM_WOULD = "VACUUM " + ", ".join(f"ledger_state.{table}" for table in _LIVE_TABLES)


class _Job:
    def __init__(self, bench: Bench, run: Run, shard: Shard, calls: int) -> None:
        self._bench, self._run, self._shard, self._count = bench, run, shard, calls
        self._lengths = random.Random(0)
        self._running: dict[Rollout, Call] = {}

    def generate(self) -> None:
        self._run.admit([self._bench.new_name() for _ in range(self._count - len(self._running))], "w0")
        new = self._shard.rollouts(only_new=True)
        steps = (min(int(2 * self._lengths.paretovariate(1.2)), _LONGEST_STEPS) for _ in new)
        asked = [
            CallRequest(each, "t", range(128), max_tokens=n * _STEP_TOKENS) for each, n in zip(new, steps, strict=True)
        ]
        self._running.update(zip(new, self._shard.calls(asked), strict=True))
        for call in self._running.values():
            call.append(range(_STEP_TOKENS), [-0.5] * _STEP_TOKENS)
        ended = [rollout for rollout, call in self._running.items() if not call.remaining]
        self._shard.seal({self._running.pop(rollout): "length" for rollout in ended})
        self._shard.complete(ended)
        self._run.retire(self._run.completed())

    def checkpoint(self) -> None:
        checkpoint = self._run.prepare(0)
        self._shard.contribute(checkpoint)
        checkpoint.commit()


def _fixed_work() -> None:
    """Timed beside each checkpoint, to tell a slow spell of the machine from a slower ledger."""
    for number in range(50_000):
        str(number)


def _bytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _report_level(what: str, series: Sequence[float], unit: str, scale: float) -> None:
    """The first fifth is left out, because the longest calls take that long to fill the store."""
    fifth = len(series) // 5
    medians = [statistics.median(series[part * fifth : (part + 1) * fifth]) for part in range(5)]
    detail = f"by fifths: {', '.join(f'{median * scale:,.1f}' for median in medians)} {unit}"
    what = f"{what} in the last fifth of {len(series)} checkpoints, against the second"
    report(what, [each / medians[1] for each in series[-fifth:]], "x", detail)


def run(bench: Bench) -> None:
    calls, checkpoints = bench.size((128, 500), (8, 5))
    store, samples = bench.new_folder(), []
    with (
        bench.database() as url,
        Ledger.connect(url) as ledger,
        Collector(url) as collector,
        psycopg.connect(url, autocommit=True) as sql,
    ):
        job = _Job(bench, ledger.start_or_restore("job", ["w0"], store), ledger.join("job", "w0"), calls)
        for _ in range(checkpoints):
            job.generate()
            seconds, pace = timed(job.checkpoint), timed(_fixed_work)
            collector.collect()
            sql.execute(_AS_AUTOVACUUM_WOULD)
            [(protected,)] = sql.execute(_PROTECTED_BYTES)
            samples.append((seconds, seconds / pace, _bytes_in(store), protected, table_bytes(url, *_LIVE_TABLES)))
    latency, paced, stored, protected, projections = zip(*samples, strict=True)
    _report_level("Store size", stored, "MiB", 2**-20)
    _report_level("Size of the live projections", projections, "MiB", 2**-20)
    _report_level("Checkpoint time", latency, "ms", 1000)
    _report_level("Checkpoint time over that of a fixed loop", paced, "x", 1)
    ratios = [whole / live for whole, live in zip(stored, protected, strict=True)][checkpoints // 5 :]
    report("Store bytes against protected bytes, in steady state", ratios, "x", f"calls of 2 to {_LONGEST_STEPS} cuts")
