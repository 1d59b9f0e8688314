"""What the rest of the job asks of a shard: to stop, or to contribute to a checkpoint."""

from __future__ import annotations

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.worker.state import RolloutState
from prefix_ledger.core import errors
from prefix_ledger.core.rules import checks
from prefix_ledger.postgres.queries.contacts import SECONDS_BETWEEN_CONTACTS
from prefix_ledger.stores.pack import Writer

_log = logging.getLogger("prefix_ledger")
_SECONDS_BETWEEN_COUNTS = 60.0


class Due(NamedTuple):
    """The open checkpoint that awaits this shard's fragment."""

    checkpoint: int
    weight_version: int
    last: bool


class Poller:
    """It has a thread of its own, and so waits for neither the shard's commands nor its uploads."""

    def __init__(self, run: RunLink, identity: Writer, counts_shards: bool, on_stop: Callable[[], None]) -> None:
        self.stopped: errors.LedgerError | None = None  # the shard is fenced or closed
        self.shards = 1  # how many the run has, if it `counts_shards`
        self._run, self._identity, self._counts_shards, self._on_stop = run, identity, counts_shards, on_stop
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._poll_numbers = itertools.count(1)
        self._publishing = threading.Lock()  # never taken on the main thread
        self._newest: tuple[int, Due | None] = (0, None)
        self._answered = 0
        self._next_count = time.monotonic()
        self._next_contact = time.monotonic() + SECONDS_BETWEEN_CONTACTS

    @property
    def due(self) -> Due | None:
        due = self._newest[1]
        return due if due and due.checkpoint != self._answered else None

    def note_answered(self, checkpoint: int) -> None:
        """A poll that was already under way may still say that the checkpoint waits."""
        self._answered = max(self._answered, checkpoint)

    def require_usable(self, rollout: RolloutState | None = None) -> None:
        if error := self.stopped or (rollout.over if rollout else None):
            raise type(error)(error.message, error.details)  # a fresh one, or its traceback would grow for ever

    def stop(self, why: errors.LedgerError) -> None:
        self.stopped = self.stopped or why
        self._alarm.put(None)
        self._on_stop()

    def poll(self) -> None:
        """Finds out now whether a checkpoint awaits this shard. Raises if the shard is fenced."""
        number, (launch, shard, incarnation) = next(self._poll_numbers), self._identity
        now = self._run.queries.shard_status(shard)
        self._run.require_remembered(now.launch)
        if now.finished:
            self.stop(errors.StaleLaunch("the run is finished"))
        elif now.launch != launch:
            self.stop(checks.mismatch(errors.StaleLaunch, "not the current launch", now.launch, launch))
        elif (now.incarnation or 0) > incarnation:
            what = f"not the latest incarnation of {shard!r}"
            self.stop(checks.mismatch(errors.StaleIncarnation, what, now.incarnation, incarnation))
        due = (
            None if self.stopped or now.checkpoint is None else Due(now.checkpoint, now.weight_version, bool(now.last))
        )
        with self._publishing:
            if number > self._newest[0]:
                self._newest = number, due
        self.require_usable()

    def serve(self, poll_seconds: float) -> None:
        failing = False
        while self.stopped is None:
            try:
                self.poll()
                self._keep_in_touch()
                failing = False
            except Exception as error:
                if self.stopped is None and not failing:
                    _log.warning("shard %s cannot poll the ledger: %s", self._identity.shard, token_free(error))
                failing = True
            with suppress(queue.Empty):
                self._alarm.get(timeout=poll_seconds)

    def _keep_in_touch(self) -> None:
        now = time.monotonic()
        if self._counts_shards and now >= self._next_count:
            self.shards, self._next_count = self._run.queries.count_shards(), now + _SECONDS_BETWEEN_COUNTS
        if now >= self._next_contact:
            self._next_contact = now + SECONDS_BETWEEN_CONTACTS
            self._run.queries.note_contact(self._identity.shard)


def token_free(error: Exception) -> str:
    return str(error) if isinstance(error, errors.LedgerError) else type(error).__name__
