"""An operator's own SQL: one query, or the makings of a psql session."""

from __future__ import annotations

import os
import shutil
from typing import Any

import psycopg

from prefix_ledger.core.errors import DatabaseUnreachable, UsageError
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.connections import SET_DISPLAY, connect, translated_errors
from prefix_ledger.postgres.embedded import binaries
from prefix_ledger.postgres.urls import parameters_of, public_url

_FAULT_OF_THE_QUERY = (psycopg.ProgrammingError, psycopg.DataError, psycopg.NotSupportedError)


def run_query(url: str, query: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """The column names and rows of one statement, in a read-only transaction where `ledger.` may be left out."""
    with translated_errors(url), connect(url, autocommit=False) as connection:
        connection.read_only = True
        connection.execute(f"SET LOCAL search_path = ledger, public; SET LOCAL jit = off; {SET_DISPLAY}")
        try:
            with connection.pipeline():  # which takes one statement only, so none can follow a COMMIT
                cursor = connection.execute(query)
            if cursor.description is None:
                raise UsageError("the query must be one statement that gives rows")
            return [column.name for column in cursor.description], cursor.fetchall()
        except psycopg.errors.InsufficientPrivilege:
            raise
        except psycopg.errors.ReadOnlySqlTransaction:
            raise UsageError("the query may only read") from None
        except _FAULT_OF_THE_QUERY as error:
            if isinstance(error, psycopg.errors.UndefinedTable):  # the view may be of another version, or of none
                with connect(url) as other:
                    schema.require_current(schema.read_version(other))
            hint = f". {error.diag.message_hint}" if error.diag.message_hint else ""
            raise UsageError(f"the query is wrong: {error.diag.message_primary or error}{hint}") from None


def psql_command(url: str) -> tuple[list[str], dict[str, str]]:
    """psql's arguments, which any user of the machine can read, and its environment, which has the password."""
    environment = dict(os.environ)
    if password := parameters_of(url).get("password"):
        environment["PGPASSWORD"] = password
    return [_find_psql(), "--dbname", public_url(url)], environment


def _find_psql() -> str:
    found = None if os.environ.get("PREFIX_LEDGER_PG_BIN") else shutil.which("psql")
    try:
        found = found or shutil.which("psql", path=binaries.find())
    except DatabaseUnreachable:
        found = None
    if found is None:
        raise UsageError('this machine has no psql. Install it, or give one query: prefix-ledger sql "SELECT ..."')
    return found
