"""Opening connections, and turning the driver's errors into ours."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
import sqlalchemy
from psycopg.rows import TupleRow

from prefix_ledger.core.errors import DatabaseRefused, DatabaseUnreachable
from prefix_ledger.postgres.urls import parameters_of, public_url

Connection = psycopg.Connection[TupleRow]

# Without these, a server that vanished would be waited for as long as the kernel likes: hours.
_DEFAULTS = {
    "fallback_application_name": "prefix-ledger",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
# A failover can leave a writer on a server that is, or has become, a standby.
_PASSING = (psycopg.OperationalError, psycopg.InterfaceError, psycopg.errors.ReadOnlySqlTransaction)
# Raised by the driver itself, with no SQLSTATE, when the end of a session leaves it more answers than it asked for.
_OUT_OF_STEP = (psycopg.InternalError, psycopg.DatabaseError)
_SESSION_TIMED_OUT = ("25P03", "25P04")
_PAST_A_LIMIT = "54"


def connect(url: str, *, autocommit: bool = True) -> Connection:
    """A connection with no session state and no prepared statements, as PgBouncer's transaction mode needs."""
    parameters: dict[str, Any] = {**_DEFAULTS, **parameters_of(url), "client_encoding": "UTF8"}
    parameters.setdefault("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT", "10"))
    if "," in parameters.get("host", ""):
        parameters.setdefault("target_session_attrs", "read-write")
    return psycopg.connect(autocommit=autocommit, prepare_threshold=None, **parameters)


def create_engine(url: str) -> sqlalchemy.Engine:
    return sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=partial(connect, url, autocommit=False),
        pool_size=1,
        max_overflow=3,
        pool_timeout=None,
        use_native_hstore=False,
        hide_parameters=True,
    )


@contextmanager
def translated_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, sqlalchemy.exc.DBAPIError) as raised:
        error = raised.orig if isinstance(raised, sqlalchemy.exc.DBAPIError) else raised
        state = getattr(error, "sqlstate", None) or ""
        cause = str(error).strip().partition("\n")[0]
        passing = isinstance(error, _PASSING) or (not state and type(error) in _OUT_OF_STEP)
        if (passing and not state.startswith(_PAST_A_LIMIT)) or state in _SESSION_TIMED_OUT:
            raise DatabaseUnreachable(f"cannot reach {public_url(url)}: {cause}", {"sqlstate": state}) from None
        raise DatabaseRefused(f"{public_url(url)} answered: {cause}", {"sqlstate": state}) from None
