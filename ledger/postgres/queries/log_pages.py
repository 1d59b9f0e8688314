"""Reading a run's whole log in pages, and loading one that was written elsewhere."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, cast

import sqlalchemy

from prefix_ledger.postgres.connections import Connection
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.projections import Row
from prefix_ledger.postgres.queries.runs import unknown_run_among
from prefix_ledger.postgres.write.transaction import Transaction

Fetch = Callable[[str, Mapping[str, Any] | None], list[Row]]

PAGE_EVENTS = 4096
_PAGE_STORED_BYTES = 4 * 2**20  # as compressed by the server, which knows that size without reading the value


class RawEvent(NamedTuple):
    """A row of the log, whose `data` and `answer` are still the JSON that was written."""

    position: int
    version: int
    launch: int
    op: str
    code: str | None
    rollout: str | None
    call: str | None
    id: str | None
    at: datetime
    role: str | None
    host: str | None
    pid: int | None
    data: str
    answer: str


raw_event: Callable[[Row], RawEvent] = partial(tuple.__new__, RawEvent)  # `_make`, with no call into Python

# OFFSET 0, or the server would build a cut's JSON again for each use.
_PAGE = """
SELECT position, version, launch, op, code, rollout, call, id, at, role, host, pid, data::text, answer::text
FROM (
    SELECT *, sum(pg_column_size(data) + pg_column_size(answer)) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING)
        - pg_column_size(data) - pg_column_size(answer) AS before
    FROM (
        SELECT * FROM ledger.raw_events WHERE run = %(run)s AND position > %(after)s AND position <= %(until)s OFFSET 0
    ) AS once
) AS page
WHERE before < %(bytes)s ORDER BY position
"""
_INSERT_WRITERS = """
INSERT INTO ledger_state.writers (id, role, host, pid)
SELECT * FROM unnest(%(id)s::bigint[], %(role)s::text[], %(host)s::text[], %(pid)s::integer[])
"""
_INSERT_EVENTS = """
INSERT INTO ledger_state.events (run, position, version, launch, op, code, rollout, call, id, at, writer, data, answer)
SELECT %(run)s, * FROM unnest(
    %(position)s::bigint[], %(version)s::integer[], %(launch)s::bigint[], %(op)s::text[], %(code)s::text[],
    %(rollout)s::text[], %(call)s::text[], %(id)s::text[], %(at)s::timestamptz[], %(writer)s::bigint[],
    %(data)s::text[]::json[], %(answer)s::text[]::json[])
"""


def fetch_in_snapshot(snapshot: sqlalchemy.Connection) -> Fetch:
    """Goes straight to the driver, since these readers take every row of a run."""
    connection = cast(Connection, snapshot.connection.dbapi_connection)

    def fetch(query: str, parameters: Mapping[str, Any] | None) -> list[Row]:
        cursor = connection.execute(query, parameters, binary=True)
        return cursor.fetchall() if cursor.description else []

    return fetch


def fetch_under_lock(transaction: Transaction) -> Fetch:
    return lambda query, parameters: transaction.run([(query, parameters)])[0]


def uid_and_position(database: Database, run: str) -> tuple[str, int]:
    """Like `page`, it reads only public views, so that an auditor's role is enough."""
    query = "SELECT uid::text, position FROM ledger.runs WHERE run = :run"
    for uid, position in database.rows(query, {"run": run}) if run.isascii() and run.isprintable() else ():
        return uid, position
    raise unknown_run_among(run, [name for (name,) in database.rows("SELECT run FROM ledger.runs")])


def page(fetch: Fetch, run: str, after: int, until: int) -> list[Row]:
    """Some of the events that follow `after`, as plain tuples, which Python's cycle collector learns to skip."""
    wanted = {"run": run, "after": after, "until": min(until, after + PAGE_EVENTS), "bytes": _PAGE_STORED_BYTES}
    return fetch(_PAGE, wanted)


def last_position(fetch: Fetch, run: int) -> int:
    query = "SELECT coalesce(max(position), 0) FROM ledger_state.events WHERE run = %(run)s"
    return int(fetch(query, {"run": run})[0][0])


class Importer:
    """Makes a read-only run, and appends events to it with the times and the writers that they had."""

    def __init__(self, transaction: Transaction, name: str, uid: str) -> None:
        self._transaction = transaction
        self._writers: dict[tuple[str | None, str | None, int | None], int] = {}
        create = "INSERT INTO ledger_state.runs (name, uid, mode) VALUES (%(name)s, %(uid)s, 'imported') RETURNING id"
        self.run: int = transaction.run([(create, {"name": name, "uid": uid})])[0][0][0]

    def append(self, events: Sequence[RawEvent]) -> None:
        writers = [(event.role, event.host, event.pid) for event in events]
        new = {writer: secrets.randbits(63) for writer in set(writers) - self._writers.keys()}
        self._writers.update(new)
        if known := [(number, *writer) for writer, number in new.items() if None not in writer]:
            self._transaction.run([(_INSERT_WRITERS, _by_column(("id", "role", "host", "pid"), known))])
        more = {"run": self.run, "writer": [self._writers[writer] for writer in writers]}
        self._transaction.run([(_INSERT_EVENTS, _by_column(RawEvent._fields, events) | more)])


def _by_column(names: Sequence[str], rows: Sequence[Sequence[object]]) -> dict[str, Any]:
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
