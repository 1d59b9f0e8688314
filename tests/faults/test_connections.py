"""Few connections, locked runs, standbys, and servers with settings of their own."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from prefix_ledger import Ledger, Retry, errors
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.journal import Journal
from tests.support.commands import Commands
from tests.support.job import ask, generate
from tests.support.processes import run_cli, wait_until
from tests.support.services.pgbouncer import pgbouncer
from tests.support.services.proxy import Proxy
from tests.support.services.servers import own_server

_WAITING = "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE NOT granted AND datname = current_database()"


def test_a_locked_run_holds_up_neither_another_run_nor_a_read(url, sql, tmp_path):
    with (
        Ledger.connect(url, retry=Retry(timeout=3600)) as ledger,
        Database(url) as database,
        ThreadPoolExecutor(7) as pool,
    ):
        free, *locked = (ledger.start_or_restore(f"run{n}", ["w0"], tmp_path) for n in range(6))
        with ExitStack() as locks:
            for run in locked:
                locks.enter_context(Journal(database).locked(run.name))
            waiting = [pool.submit(run.admit, "a", "w0") for run in locked]
            both = pool.submit(ledger.apply, [Commands(run.name).admit("both", "w0") for run in (free, locked[0])])
            wait_until(lambda: sql.execute(_WAITING).rowcount == 6)
            assert pool.submit(free.admit, "a", "w0").result(60) == ["a"]
            assert (locked[0].live(), any(each.done() for each in [both, *waiting])) == ([], False)
        assert [each.result() for each in waiting] == [["a"]] * 5
        assert [answer["ok"] for answer in both.result()] == [True, True]


def test_each_connection_allowed_serves_a_shard_and_the_error_names_the_remedy(url, sql, tmp_path):
    role, names = f"few_{uuid.uuid4().hex[:8]}", [f"w{n}" for n in range(4)]
    sql.execute(f"CREATE ROLE {role} LOGIN CONNECTION LIMIT 4 IN ROLE prefix_ledger_writer")
    limited = make_conninfo(url, user=role)

    def work(shard):
        for number in range(10):
            call = generate(ask(shard.rollout(f"{shard.name}.{number}")), 1)
            shard.flush()
            call.seal("stop", complete=True)

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        ledgers = [
            stack.enter_context(Ledger.connect(limited, retry=Retry(timeout=0), poll_seconds=0.01)) for _ in names
        ]
        run = ledgers[0].start_or_restore("job", names, tmp_path)
        shards = [ledger.join("job", name) for ledger, name in zip(ledgers, names, strict=True)]
        working = [pool.submit(work, shard) for shard in shards]
        with Database(url) as database, Journal(database).locked("job"):  # so that each would like a second connection
            wait_until(lambda: sql.execute(_WAITING).rowcount or all(each.done() for each in working))
            with pytest.raises(errors.DatabaseUnreachable, match=r"too many connections.*max_connections.*PgBouncer"):
                Ledger.connect(limited)
        for each in working:
            each.result()
        assert len(run.completed()) == 40


def test_a_shard_that_has_gone_idle_keeps_one_connection(url, sql, job):
    def connections():
        ours = "datname = current_database() AND application_name = 'prefix-ledger'"
        return sql.execute(f"SELECT FROM pg_stat_activity WHERE {ours}").rowcount

    _, rollout = job.start()
    with ThreadPoolExecutor() as pool, Database(url) as database, Journal(database).locked("job"):
        pool.submit(job.run.live).result()
        job.ledger._link.batcher.submit([Commands("job").admit("b", "w0")])
        wait_until(lambda: connections() >= 3)
    generate(ask(rollout), 1).seal("stop")
    wait_until(lambda: connections() == 1)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A primary with one run, and its standby."""
    folder = tmp_path_factory.mktemp("pair")
    with own_server(folder / "primary") as primary:
        schema.migrate(primary.url())
        with Ledger.connect(primary.url()) as ledger:
            ledger.start_or_restore("job", ["w0"], folder / "store")
        with own_server(folder / "standby", standby_of=primary) as standby:
            yield primary, standby


def _hosts(server, *ports):
    return make_conninfo(server.tcp_url(), host=",".join(["127.0.0.1"] * len(ports)), port=",".join(map(str, ports)))


def test_jobs_and_collectors_refuse_a_standby_and_an_auditor_reads_one(pair):
    primary, standby = pair
    with pytest.raises(errors.DatabaseUnreachable, match="read-only"):
        Ledger.connect(standby.url())
    assert "read-only" in run_cli("gc", "--url", standby.url()).stderr
    with Ledger.connect(f"{standby.url()}&target_session_attrs=any") as ledger:
        assert ledger.attach("job").live() == []
    with Database(_hosts(primary, standby.port, primary.port)) as database:
        assert database.rows("SELECT pg_is_in_recovery()") == [(False,)]
    with Proxy(primary.port) as gone:
        pass
    read_only = make_conninfo(_hosts(primary, primary.port, gone.port), options="-c default_transaction_read_only=on")
    for url in (standby.url(), _hosts(primary, gone.port, standby.port), read_only):
        shown = run_cli("status", "job", "--json", "--url", url)
        assert json.loads(shown.stdout)["launch"] == 1, shown.stderr


def test_behind_one_name_a_job_does_not_settle_on_the_standby(pair, caplog):
    primary, standby = pair
    with (
        Proxy(primary.port) as name,
        Ledger.connect(name.url(primary.tcp_url())) as ledger,
        ThreadPoolExecutor() as pool,
    ):
        run = ledger.attach("job")
        url = name.url(primary.tcp_url())
        name._target = ("127.0.0.1", standby.port)
        with Ledger.connect(f"{url}&target_session_attrs=any") as lenient:
            ledger.close()
            asked = [pool.submit(run.live), pool.submit(lenient.attach("job").prepare, 0)]
            wait_until(lambda: "session is read-only" in caplog.text and "read-only transaction" in caplog.text)
            assert not any(each.done() for each in asked)
            name._target = ("127.0.0.1", primary.port)
            assert (asked[0].result(60), asked[1].result(60).status().state) == ([], "open")


def test_a_statement_timeout_is_not_an_outage(url):
    with Database(make_conninfo(url, options="-c statement_timeout=500"), Retry(timeout=3600)) as database:
        with pytest.raises(errors.DatabaseRefused, match="Raise statement_timeout"):
            database.rows("SELECT pg_sleep(60)")
        assert database.rows("SELECT 1") == [(1,)]


@pytest.mark.parametrize("pooled", [False, pytest.param(True, marks=pytest.mark.peers)], ids=["direct", "pgbouncer"])
def test_no_display_setting_matters(postgres_server, database, url, sql, job, pooled):
    values = "SELECT timestamptz '2026-03-04 05:06:07Z', interval '1 day 2 s', bytea '\\x00ff', 1 / 3::float8"
    expected = [(datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC), timedelta(days=1, seconds=2), b"\0\xff", 1 / 3)]
    commands = [("events", "job", "--json"), ("sql", values)]
    shard, rollout = job.start()
    generate(ask(rollout), 1).seal("stop")
    job.save(shard)
    job.ledger.apply([Commands("job").hold("audit")])
    usual = [run_cli(*command, "--url", url).stdout for command in commands]
    odd = {"DateStyle": "SQL, DMY", "IntervalStyle": "sql_standard", "TimeZone": "Asia/Kathmandu"}
    for name, value in (odd | {"bytea_output": "escape", "extra_float_digits": "-12"}).items():
        sql.execute(f"ALTER DATABASE {database} SET {name} = '{value}'")

    with pgbouncer(postgres_server, database) if pooled else nullcontext(url) as url, Database(url) as opened:
        assert opened.rows(values.replace(":", "\\:")) == expected
        assert opened.read(lambda snapshot: snapshot.exec_driver_sql(values).all()) == expected
        with Journal(opened).locked("job") as transaction:
            assert transaction.run([(values, None)]) == [expected]
        assert [run_cli(*command, "--url", url).stdout for command in commands] == usual
        assert all(usual)
        lifted = run_cli("unhold", "job", "audit", "--yes", "--url", url)
        assert lifted.returncode == 0, lifted.stderr
        with psycopg.connect(url) as stranger:
            assert stranger.execute("SHOW IntervalStyle").fetchone() == ("sql_standard",)
