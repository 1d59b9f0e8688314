"""Through a real PgBouncer in transaction mode, with fewer server connections than clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from prefix_ledger.postgres import schema
from prefix_ledger.postgres.connections import connect
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.postgres.write.messages import Messenger
from prefix_ledger.postgres.write.transaction import Transaction
from tests.support.commands import Commands, accepted
from tests.support.journals import assert_whole_log, journal_on
from tests.support.services.pgbouncer import pgbouncer

pytestmark = pytest.mark.peers

c = Commands()


def test_migrating_writing_and_reading_leave_only_prepared_statements(postgres_server, empty_url):
    def write(number):
        with Database(pooled) as database, Journal(database) as journal:
            for step in range(15):
                name = f"{number}.{step}"
                accepted(journal, c.admit(name, id=name), c.begin(name), c.cut(name, name))
                assert database.rows("SELECT tokens FROM ledger.calls WHERE rollout = :r", {"r": name}) == [(4,)]
                assert database.read(lambda sql: sql.exec_driver_sql("SELECT count(*) FROM ledger.rollouts").scalar())

    leftovers = """
    SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
    UNION ALL SELECT name FROM pg_prepared_statements WHERE name !~ '^prefix_ledger_[0-9a-f]{24}$'
    UNION ALL SELECT mode FROM pg_locks WHERE locktype = 'advisory'
    """
    with psycopg.connect(empty_url, autocommit=True) as sql, pgbouncer(postgres_server, sql.info.dbname) as pooled:
        schema.migrate(pooled)
        with journal_on(pooled) as journal, ThreadPoolExecutor(5) as pool:
            accepted(journal, c.start())
            list(pool.map(write, range(5)))
            accepted(journal, c.finish())
        assert_whole_log(sql, 2 + 5 * 15 * 3)
        with connect(pooled, autocommit=False) as first, connect(pooled, autocommit=False) as second:
            assert [each.execute(leftovers).fetchall() for each in (first, second)] == [[], []]
            assert all(each.execute("SELECT FROM pg_prepared_statements").rowcount > 5 for each in (first, second))


def test_a_stalled_holder_is_ended_through_the_pool(postgres_server, database, sql):
    with (
        pgbouncer(postgres_server, database) as pooled,
        closing(connect(pooled)) as stalled,
        journal_on(pooled) as journal,
    ):
        holder = Transaction(Messenger(stalled), "run", 10)
        holder.lock()
        accepted(journal, c.start())
        with pytest.raises(psycopg.OperationalError):
            holder.run([("SELECT", None)])
    assert_whole_log(sql, 1)
