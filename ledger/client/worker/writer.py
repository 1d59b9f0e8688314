"""A shard's one thread. It does all the shard's writing in turn, so a cut, a seal and a fragment never race."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.sync_async import Steps, uncancellable, wait
from prefix_ledger.client.worker.flush import cut
from prefix_ledger.client.worker.interval import FlushInterval, FlushSeconds
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import WorkerState
from prefix_ledger.core.errors import Fenced, LedgerError, UsageError
from prefix_ledger.runtime.threads import Future
from prefix_ledger.stores.pack import Writer

T = TypeVar("T")

_log = logging.getLogger("prefix_ledger")
_GATHER_URGENT_SECONDS = 0.05  # calls that fill up or change weights together share a pack


@dataclass(slots=True)
class _Job:
    work: Callable[[Sender, list[Any]], None]
    items: list[Any]
    future: Future[None]
    gated: bool


class ShardWriter:
    def __init__(self, run: RunLink, writer: Writer, flush_seconds: FlushSeconds, flush_tokens: int) -> None:
        self.worker_state = WorkerState()
        self.sender = Sender(run, writer, self.worker_state)
        self.flush_seconds, self.flush_tokens = FlushInterval(flush_seconds).seconds(1), flush_tokens
        self.preempted = False
        self.watched = False  # someone contributes to checkpoints unasked
        self.drains = False  # the generating loop will call `drain`
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._waiting: list[_Job] = []
        self._gate_closers = 0
        self._flushed_on_notice = False
        self._next_look = self._urgent_allowed = time.monotonic()
        self._next_flush = time.monotonic() + self.flush_seconds
        self._thread = threading.Thread(target=self._serve, name="prefix-ledger-shard", daemon=True)
        self._thread.start()

    @property
    def contributes_unasked(self) -> bool:
        """The last fragment must come after the last token, and only the generating loop knows when that is."""
        due = self.sender.due
        return self.watched and not (self.drains and due is not None and due.last)

    def wake(self) -> None:
        """Safe in a signal handler."""
        self._inbox.put(None)

    def do(self, work: Callable[[Sender, list[T]], None], items: list[T], *, gated: bool = False) -> Steps[None]:
        """Has the thread do `work`, on these items together with those of whoever else asks for it meanwhile.

        Gated work waits while the shard is between saving its state and sending its fragment.
        """
        if os.getpid() != self._pid:
            raise UsageError("a shard belongs to the process that joined. After a fork, join in the child")
        job = _Job(work, items, uncancellable(), gated)
        with self.worker_state.lock:
            self.worker_state.require_usable()
            self._inbox.put(job)
        yield from wait(job.future)

    def close_gate(self) -> None:
        with self.worker_state.lock:
            self._gate_closers += 1

    def open_gate(self) -> None:
        with self.worker_state.lock:
            self._gate_closers -= 1
        self.wake()

    def stop(self) -> None:
        with self.worker_state.lock:
            self.worker_state.stopped = self.worker_state.stopped or UsageError("this shard is closed")
        self.wake()

    def _serve(self) -> None:
        while self.worker_state.stopped is None:
            self._receive(max(self._next_duty() - time.monotonic(), 0))
            self._do_jobs()
            try:
                self._do_duties()
            except Exception as error:
                if self.worker_state.stopped is None:
                    _log.warning("a background flush failed, and its tokens are kept: %s", _token_free(error))
        if isinstance(self.worker_state.stopped, Fenced):
            _log.info("shard %s has stopped: %s", self.sender.writer.shard, self.worker_state.stopped.message)
        with self.worker_state.lock:  # after this, `do` sees `stopped` and queues nothing
            self._receive(0)
        for job in self._waiting:
            job.future.set_exception(self.worker_state.stopped)

    def _next_duty(self) -> float:
        due = min(self._next_look, self._next_flush)
        return min(due, self._urgent_allowed) if self.worker_state.urgent else due

    def _receive(self, timeout: float) -> None:
        try:
            while True:
                if job := self._inbox.get(timeout=timeout):
                    self._waiting.append(job)
                timeout = 0
        except queue.Empty:
            pass

    def _do_jobs(self) -> None:
        held_back = self._gate_closers > 0
        together: dict[Any, list[_Job]] = {}
        for job in self._waiting:
            if not (held_back and job.gated):
                together.setdefault(job.work, []).append(job)
        self._waiting = [job for job in self._waiting if held_back and job.gated]
        for work, jobs in together.items():
            try:
                self.sender.resend()
                work(self.sender, [item for job in jobs for item in job.items])
            except Exception as error:
                _forget_variables(error)
                for job in jobs:
                    job.future.set_exception(error)
            else:
                for job in jobs:
                    job.future.set_result(None)

    def _do_duties(self) -> None:
        now = time.monotonic()
        look = now >= self._next_look
        flush = now >= self._next_flush or (self.preempted and not self._flushed_on_notice)
        urgent = bool(self.worker_state.urgent) and now >= self._urgent_allowed
        if not (look or flush or urgent):
            return
        # Set first, so that a failure is tried again at the usual pace and not in a tight loop.
        poll_seconds = self.sender.run.link.poll_seconds
        if look:
            self._next_look = now + poll_seconds
        if flush:
            self._next_flush, self._flushed_on_notice = now + self.flush_seconds, self.preempted
        if urgent:
            self._urgent_allowed = now + max(poll_seconds, 1.0)
        self.sender.resend()
        if look:
            self.sender.look()
            self.worker_state.require_usable()
        if flush or urgent:
            cut(self.sender, self.worker_state.unflushed if flush else self.worker_state.urgent)
            self._urgent_allowed = time.monotonic() + _GATHER_URGENT_SECONDS
        self.sender.condemn_refused()


def _forget_variables(error: BaseException | None) -> None:
    """An error in a future is part of a reference cycle, so its frames would keep a pack for each failed try."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _token_free(error: Exception) -> str:
    return str(error) if isinstance(error, LedgerError) else type(error).__name__
