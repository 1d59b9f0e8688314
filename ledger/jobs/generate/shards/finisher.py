"""Ending a shard's calls beside its engine's loop."""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from prefix_ledger import Call, Shard
from prefix_ledger.jobs.generate.shards.pool import Advanced, News
from prefix_ledger.runtime.threads import all_waiting


class Finisher:
    """Seals and completes on a thread of its own, so that the engine never waits for the store or the database.

    Calls that end during one round share the next. Leaving its `with` block waits for all of them.
    """

    def __init__(self, shard: Shard, tell: Callable[[News], None]) -> None:
        self._shard, self._tell = shard, tell
        self._ended: queue.SimpleQueue[tuple[Call, str | None]] = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "prefix-ledger-finisher")
        self._rounds: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._thread.shutdown(wait=not error, cancel_futures=bool(error))
        if not error:
            self.raise_failure()

    def add(self, endings: dict[Call, str | None]) -> None:
        """Each call has its finish reason, or None if it is sealed already."""
        for ending in endings.items():
            self._ended.put(ending)
        if endings:
            self._rounds.append(self._thread.submit(self._finish))

    def raise_failure(self) -> None:
        while self._rounds and self._rounds[0].done():
            self._rounds.popleft().result()

    def _finish(self) -> None:
        if endings := dict(all_waiting(self._ended, 0)):
            self._shard.seal({call: reason for call, reason in endings.items() if reason})
            self._shard.complete([call.rollout for call in endings])
            self._tell(Advanced(0, [call.rollout.name for call in endings]))
