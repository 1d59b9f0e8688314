"""Concurrent callers share work: whatever arrives during one round goes into the next."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from prefix_ledger.runtime.threads import all_waiting, run_soon

T = TypeVar("T")


class Batching(Generic[T]):
    """Calls `handle` with all that has arrived, one round at a time, on a thread that it has only while there is work.

    `handle` must not raise. The items that it gives back lead the next round. If that is all of them, the round begins
    with the next arrival, or after `pause` seconds.
    """

    def __init__(self, handle: Callable[[list[T]], list[T] | None], pause: float = 0.05) -> None:
        self._handle, self._pause = handle, pause
        self._arrived: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._serving = threading.Lock()  # never taken by a caller
        self._on_its_way: list[bool] = []  # emptied by the thread that was last called, when it arrives

    def put(self, item: T) -> None:
        """Safe in a signal handler."""
        try:
            self._arrived.put(item)
            self._call_a_thread()
        except BaseException:  # an interrupt must not leave the item for some later round
            self._call_a_thread()
            raise

    def _call_a_thread(self) -> None:
        if not (self._on_its_way or self._serving.locked()):
            on_its_way = [True]
            run_soon(lambda: self._serve(on_its_way))
            self._on_its_way = on_its_way

    def _serve(self, on_its_way: list[bool]) -> None:
        on_its_way.clear()
        while not self._arrived.empty() and self._serving.acquire(blocking=False):
            try:
                self._rounds()
            finally:
                self._serving.release()

    def _rounds(self) -> None:
        items: list[T] = []
        while items := items + all_waiting(self._arrived, 0):
            count, items = len(items), self._handle(items) or []
            if len(items) == count:
                items += all_waiting(self._arrived, self._pause)
