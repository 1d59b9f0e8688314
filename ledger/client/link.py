"""What the handles of one process share: the database, the batcher and the runs' folders."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable, Sequence, Set
from contextlib import ExitStack, suppress
from functools import cache, cached_property, partial
from typing import Any
from weakref import finalize

from prefix_ledger.client.batcher import Batcher
from prefix_ledger.client.restore.launch_notes import Notes, Outdated
from prefix_ledger.client.sync_async import Steps, offload, outlasting_the_store, wait
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.errors import HistoryRewound, PayloadError, StaleLaunch, UsageError, refusal_from
from prefix_ledger.core.rules import checks
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.client import JobQueries
from prefix_ledger.postgres.queries.redo import RedoQueries
from prefix_ledger.postgres.queries.runs import (
    ExactName,
    RunRecord,
    event_stamps,
    find_run,
    note_store_marked,
    was_removed,
)
from prefix_ledger.postgres.urls import public_url
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.runtime.retry import Retry
from prefix_ledger.runtime.threads import keep_threads, run_soon
from prefix_ledger.stores.high_water import HighWater, Mark
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import RunFolder


class _OfThisProcess:
    def __init__(self, database: Database, *, must_be_closed: bool = False) -> None:
        self.must_be_closed = must_be_closed
        self.batcher = Batcher(Journal(database))
        self.folders: dict[str, RunFolder] = {}
        self.opening: dict[str, threading.Lock] = {}  # by run, so that one's slow store holds up no other
        self.let_threads_go = keep_threads()


def _release(database: Database, by_pid: dict[int, _OfThisProcess]) -> None:
    with ExitStack() as stack:
        if own := by_pid.pop(os.getpid(), None):
            stack.callback(own.let_threads_go)
            for folder in list(own.folders.values()):
                stack.callback(folder.close)
        stack.callback(database.close)
        if own:
            own.batcher.finish()


def _dropped(database: Database, by_pid: dict[int, _OfThisProcess]) -> None:
    """A finalizer may run in any thread, under any lock, so it leaves the work to another."""
    own = by_pid.get(os.getpid())
    run_soon(partial(_release, database, by_pid))
    if own and own.must_be_closed:
        message = f"the Ledger of {public_url(database.url)} was deleted while still open. Use `with`, or `close()`"
        warnings.warn(message, ResourceWarning, stacklevel=1)


class Link:
    """A pickled link connects again where it is loaded, and a forked one where it is next used.

    It is released when the last handle that shares it is dropped.
    """

    def __init__(self, url: str | None, retry: Retry, poll_seconds: float) -> None:
        self.database = Database(url, retry, writes=True)
        self.retry, self.poll_seconds = retry, poll_seconds
        self._by_pid = {os.getpid(): _OfThisProcess(self.database, must_be_closed=True)}
        finalize(self, _dropped, self.database, self._by_pid).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_link, (self.database.url, self.retry, self.poll_seconds)

    def _own(self) -> _OfThisProcess:
        return self._by_pid.get(os.getpid()) or self._by_pid.setdefault(os.getpid(), _OfThisProcess(self.database))

    @property
    def batcher(self) -> Batcher:
        return self._own().batcher

    def close(self) -> None:
        """Lets go of connections and threads. A later use, by a handle that shares this link, opens new ones."""
        _release(self.database, self._by_pid)

    def record(self, run: str, uid: str) -> RunRecord:
        record = find_run(self.database, run)
        if record is None or record.uid != uid:
            raise was_removed(run)
        return record

    def folder(self, run: str, uid: str) -> RunFolder:
        own = self._own()
        if uid not in own.folders:
            with own.opening.setdefault(uid, threading.Lock()):
                if uid not in own.folders:
                    own.folders[uid] = self._claim_folder(self.record(run, uid))
        return own.folders[uid]

    def _claim_folder(self, run: RunRecord) -> RunFolder:
        if run.store is None:
            raise UsageError(f"run {run.name!r} was started without a store, and the client needs one")
        folder = RunFolder(open_store(run.store, run.name))
        try:
            folder.claim(run.uid, may_mark=not run.store_marked, must_hold_data=run.has_keys)
            HighWater(folder, partial(event_stamps, self.database, run.name)).check()
            note_store_marked(self.database, run)
        except BaseException:
            with suppress(Exception):
                folder.close()
            raise
        return folder

    def send(self, commands: Iterable[Command]) -> Steps[list[Answer]]:
        """Sends the commands as one group. The first refusal is raised, and its neighbours stand."""
        batcher = self.batcher
        group = [{"id": batcher.new_id(), **command} for command in commands]
        answers = (yield from wait(batcher.submit(group))) if group else []
        for answer in answers:
            if not answer["ok"]:
                raise refusal_from(answer)
        return answers


@cache
def _shared_link(url: str, retry: Retry, poll_seconds: float) -> Link:
    """A worker that is sent a handle with every task must not open a connection for each."""
    return Link(url, retry, poll_seconds)


class RunLink:
    """A link, as seen from one launch of one run."""

    warned_of_lost_weights = _has_seen_its_launch = False
    # These spare a launch's later commits some work on the store's high-water marks.
    marks_checked: Set[Mark] = frozenset()
    marks_left = 0  # how many there were when the store last refused to delete them
    _opening: tuple[Notes, Outdated] | None = None

    def __init__(self, link: Link, record: RunRecord, launch: int) -> None:
        self.link, self.launch = link, launch
        self.name, self.store, self._id, self._uid = record.name, record.store, record.id, record.uid

    @property
    def queries(self) -> JobQueries:
        return JobQueries(self.link.database, self._id)

    @property
    def redo_queries(self) -> RedoQueries:
        return RedoQueries(self.link.database, self._id)

    def _as_opened(self) -> tuple[Notes, Outdated]:
        if self._opening is None:
            launches = self.queries.launches(metas_from=self.launch)
            notes = Notes.of(next((row.meta for row in launches if row.launch == self.launch), None))
            self._opening = notes, Outdated(notes, launches)
        return self._opening

    def notes(self) -> Notes:
        return self._as_opened()[0]

    def learns(self) -> bool:
        """False where the launch has said that what it retires changes no weights."""
        notes = self.notes()
        return bool(notes.fingerprint or notes.weights)

    def outdated(self) -> Outdated:
        return self._as_opened()[1]

    @cached_property
    def exact_name(self) -> ExactName:
        """For commands, which must not reach another run that has taken the name."""
        return ExactName.of(self.name, self._uid)

    def record(self) -> RunRecord:
        return self.link.record(self.name, self._uid)

    def folder(self) -> RunFolder:
        return self.link.folder(self.name, self._uid)

    def require_current(self) -> None:
        """Called after a read, it shows that what was read was this launch's."""
        self.require_remembered(current := self.queries.launch())
        if current != self.launch:
            raise checks.mismatch(StaleLaunch, "not the current launch", current, self.launch)

    def require_remembered(self, current: int) -> None:
        """Only a later launch fences this one. A database that shows an earlier one has been put back from a backup."""
        self._has_seen_its_launch |= current == self.launch  # until then, its number may be the caller's mistake
        if current < self.launch and self._has_seen_its_launch:
            message = f"run {self.name!r} had reached launch {self.launch}, and is now at launch {current}"
            raise HistoryRewound(message, {"expected": self.launch, "actual": current})

    def command(self, op: str, **fields: Any) -> Command:
        return {"op": op, "run": self.exact_name, "launch": self.launch, **fields}

    def send(self, op: str, **fields: Any) -> Steps[Answer]:
        return (yield from self.link.send([self.command(op, **fields)]))[0]

    def read(self, keys: Sequence[str]) -> Steps[dict[str, bytes | PayloadError]]:
        if not keys:
            return {}
        return (yield from outlasting_the_store(self.link.retry, lambda: offload(lambda: self.folder().read(keys))))
