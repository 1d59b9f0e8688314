"""A job and its collector while PostgreSQL is killed, cut off, away, replaced by its standby or behind a pool."""

import random
import signal
import time
from collections import Counter

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from prefix_ledger.audit.live.doctor import examine
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.database import Database
from tests.support.jobs.steady_job import LONG, SteadyJob
from tests.support.services.pgbouncer import pgbouncer
from tests.support.services.proxy import Proxy
from tests.support.services.servers import own_server, signal_server


@pytest.fixture
def server(tmp_path):
    """Left to itself, it would acknowledge commits long before it wrote them."""
    with own_server(tmp_path / "server", synchronous_commit="off", wal_writer_delay="10s") as server:
        schema.migrate(server.url())
        yield server


@pytest.mark.slow
def test_postgres_killed_again_and_again(server, tmp_path):
    chance = random.Random(1)
    with SteadyJob(server.tcp_url(), tmp_path) as job:
        job.start()
        for _ in range(8 if LONG else 3):
            time.sleep(chance.uniform(5, 40) if LONG else chance.uniform(0, 1))
            signal_server(server, signal.SIGKILL)
            server.start()
            job.carries_on()
        job.ends_well()
    assert server.log.read_text().count("automatic recovery in progress") == (8 if LONG else 3)


@pytest.mark.slow
def test_connections_cut_before_during_and_after_commit(postgres_server, tcp_url, url, tmp_path):
    chance, cuts, moments = random.Random(2), Counter(), ("before", "during", "after")

    def cut_now_and_then(data, *moments):
        if b"COMMIT\0" in data and chance.random() < 0.1 * len(moments):
            cuts[moment := chance.choice(moments)] += 1
            raise Proxy.Cut({"before": data[: data.index(b"COMMIT\0")], "during": data, "after": b""}[moment])

    with Proxy(postgres_server.port) as proxy, SteadyJob(proxy.url(tcp_url), tmp_path, direct=url) as job:
        proxy.on_send = lambda data: cut_now_and_then(data, "before", "during")
        proxy.on_receive = lambda data: cut_now_and_then(data, "after")
        job.start()
        job.until(lambda: min(cuts[moment] for moment in moments) >= (60 if LONG else 10))
        job.ends_well()


def test_a_session_ended_just_after_a_reads_last_answer_is_tried_again(postgres_server, tcp_url):
    fatal, cuts = b"SFATAL\0C57P01\0Mterminating connection\0\0", []

    def end_the_session(data):
        answer, rollback, ready = data.partition(b"ROLLBACK\0")
        if rollback and not cuts:
            cuts.append(data)
            raise Proxy.Cut(answer + rollback + b"E" + (4 + len(fatal)).to_bytes(4) + fatal + ready)

    with Proxy(postgres_server.port) as proxy, Database(proxy.url(tcp_url)) as database:
        database.rows("SELECT")
        proxy.on_receive = end_the_session
        assert database.read(lambda sql: sql.exec_driver_sql("SELECT 7").scalar()) == 7
    assert cuts


@pytest.mark.slow
def test_the_database_away_first_stopped_and_then_frozen(server, tmp_path):
    with SteadyJob(server.tcp_url(), tmp_path) as job:
        job.start()
        with job.held_back_by_an_outage() as outlast:
            server.stop()
            outlast()
            server.start()
        with job.held_back_by_an_outage() as outlast:
            signal_server(server, signal.SIGSTOP)
            try:
                outlast()
            finally:
                signal_server(server, signal.SIGCONT)
        job.ends_well()


@pytest.mark.slow
def test_failover_to_a_synchronous_standby(tmp_path):
    with (
        own_server(tmp_path / "primary", synchronous_standby_names="*", synchronous_commit="local") as primary,
        own_server(tmp_path / "standby", standby_of=primary) as standby,
        psycopg.connect(standby.url(), autocommit=True) as on_standby,
    ):
        schema.migrate(primary.url())
        both = make_conninfo(primary.tcp_url(), host="127.0.0.1,127.0.0.1", port=f"{standby.port},{primary.port}")
        with SteadyJob(both, tmp_path, direct=primary.url()) as job:
            job.start()
            on_standby.execute("SELECT pg_wal_replay_pause()")  # it still receives every commit
            job.carries_on()
            job.carries_on()
            behind = on_standby.execute("SELECT position FROM ledger.runs").fetchone()[0]
            assert behind < max(int(mark.name.split("-")[0]) for mark in job.store.glob("job/.reached/[0-9]*"))
            assert [check.result for check in examine(standby.url()) if check.check == "store"] == ["ok"]

            signal_server(primary, signal.SIGKILL)
            time.sleep(10 if LONG else 0.5)  # with only a server that takes no writes
            on_standby.execute("SELECT pg_promote(wait => false)")
            job.until(lambda: not on_standby.execute("SELECT pg_is_in_recovery()").fetchone()[0])
            job.direct = standby.url()
            job.ends_well()
            assert "history_rewound" not in job.collector_problems()


@pytest.mark.peers
def test_through_pgbouncer_whose_own_connections_are_ended(postgres_server, database, url, tmp_path):
    of_the_pool = "FROM pg_stat_activity WHERE datname = current_database() AND client_addr IS NOT NULL"
    with pgbouncer(postgres_server, database) as pooled, SteadyJob(pooled, tmp_path, direct=url) as job:
        job.start()
        for _ in range(20 if LONG else 2):
            assert job.value(f"SELECT count(pg_terminate_backend(pid)) {of_the_pool}") in (1, 2)
            job.carries_on()
        job.ends_well()
