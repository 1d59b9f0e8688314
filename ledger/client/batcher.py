"""Concurrent callers share transactions: whatever arrives for a run during one goes into its next."""

from __future__ import annotations

import copy
import itertools
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from prefix_ledger.core.commands import Answer
from prefix_ledger.core.errors import LedgerError, Unreachable
from prefix_ledger.core.fields import MAX_BATCH
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.runtime.batching import Batching
from prefix_ledger.runtime.retry import on_each_failure
from prefix_ledger.runtime.threads import Future


class _Group(NamedTuple):
    commands: Sequence[object]
    future: Future[list[Answer]]
    submitted: float


class Batcher:
    """Belongs to one process. Each run has its own queue, so that a locked run holds up no other."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._queues: dict[str | None, Batching[_Group]] = {}
        # Ids that rise keep to a few pages of their index.
        self._id_prefix = secrets.token_urlsafe(9)
        self._id_numbers = itertools.count()

    def new_id(self) -> str:
        return f"{self._id_prefix}.{next(self._id_numbers):08x}"

    def new_id_name(self) -> str:
        """For the ids of one flush."""
        return f"{self._id_prefix}-{next(self._id_numbers):08x}"

    def submit(self, commands: Sequence[object]) -> Future[list[Answer]]:
        """A group that fits a batch is never split over two. Groups for one run are sent in the order given."""
        run = _only_run(commands)
        queue = self._queues.get(run) or self._queues.setdefault(run, Batching(_Rounds(self._journal).send))
        return _put(queue, commands)

    def finish(self) -> None:
        """Returns once every group so far has its answer."""
        for future in [_put(queue, []) for queue in list(self._queues.values())]:
            future.result()


def _only_run(commands: Sequence[object]) -> str | None:
    """Commands are not validated yet."""
    runs = [
        each.get("run") if isinstance(each, dict) else each.run if isinstance(each, Flush) else None
        for each in commands
    ]
    return runs[0] if runs and isinstance(runs[0], str) and runs.count(runs[0]) == len(runs) else None


def _put(queue: Batching[_Group], commands: Sequence[object]) -> Future[list[Answer]]:
    group = _Group(commands, Future(), time.monotonic())
    queue.put(group)
    return group.future


class _Rounds:
    """Sends the groups of one queue."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._last_failed = False

    def send(self, waiting: list[_Group]) -> list[_Group]:
        sizes = itertools.accumulate(len(group.commands) for group in waiting)
        count = max(sum(size <= MAX_BATCH for size in sizes), 1)
        self._send([group for group in waiting[:count] if group.commands])
        for group in waiting[:count]:
            if not group.commands:
                group.future.set_result([])
        return waiting[count:]

    def _send(self, batch: list[_Group]) -> None:
        def while_someone_waits(error: Unreachable) -> None:
            if self._last_failed:  # the time that a group spent behind that batch was part of the same outage
                _fail([each for each in batch if time.monotonic() > each.submitted + self._journal.patience], error)
            if all(group.future.abandoned or group.future.done() for group in batch):
                raise error

        if not batch:
            return
        try:
            with on_each_failure(while_someone_waits):
                answers = iter(self._journal.apply([command for group in batch for command in group.commands]))
        except Exception as error:
            self._last_failed = True
            _fail(batch, error)
            return
        self._last_failed = False
        for commands, future, _ in batch:
            own = list(itertools.islice(answers, len(commands)))
            if not future.done():
                future.set_result(own)


def _fail(groups: list[_Group], error: Exception) -> None:
    for group in groups:
        if not group.future.done():
            # One each: a shared traceback would let one caller keep, or clear, the frames of another.
            group.future.set_exception(copy.copy(error) if isinstance(error, LedgerError) else error)
