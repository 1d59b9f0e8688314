"""Concurrent callers share transactions: whatever arrives during one goes into the next."""

from __future__ import annotations

import copy
import itertools
import queue
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from prefix_ledger.client.sync_async import uncancellable
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.errors import LedgerError, UsageError
from prefix_ledger.core.fields import MAX_BATCH
from prefix_ledger.postgres.write.journal import Journal

_Group = tuple[Sequence[object], Future[list[Answer]]]


class Batcher:
    """Belongs to one process. A group that fits a batch is never split over two."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._groups: queue.SimpleQueue[_Group | None] = queue.SimpleQueue()
        self._closing = threading.Lock()
        self._closed = False
        # Ids that rise keep to a few pages of their index, and one look-up shows that a batch's are all new.
        self._id_prefix = secrets.token_urlsafe(9)
        self._id_numbers = itertools.count()
        self._thread = threading.Thread(target=self._serve, name="prefix-ledger-batcher", daemon=True)
        self._thread.start()

    def new_id(self) -> str:
        return f"{self._id_prefix}.{next(self._id_numbers):08x}"

    def submit(self, commands: Sequence[object]) -> Future[list[Answer]]:
        future: Future[list[Answer]] = uncancellable()
        with self._closing:
            if self._closed:
                raise UsageError("this ledger is closed")
            self._groups.put((commands, future))
        return future

    def close(self) -> None:
        with self._closing:
            self._closed = True
            self._groups.put(None)
        self._thread.join()

    def _serve(self) -> None:
        waiting = [self._groups.get()]
        while waiting[0] is not None:
            while not self._groups.empty():
                waiting.append(self._groups.get())
            batch: list[_Group] = []
            size = 0
            for group in waiting:
                if group is None or (batch and size + len(group[0]) > MAX_BATCH):
                    break
                batch.append(group)
                size += len(group[0])
            self._send(batch)
            waiting = waiting[len(batch) :] or [self._groups.get()]
        self._journal.close()

    def _send(self, batch: list[_Group]) -> None:
        try:
            answers = iter(self._journal.apply([command for commands, _ in batch for command in commands]))
        except Exception as error:
            for _, future in batch:
                # One each: a shared traceback would let one caller keep, or clear, the frames of another.
                future.set_exception(copy.copy(error) if isinstance(error, LedgerError) else error)
        else:
            for commands, future in batch:
                future.set_result(list(itertools.islice(answers, len(commands))))
