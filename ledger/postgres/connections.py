"""Opening connections, noticing a server that has stopped answering, and turning the driver's errors into ours."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import psycopg
import sqlalchemy
from psycopg.abc import PQGen
from psycopg.rows import TupleRow
from psycopg.waiting import Ready

from prefix_ledger.core.errors import DatabaseRefused, DatabaseUnreachable
from prefix_ledger.postgres.urls import parameters_of, public_url

T = TypeVar("T")

CONNECT_SECONDS = 10
# What decides how the server writes values as text. Set for a transaction, these hold behind a pooler too.
DISPLAY_SETTINGS = {
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "extra_float_digits": "1",
}
SET_DISPLAY = "; ".join(f"SET LOCAL {name} = {value}" for name, value in DISPLAY_SETTINGS.items())

# Without these, a server that vanished would be waited for as long as the kernel likes: hours.
_DEFAULTS = {
    "fallback_application_name": "prefix-ledger",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_FIRST_PROBE_SECONDS = 1.5  # longer than one try for a run's lock
_LONGEST_BETWEEN_PROBES = 10.0
# Behind a pooler the process id is made up, and finds nothing.
_AWAITS_ITS_CLIENT = "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event_type = 'Client'"
# A failover can leave a writer on a server that is, or has become, a standby.
_PASSING = (psycopg.OperationalError, psycopg.InterfaceError, psycopg.errors.ReadOnlySqlTransaction)
_LONG_WAITS = (psycopg.errors.ConnectionTimeout, psycopg.errors.LockNotAvailable)
# Raised by the driver itself, with no SQLSTATE, when the end of a session leaves it more answers than it asked for.
_OUT_OF_STEP = (psycopg.InternalError, psycopg.DatabaseError)
_SESSION_TIMED_OUT = ("25P03", "25P04")
_PAST_A_LIMIT = "54"
# libpq gives no SQLSTATE for a refused connection. The last is PgBouncer's wording.
_FULL = re.compile(r"too many (connections|clients)|remaining connection slots|no more connections allowed")
_WHEN_FULL = (
    "Each process of a job needs a connection of its own. Raise max_connections and the role's CONNECTION LIMIT, or "
    "put PgBouncer in front of the server (if it is there, raise its max_client_conn)"
)


class Connection(psycopg.Connection[TupleRow]):
    """Gives up on a frozen server, whose kernel still answers every keepalive.

    Silence alone proves nothing, since a statement may be slow. So a second connection asks whether the server answers.
    """

    another: Callable[[], Connection] | None = None
    is_probe = False

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._watching(gen), *arguments, **options)

    def _watching(self, gen: PQGen[T]) -> PQGen[T]:
        """The driver reports that nothing is ready several times a second."""
        silence = Silence(self)
        try:
            wanted = next(gen)
            while True:
                ready = yield wanted
                silence.note(heard=bool(ready))
                # Many versions of libpq can leave the end of a long TLS record in OpenSSL's buffer, which no poll of
                # the socket sees. Trying to read does no harm.
                wanted = gen.send(ready or Ready(wanted & Ready.R))
        except StopIteration as end:
            result: T = end.value
            return result

    def is_being_served(self, *, must_have_arrived: bool) -> bool:
        """If the statement must have arrived by now, a session that waits for its client is frozen or cut off."""
        if self.another is None or self.is_probe:
            return not self.is_probe
        try:
            with self.another() as probe:
                probe.is_probe = True
                return not (probe.execute(_AWAITS_ITS_CLIENT, [self.info.backend_pid]).rowcount and must_have_arrived)
        except psycopg.Error as error:
            return not isinstance(error, psycopg.errors.ConnectionTimeout)  # a refusal is an answer


class Silence:
    """Of one wait for the server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._since = time.monotonic()
        self._first = self._allowed = CONNECT_SECONDS / 2 if connection.is_probe else _FIRST_PROBE_SECONDS
        self._server_is_silent = False

    def note(self, *, heard: bool) -> None:
        if heard:
            self._since, self._allowed, self._server_is_silent = time.monotonic(), self._first, False
        elif self._server_is_silent:  # one look later, since the answer may have come during the probe
            self._connection.close()
            raise psycopg.errors.ConnectionTimeout("the server has stopped answering")
        elif time.monotonic() > self._since + self._allowed:
            self._server_is_silent = not self._connection.is_being_served(must_have_arrived=self._allowed > self._first)
            self._since, self._allowed = time.monotonic(), min(self._allowed * 2, _LONGEST_BETWEEN_PROBES)


def connect(url: str, *, autocommit: bool = True, writes: bool = False, seconds: int = CONNECT_SECONDS) -> Connection:
    """A connection with no session state and no prepared statements, as PgBouncer's transaction mode needs.

    One that `writes` insists on a read-write session. Any other prefers a primary, and makes do with a standby.
    The URL and libpq's variables have the last word on that, and on the `seconds` that a host has to answer.
    """
    parameters: dict[str, Any] = {**_DEFAULTS, **parameters_of(url), "client_encoding": "UTF8"}
    parameters.setdefault("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT", seconds))
    if "target_session_attrs" in parameters or "PGTARGETSESSIONATTRS" in os.environ:
        return _open(parameters, autocommit)
    connection = _open({**parameters, "target_session_attrs": "read-write" if writes else "any"}, autocommit)
    if connection.info.parameter_status("in_hot_standby") == "on":
        with suppress(psycopg.OperationalError):
            standby, connection = connection, _open({**parameters, "target_session_attrs": "primary"}, autocommit)
            standby.close()
    return connection


def _open(parameters: dict[str, Any], autocommit: bool) -> Connection:
    connection = Connection.connect(autocommit=autocommit, prepare_threshold=None, **parameters)
    info = connection.info
    same_server = {"host": info.host, "hostaddr": info.hostaddr, "port": info.port, "target_session_attrs": "any"}
    connection.another = partial(_open, {**parameters, **same_server}, True)
    return connection


def create_engine(url: str, **options: Any) -> sqlalchemy.Engine:
    """It keeps no connections. The options are those of `connect`."""
    return sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=partial(connect, url, autocommit=False, **options),
        poolclass=sqlalchemy.NullPool,
        use_native_hstore=False,
        hide_parameters=True,
    )


@contextmanager
def translated_errors(url: str) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    except (psycopg.Error, sqlalchemy.exc.DBAPIError) as raised:
        error = raised.orig if isinstance(raised, sqlalchemy.exc.DBAPIError) else raised
        raise _translated(error or raised, public_url(url), time.monotonic() - started) from None


def _translated(error: BaseException, server: str, seconds: float) -> DatabaseRefused | DatabaseUnreachable:
    state = getattr(error, "sqlstate", None) or ""
    cause = str(error).strip().partition("\n")[0]
    details: dict[str, Any] = {"sqlstate": state}
    if isinstance(error, psycopg.errors.QueryCanceled) and "user request" not in cause:
        return DatabaseRefused(f"{server} answered: {cause}. Raise statement_timeout for this role", details)
    passing = isinstance(error, _PASSING) or (not state and type(error) in _OUT_OF_STEP)
    if (not passing or state.startswith(_PAST_A_LIMIT)) and state not in _SESSION_TIMED_OUT:
        return DatabaseRefused(f"{server} answered: {cause}", details)
    if isinstance(error, _LONG_WAITS):
        details["waited_seconds"] = round(seconds, 3)
    if full := next(filter(_FULL.search, str(error).splitlines()), None):
        cause, details["sqlstate"] = f"{full}. {_WHEN_FULL}", psycopg.errors.TooManyConnections.sqlstate
    return DatabaseUnreachable(f"cannot reach {server}: {cause}", details)
