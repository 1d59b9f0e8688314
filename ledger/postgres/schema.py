"""The schema's version: checking it, and migrating to this package's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psycopg
import sqlalchemy

from prefix_ledger import migrations
from prefix_ledger.core.errors import SchemaMismatch, UsageError
from prefix_ledger.postgres.connections import Connection, connect, create_engine, translated_errors
from prefix_ledger.postgres.tables import SCHEMA

SELECT_VERSION = "SELECT version FROM ledger.schema_version"

_FOLDER = Path(migrations.__file__).parent
_MIGRATION_LOCK = 0x706C6D6967726174
_OLDEST_SERVER = 15


@cache
def known_versions() -> list[str]:
    """Oldest first. Read from the file names, `v<version>_*.py`, so that no client has to import Alembic."""
    return sorted(path.name[1:].partition("_")[0] for path in (_FOLDER / "versions").glob("v*_*.py"))


def require_current(found: str | None) -> None:
    needed = known_versions()[-1]
    if found == needed:
        return
    details = {"expected": needed, "actual": found}
    if found is None:
        raise SchemaMismatch("this database has no ledger yet. Run `prefix-ledger migrate`.", details)
    if found in known_versions():
        raise SchemaMismatch(
            f"the database has schema version {found}, and this package needs {needed}. Run `prefix-ledger migrate`.",
            details,
        )
    raise SchemaMismatch(
        f"the database has schema version {found}, newer than this package's {needed}. Upgrade prefix-ledger.", details
    )


def read_version(connection: Connection) -> str | None:
    """On a connection in autocommit mode."""
    try:
        row = connection.execute(SELECT_VERSION).fetchone()
    except psycopg.errors.UndefinedTable:
        return None
    return None if row is None else str(row[0])


def is_current(url: str) -> bool:
    with translated_errors(url), connect(url) as connection:
        return read_version(connection) == known_versions()[-1]


@contextmanager
def migrating(engine: sqlalchemy.Engine) -> Iterator[sqlalchemy.Connection]:
    """One transaction for a whole migration, which waits for any other to end."""
    try:
        with engine.connect().execution_options(isolation_level="READ COMMITTED") as connection, connection.begin():
            if int((connection.dialect.server_version_info or (0,))[0]) < _OLDEST_SERVER:
                raise UsageError(f"the ledger needs PostgreSQL {_OLDEST_SERVER} or later")
            if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
                raise UsageError(f"the ledger needs a database with the encoding UTF8, and this one has {encoding}")
            connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            if not sqlalchemy.inspect(connection).has_schema(SCHEMA):
                connection.execute(sqlalchemy.schema.CreateSchema(SCHEMA))
            _keep_writers_out(connection)
            yield connection
    finally:
        engine.dispose()


def _keep_writers_out(connection: sqlalchemy.Connection) -> None:
    """Every write begins by reading the version, so none that saw the old one can go on under the new schema."""
    if sqlalchemy.inspect(connection).has_table("alembic_version", SCHEMA):
        found = connection.exec_driver_sql(f"SELECT max(version_num) FROM {SCHEMA}.alembic_version").scalar()
        if found in known_versions()[:-1]:
            connection.exec_driver_sql(f"LOCK TABLE {SCHEMA}.alembic_version IN ACCESS EXCLUSIVE MODE")
        elif found is not None:
            require_current(found)


def migrate(url: str) -> tuple[str | None, str]:
    """Brings the database to this package's version. Returns the versions before and after."""
    from alembic import command
    from alembic.config import Config
    from alembic.runtime.migration import MigrationContext

    with translated_errors(url), migrating(create_engine(url)) as connection:
        before = MigrationContext.configure(connection, opts={"version_table_schema": SCHEMA}).get_current_revision()
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
        command.upgrade(config, "head")
    return before, known_versions()[-1]
