"""The two ways to change a run: with its lock held from the first read on, or as a draft that is checked at the end."""

from __future__ import annotations

import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psycopg
from psycopg.rows import TupleRow

from prefix_ledger.core.errors import DatabaseUnreachable
from prefix_ledger.postgres.write.messages import Messenger, Sql, Statement
from prefix_ledger.runtime.retry import report_failure

# Whatever the server's default is, each statement after the lock must see what the last holder committed.
BEGIN, COMMIT = b"BEGIN ISOLATION LEVEL READ COMMITTED", Sql(b"COMMIT")

_PING_SECONDS = 0.5


class Change(ABC):
    """What deciding a run's commands needs of either way."""

    def __init__(self, messenger: Messenger, run: str, patience: float) -> None:
        self.messenger, self._patience = messenger, patience
        self._lock = zlib.crc32(run.encode()) >> 1
        self._unsent: list[Sql] = []
        self.lock_seconds = 0.0  # for which the lock was held, where a draft has measured that

    def send(self, statement: Statement) -> None:
        """Adds a write, which goes out later."""
        self._unsent.append(self.messenger.render(statement))

    @abstractmethod
    def run(self, statements: Sequence[Statement]) -> list[list[TupleRow]]:
        """Gives the rows of each statement, in one round trip. They will still stand when the change commits."""

    def search(self, statement: Statement) -> list[TupleRow]:
        """Gives rows that may have changed by the commit, unless the caller rules that out with `expect_no_rows`."""
        return self.run([statement])[0]

    @abstractmethod
    def expect_no_rows(self, statement: Statement) -> None:
        """For a query that is known to give none now, and must give none at the commit."""

    def _until_locked(self, try_to_lock: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._patience
        while not try_to_lock():
            if time.monotonic() > deadline:
                raise psycopg.errors.LockNotAvailable("another writer holds the run's lock")
            report_failure(DatabaseUnreachable("another writer holds the run's lock"))


class Transaction(Change):
    """Holds the run's lock across round trips. If its process freezes, a writer that waits ends its session."""

    def lock(self) -> None:
        def try_to_lock() -> bool:
            [[(is_locked,)]] = self.messenger.exchange([Sql(b"SELECT ledger_state.take_lock(%d)" % self._lock)], BEGIN)
            if not is_locked:
                self.messenger.connection.rollback()
            return bool(is_locked)

        self._until_locked(try_to_lock)

    def run(self, statements: Sequence[Statement]) -> list[list[TupleRow]]:
        """These may be writes too."""
        earlier, self._unsent = self._unsent, []
        return self.messenger.exchange([*earlier, *map(self.messenger.render, statements)])[len(earlier) :]

    def expect_no_rows(self, statement: Statement) -> None:
        """The lock sees to that."""

    def commit(self) -> None:
        self.messenger.exchange([*self._unsent, COMMIT])

    @contextmanager
    def pinging(self) -> Iterator[None]:
        """Shows the server, during long work in Python, that this process is not frozen."""
        done = threading.Event()

        def ping() -> None:
            while not done.wait(_PING_SECONDS):
                with suppress(psycopg.Error):  # the next statement meets it too
                    self.messenger.connection.execute("SELECT")

        thread = threading.Thread(target=ping, name="prefix-ledger-ping", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
