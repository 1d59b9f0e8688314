"""Timeouts and interrupts while the database is away or frozen. With this `Retry`, a miss would take an hour."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from prefix_ledger import AsyncLedger, Ledger, Retry, errors
from prefix_ledger.client import checkpoint as checkpoint_module
from prefix_ledger.postgres import connections, schema
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.journal import Journal
from tests.support.job import ask, generate
from tests.support.processes import spawn, wait_until
from tests.support.services.servers import own_server, signal_server

pytestmark = pytest.mark.timeout(120)

PATIENT = Retry(timeout=3600)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with own_server(tmp_path_factory.mktemp("deadlines") / "server") as server:
        schema.migrate(server.url())
        yield server


@contextmanager
def frozen(server):
    signal_server(server, signal.SIGSTOP)
    try:
        yield
    finally:
        signal_server(server, signal.SIGCONT)


@contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


@pytest.mark.parametrize("outage", [frozen, stopped])
def test_every_timeout_holds_and_the_checkpoint_can_be_committed_afterwards(server, tmp_path, outage):
    async def commit_later(ledger):
        [checkpoint] = await (await ledger.attach(run.name)).checkpoints()
        with outage(server):
            calls = (lambda: opened.commit(0.1), lambda: opened.wait(0.1))
            return await asyncio.gather(*map(asyncio.to_thread, calls), checkpoint.commit(0.1), return_exceptions=True)

    async def main():
        async with await AsyncLedger.connect(server.url(), retry=PATIENT) as ledger:
            return await commit_later(ledger)

    with Ledger.connect(server.url(), retry=PATIENT) as ledger:
        run = ledger.start_or_restore(outage.__name__, ["w0"], tmp_path)
        shard = ledger.join(run.name, "w0")
        generate(ask(shard.rollout("a")), 1)
        shard.contribute(opened := run.prepare(0))
        assert [type(each) for each in asyncio.run(main())] == [errors.DatabaseUnreachable] * 3
        assert (opened.commit(), opened.status().state) == ([], "committed")


def test_a_commit_that_finds_its_run_locked_ends_in_time_and_can_be_repeated(url, job, monkeypatch):
    shard, _ = job.start()
    job.save(shard, weight_version=1)
    job.save(shard, weight_version=2)
    monkeypatch.setattr(checkpoint_module, "GRACE_SECONDS", 0.5)
    shard.contribute(opened := job.run.prepare(3))
    with Database(url) as database, Journal(database).locked("job"), pytest.raises(errors.DatabaseUnreachable):
        opened.commit(timeout=0)
    monkeypatch.undo()
    assert [each.number for each in opened.commit()] == [1]


def test_retries_end_on_a_frozen_server_for_all_who_wait(server, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "_FIRST_PROBE_SECONDS", 0.2)
    with (
        Ledger.connect(f"{server.url()}&connect_timeout=2", retry=Retry(timeout=1)) as reader,
        Ledger.connect(f"{server.url()}&connect_timeout=2", retry=Retry(timeout=1)) as writer,
        ThreadPoolExecutor(101) as pool,
    ):
        run = writer.start_or_restore("silent", ["w0"], tmp_path)
        seen = reader.attach("silent")
        with frozen(server):  # were the readers to find that out one by one, they would need 200 s
            asked = [pool.submit(run.admit, "a", "w0"), *(pool.submit(seen.live) for _ in range(100))]
            assert {type(each.exception()) for each in asked} == {errors.DatabaseUnreachable}
        assert "stopped answering" in str(asked[0].exception())
        run.admit("a", "w0", exist_ok=True)
        assert seen.live() == ["a"]


def test_one_frozen_session_is_replaced(url, monkeypatch):
    monkeypatch.setattr(connections, "_FIRST_PROBE_SECONDS", 0.2)
    with Database(url, PATIENT) as database:
        [(session,)] = database.rows("SELECT pg_backend_pid()")
        wait_until(lambda: psutil.Process(session).status() == psutil.STATUS_SLEEPING)
        os.kill(session, signal.SIGSTOP)
        try:
            assert database.rows("SELECT pg_backend_pid()") != [(session,)]
        finally:
            os.kill(session, signal.SIGCONT)


def test_a_slow_statement_is_not_taken_for_a_frozen_server(url, monkeypatch):
    monkeypatch.setattr(connections, "_FIRST_PROBE_SECONDS", 0.3)
    with Database(url, Retry(timeout=0)) as database:
        assert database.rows("SELECT 7 FROM pg_sleep(1.5)") == [(7,)]
        with Journal(database).locked("run") as transaction:
            assert transaction.run([("SELECT 7 FROM pg_sleep(1.5)", None)]) == [[(7,)]]


INTERRUPTED = """
import asyncio, sys
from prefix_ledger import AsyncLedger, Ledger, Retry

url, store, name = sys.argv[1:]

def plain():
    with Ledger.connect(url, retry=Retry(timeout=3600)) as ledger:
        run = ledger.start_or_restore(name, ["w0"], store)
        with ledger.join(name, "w0") as shard:
            shard.rollout("a").call("t", [1], max_tokens=9).append([1], [0.0])
            input("ready\\n")
            print("waiting", flush=True)
            run.admit("b", "w0")

async def in_asyncio():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)  # so that any signal wakes an idle loop
    async with await AsyncLedger.connect(url, retry=Retry(timeout=3600)) as ledger:
        run = await ledger.start_or_restore(name, ["w0"], store)
        async with await ledger.join(name, "w0") as shard:
            (await (await shard.rollout("a")).call("t", [1], max_tokens=9)).append([1], [0.0])
            input("ready\\n")
            print("waiting", flush=True)
            await run.live()

plain() if name == "plain" else asyncio.run(in_asyncio())
"""


def test_ctrl_c_gets_out_of_with_blocks_and_the_process_ends(server, tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + INTERRUPTED
    command = (sys.executable, "-c", program, server.url(), tmp_path)
    with spawn(*command, "plain", **pipes) as plain, spawn(*command, "asyncio", **pipes) as in_asyncio:
        assert [each.stdout.readline().strip() for each in (plain, in_asyncio)] == ["ready"] * 2
        with frozen(server):
            for each in (plain, in_asyncio):
                print(file=each.stdin, flush=True)
                assert each.stdout.readline().strip() == "waiting"
                each.send_signal(signal.SIGINT)
            assert [each.wait(60) for each in (plain, in_asyncio)] == [-signal.SIGINT] * 2
