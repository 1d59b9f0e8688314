"""A job, its collector and PostgreSQL, while the wall clock of each jumps its own way.

The server runs under libfaketime. That breaks Python's `time.sleep`, so the other processes get another `time.time`.
"""

import random
import tempfile
import time
from pathlib import Path

import pytest

from prefix_ledger.postgres import schema
from prefix_ledger.postgres.connections import connect
from prefix_ledger.postgres.embedded import binaries
from tests.support.jobs.steady_job import LONG, SteadyJob
from tests.support.processes import run, wait_until
from tests.support.services.servers import own_server
from tests.support.tools import tool

pytestmark = pytest.mark.peers

HOUR = 3600


def set_clock(file, offset):
    file.with_suffix(".new").write_text(f"{offset:+d}\n")
    file.with_suffix(".new").chmod(0o644)
    file.with_suffix(".new").replace(file)


@pytest.fixture
def server_clock():
    with tempfile.TemporaryDirectory() as folder:  # unlike pytest's, one that the server's user can be let into
        Path(folder).chmod(0o755)
        set_clock(file := Path(folder, "server.clock"), 0)
        yield file


@pytest.fixture
def server(tmp_path, monkeypatch, server_clock):
    options = binaries.process_options()
    options["env"] |= {
        "LD_PRELOAD": run(tool("faketime"), "-f", "+0", "printenv", "LD_PRELOAD").stdout.strip(),
        "FAKETIME_TIMESTAMP_FILE": str(server_clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
    with own_server(tmp_path / "server") as server:
        schema.migrate(server.url())
        monkeypatch.setattr(binaries, "process_options", lambda: options)
        server.restart()
        mapped = Path(f"/proc/{server.pid()}/maps").read_text().split()
        shared = [Path(name) for name in mapped if name.startswith("/dev/shm/faketime_shm_")]
        yield server
    for file in shared:  # libfaketime tidies up only after a clean exit
        file.unlink(missing_ok=True)
        file.with_name("sem." + file.name.replace("shm", "sem")).unlink(missing_ok=True)


def test_clocks_that_jump_back_and_forth(server, server_clock, tmp_path):
    chance = random.Random(4)
    clocks = [server_clock, *(tmp_path / f"{role}.clock" for role in ("trainer", "worker", "collector"))]
    for clock in clocks:
        set_clock(clock, 0)
    with SteadyJob(server.url(), tmp_path) as job:
        job.start()
        for _ in range(10 if LONG else 1):
            for shift in range(len(clocks)):
                offsets = [chance.randint(1, 9) * size for size in (-1000 * HOUR, HOUR, -HOUR, 1000 * HOUR)]
                offsets = offsets[shift:] + offsets[:shift]
                for clock, offset in zip(clocks, offsets, strict=True):
                    set_clock(clock, offset)
                seen = [job.value("SELECT now()").timestamp(), job.trainer.clock(), job.workers["w0"].clock()]
                assert [round((each - time.time()) / HOUR) * HOUR for each in seen] == offsets[:3]
                job.carries_on()
        job.ends_well()
        assert job.collector_problems() == set()


def test_a_frozen_holder_is_ended_although_the_servers_clock_has_gone_back(server, server_clock):
    ending = (
        "SELECT ledger_state.end_stalled_writers(array_agg(objid::integer)) FROM pg_locks WHERE locktype = 'advisory'"
    )
    with connect(server.url(), autocommit=False) as holder, connect(server.url()) as waiter:
        holder.execute("SELECT pg_advisory_xact_lock(1886153831, 1)")
        set_clock(server_clock, -HOUR)
        wait_until(lambda: waiter.execute(ending).fetchone()[0], timeout=60)
        holder.close()
