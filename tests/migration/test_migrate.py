"""Making and upgrading the schema, and meeting one of another version."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from prefix_ledger.core.errors import SchemaMismatch, UsageError
from prefix_ledger.postgres import schema, tables
from prefix_ledger.postgres.connections import create_engine
from prefix_ledger.postgres.database import Database
from tests.support import current_schema
from tests.support.commands import Commands, accepted
from tests.support.journals import assert_whole_log, journal_on
from tests.support.processes import ROOT, run, run_cli, wait_until

FIRST, HEAD = schema.known_versions()[0], schema.known_versions()[-1]
c = Commands()


def alembic(url, *arguments):
    return run(sys.executable, "-m", "alembic", *arguments, cwd=ROOT, env={"PREFIX_LEDGER_URL": url})


def test_alembic_makes_the_schema_and_migrate_has_nothing_to_add(empty_url):
    result = alembic(empty_url.replace("postgresql:", "postgresql+psycopg:"), "upgrade", "head")
    assert result.returncode == 0, result.stderr
    assert json.loads(run_cli("migrate", "--json", "--url", empty_url).stdout) == {"before": HEAD, "after": HEAD}
    with journal_on(empty_url) as journal:
        accepted(journal, c.start())


def test_the_script_that_alembic_prints_makes_the_schema_too(empty_url):
    with psycopg.connect(empty_url, autocommit=True) as sql:
        sql.execute(alembic(empty_url, "upgrade", "head", "--sql").stdout)
    assert schema.is_current(empty_url)


def test_of_concurrent_migrations_one_does_the_work(empty_url):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: run_cli("migrate", "--url", empty_url), range(3)))
    assert sorted((result.returncode, result.stdout) for result in results) == [
        (0, f"Created the schema at version {HEAD}.\n"),
        *[(0, f"The schema is already at version {HEAD}.\n")] * 2,
    ]


def test_the_declared_tables_are_the_migrated_ones(url, sql):
    engine = create_engine(url)
    with engine.connect() as connection:
        tables.metadata.create_all(_into_another_schema(connection))
        connection.commit()
    engine.dispose()
    assert _shape(sql, "declared") == _shape(sql, tables.SCHEMA)


def test_schema_sql_makes_what_the_migrations_make(postgres_server, url, empty_url):
    """A view's text changes with the server's version, and when it is first loaded, so both take the same way here."""

    def loaded_and_dumped(script):
        with psycopg.connect(empty_url, autocommit=True) as sql:
            sql.execute("DROP SCHEMA IF EXISTS ledger, ledger_state CASCADE; SET check_function_bodies = false")
            sql.execute(script)
        return current_schema.dump(postgres_server, empty_url).splitlines()

    migrated = loaded_and_dumped(current_schema.dump(postgres_server, url))
    assert "CREATE VIEW ledger.storage AS" in migrated
    assert loaded_and_dumped(current_schema.FILE.read_text()) == migrated, "run `make schema`"


def _into_another_schema(connection):
    connection.exec_driver_sql("CREATE SCHEMA declared")
    return connection.execution_options(schema_translate_map={tables.SCHEMA: "declared"})


def _shape(sql, name):
    query = """
    SELECT table_name::text, concat_ws(' ', ordinal_position, column_name, udt_name, collation_name, is_nullable)
    FROM information_schema.columns WHERE table_schema = %(name)s
    UNION ALL
    SELECT tablename::text, replace(indexdef, %(name)s || '.', '') FROM pg_indexes
    WHERE schemaname = %(name)s AND indexname ~ '_p?key$' AND indexname !~ '_by_key$'
    """
    declared = {table.name for table in tables.metadata.tables.values()}
    return {row for row in sql.execute(query, {"name": name}) if row[0] in declared}


def test_no_schema_says_to_migrate_and_is_left_alone(empty_url):
    result = run_cli("apply", "-", "--url", empty_url, input="")
    assert result.returncode == 1 and "no ledger yet. Run `prefix-ledger migrate`" in result.stderr
    assert not schema.is_current(empty_url)


def test_an_older_schema_says_to_migrate_and_can_be(empty_url):
    assert alembic(empty_url, "upgrade", FIRST).returncode == 0
    with pytest.raises(
        SchemaMismatch, match=f"version {FIRST}, and this package needs {HEAD}. Run `prefix-ledger migrate`"
    ):
        Database(empty_url)
    assert schema.migrate(empty_url) == (FIRST, HEAD)


def test_a_newer_schema_stops_writers_new_and_old_and_is_not_migrated(url, sql):
    with journal_on(url) as journal:
        accepted(journal, c.start())
        sql.execute("UPDATE ledger_state.alembic_version SET version_num = '9999'")
        for meet in (lambda: journal.apply([c.join()]), lambda: Database(url), lambda: schema.migrate(url)):
            with pytest.raises(SchemaMismatch, match=r"9999, newer .* Upgrade prefix-ledger"):
                meet()
    result = alembic(url, "upgrade", "head")
    assert result.returncode != 0 and "Upgrade prefix-ledger" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert_whole_log(sql, 1)


def test_an_upgrade_waits_for_a_write_that_began_under_the_old_schema(url, sql, monkeypatch):
    began = threading.Event()

    def upgrade():
        with schema.migrating(create_engine(url)):
            began.set()

    waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
    with ThreadPoolExecutor() as pool, journal_on(url) as journal, journal.locked("run"):
        monkeypatch.setattr(schema, "known_versions", lambda: [HEAD, "9999"])
        pool.submit(upgrade)
        wait_until(lambda: began.is_set() or sql.execute(waiting).fetchone())
        assert not began.is_set()
    assert began.is_set()


def test_a_database_that_cannot_hold_all_text_is_refused(postgres_server, sql):
    sql.execute("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'")
    with pytest.raises(UsageError, match="UTF8, and this one has LATIN1"):
        schema.migrate(postgres_server.url("latin"))
