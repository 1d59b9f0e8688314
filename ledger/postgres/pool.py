"""One process's connections to a database, which reads and writes share.

A server allows few connections, and a job has many processes. So a process keeps one, opens another only when that is
busy for long, and lets the spare ones go again. The pools of SQLAlchemy and psycopg open one for each caller at once.
"""

from __future__ import annotations

import copy
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, cast

import psycopg
import sqlalchemy
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import TupleRow

from prefix_ledger.core.errors import DatabaseUnreachable
from prefix_ledger.postgres.connections import Connection, create_engine, translated_errors

Use = Literal["read", "write"]

# Apart, so that writers which wait for locked runs cannot keep out the readers.
_MOST: dict[Use, int] = {"read": 4, "write": 12}
_SHARE_SECONDS = 0.05  # spent waiting for a busy connection, before another is opened
_FULL_SECONDS = 1.0  # the same, after the server has said that it has no room
_SPARE_SECONDS = 2.0


class _Cursor(psycopg.Cursor[TupleRow]):
    """A lone statement's results come in binary, which no display setting affects. A transaction sets those itself."""

    def __init__(self, connection: Connection, **options: Any) -> None:
        super().__init__(connection, **options)
        if connection.pgconn.transaction_status == TransactionStatus.IDLE:
            self.format = Format.BINARY


class Session:
    """One connection in autocommit mode, as SQLAlchemy and as the driver see it."""

    def __init__(self, engine: sqlalchemy.Engine) -> None:
        self.alchemy = engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        self.driver = cast(Connection, self.alchemy.connection.driver_connection)
        self.driver.cursor_factory = _Cursor
        self.alchemy.detach()  # or SQLAlchemy would close it when a forked child drops its copy
        self.used = time.monotonic()
        self.kept: dict[str, Any] = {}  # what its users have found out about it, or prepared in it

    def close(self) -> None:
        self.driver.close()


class Pool:
    def __init__(self, url: str, **options: Any) -> None:
        self._url, self._engine = url, create_engine(url, **options)
        self._lock = threading.RLock()
        self._queues = {use: threading.Condition(self._lock) for use in _MOST}
        self._idle: list[Session] = []  # the last used is last
        self._busy: Counter[Use] = Counter()
        self._growing = False
        self._may_grow_at = 0.0
        self._generation = 0  # a session that was lent out in an earlier one is not taken back
        self._outage: DatabaseUnreachable | None = None

    def close(self) -> None:
        """A connection that is in use is closed when its user is done. A later use opens a new one."""
        with self._lock:
            self._generation += 1
            while self._idle:
                self._idle.pop().close()

    @contextmanager
    def session(self, use: Use) -> Iterator[Session]:
        """It is closed, which rolls back, unless it comes back outside a transaction and without an error."""
        generation, session = self._take(use)
        try:
            with translated_errors(self._url):
                yield session
        except BaseException as error:
            session.close()
            self._learn_from(error)
            raise
        finally:
            self._give_back(use, session, generation)

    def _take(self, use: Use) -> tuple[int, Session]:
        while True:
            generation, session = self._await_turn(use)
            if session is not None:
                return generation, session
            try:
                with translated_errors(self._url):
                    return generation, (session := Session(self._engine))
            except DatabaseUnreachable as error:
                is_full = error.details["sqlstate"] == psycopg.errors.TooManyConnections.sqlstate
                with self._lock:
                    if not (is_full and (self._idle or self._busy.total() > 1)):
                        self._learn_from(error)
                        raise
                    self._may_grow_at = time.monotonic() + _FULL_SECONDS
            finally:
                with self._lock:
                    self._growing = False
                    self._busy[use] -= session is None
                    self._call_next()

    def _await_turn(self, use: Use) -> tuple[int, Session | None]:
        """Gives no session to the one caller that may open one."""
        shares_until = time.monotonic() + _SHARE_SECONDS
        with self._lock:
            earlier_outage = self._outage
            while True:
                if self._outage is not None and self._outage is not earlier_outage:
                    raise copy.copy(self._outage)  # or each in the queue would sit out a timeout of its own
                left = max(shares_until, self._may_grow_at) - time.monotonic() if self._busy.total() else 0
                has_room = self._busy[use] < _MOST[use]
                if has_room and (self._idle or (left <= 0 and not self._growing)):
                    self._busy[use] += 1
                    self._growing |= not self._idle
                    return self._generation, self._idle.pop() if self._idle else None
                self._queues[use].wait(left if left > 0 else None)

    def _learn_from(self, error: BaseException) -> None:
        """What ended one session, or left it on a standby, has most likely done the same to the others."""
        if isinstance(error, DatabaseUnreachable) and error.details["sqlstate"] != "55P03":  # not a locked run
            with self._lock:
                self.close()
                if "waited_seconds" in error.details:
                    self._outage = copy.copy(error)
                    for queue in self._queues.values():
                        queue.notify_all()

    def _call_next(self) -> None:
        """Waking all, each time that a session is free, would cost more than the queries of hundreds of shards."""
        for queue in self._queues.values():
            queue.notify()

    def _give_back(self, use: Use, session: Session, generation: int) -> None:
        session.used = time.monotonic()
        with self._lock:
            self._busy[use] -= 1
            if generation == self._generation and session.driver.pgconn.transaction_status == TransactionStatus.IDLE:
                self._idle.append(session)
            else:
                session.close()
            while len(self._idle) > 1 and self._idle[0].used < session.used - _SPARE_SECONDS:
                self._idle.pop(0).close()
            self._call_next()
