"""A ledger's database, for reading. `journal` writes to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import sqlalchemy

from prefix_ledger.postgres import embedded, schema
from prefix_ledger.postgres.connections import connect, create_engine, translated_errors
from prefix_ledger.postgres.urls import libpq_url, public_url
from prefix_ledger.runtime.retry import Retry, retrying

T = TypeVar("T")

URL_VARIABLE = "PREFIX_LEDGER_URL"


def resolve_url(url: str | None = None) -> str:
    """What libpq should connect to: the URL given, else PREFIX_LEDGER_URL, else the embedded server's."""
    url = url or os.environ.get(URL_VARIABLE)
    return libpq_url(url) if url else embedded.start()


class Database:
    """Safe across threads and forks. The first contact is not retried, so that a wrong URL fails at once."""

    def __init__(self, url: str | None = None, retry: Retry | None = None) -> None:
        self.url = resolve_url(url)
        self.retry = retry or Retry()
        with translated_errors(self.url), connect(self.url) as connection:
            schema.require_current(schema.read_version(connection))
        self._engine = create_engine(self.url)
        self._pid = os.getpid()

    def __repr__(self) -> str:
        return f"Database({public_url(self.url)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._own_engine().dispose()

    def _own_engine(self) -> sqlalchemy.Engine:
        if self._pid != os.getpid():
            # The pooled sockets, and any locks on the pool, are the parent's.
            self._engine, self._pid = create_engine(self.url), os.getpid()
        return self._engine

    def rows(
        self, statement: sqlalchemy.Executable | str, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Any]:
        """Runs one statement that is safe to repeat, with retries, and gives its `Row`s. Text takes `:name`s."""
        executable = sqlalchemy.text(statement) if isinstance(statement, str) else statement

        def fetch() -> Sequence[Any]:
            with translated_errors(self.url), self._own_engine().connect() as connection:
                result = connection.execution_options(isolation_level="AUTOCOMMIT").execute(executable, parameters)
                return result.all() if result.returns_rows else []

        return retrying(self.retry, fetch)

    @contextmanager
    def snapshot(self) -> Iterator[sqlalchemy.Connection]:
        """A read-only transaction in which every query sees the same moment. It blocks no writer."""
        with translated_errors(self.url), self._own_engine().connect() as connection:
            connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
            connection.exec_driver_sql("SET LOCAL jit = off")  # compiling takes longer than these queries run
            yield connection

    def read(self, reader: Callable[[sqlalchemy.Connection], T]) -> T:
        """Runs `reader` in a snapshot, with retries."""

        def attempt() -> T:
            with self.snapshot() as connection:
                return reader(connection)

        return retrying(self.retry, attempt)
