"""Deciding when a job stops waiting for the database or the store, and when it may count on them again.

Each process decides for itself. The launch and its shards stay as they are throughout, so no process has to tell
another, and a job that crashes in an outage restarts as if it had crashed when the outage began.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.sync_async import GRACE_SECONDS, OutOfTime, Steps, blocking, offload, within
from prefix_ledger.client.worker.poller import token_free
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.runtime.retry import Retry

T = TypeVar("T")
D = TypeVar("D")
Work = Callable[[], Steps[None]]

# With the time until the next look, and the grace after a timeout, a job waits under a minute.
PATIENCE_SECONDS = 50.0
_SECONDS_BETWEEN_LOOKS = 2.0
_OUTAGES = (
    OutOfTime,
    errors.DatabaseUnreachable,
    errors.StoreUnreachable,
    errors.DatabaseRefused,  # a full disk, or a standby that has taken the primary's address
    errors.WrongStore,
    errors.HistoryRewound,
    errors.SchemaMismatch,
)

_log = logging.getLogger("prefix_ledger")


def retry_for(required: bool) -> Retry:
    return Retry() if required else Retry(timeout=PATIENCE_SECONDS)


class Protection:
    """That of a job which must not go on without the ledger. An outage is raised like any other error."""

    is_lost = was_ever_lost = _is_away = False
    _fence: errors.Fenced | None = None

    @property
    def is_up_to_date(self) -> bool:
        """Whether the ledger answers, and has been told all that happened while it did not."""
        return True

    def attempt(
        self, steps: Steps[T], instead: D, *, seconds: float | None = None, has_callbacks: bool = False
    ) -> Steps[T | D]:
        """Gives what the steps give, or in an outage `instead`. `seconds` replaces the usual limit on their waits."""
        try:
            result = yield from steps
        except (errors.DatabaseUnreachable, errors.StoreUnreachable):
            self._is_away = True
            raise
        self._is_away = False
        return result

    def succeeds(self, steps: Steps[object], *, has_callbacks: bool = False) -> Steps[bool]:
        return (yield from self.attempt(steps, self, has_callbacks=has_callbacks)) is not self

    def raise_if_fenced(self) -> None:
        """A launch that another has replaced must exit, even if it no longer asks the ledger for anything."""
        if fence := self._fence:
            raise type(fence)(fence.message, fence.details)

    def catch_up_with(self, work: Work) -> None:
        """Does the work on another thread once the database answers, in the order given. It may be tried repeatedly."""
        raise NotImplementedError

    def seconds_to_close(self) -> float:
        """A job that an outage has stopped does not sit through it a second time on its way out."""
        return GRACE_SECONDS if self._is_away else float("inf")

    def stop(self) -> None: ...


class OptionalProtection(Protection):
    """That of a job which carries on in an outage. Its thread notices a silent database early, and ends the outage."""

    def __init__(self, run: RunLink, writer: ShardWriter | None) -> None:
        self._run, self._writer, self._patience = run, writer, run.link.retry.timeout
        self._backlog: deque[Work] = deque()
        self._silent_since: float | None = None
        self._wake, self._is_stopped = threading.Event(), False
        threading.Thread(target=self._watch, name="prefix-ledger-protection", daemon=True).start()

    @property
    def is_up_to_date(self) -> bool:
        return not (self.is_lost or self._backlog)

    def _seconds_left(self) -> float:
        """Counted from when the database fell silent, so that processes which wait in turn do not add their waits."""
        since = self._silent_since
        return self._patience if since is None else since + self._patience - time.monotonic()

    def attempt(
        self, steps: Steps[T], instead: D, *, seconds: float | None = None, has_callbacks: bool = False
    ) -> Steps[T | D]:
        if not self.is_lost:
            seconds = seconds or max(self._seconds_left(), min(GRACE_SECONDS, self._patience))
            try:
                return (yield from within(seconds, steps, but_callbacks=has_callbacks, gives_up=lambda: self.is_lost))
            except _OUTAGES as error:
                self._lose(error)
        self.raise_if_fenced()
        return instead

    def _lose(self, error: Exception) -> None:
        if not self.is_lost:
            self.is_lost = self.was_ever_lost = True
            silence = f"the database or the store has not answered for {self._patience:g} s"
            why = silence if isinstance(error, OutOfTime) else str(error).rstrip(".")
            _log.warning("run %s carries on unprotected, so a crash would lose its new work: %s", self._run.name, why)

    def catch_up_with(self, work: Work) -> None:
        self._backlog.append(work)
        self._wake.set()

    def seconds_to_close(self) -> float:
        return GRACE_SECONDS if self.is_lost else max(self._seconds_left(), GRACE_SECONDS)

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def _watch(self) -> None:
        while True:
            self._wake.wait(_SECONDS_BETWEEN_LOOKS)
            self._wake.clear()
            if self._is_stopped:
                return
            try:
                blocking(self._look)()
            except errors.Fenced as fence:
                self._fence = fence
                return
            except errors.LedgerError as error:
                if not self._is_stopped and self._seconds_left() <= 0:
                    self._lose(error)
                time.sleep(_SECONDS_BETWEEN_LOOKS)  # or each piece of new backlog would set off another try

    def _look(self) -> Steps[None]:
        self._silent_since = self._silent_since or time.monotonic()
        yield from offload(self._run.require_current)
        self._silent_since = None
        if self._backlog and self._writer:
            yield from self._writer.poll()  # what the job gave up waiting for goes first, since it may yet arrive
        while self._backlog:
            try:
                yield from self._backlog[0]()
            except (*_OUTAGES, errors.Fenced):
                raise
            except Exception as error:
                _log.warning("run %s cannot record a part of its outage: %s", self._run.name, token_free(error))
            self._backlog.popleft()
        if self.is_lost:
            if self._writer:
                yield from self._writer.do(_write_and_discard, [])
            self.is_lost = False
            _log.warning("run %s has its database and its store again", self._run.name)


def _write_and_discard(sender: Sender, _: list[None]) -> Task[None]:
    """Only a real write shows that the store and the database take writes, and not just that they answer."""
    upload = yield from sender.upload("state", [b"?"])
    upload.raise_if_failed()
    sender.discard(*upload.keys)
    sender.condemn_unused()
