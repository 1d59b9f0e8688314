"""Alembic's entry point, for `alembic upgrade head` and `prefix-ledger migrate` alike."""

from __future__ import annotations

from alembic import context
from alembic.util import CommandError
from sqlalchemy import Connection

from prefix_ledger.core.errors import LedgerError
from prefix_ledger.postgres import schema, tables
from prefix_ledger.postgres.connections import create_engine, translated_errors
from prefix_ledger.postgres.database import resolve_url


def _run_migrations(connection: Connection | None) -> None:
    context.configure(connection=connection, dialect_name="postgresql", version_table_schema=tables.SCHEMA)
    with context.begin_transaction():
        if connection is None:
            context.execute(f"CREATE SCHEMA IF NOT EXISTS {tables.SCHEMA}")
        context.run_migrations()


if context.is_offline_mode():
    _run_migrations(None)
elif given := context.config.attributes.get("connection"):
    _run_migrations(given)
else:
    url = context.get_x_argument(as_dictionary=True).get("url") or context.config.get_main_option("sqlalchemy.url")
    try:
        url = resolve_url(url)
        with translated_errors(url), schema.migrating(create_engine(url)) as opened:
            _run_migrations(opened)
    except LedgerError as error:
        raise CommandError(str(error)) from None  # which Alembic prints without a traceback
