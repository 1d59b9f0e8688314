"""Whole checkpoints and restores through the client, with a process for each shard."""

from __future__ import annotations

import multiprocessing
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, in_turn, report, report_cost, report_speed, timed
from benchmarks.traffic import TOKENS
from prefix_ledger import CallRequest, Ledger
from prefix_ledger.stores.payload import Payload, Span, encode_payload

_PROMPT = list(range(128))
_IDS, _LOGPROBS = array("I", range(TOKENS)), array("d", [-0.5] * TOKENS)


def _peak_memory() -> int:
    """In KiB. `getrusage` would count the parent's from before the fork."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


class _Worker:
    def __init__(self, url: str, name: str) -> None:
        self._ledger, self._name = Ledger.connect(url), name
        self._idle_memory = _peak_memory()

    def memory_taken(self) -> int:
        return _peak_memory() - self._idle_memory

    def open_calls(self, run: str) -> int:
        self._shard = self._ledger.join(run, self._name, flush_seconds=3600)
        requests = (CallRequest(each, "turn-0", _PROMPT, max_tokens=4096) for each in self._shard.rollouts())
        self._calls = self._shard.calls(requests)
        return sum(call.tokens for call in self._calls)

    def generate(self) -> None:
        for call in self._calls:
            call.append(_IDS, _LOGPROBS)

    def contribute(self, checkpoint: int) -> int:
        return self._shard.contribute(checkpoint).cut

    def leave(self) -> None:
        self._shard.close()
        del self._shard, self._calls


def _serve(url: str, name: str, pipe: Connection) -> None:
    worker = _Worker(url, name)
    for method, arguments in iter(pipe.recv, None):
        pipe.send(getattr(worker, method)(*arguments))


class _Job:
    def __init__(self, bench: Bench, ledger: Ledger, pipes: dict[str, Connection], calls: int) -> None:
        self._bench, self._ledger, self._pipes, self._calls = bench, ledger, pipes, calls
        self.peaks: list[float] = []  # the KiB a call that the shards have taken, after each checkpoint

    def _all(self, method: str, *arguments: object) -> list[Any]:
        for pipe in self._pipes.values():
            pipe.send((method, arguments))
        return [pipe.recv() for pipe in self._pipes.values()]

    def save_and_restore(self) -> tuple[float, float]:
        """The seconds that each takes, in a new run."""
        name, shards = self._bench.new_name(), list(self._pipes)
        run = self._ledger.start_or_restore(name, shards, self._bench.new_folder())
        for index, shard in enumerate(shards):
            run.admit([f"pass0.prompt{n // 8}.{n % 8}" for n in range(index, self._calls, len(shards))], shard)
        self._all("open_calls", name)
        self._all("generate")

        started = time.perf_counter()
        checkpoint = run.prepare(0)
        cut = sum(self._all("contribute", checkpoint.number))
        checkpoint.commit()
        saving = time.perf_counter() - started
        self.peaks.append(sum(self._all("memory_taken")) / self._calls)
        self._all("leave")

        started = time.perf_counter()
        self._ledger.start_or_restore(name, shards)
        recovered = sum(self._all("open_calls", name))
        restoring = time.perf_counter() - started
        self._all("leave")
        if (cut, recovered) != (self._calls, self._calls * TOKENS):
            raise RuntimeError(f"{cut} calls were cut and {recovered} tokens recovered")
        return saving, restoring


@contextmanager
def _job(bench: Bench, url: str, calls: int, shards: int) -> Iterator[_Job]:
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name in (f"w{number}" for number in range(shards)):
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(url, name, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    with Ledger.connect(url) as ledger:
        yield _Job(bench, ledger, dict(pipes), calls)
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(None)
        process.join()


def _against_straw(bench: Bench, job: _Job, calls: int) -> None:
    from straw import Publication, Record, SharedFilesystemStore  # here, or every shard's process would load it

    payload = encode_payload(Payload(0, _IDS, _LOGPROBS, [Span(0, TOKENS, 0)], {}))
    publications = [Publication((Record(f"call-{number}", payload),)) for number in range(calls)]
    with SharedFilesystemStore(bench.new_folder(), "job") as store:

        def publish() -> tuple[float, float]:
            return timed(lambda: store.publish_many(publications, submission_id=bench.new_name())), 0.0

        ours, theirs = in_turn(bench.size(9, 1), job.save_and_restore, publish)
    saving, restoring = zip(*ours, strict=True)
    what = f"A checkpoint of {calls:,} calls on 2 shards, against straw-queue's publish_many"
    report_speed(what, saving, [seconds for seconds, _ in theirs], calls)
    report_cost("Restoring them and reading them back, against that checkpoint", restoring, saving)


def _against_usual(bench: Bench, url: str, usual: _Job, calls: int, times: int, shards: int) -> None:
    with _job(bench, url, times * calls, shards) as large:
        rounds = [(large.save_and_restore(), usual.save_and_restore()) for _ in range(bench.size(3, 1))]
    size = f"{times * calls:,} calls on {shards} shards, per call, against {calls:,} on 2"
    peak, usual_peak = large.peaks[0], usual.peaks[0]
    report(
        f"Shards' peak memory in a checkpoint of {size}",
        [peak / usual_peak],
        "x",
        f"{peak:.1f} KiB against {usual_peak:.1f} KiB",
    )
    for index, step in enumerate(("A checkpoint", "A restore")):
        what = f"{step} of {size}"
        report_cost(
            what, [big[index] / times / calls for big, _ in rounds], [small[index] / calls for _, small in rounds]
        )


def run(bench: Bench) -> None:
    calls = bench.size(8192, 16)
    with bench.database() as url, _job(bench, url, calls, 2) as usual:
        _against_straw(bench, usual, calls)
        _against_usual(bench, url, usual, calls, times=8, shards=bench.size(8, 3))
        _against_usual(bench, url, usual, calls, times=10, shards=2)
