"""Several statements as one message to the server, each of them prepared.

The server starts on a message only once it has all of it. So one that begins, locks, writes and commits never leaves
the lock waiting for the network or for its sender. libpq's pipeline would, since each statement there is a message.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import psycopg
from psycopg import pq, sql
from psycopg.rows import TupleRow

from prefix_ledger.postgres import schema
from prefix_ledger.postgres.connections import DISPLAY_SETTINGS, Connection

Statement = tuple[str, Mapping[str, Any] | None]  # with None for its parameters, it is sent as it is

_PLACEHOLDER = re.compile(r"%\((\w+)\)s|%%")
_MOST_PREPARED = 256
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
# LZ4 makes a long list of keys smaller than the default method does, in a tenth of the time. Not every build has it.
_ABOUT_THE_SERVER = """
SELECT pg_backend_pid(), CASE WHEN 'lz4' = ANY (enumvals) THEN 'lz4' ELSE setting END
FROM pg_settings WHERE name = 'default_toast_compression'
"""


class Sql(NamedTuple):
    """A statement with its values in place, and the `PREPARE`s that it needs, by name."""

    text: bytes
    needs: Mapping[str, str] = {}


@lru_cache(maxsize=512)
def _parameters_of(query: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(query))))


@lru_cache(maxsize=512)
def _prepared(query: str, are_numbers: tuple[bool, ...]) -> Sql:
    """The start of its `EXECUTE`. The server works out the type of any parameter that is not a number."""
    names = _parameters_of(query)
    numbered = _PLACEHOLDER.sub(lambda found: f"${names.index(found[1]) + 1}" if found[1] else "%", query)
    types = ", ".join("bigint" if is_number else "unknown" for is_number in are_numbers)
    definition = f"({types}) AS {numbered}" if types else f"AS {numbered}"
    name = f"prefix_ledger_{hashlib.sha256(definition.encode()).hexdigest()[:24]}"
    return Sql(f"EXECUTE {name}".encode(), {name: f"PREPARE {name} {definition}"})


class Messenger:
    """Belongs to one connection, which is in autocommit mode."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._escape = connection, pq.Escaping(connection.pgconn).escape_literal
        [(pid, compression)] = connection.execute(_ABOUT_THE_SERVER).fetchall()
        # A pooler makes up the process id that it announces. Behind one, each transaction may meet another process.
        self._is_direct = pid == connection.info.backend_pid
        self._known: set[str] = set()  # the statements that the server process is sure to have
        settings = {**_SETTINGS, "default_toast_compression": compression}
        version = self.literal(schema.known_versions()[-1])
        self._set_up = b"%b, %b, %b" % (version, self.texts(settings), self.texts(settings.values()))
        self.writers: set[int] = set()  # that it has registered. The next connection may meet a restored database

    def literal(self, value: object) -> bytes:
        if type(value) is int:
            return b"%d" % value
        if isinstance(value, str) and "\0" not in value:
            return bytes(self._escape(value.encode()))
        return b"NULL" if value is None else sql.Literal(value).as_bytes(self.connection)

    def texts(self, values: Iterable[str | bytes]) -> bytes:
        quoted = (self._escape(value if isinstance(value, bytes) else value.encode()) for value in values)
        return b"ARRAY[%b]::text[]" % b",".join(quoted)

    def render(self, statement: Statement) -> Sql:
        query, parameters = statement
        if parameters is None:
            return Sql(query.encode())
        values = [parameters[name] for name in _parameters_of(query)]
        start, needs = _prepared(query, tuple([type(value) is int for value in values]))
        return Sql(b"%b(%b)" % (start, b",".join(map(self.literal, values))) if values else start, needs)

    def exchange(self, statements: Sequence[Sql], opening: bytes = b"") -> list[list[TupleRow]]:
        """One round trip, which gives each statement's rows. `opening` is for what must come first in a transaction."""
        if len(self._known) > _MOST_PREPARED:
            opening += b"; DEALLOCATE ALL"
            self._known.clear()
        new = {name: text for each in statements for name, text in each.needs.items() if name not in self._known}
        set_up = b"SELECT ledger_state.set_up(%b, %b, %b)" % (self._set_up, self.texts(new), self.texts(new.values()))
        cursor = self.connection.cursor()
        try:
            cursor.execute(b";".join([opening, set_up, *(each.text for each in statements)]), binary=False)
        except psycopg.ProgrammingError:
            with self.connection:  # another version is the cause to report, whatever has failed on it
                self.connection.rollback()
                schema.require_current(schema.read_version(self.connection))
            raise
        if self._is_direct:
            self._known.update(new)
        results = [_rows(cursor)]
        while cursor.nextset():
            results.append(_rows(cursor))
        return results[len(results) - len(statements) :]


def _rows(cursor: psycopg.Cursor[TupleRow]) -> list[TupleRow]:
    return cursor.fetchall() if cursor.pgresult and cursor.pgresult.ntuples else []
