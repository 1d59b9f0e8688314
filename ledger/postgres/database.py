"""A ledger's database, for reading. `journal` writes to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import sqlalchemy

from prefix_ledger.postgres import embedded, schema
from prefix_ledger.postgres.connections import CONNECT_SECONDS, SET_DISPLAY
from prefix_ledger.postgres.pool import Pool
from prefix_ledger.postgres.urls import libpq_url, public_url
from prefix_ledger.runtime.retry import Retry, retrying

T = TypeVar("T")

URL_VARIABLE = "PREFIX_LEDGER_URL"

# Compiling takes longer than these queries run.
_BEGIN_SNAPSHOT = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off; {SET_DISPLAY}"


def resolve_url(url: str | None = None) -> str:
    """What libpq should connect to: the URL given, else PREFIX_LEDGER_URL, else the embedded server's."""
    url = url or os.environ.get(URL_VARIABLE)
    return libpq_url(url) if url else embedded.start()


class Database:
    """Safe across threads and forks. The first contact is not retried, so that a wrong URL fails at once.

    With `writes`, every session is a read-write one, so that no read is a standby's, which may lag behind a write.
    """

    def __init__(self, url: str | None = None, retry: Retry | None = None, *, writes: bool = False) -> None:
        self.url = resolve_url(url)
        self.retry = retry or Retry()
        seconds = int(min(max(self.retry.timeout, CONNECT_SECONDS / 2), CONNECT_SECONDS))
        self._new_pool = partial(Pool, self.url, writes=writes, seconds=seconds)
        self._pools: dict[int, Pool] = {}  # by process: in a fork, the sockets and any locks are the parent's
        with self.pool.session("read") as session:
            schema.require_current(schema.read_version(session.driver))

    def __repr__(self) -> str:
        return f"Database({public_url(self.url)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.pool.close()

    @property
    def pool(self) -> Pool:
        return self._pools.get(pid := os.getpid()) or self._pools.setdefault(pid, self._new_pool())

    def rows(
        self, statement: sqlalchemy.Executable | str, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Any]:
        """Runs one statement that is safe to repeat, with retries, and gives its `Row`s. Text takes `:name`s."""
        executable = sqlalchemy.text(statement) if isinstance(statement, str) else statement

        def fetch() -> Sequence[Any]:
            with self.pool.session("read") as session:
                result = session.alchemy.execute(executable, parameters)
                return result.all() if result.returns_rows else []

        return retrying(self.retry, fetch)

    @contextmanager
    def snapshot(self) -> Iterator[sqlalchemy.Connection]:
        """A read-only transaction in which every query sees the same moment. It blocks no writer."""
        with self.pool.session("read") as session:
            session.driver.cursor().execute(_BEGIN_SNAPSHOT, binary=False)
            yield session.alchemy
            session.driver.rollback()

    def read(self, reader: Callable[[sqlalchemy.Connection], T]) -> T:
        """Runs `reader` in a snapshot, with retries."""

        def attempt() -> T:
            with self.snapshot() as connection:
                return reader(connection)

        return retrying(self.retry, attempt)
