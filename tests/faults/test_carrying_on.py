"""A training job and its collector, when the database or the store goes away for good, each in its own way."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psycopg
import pytest

from prefix_ledger.postgres import schema
from tests.support.jobs.steady_job import LONG
from tests.support.outages import IMPATIENCE
from tests.support.processes import ROOT, spawn
from tests.support.services.servers import own_server, signal_server

pytestmark = pytest.mark.slow

PROGRAM = f"{'' if LONG else IMPATIENCE}import tests.support.jobs.carrying_on"


def read_only(server, store):
    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        admin.execute("SELECT pg_reload_conf()")


def emptied(server, store):
    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute("DROP SCHEMA ledger, ledger_state CASCADE")


def frozen_store(server, store):
    """Opening a pipe that has no writer hangs, as a file on a dead mount does."""
    os.mkfifo(store / "pipe")
    (store / "pipe").replace(store / "job/.run")


FAULTS = {
    "killed database": lambda server, store: signal_server(server, signal.SIGKILL),
    "frozen database": lambda server, store: signal_server(server, signal.SIGSTOP),
    "read-only database": read_only,
    "emptied database": emptied,
    "frozen store": frozen_store,
    "deleted store": lambda server, store: shutil.rmtree(store),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_ends_with_the_weights_of_an_unbroken_job(fault, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with own_server(tmp_path / "server") as server:
        schema.migrate(server.url())
        env = {"PREFIX_LEDGER_URL": server.tcp_url()}
        with spawn(sys.executable, "-c", PROGRAM, tmp_path / "store", env=env, cwd=ROOT, **pipes) as job:

            def step():
                print(file=job.stdin, flush=True)
                return json.loads(job.stdout.readline())

            steps = [step() for _ in range(3)]
            FAULTS[fault](server, tmp_path / "store")
            time.sleep(0.2)
            steps += [step() for _ in range(5)]
            job.stdin.close()
            started = time.monotonic()
            status = job.wait(120)
            if fault == "frozen database":
                signal_server(server, signal.SIGCONT)
            print(
                f"waits: {sum(each['seconds'] for each in steps):.1f} s, and {time.monotonic() - started:.1f} s to exit"
            )
    assert status == 0
    total, expected = 300, []
    for number in range(16):
        total += 300 * (total % 7 + 1)
        expected += [total] * (number % 2)
    assert [each["sum"] for each in steps] == expected
    assert [each["protected"] for each in steps] == [1] * 3 + [0] * 5
