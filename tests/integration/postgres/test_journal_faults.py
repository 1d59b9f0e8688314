"""The write path when connections, servers and writers fail. Each fault must lose nothing and repeat nothing."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from prefix_ledger.core import errors
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.connections import connect
from prefix_ledger.postgres.embedded.server import Server
from prefix_ledger.postgres.write import append
from prefix_ledger.postgres.write.messages import Messenger
from prefix_ledger.postgres.write.transaction import COMMIT
from prefix_ledger.runtime.retry import Retry
from tests.support.commands import Commands, accepted
from tests.support.journals import assert_whole_log, journal_on, shown
from tests.support.processes import ROOT, spawn, wait_until
from tests.support.services.proxy import Proxy

c = Commands()
with_or_without_ids = pytest.mark.parametrize("ids", [False, True], ids=["no ids", "ids"])


def admits(count, ids=False, prefix="r"):
    return [c.admit(f"{prefix}{n}", id=f"{prefix}{n}" if ids else None) for n in range(count)]


@pytest.fixture
def proxy(postgres_server):
    with Proxy(postgres_server.port) as proxy:
        yield proxy


def cut_at_commit(proxy, moment, times=1):
    cuts = []

    def on_send(data):
        if b";COMMIT" in data and len(cuts) < times and moment != "after":
            cuts.append(moment)
            raise Proxy.Cut(data[: data.index(b";COMMIT")] if moment == "before" else data)

    def on_receive(data):
        if b"COMMIT\0" in data and len(cuts) < times and moment == "after":
            cuts.append(moment)
            raise Proxy.Cut

    proxy.on_send, proxy.on_receive = on_send, on_receive
    return cuts


@with_or_without_ids
@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_a_connection_cut_around_commit(proxy, tcp_url, sql, moment, ids):
    other, answers = Commands("other"), []
    with journal_on(proxy.url(tcp_url)) as journal:
        for batch in ([c.start()], [*admits(5, ids), c.join()], [other.start(), other.restore(from_scratch=True)]):
            cuts = cut_at_commit(proxy, moment, times=3)
            answers += journal.apply(batch)
            assert cuts == [moment] * 3
    assert all(answer["ok"] for answer in answers)
    assert (answers[6]["incarnation"], answers[8]["launch"]) == (1, 2)
    assert_whole_log(sql, 7)
    assert_whole_log(sql, 2, "other")
    assert shown(sql, "DISTINCT pid", "events") == [(os.getpid(),)]


def test_another_writers_event_at_the_position_in_doubt_is_not_taken_for_ours(proxy, tcp_url, url, sql):
    with journal_on(proxy.url(tcp_url)) as journal, journal_on(url) as rival:
        accepted(journal, c.start())
        cuts = cut_at_commit(proxy, "before")
        cutting = proxy.on_send

        def on_send(data):
            if cuts and b"BEGIN" in data:
                accepted(rival, c.join())
            cutting(data)

        proxy.on_send = on_send
        assert accepted(journal, c.join())["incarnation"] == 2
    assert_whole_log(sql, 3)


@pytest.mark.parametrize("arrives", ["before the next try", "after it", "after a later batch"])
def test_a_draft_that_arrives_late_is_not_applied_twice(url, sql, monkeypatch, arrives):
    """The network holds it back, and its writer gives up. Deciding it again would read nothing that it has changed."""
    held_back, exchange = [], Messenger.exchange

    def deliver():
        with connect(url) as connection:
            return exchange(Messenger(connection), *held_back)[0][0][0]

    def losing(self, statements, opening=b""):
        if COMMIT in statements and not held_back:
            held_back.extend([statements, opening])
            assert arrives != "before the next try" or deliver() == "appended"
            raise psycopg.OperationalError("the connection is lost")
        return exchange(self, statements, opening)

    with journal_on(url, Retry(timeout=0) if arrives == "after a later batch" else None) as journal:
        accepted(journal, c.start())
        monkeypatch.setattr(Messenger, "exchange", losing)
        if arrives == "after a later batch":
            with pytest.raises(errors.DatabaseUnreachable):
                journal.apply([c.hold("h", held=False)])
        accepted(journal, c.hold("h", held=False))
    assert deliver() == "outdated"
    assert_whole_log(sql, 2)


def test_without_retries_a_lost_answer_is_an_error_and_the_id_finds_it(proxy, tcp_url, sql):
    with journal_on(proxy.url(tcp_url), Retry(timeout=0)) as journal:
        accepted(journal, c.start())
        cut_at_commit(proxy, "after")
        with pytest.raises(errors.DatabaseUnreachable):
            journal.apply([c.join(id="j")])
        assert accepted(journal, c.join(id="j"))["incarnation"] == 1
    assert_whole_log(sql, 2)


def test_the_commit_of_a_failed_transaction_is_an_error(url):
    with journal_on(url) as journal, pytest.raises(errors.DatabaseRefused, match="transaction is aborted"):  # noqa: SIM117
        with journal.locked("run") as transaction, pytest.raises(psycopg.DataError):
            transaction.run([("SELECT 1 / 0", None)])


@pytest.mark.parametrize("refilled", [0, 1, 3])
def test_a_database_that_lost_commits_is_noticed_even_if_others_have_written_since(
    postgres_server, database, url, refilled
):
    with journal_on(url) as journal, psycopg.connect(postgres_server.url(), autocommit=True) as admin:
        accepted(journal, c.start())
        journal.close()
        admin.execute(f"CREATE DATABASE {database}_backup TEMPLATE {database}")
        accepted(journal, c.hold("lost"))
        admin.execute(f"DROP DATABASE {database} WITH (FORCE)")
        admin.execute(f"ALTER DATABASE {database}_backup RENAME TO {database}")
        with journal_on(url) as newcomer:
            newcomer.apply(admits(refilled))
        for _ in range(2):
            with pytest.raises(errors.HistoryRewound):
                journal.apply([c.condemn("k")])
    with psycopg.connect(url) as sql:
        assert_whole_log(sql, 1 + refilled)


# Sends a file's commands as one batch, and freezes itself at a chosen point of the first try.
FREEZING_WRITER = """
import json, signal, sys
from prefix_ledger.postgres.write import append
from tests.support.journals import journal_on

def freeze_once(*arguments, submit=append.submit):
    append.submit = submit
    signal.raise_signal(signal.SIGSTOP)
    return submit(*arguments)

url, file, where = sys.argv[1:]
if where == "idle":
    append.submit = freeze_once
with journal_on(url) as writer:
    print(sum(answer["ok"] for answer in writer.apply(json.load(open(file)))))
"""
HOLDERS = """
SELECT pid, wait_event FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND datname = current_database() AND wait_event_type = 'Client'
"""


class FrozenWriter:
    """A process that is SIGSTOPped in the middle of a batch for a run of its own. The proxy only picks the moment."""

    def __init__(self, stack, port, tcp_url, tmp_path, where, ids, locks_first):
        self.c, self.frozen = Commands(f"{where}-{ids}"), threading.Event()
        sent = [self.c.admit(f"r{n}", id=f"r{n}" if ids else None, meta={"pad": "x" * 60_000}) for n in range(250)]
        self.earlier = []
        if where == "mid-result":  # retries, so that the server has their first events to send back
            self.earlier = [{**command, "rollout": f"e{n}", "id": f"e{n}"} for n, command in enumerate(sent)]
        self.batch = self.earlier + sent[: 250 if where == "mid-parameter" else 3]
        self.batch += [self.c.finish()] * locks_first
        with journal_on(tcp_url) as journal:
            accepted(journal, self.c.start(), *self.earlier)
        file = tmp_path / self.c.run
        file.write_text(json.dumps(self.batch))
        proxy = stack.enter_context(Proxy(port))
        self.passed, self.freezes_itself = 0, where == "idle"
        setattr(proxy, "on_receive" if where == "mid-result" else "on_send", self.freeze_in_a_long_message)
        command = (sys.executable, "-c", FREEZING_WRITER, proxy.url(tcp_url), file, where)
        self.process = stack.enter_context(spawn(*command, cwd=ROOT, stdout=subprocess.PIPE))

    def freeze_in_a_long_message(self, data):
        self.passed += len(data)
        if self.passed > 100_000 and not (self.freezes_itself or self.frozen.is_set()):
            self.frozen.set()
            self.process.send_signal(signal.SIGSTOP)


@pytest.mark.slow
@pytest.mark.parametrize("locks_first", [False, True], ids=["a draft holds nothing", "a holder is ended"])
def test_a_frozen_writer_lets_others_through_and_carries_on_when_it_wakes(
    postgres_server, tcp_url, sql, tmp_path, locks_first
):
    cases = [(where, ids) for where in ("idle", "mid-parameter", "mid-result") for ids in (False, True)]

    def waiter(writer):
        with journal_on(tcp_url, Retry(timeout=60)) as journal:
            accepted(journal, writer.c.join())

    with ExitStack() as stack:  # all at once, so that the test waits out one stall and not six
        writers = [FrozenWriter(stack, postgres_server.port, tcp_url, tmp_path, *case, locks_first) for case in cases]
        for writer in writers:
            assert os.WIFSTOPPED(os.waitpid(writer.process.pid, os.WUNTRACED)[1])
        waits = (["ClientRead"] * 4 + ["ClientWrite"] * 2) * locks_first
        wait_until(lambda: sorted(wait for _, wait in sql.execute(HOLDERS)) == waits)
        with ThreadPoolExecutor(len(writers)) as pool:
            list(pool.map(waiter, writers))
        for writer in writers:
            assert_whole_log(sql, 2 + len(writer.earlier), writer.c.run)
            writer.process.send_signal(signal.SIGCONT)
        for writer in writers:
            assert int(writer.process.communicate(timeout=60)[0]) == len(writer.batch)
            assert_whole_log(sql, 2 + len(writer.batch), writer.c.run)


def test_healthy_slow_writers_are_not_ended(url, sql, monkeypatch):
    """One thinks for long in Python, one in upkeep, and one waits for a long statement."""
    runs = [Commands(name) for name in ("deciding", "upkeep", "statement")]
    holding, submit = threading.Barrier(4), append.submit

    def slow_submit(state, command, by_id):
        if command.get("rollout") == "r0":
            holding.wait(60)
            time.sleep(5)
        return submit(state, command, by_id)

    def hold(run):
        with journal_on(url, Retry(timeout=0)) as journal:
            if run.run == "deciding":
                accepted(journal, run.admit("r0"), run.restore(from_scratch=True))
                return
            with journal.locked(run.run) as transaction:
                holding.wait(60)
                time.sleep(5) if run.run == "upkeep" else transaction.run([("SELECT pg_sleep(5)", None)])

    def wait(run):
        with journal_on(url) as journal:
            accepted(journal, run.hold())

    with journal_on(url) as journal:
        accepted(journal, *(run.start() for run in runs))
    monkeypatch.setattr(append, "submit", slow_submit)
    with ThreadPoolExecutor(6) as pool:
        holders = [pool.submit(hold, run) for run in runs]
        holding.wait(60)
        for each in [*holders, *(pool.submit(wait, run) for run in runs)]:
            each.result()
    assert shown(sql, "position, type", "events", "deciding")[-1] == (4, "hold")


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    """By default it acknowledges commits long before it writes them."""
    lazy = {"synchronous_commit": "off", "wal_writer_delay": "10s", "fsync": "off"}
    server = Server(tmp_path_factory.mktemp("crashing"), settings=lazy)
    try:
        server.start()
        schema.migrate(server.url())
        yield server
    finally:
        server.kill()
        shutil.rmtree(server.data, ignore_errors=True)


@pytest.mark.parametrize("way", ["draft", "locked"])
def test_what_was_answered_survives_a_crash_where_commits_are_asynchronous_by_default(own_server, way):
    run = Commands(way)
    with journal_on(own_server.url()) as journal:
        accepted(journal, run.start())
        accepted(journal, run.admit("r") if way == "draft" else run.finish())
        own_server.kill()
    own_server.start()
    with psycopg.connect(own_server.url()) as sql:
        assert sql.execute("SHOW synchronous_commit").fetchone() == ("off",)
        assert_whole_log(sql, 2, way)


def test_writers_carry_on_through_crashes_of_the_server(own_server):
    run, done, counts = Commands("crashes"), threading.Event(), [0, 0]

    def write(number, journal):
        while not done.is_set():
            names = [f"{number}.{counts[number] + n}" for n in range(20)]
            accepted(journal, *(run.admit(name, id=name if number else None) for name in names))
            counts[number] += 20

    with journal_on(own_server.url()) as first, journal_on(own_server.url()) as second, ThreadPoolExecutor() as pool:
        accepted(first, run.start())
        writers = [pool.submit(write, *each) for each in enumerate((first, second))]
        try:
            for _ in range(3):
                own_server.kill()
                own_server.start()
                goal = max(counts) + 40
                wait_until(lambda goal=goal: min(counts) > goal or any(each.done() for each in writers))
        finally:
            done.set()
        for each in writers:
            each.result()
    with psycopg.connect(own_server.url()) as sql:
        assert_whole_log(sql, 1 + sum(counts), "crashes")


@pytest.mark.parametrize("asks_again", ["the same writer", "another, by id"])
def test_no_answer_is_given_until_a_synchronous_standby_could_have_the_commit(own_server, asks_again):
    """A session that is ended while it waits for the standby has committed on the primary alone."""
    run, url = Commands(f"standby{len(asks_again)}"), own_server.url()
    retry = Retry() if asks_again == "the same writer" else Retry(timeout=0)

    def require_standby(name):
        sql.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
        sql.execute("SELECT pg_reload_conf()")
        wait_until(lambda: sql.execute("SHOW synchronous_standby_names").fetchone() == (name,))
        sql.execute("CHECKPOINT")  # its process is the one that tells sessions to wait

    def waiting():
        return sql.execute("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'").fetchone()

    with psycopg.connect(url, autocommit=True) as sql, journal_on(url, retry) as journal, ThreadPoolExecutor() as pool:
        accepted(journal, run.start())
        require_standby("absent")
        try:
            answer = pool.submit(accepted, journal, run.condemn("k", id="once"))
            sql.execute("SELECT pg_terminate_backend(%s, 60000)", wait_until(waiting))
            if not retry.timeout:
                assert isinstance(answer.exception(), errors.DatabaseUnreachable)
                answer = pool.submit(accepted, journal, run.condemn("k", id="once"))
            wait_until(lambda: waiting() or answer.done())
            assert not answer.done()
        finally:
            require_standby("")
        assert answer.result()["condemned"] == ["k"]
        assert_whole_log(sql, 2, run.run)
