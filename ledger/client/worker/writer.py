"""The thread that owns a shard's state. It runs jobs in turn, and sets one aside while it waits for the store."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.sync_async import Steps, outlasting_the_store, wait
from prefix_ledger.client.worker.interval import FlushInterval, FlushSeconds
from prefix_ledger.client.worker.operations import flush, upkeep
from prefix_ledger.client.worker.poller import Poller, token_free
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.state import CallState, RolloutState
from prefix_ledger.client.worker.uploads import forget_variables
from prefix_ledger.core.errors import DatabaseUnreachable, Fenced, LedgerError, UsageError
from prefix_ledger.core.resume import Policy
from prefix_ledger.runtime.threads import Future
from prefix_ledger.stores.pack import Writer

T = TypeVar("T")
Work = Callable[[Sender, list[T]], Task[None] | None]

_log = logging.getLogger("prefix_ledger")
_UPLOADS_OF_A_KIND = 3  # whoever comes while that many are under way shares the next one's pack
_GATHER_URGENT_SECONDS = 0.05  # calls that fill up or change weights together share a pack
_SECONDS_AFTER_A_FAILURE = 1.0
_UPKEEP_SECONDS = 1.0

_writers: weakref.WeakSet[ShardWriter] = weakref.WeakSet()


class _Kind(NamedTuple):
    """Jobs of one kind that wait together are done together."""

    work: Work[Any]
    gated: bool


class _Job(NamedTuple):
    kind: _Kind
    items: list[Any]
    future: Future[None]


@dataclass(slots=True, eq=False)
class _Batch:
    kind: _Kind
    jobs: list[_Job]
    task: Task[None] | None = None
    awaited: Future[Any] | None = None


@dataclass(slots=True, eq=False)
class Gate:
    """Until it is open, no call begins and no rollout completes. `thread` is the one that it blocks, if any."""

    thread: int | None
    is_open: bool = False


class Fallible(Protocol):
    @property
    def error(self) -> LedgerError | None: ...


def raise_first(items: Iterable[Fallible]) -> None:
    for item in items:
        if item.error is not None:
            raise item.error


def _poll(sender: Sender, _: list[None]) -> None:
    sender.send_begins()
    sender.poller.poll()


class ShardWriter:
    """Its public methods are for any thread, and for a signal handler."""

    def __init__(self, run: RunLink, identity: Writer, flush_seconds: FlushSeconds, flush_tokens: int) -> None:
        self.run, self.identity, self.flush_tokens = run, identity, flush_tokens
        self.retry, self.poll_seconds = run.link.retry, run.link.poll_seconds
        self.interval = FlushInterval(flush_seconds, identity.shard)
        self.preempted = False
        self.went_forward = False
        self.is_of_a_job = False  # which must not fail where it would have run without the ledger
        self.newest_version: int | None = None  # of the weights, as far as the calls have said
        self.has_unversioned_calls = False
        self.ahead: dict[CallState, Policy] = {}  # the calls that hide tokens of later weights, and how each was asked
        self.unreadable_results: dict[str, set[str]] = {}  # by rollout, until they are stored again
        self.watched = False  # someone contributes to checkpoints unasked
        self.drains = False  # the generating loop will call `drain`
        self._inbox: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        inbox = self._inbox
        self.poller = Poller(run, identity, self.interval.is_auto, on_stop=lambda: inbox.put(None))
        self._gates: dict[Gate, None] = {}
        self._urgent: dict[CallState, None] = {}  # due for a cut before the next timed flush
        # From here on, the thread's own.
        self._sender = Sender(run, identity, self.poller)
        self._upkeep = upkeep.Upkeep()
        self._waiting: list[_Job] = []
        self._set_aside: list[_Batch] = []
        self._flushing = self._tidying = self._flushed_on_notice = self._last_flush_failed = False
        self._last_flush = self._urgent_allowed = self._next_upkeep = time.monotonic()
        _writers.add(self)
        self._thread = threading.Thread(target=self._serve, name="prefix-ledger-shard", daemon=True)
        self._thread.start()
        threading.Thread(
            target=self.poller.serve, args=(self.poll_seconds,), name="prefix-ledger-poll", daemon=True
        ).start()

    @property
    def contributes_unasked(self) -> bool:
        """The last fragment must come after the last token, and only the generating loop knows when that is."""
        due = self.poller.due
        return self.watched and not (self.drains and due is not None and due.last)

    def has_unflushed_tokens(self, rollouts: Iterable[str] | None = None) -> bool:
        state = self._sender.state
        if rollouts is None:
            return bool(state.unflushed())
        known = filter(None, map(state.rollouts.get, rollouts))
        return any(call.tokens > call.durable for rollout in known for call in rollout.calls.copy().values())

    def note_version(self, version: int) -> None:
        self.newest_version = max(version, self.newest_version or 0)

    def require_usable(self, rollout: RolloutState | None = None) -> None:
        self.poller.require_usable(rollout)

    def warn_once(self, kind: str, message: str) -> None:
        self._sender.warn_once(kind, message)

    def submit(self, work: Work[T], items: list[T], *, gated: bool = False) -> Future[None]:
        """Has the thread do `work`, on these items together with those of whoever else asks for it meanwhile."""
        self.require_usable()
        if gated and any(gate.thread == threading.get_ident() for gate in self._closed_gates()):
            raise UsageError(
                "this thread is contributing to a checkpoint, and until that is done no call can begin and no rollout "
                "complete. A state callback or a signal handler would wait for ever"
            )
        job = _Job(_Kind(work, gated), items, Future())
        self._inbox.put(job)
        if self.poller.stopped and not job.future.done():  # the thread may have read its inbox for the last time
            self.require_usable()
        return job.future

    def do(self, work: Work[T], items: list[T], *, gated: bool = False) -> Steps[None]:
        yield from wait(self.submit(work, items, gated=gated))

    def do_with_the_store(self, work: Work[T], items: list[T], *, gated: bool = False) -> Steps[None]:
        """Does it again while the store is away."""
        yield from outlasting_the_store(self.retry, lambda: self.do(work, items, gated=gated))

    def poll(self) -> Steps[None]:
        """On the shard's thread, and so after the work that is already on its way."""
        yield from self.do(_poll, [])

    def submit_flush(self) -> Future[None]:
        return self.submit(flush.cut, [flush.Request(self.interval, must_succeed=True)])

    def flush_soon(self, call: CallState) -> None:
        first = not self._urgent
        self._urgent[call] = None
        if first:
            self._inbox.put(None)

    def start_draining(self) -> None:
        self.preempted = self.drains = True
        self._inbox.put(None)

    def close_gate(self, gate: Gate) -> None:
        self._gates[gate] = None

    def open_gate(self, gate: Gate) -> None:
        gate.is_open = True
        self._inbox.put(None)
        self._gates.pop(gate, None)

    def stop(self) -> None:
        self.poller.stop(UsageError("this shard is closed"))

    def stop_after_a_flush(self) -> None:
        with suppress(LedgerError):
            self.submit_flush().add_done_callback(lambda _: self.stop())

    def _closed_gates(self) -> list[Gate]:
        return [gate for gate in self._gates.copy() if not gate.is_open]

    def _serve(self) -> None:
        while (stopped := self.poller.stopped) is None:
            self._receive(max(self._next_duty() - time.monotonic(), 0))
            self._queue_duties()
            self._continue_batches()
            self._start_batches()
        if isinstance(stopped, Fenced):
            _log.info("shard %s has stopped: %s", self.identity.shard, stopped.message)
        self._receive(0)
        for job in [*self._waiting, *(job for batch in self._set_aside for job in batch.jobs)]:
            job.future.set_exception(type(stopped)(stopped.message, stopped.details))
        self._waiting, self._set_aside = [], []

    def _receive(self, timeout: float) -> None:
        with suppress(queue.Empty):
            while True:
                if job := self._inbox.get(timeout=timeout):
                    self._waiting.append(job)
                timeout = 0

    def _may_run(self, kind: _Kind) -> bool:
        return not (kind.gated and self._closed_gates())

    def _continue_batches(self) -> None:
        for batch in self._set_aside.copy():
            if batch.awaited and batch.awaited.done() and self._may_run(batch.kind):
                self._set_aside.remove(batch)
                self._run(batch)

    def _start_batches(self) -> None:
        under_way = Counter(batch.kind for batch in self._set_aside)
        for kind in dict.fromkeys(job.kind for job in self._waiting):
            most = 1 if kind.work is flush.cut else _UPLOADS_OF_A_KIND  # each chunk starts where the last one ended
            jobs = [job for job in self._waiting if job.kind == kind]
            if jobs and under_way[kind] < most and self._may_run(kind):
                self._waiting = [job for job in self._waiting if job.kind != kind]
                self._run(_Batch(kind, jobs))

    def _run(self, batch: _Batch) -> None:
        """Runs one operation until it finishes or has to wait for the store."""
        failure: Exception | None = None
        try:
            batch.awaited = self._advance(batch)
        except Exception as error:
            forget_variables(error)
            batch.awaited, failure = None, error
        if batch.awaited is not None:
            self._set_aside.append(batch)
            batch.awaited.add_done_callback(self._inbox.put)
            return
        if isinstance(failure, DatabaseUnreachable):
            # It has been away for a whole retry period. Those who queued meanwhile need not sit through another.
            self._receive(0)
            batch.jobs, self._waiting = batch.jobs + self._waiting, []
        else:
            with suppress(Exception):  # upkeep sends it again, and logs a failure
                self._sender.condemn_unused()
        for job in batch.jobs:
            job.future.set_result(None) if failure is None else job.future.set_exception(failure)

    def _advance(self, batch: _Batch) -> Future[Any] | None:
        try:
            self._sender.resend()
        except Exception as error:
            if batch.task is not None:
                batch.task.throw(error)
            raise
        batch.task = batch.task or batch.kind.work(self._sender, [item for job in batch.jobs for item in job.items])
        return None if batch.task is None else next(batch.task, None)

    def _next_flush(self) -> float:
        if self.preempted and not self._flushed_on_notice:
            return 0.0
        return self._last_flush + self.interval.seconds(self.poller.shards)

    def _next_duty(self) -> float:
        if self._flushing:
            return self._next_upkeep
        due = min(self._next_upkeep, self._next_flush())
        return min(due, self._urgent_allowed) if self._urgent else due

    def _queue_duties(self) -> None:
        now = time.monotonic()
        if not self._flushing and now >= self._next_flush():
            self._last_flush, self._flushed_on_notice = now, self.preempted
            self._queue_flush(None)
        elif not self._flushing and self._urgent and now >= self._urgent_allowed:
            self._queue_flush(list(self._urgent))
        if now >= self._next_upkeep:
            self._next_upkeep = now + _UPKEEP_SECONDS
            if not self._tidying and self._upkeep.is_due(self._sender):
                self._tidying = True
                self._queue_duty(upkeep.tidy, self._upkeep, self._note_tidied)

    def _queue_flush(self, calls: list[CallState] | None) -> None:
        self._flushing = True
        for call in list(self._urgent) if calls is None else calls:
            del self._urgent[call]
        self._queue_duty(flush.cut, flush.Request(self.interval, calls), self._note_flushed)

    def _queue_duty(self, work: Work[T], item: T, then: Callable[[Exception | None], None]) -> None:
        future: Future[None] = Future()

        def done(_: None) -> None:
            try:
                future.result()
            except Exception as error:
                then(error)
            else:
                then(None)

        future.add_done_callback(done)
        self._waiting.append(_Job(_Kind(work, False), [item], future))

    def _note_flushed(self, error: Exception | None) -> None:
        self._flushing = False
        self._urgent_allowed = time.monotonic() + (_SECONDS_AFTER_A_FAILURE if error else _GATHER_URGENT_SECONDS)
        if error and self.poller.stopped is None and not self._last_flush_failed:  # an outage may last for days
            _log.warning("a background flush failed, and its tokens are kept: %s", token_free(error))
        self._last_flush_failed = error is not None

    def _note_tidied(self, error: Exception | None) -> None:
        self._tidying = False
        if error and self.poller.stopped is None:
            _log.debug("the shard's upkeep failed, and will be tried again: %s", token_free(error))


def _stop_in_the_child() -> None:
    """The child has none of the threads, so what it appended would never be flushed."""
    for writer in _writers:
        writer.poller.stopped = UsageError(
            "a shard belongs to the process that joined. After a fork, join in the child"
        )


os.register_at_fork(after_in_child=_stop_in_the_child)
