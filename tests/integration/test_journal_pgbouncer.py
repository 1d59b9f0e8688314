"""Through a real PgBouncer in transaction mode, with fewer server connections than clients."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from psycopg import pq

from prefix_ledger.postgres import schema
from prefix_ledger.postgres.connections import connect
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.journal import Journal
from prefix_ledger.postgres.transaction import Transaction
from tests.support.commands import Commands, accepted
from tests.support.journals import assert_whole_log, journal_on
from tests.support.processes import free_port, spawn, wait_until
from tests.support.tools import tool

pytestmark = pytest.mark.peers

SETTINGS = """
[databases]
* = host=127.0.0.1 port={server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
"""
c = Commands()


@contextmanager
def pgbouncer(server, database):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:  # unlike pytest's, one that another user can be given
        Path(folder, "users").write_text(f'"{server.user}" "{server.password}"\n')
        Path(folder, "ini").write_text(SETTINGS.format(server=server, port=port, folder=folder))
        account = {}
        if os.geteuid() == 0:  # it refuses to run as root
            account = {"user": 65534, "group": 65534}
            os.chown(folder, 65534, 65534)
        with spawn(tool("pgbouncer"), Path(folder, "ini"), stderr=subprocess.DEVNULL, **account):
            url = server.tcp_url(database).replace(f":{server.port}/", f":{port}/")
            wait_until(lambda: pq.PGconn.ping(url.encode()) == pq.Ping.OK)
            yield url


def test_migrating_writing_and_reading_leave_no_session_state(postgres_server, empty_url):
    def write(number):
        with Database(pooled) as database, Journal(database) as journal:
            for step in range(15):
                name = f"{number}.{step}"
                accepted(journal, c.admit(name, id=name), c.begin(name), c.cut(name, name))
                assert database.rows("SELECT tokens FROM ledger.calls WHERE rollout = :r", {"r": name}) == [(4,)]
                assert database.read(lambda sql: sql.exec_driver_sql("SELECT count(*) FROM ledger.rollouts").scalar())

    leftovers = """
    SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
    UNION ALL SELECT name FROM pg_prepared_statements UNION ALL SELECT mode FROM pg_locks WHERE locktype = 'advisory'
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


def test_a_stalled_holder_is_ended_through_the_pool(postgres_server, database, sql):
    with pgbouncer(postgres_server, database) as pooled, connect(pooled) as stalled, journal_on(pooled) as journal:
        Transaction(stalled).lock(["run"], 10)
        accepted(journal, c.start())
        with pytest.raises(psycopg.OperationalError):
            stalled.execute("SELECT")
    assert_whole_log(sql, 1)
