"""libpq's pipeline, driven directly.

A write transaction has a dozen statements. Through psycopg's cursors each would cost more in Python than on the
server, and the server could not work on one while Python builds the next.
"""

from __future__ import annotations

import itertools
import re
import select
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.rows import TupleRow

from prefix_ledger.postgres.connections import Connection, Silence

_PLACEHOLDER = re.compile(r"%\((\w+)\)s|%%")
_UNTYPED, _BIGINT = 0, 20
_FAILED = {ExecStatus.FATAL_ERROR, ExecStatus.PIPELINE_ABORTED}
_DONE = {ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK}
# LZ4 makes a long list of keys smaller than the default method does, in a tenth of the time. Not every build has it.
_ABOUT_THE_SERVER = """
SELECT pg_backend_pid(), CASE WHEN 'lz4' = ANY (enumvals) THEN 'lz4' ELSE setting END
FROM pg_settings WHERE name = 'default_toast_compression'
"""
_MOST_PREPARED = 200
_LARGE = 8192  # characters of parameters
# Many versions of libpq can leave the end of a long TLS record in OpenSSL's buffer, which no poll of the socket sees.
_READ_ANYWAY_MILLISECONDS = 50

_Shape = tuple[bytes, tuple[int, ...]]  # a query and its parameters' types


@lru_cache(maxsize=512)
def _numbered(query: str) -> tuple[bytes, list[str]]:
    """From psycopg's `%(name)s` to PostgreSQL's `$1`, with the names in that order."""
    names = list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(query))))
    return _PLACEHOLDER.sub(lambda found: f"${names.index(found[1]) + 1}" if found[1] else "%", query).encode(), names


class Reply:
    __slots__ = ("prepares", "result")

    def __init__(self, prepares: _Shape | None = None) -> None:
        self.result: PGresult | None = None
        self.prepares = prepares


class Wire:
    """Drives a connection from `enter` to `leave`. One thread may ping while another thinks."""

    def __init__(self, connection: Connection) -> None:
        # A pooler makes up the process id that it announces. Behind one, the next transaction may meet another server
        # process, so nothing is prepared there. Without one, planning would be most of a small batch's cost.
        [(pid, self.compression)] = connection.execute(_ABOUT_THE_SERVER).fetchall()
        self.is_direct = pid == connection.info.backend_pid
        self.connection, self._pgconn = connection, connection.pgconn
        self.enter()
        self._adapters = Transformer(connection)
        self._awaited: deque[Reply] = deque()
        self._unsynced = False
        self._error: psycopg.Error | None = None
        self._prepared: dict[_Shape, bytes] = {}
        self._names = (f"prefix_ledger_{number}".encode() for number in itertools.count())
        self._turn, self._poller = threading.Lock(), select.poll()

    def enter(self) -> None:
        self._pgconn.enter_pipeline_mode()
        self._silence = Silence(self.connection)

    def leave(self) -> None:
        """Once all has been waited for. The connection is psycopg's again, and what was prepared in it stays."""
        self._pgconn.exit_pipeline_mode()

    def close(self) -> None:
        self.connection.close()

    def send(self, query: str, parameters: Mapping[str, Any] | None) -> Reply:
        """Queues a statement, and has the server start on a large one. One without parameters is never prepared."""
        text, names = (query.encode(), ()) if parameters is None else _numbered(query)
        values, types, size = self._dump([parameters[name] for name in names]) if parameters else ([], (), 0)
        with self._turn:
            if name := None if parameters is None else self._prepared_name((text, types), size):
                self._pgconn.send_query_prepared(name, values)
            else:
                self._pgconn.send_query_params(text, values, types)
            self._awaited.append(reply := Reply())
            self._unsynced = True
            if size > _LARGE:
                self._push()
        return reply

    def _dump(self, values: list[Any]) -> tuple[list[Any], tuple[int, ...], int]:
        """In place. Gives their types too, and the size of the text among them."""
        types, size = [_UNTYPED] * len(values), 0
        for index, value in enumerate(values):
            if type(value) is str and "\0" not in value:
                values[index] = value.encode()
                size += len(value)
            elif type(value) is int:
                values[index], types[index] = b"%d" % value, _BIGINT
            elif value is not None:
                dumper = self._adapters.get_dumper(value, PyFormat.TEXT)
                values[index], types[index] = dumper.dump(value), dumper.oid
        return values, tuple(types), size

    def _prepared_name(self, shape: _Shape, size: int) -> bytes | None:
        """Large statements come in many shapes and gain the least, so they may not take up all the room."""
        if name := self._prepared.get(shape):
            return name
        if self.is_direct and len(self._prepared) < (_MOST_PREPARED // 2 if size > _LARGE else _MOST_PREPARED):
            self._prepared[shape] = next(self._names)
            self._pgconn.send_prepare(self._prepared[shape], *shape)
            self._awaited.append(Reply(prepares=shape))
        return self._prepared.get(shape)

    def push(self) -> None:
        """Returns once all that is queued is on its way, so that the server works on it meanwhile."""
        with self._turn:
            self._push()

    def _push(self) -> None:
        self._silence.note(heard=True)  # every wait begins here
        if self._unsynced:
            self._pgconn.pipeline_sync()
            self._awaited.append(Reply())
            self._unsynced = False
        while self._pgconn.flush():
            self._receive(select.POLLIN | select.POLLOUT)  # the server may be stuck sending an earlier result

    def wait(self, reply: Reply | None = None) -> None:
        """Waits for that reply, or for all. The first error among them is raised once the pipeline is empty."""
        with self._turn:
            self._push()
            while self._awaited and (reply is None or reply.result is None or self._error):
                self._receive(select.POLLIN)
            if error := self._error:
                self._error = None
                raise error

    def ping(self) -> None:
        """Takes all results off the server, and gives it a statement. An error is left for the next `wait`."""
        with suppress(psycopg.Error):
            self.send("SELECT", None)
            with self._turn:
                self._push()
                while self._awaited:
                    self._receive(select.POLLIN)

    def _receive(self, events: int) -> None:
        pgconn = self._pgconn
        if events & select.POLLOUT or pgconn.is_busy():
            self._poller.register(pgconn.socket, events)
            self._silence.note(heard=bool(self._poller.poll(_READ_ANYWAY_MILLISECONDS)))
        try:
            pgconn.consume_input()
        except psycopg.OperationalError as lost:
            raise self._error or lost from None  # the server's last words say why
        while self._awaited and not pgconn.is_busy():
            if (result := pgconn.get_result()) is not None:
                self._note(self._awaited.popleft(), result)
            elif pgconn.status == ConnStatus.BAD:
                raise self._error or psycopg.OperationalError("the connection is lost")

    def _note(self, reply: Reply, result: PGresult) -> None:
        reply.result = result
        if result.status in _FAILED:
            if reply.prepares:
                del self._prepared[reply.prepares]
            if self._error is None:
                error = psycopg.errors.error_from_result(result)
                self._error = error if error.sqlstate else psycopg.OperationalError(str(error))

    def rows(self, reply: Reply) -> list[TupleRow]:
        """Of a reply that has come."""
        if reply.result is None or reply.result.status not in _DONE:
            raise psycopg.OperationalError("a statement has no result, because one before it failed")
        if not reply.result.ntuples:
            return []
        self._adapters.set_pgresult(reply.result)
        return self._adapters.load_rows(0, reply.result.ntuples, tuple)
