"""The rounds of a `generate` job: admit, checkpoint, write what the checkpoint holds, retire it, and again."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from itertools import count

from prefix_ledger import Checkpoint, LedgerError
from prefix_ledger.jobs.generate.lines import Lines
from prefix_ledger.jobs.generate.out_file import OutFile
from prefix_ledger.jobs.generate.plan import saved_by
from prefix_ledger.jobs.generate.progress import Speedometer, Status
from prefix_ledger.jobs.generate.shards.supervisor import Supervisor
from prefix_ledger.jobs.generate.shards.worker import DRAIN_SECONDS

CHECKPOINT_SECONDS = 180.0  # a shard that has not contributed by then is taken for frozen
_TICK_SECONDS = 0.05
_LEAST_WINDOW = 4096
_WINDOW_PER_SLOT = 32  # so that a call 32 times as long as the others leaves no slot idle
_READ_AT_ONCE = 256


class Pipeline:
    """Every place from the end of OUT up to `_admitted` has a live rollout."""

    def __init__(self, supervisor: Supervisor, out: OutFile, lines: Lines, progress: Callable[[Status], None]) -> None:
        self._supervisor, self._out, self._lines, self._progress = supervisor, out, lines, progress
        self._job, self._plan, self._run = supervisor.job, supervisor.plan, supervisor.run
        self._order = self._plan.order
        self._total = self._order.total
        self._speedometer = Speedometer(self._total, self._run.kept.tokens)
        # Until the ledger has the plan, a later launch could take a new rollout for that of another prompt.
        self._is_recorded = saved_by(self._run)[0] == self._plan
        self._admitted = out.receipt.lines
        self._writable = out.receipt.lines  # every rollout before this place is complete
        # What a crash has undone is retired in the same batches again, or the ledger would take it for a new history.
        redone = ([*map(self._order.place, names)] for _, names in self._run.redo())
        self._batch_sizes = {min(places): len(places) for places in redone}

    @property
    def _window(self) -> int:
        return max(_LEAST_WINDOW, _WINDOW_PER_SLOT * self._supervisor.capacity)

    def run(self, stop: Callable[[], bool]) -> bool:
        """True once OUT is whole and the head says so. False after a stop."""
        due = math.inf
        while self._out.receipt.lines < self._total:
            if stop() or self._supervisor.failure:
                self._drain()
                return False
            self._tick()
            if due == math.inf and self._supervisor.capacity:
                due = time.monotonic() + self._job.checkpoint_every
            backlog = self._writable - self._out.receipt.lines
            is_urgent = not self._is_recorded or self._writable == self._total or backlog >= self._window // 2
            if is_urgent or time.monotonic() >= due:
                self._save(stop)
                due = time.monotonic() + self._job.checkpoint_every
        self._out.conclude()
        while not self._checkpoint(lambda: False):
            pass
        return True

    def _tick(self) -> None:
        supervisor = self._supervisor
        supervisor.tend(_TICK_SECONDS)
        end = min(self._total, self._out.receipt.lines + self._window)
        if self._is_recorded:
            self._admitted += supervisor.admit(range(self._admitted, end))
        self._writable = next(place for place in count(self._writable) if place not in supervisor.complete)
        done = self._out.receipt.lines + len(supervisor.complete)
        self._progress(self._speedometer.status(done, supervisor.tokens, supervisor.waiting_for_server))

    def _save(self, stop: Callable[[], bool]) -> None:
        held = self._writable  # complete before `prepare`, so the checkpoint holds them whole
        if self._checkpoint(lambda: stop() or self._supervisor.failure is not None):
            self._write(held, self._tick)

    def _checkpoint(self, give_up: Callable[[], bool]) -> bool:
        checkpoint = self._run.prepare(0, meta=self._plan.as_meta(self._out.receipt))
        if missing := self._gather(checkpoint, CHECKPOINT_SECONDS, give_up):
            checkpoint.abort()
            if not give_up():
                for shard in missing:
                    self._supervisor.pool.kill(shard)
            return False
        checkpoint.commit()
        self._is_recorded = True
        self._supervisor.note_saved()
        return True

    def _gather(self, checkpoint: Checkpoint, seconds: float, give_up: Callable[[], bool]) -> list[str]:
        """The shards that have not contributed in time. Meanwhile the job goes on, and dead shards start again."""
        deadline = time.monotonic() + seconds
        while True:
            status = checkpoint.status()
            if not status.missing or status.state != "open":  # `commit` will say why it is not
                return []
            if time.monotonic() >= deadline or give_up():
                return status.missing
            pause = time.monotonic() + _TICK_SECONDS
            while time.monotonic() < pause:
                self._tick()

    def _write(self, end: int, between_batches: Callable[[], None]) -> None:
        while (start := self._out.receipt.lines) < end:
            places = range(start, end)[: self._batch_sizes.pop(start, _READ_AT_ONCE)]
            batch = self._run.read(map(self._order.rollout, places))
            self._out.extend(list(map(self._lines.line, batch)))
            self._run.retire(batch)
            self._supervisor.complete.difference_update(places)
            if places.stop < end:
                between_batches()

    def _drain(self) -> None:
        """The last checkpoint comes after every shard's last token."""
        supervisor = self._supervisor
        if supervisor.capacity:  # else no shard has loaded its model yet, and there is nothing to save
            held = self._writable
            checkpoint = self._run.prepare(0, meta=self._plan.as_meta(self._out.receipt), last=True)
            supervisor.last_checkpoint = checkpoint
            if missing := self._gather(checkpoint, DRAIN_SECONDS, lambda: False):
                checkpoint.abort()
                raise supervisor.failure or LedgerError(
                    f"the last checkpoint had nothing from {', '.join(missing)} after {DRAIN_SECONDS:g} s. "
                    "The same command continues the job from the one before"
                )
            fell_back = checkpoint.status().fell_back
            checkpoint.commit()
            if fell_back:
                raise supervisor.failure or LedgerError(
                    f"the store did not take the newest tokens of {fell_back:,} calls. "
                    "The same command continues the job, and generates those again"
                )
            if not supervisor.failure:  # a server that is away may be needed to decode
                self._write(held, lambda: None)
        if supervisor.failure:
            raise supervisor.failure
