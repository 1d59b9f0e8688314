"""Handing work to other threads, and waiting for it, without taking a lock.

A signal handler or a finalizer may run between any two bytecodes and call the client. Were the interrupted code holding
a lock that a background thread needs, both would wait for ever. `concurrent.futures` and `Thread.start` take such
locks. `SimpleQueue` and single operations on a list do not, so this module is made of those.
"""

from __future__ import annotations

import _thread
import contextvars
import math
import os
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from prefix_ledger.core.errors import Unreachable
from prefix_ledger.runtime.retry import on_each_failure

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 0.5
_KEPT_THREADS = 2
_WAKE_SECONDS = 1.0  # `_thread.interrupt_main`, which Ray and notebooks use, does not end a wait by itself

_Inbox = queue.SimpleQueue[Callable[[], None] | None]


class Future(Generic[T]):
    """The outcome of work on another thread. It cannot be cancelled, since the ledger may have done the work already.

    `abandoned` says that the caller has stopped waiting, so that a failure is not worth another try.
    """

    def __init__(self) -> None:
        self.abandoned = False
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._callbacks: list[Callable[[None], object]] = []

    def done(self) -> bool:
        return self._outcome is not None

    def set_result(self, result: T) -> None:
        self._settle(result, None)

    def set_exception(self, error: BaseException) -> None:
        self._settle(None, error)

    def _settle(self, result: T | None, error: BaseException | None) -> None:
        self._outcome = result, error
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback(None)

    def add_done_callback(self, callback: Callable[[None], object]) -> None:
        """It is given None, and in a race it is called twice."""
        self._callbacks.append(callback)
        if self.done():
            callback(None)

    def result(self, timeout: float | None = None) -> T:
        if self._outcome is None:
            deadline = math.inf if timeout is None else time.monotonic() + timeout
            settled: queue.SimpleQueue[None] = queue.SimpleQueue()
            self.add_done_callback(settled.put)
            while not self.done() and (left := deadline - time.monotonic()) > 0:
                with suppress(queue.Empty):
                    settled.get(timeout=min(left, _WAKE_SECONDS))
        if self._outcome is None:
            raise TimeoutError
        if self._outcome[1] is not None:
            raise self._outcome[1]
        result: T = self._outcome[0]
        return result


class _Pool:
    """Daemon threads, as many as there is work at once. They do not hold up the end of the process."""

    def __init__(self) -> None:
        self.keepers: set[object] = set()
        self.idle: list[_Inbox] = []

    def run(self, job: Callable[[], None]) -> None:
        try:
            inbox = self.idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            inbox.put(job)
            thread = threading.Thread(target=self._serve, args=(inbox,), name="prefix-ledger", daemon=True)
            _thread.start_new_thread(thread.start, ())  # `start` takes a lock that every new thread needs
        else:
            inbox.put(job)

    def _serve(self, inbox: _Inbox) -> None:
        while job := self._next_job(inbox):
            job()
            del job  # or an idle thread would keep a dropped ledger alive
            self.idle.append(inbox)

    def _next_job(self, inbox: _Inbox) -> Callable[[], None] | None:
        while True:
            with suppress(queue.Empty):
                return inbox.get(timeout=_IDLE_SECONDS if self.keepers else 0)
            if not self.keepers or len(self.idle) > _KEPT_THREADS:
                with suppress(ValueError):  # someone has just taken this thread, and is about to give it a job
                    self.idle.remove(inbox)
                    return None
                return inbox.get()


_pools: defaultdict[int, _Pool] = defaultdict(_Pool)  # by process, because a fork has none of its parent's threads


def run_soon(job: Callable[[], None]) -> None:
    _pools[os.getpid()].run(job)


def keep_threads() -> Callable[[], None]:
    """Keeps a few threads ready until the function that it gives is called. Python 3.12 starts none in `atexit`."""
    pool, keeper = _pools[os.getpid()], object()
    pool.keepers.add(keeper)

    def let_go() -> None:
        pool.keepers.discard(keeper)
        with suppress(IndexError):
            while not pool.keepers:
                pool.idle.pop().put(None)

    return let_go


def in_background(function: Callable[[], T]) -> Future[T]:
    """Once the future is abandoned, the function's retries end."""
    future: Future[T] = Future()

    def unless_abandoned(error: Unreachable) -> None:
        if future.abandoned:
            raise error

    def job() -> None:
        try:
            with on_each_failure(unless_abandoned):
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    run_soon(lambda: context.run(job))
    return future


def in_parallel(function: Callable[[T], R], items: Sequence[T], most: int) -> list[R]:
    """The results in order. A failure drops the items not yet begun, and is raised when the others have ended.

    Python would wait at exit for an executor's threads, so one that is stuck in a frozen store would outlast Ctrl-C.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[Exception] = []

    def work() -> None:
        while not failures:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except Exception as error:
                failures.append(error)

    try:
        for worker in [in_background(work) for _ in items[:most]]:
            worker.result()
    finally:
        waiting.clear()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]


def all_waiting(items: queue.SimpleQueue[T], timeout: float | None) -> list[T]:
    """Waits up to `timeout` seconds for the first. It is for the queue's only reader."""
    try:
        return [items.get(timeout=timeout), *(items.get() for _ in range(items.qsize()))]
    except queue.Empty:
        return []


def hears_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident
