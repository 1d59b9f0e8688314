"""A write transaction that holds the locks of some runs, and that a frozen process cannot keep."""

from __future__ import annotations

import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.rows import TupleRow

from prefix_ledger.postgres import schema
from prefix_ledger.postgres.connections import Connection

Statement = tuple[str, Mapping[str, Any] | None]

COMMIT: Statement = ("COMMIT", None)

_LOCK_CLASS = 1886153831  # `end_stalled_writers` in the migrations knows it too
_PING_SECONDS = 0.5
# A stronger synchronous_commit than `on` is left as it is. Every statement is a look-up by index, and statistics that
# lag behind a young table must not turn one into a scan: see `lookups`.
_BEGIN = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT set_config('lock_timeout', '800ms', true), set_config('statement_timeout', '0', true),
    set_config('jit', 'off', true), set_config('enable_seqscan', 'off', true), set_config('enable_sort', 'off', true),
    CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
        THEN set_config('synchronous_commit', 'on', true) END;
"""
_END_STALLED = """
SELECT ledger_state.end_stalled_writers(%(locks)s::integer[])
    OR ledger_state.end_stalled_writers_of_any_role(%(locks)s::integer[])
"""


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._talking = threading.Lock()

    def lock(self, runs: Iterable[str], patience: float) -> None:
        """Begins, and takes the runs' locks in an order that all writers share. Frees them from a stalled holder."""
        locks = sorted({zlib.crc32(run.encode()) >> 1 for run in runs})
        taking = "".join(f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, {lock});" for lock in locks)
        deadline = time.monotonic() + patience
        while True:
            try:
                cursor = self.connection.execute(_BEGIN + taking + schema.SELECT_VERSION)
                break
            except psycopg.errors.LockNotAvailable:
                self.connection.execute("ROLLBACK")
                if time.monotonic() > deadline:
                    raise
                self.connection.execute(_END_STALLED, {"locks": locks})
        while cursor.nextset():
            pass
        schema.require_current(next((version for (version,) in cursor), None))

    def run(self, statements: Sequence[Statement]) -> list[list[TupleRow]]:
        """Sends the statements in one round trip, and returns the rows of each."""
        if not statements:
            return []
        with self._talking:
            if len(statements) == 1:
                cursors = [self.connection.execute(*statements[0])]
            else:
                with self.connection.pipeline():
                    cursors = [self.connection.execute(*statement) for statement in statements]
        if statements[-1] == COMMIT and cursors[-1].statusmessage != "COMMIT":
            # PostgreSQL takes the COMMIT of a failed transaction for a ROLLBACK, and reports no error.
            raise psycopg.errors.InFailedSqlTransaction("an earlier statement failed, so nothing was committed")
        return [cursor.fetchall() if cursor.rownumber is not None else [] for cursor in cursors]

    @contextmanager
    def pinging(self) -> Iterator[None]:
        """Shows the server, during long work in Python, that this process is not frozen."""
        done = threading.Event()

        def ping() -> None:
            with suppress(psycopg.Error):  # the next real statement meets the same error
                while not done.wait(_PING_SECONDS):
                    with self._talking:
                        self.connection.execute("SELECT")

        thread = threading.Thread(target=ping, name="prefix-ledger-ping", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
