"""A write transaction that holds the locks of some runs, and that a frozen process cannot keep."""

from __future__ import annotations

import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import ExecStatus
from psycopg.rows import TupleRow

from prefix_ledger.core.errors import DatabaseUnreachable
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.connections import DISPLAY_SETTINGS
from prefix_ledger.postgres.write.pipeline import Reply, Wire
from prefix_ledger.runtime.retry import report_failure

Statement = tuple[str, Mapping[str, Any] | None]

COMMIT: Statement = ("COMMIT", None)

_LOCK_CLASS = 1886153831  # `end_stalled_writers` in the migrations knows it too
_PING_SECONDS = 0.5
_BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED", None)
# Every statement is a look-up by index, and statistics that lag behind a young table must not turn one into a scan:
# see `lookups`. So one plan serves for any parameters.
_SETTINGS = {
    "lock_timeout": "800ms",
    "statement_timeout": "0",
    "jit": "off",
    "enable_seqscan": "off",
    "enable_sort": "off",
    "plan_cache_mode": "force_generic_plan",
    **DISPLAY_SETTINGS,
}
# For the transaction alone, since readers share the connection, and behind a pooler strangers do.
_SET_UP = "SELECT " + ", ".join(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items())
_SET_UP += ", set_config('default_toast_compression', %(compression)s, true)"
# A stronger synchronous_commit than `on` is left as it is. The server's may change at any time.
_LOCK = f"""
SELECT pg_advisory_xact_lock({_LOCK_CLASS}, %(lock)s::integer),
    CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
        THEN set_config('synchronous_commit', 'on', true) END
"""
_END_STALLED = """
SELECT ledger_state.end_stalled_writers(%(locks)s::integer[])
    OR ledger_state.end_stalled_writers_of_any_role(%(locks)s::integer[])
"""


class Transaction:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def lock(
        self, runs: Iterable[str], patience: float, then: Callable[[], Sequence[Statement]] = list
    ) -> list[list[TupleRow]]:
        """Begins, and takes the runs' locks in an order that all writers share. Frees them from a stalled holder.

        Gives the rows of the statements that `then` builds meanwhile, which share its round trip.
        """
        locks = sorted({zlib.crc32(run.encode()) >> 1 for run in runs})
        locking = [(_LOCK, {"lock": lock}) for lock in locks]
        opening = [_BEGIN, (_SET_UP, {"compression": self._wire.compression}), *locking, (schema.SELECT_VERSION, {})]
        deadline = time.monotonic() + patience
        while True:
            try:
                version = self.start(opening)[-1]
                replies = [self.send(statement) for statement in then()]
                self._wait_and_check_schema(version)
                return [self._wire.rows(reply) for reply in replies]
            except psycopg.errors.LockNotAvailable:
                self.run([("ROLLBACK", None)])
                if time.monotonic() > deadline:
                    raise
                report_failure(DatabaseUnreachable("another writer holds the run's lock"))
                self.run([(_END_STALLED, {"locks": locks})])

    def _wait_and_check_schema(self, version: Reply) -> None:
        """Another version is the cause to report, even if a statement after it has failed on the changed tables."""
        try:
            self._wire.wait()
        finally:
            if version.result is not None and version.result.status == ExecStatus.TUPLES_OK:
                schema.require_current(next((found for (found,) in self._wire.rows(version)), None))

    def send(self, statement: Statement) -> Reply:
        """Without waiting. If it fails, the next wait raises its error."""
        return self._wire.send(*statement)

    def run(self, statements: Sequence[Statement]) -> list[list[TupleRow]]:
        """Sends the statements in one round trip, and returns the rows of each."""
        replies = [self.send(statement) for statement in statements]
        self._wire.wait()
        last = replies[-1].result if replies else None
        if last is not None and statements[-1] == COMMIT and last.command_status != b"COMMIT":
            # PostgreSQL takes the COMMIT of a failed transaction for a ROLLBACK, and reports no error.
            raise psycopg.errors.InFailedSqlTransaction("an earlier statement failed, so nothing was committed")
        return [self._wire.rows(reply) for reply in replies]

    def start(self, statements: Iterable[Statement]) -> list[Reply]:
        """As `send`, but the server starts on them at once."""
        replies = [self.send(statement) for statement in statements]
        self._wire.push()
        return replies

    def stream(self, statements: Iterable[Statement]) -> Iterator[list[TupleRow]]:
        """Starts the statements now. The rows of each are waited for only when they are asked for."""
        return map(self._rows, self.start(statements))

    def _rows(self, reply: Reply) -> list[TupleRow]:
        self._wire.wait(reply)
        return self._wire.rows(reply)

    @contextmanager
    def pinging(self) -> Iterator[None]:
        """Shows the server, during long work in Python, that this process is not frozen."""
        done = threading.Event()

        def ping() -> None:
            while not done.wait(_PING_SECONDS):
                self._wire.ping()

        thread = threading.Thread(target=ping, name="prefix-ledger-ping", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
