"""A job and its collector while the store is away, full, read-only or damaged."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from prefix_ledger import Ledger, errors
from prefix_ledger.gc import collect
from tests.support.jobs.steady_job import SteadyJob
from tests.support.jobs.steady_roles import PARKED_AT, RUN
from tests.support.processes import spawn, wait_until


class Disk:
    """A small tmpfs, mounted at `store` in a namespace that ends with the test. /proc leads others into it."""

    def __init__(self, shell, folder):
        self._shell = shell
        self.store = Path(f"/proc/{shell.pid}/root{folder}/store")
        self.do("mkdir disk store && mount -t tmpfs -o size=16m,nr_inodes=4096 disk disk && mount --bind disk store")

    def succeeds(self, command):
        print(f"{command}; echo $?", file=self._shell.stdin, flush=True)
        return self._shell.stdout.readline() == "0\n"

    def do(self, command):
        assert self.succeeds(command), command


@pytest.fixture
def disk(tmp_path):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    with spawn(*unshare, "sh", cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        yield Disk(shell, tmp_path)


@pytest.fixture
def job(url, tmp_path):
    with SteadyJob(url, tmp_path) as job:
        yield job


@pytest.fixture
def job_on_disk(url, tmp_path, disk):
    with SteadyJob(url, tmp_path, store=disk.store) as job:
        yield job


@contextmanager
def garbage_waiting(job):
    """Keeps what the job lets go of meanwhile, so that there is work for a collector once the fault has struck."""
    with Ledger.connect(job.direct) as ledger:

        def hold(held):
            assert ledger.apply([{"op": "hold", "run": RUN, "name": "test", "held": held}])[0]["ok"]

        hold(True)
        retired = job.count("retire")
        job.until(lambda: job.count("retire") > retired + 2 * job.per_shard * len(job.shards))
        yield lambda: hold(False)


def deleted_keys(job):
    return job.value("SELECT count(*) FROM ledger.protection WHERE state = 'deleted'")


def test_the_store_away(job):
    job.start()
    with job.held_back_by_an_outage() as outlast:
        job.store.rename(job.folder / "away")
        outlast()
        job.until(lambda: "wrong_store" in job.collector_problems())
        assert not job.store.exists()
        (job.folder / "away").rename(job.store)
    job.ends_well()


@pytest.mark.peers
def test_a_store_that_is_not_mounted_is_not_taken_for_empty(job_on_disk, disk):
    job = job_on_disk
    job.start()
    with garbage_waiting(job) as let_go, job.held_back_by_an_outage() as outlast:
        disk.do("umount --lazy store")
        (job.store / RUN).mkdir()  # as a start-up script might
        deleted = deleted_keys(job)
        let_go()
        outlast()
        job.until(lambda: "wrong_store" in job.collector_problems())
        assert list(collect(job.url)[0].problems) == ["wrong_store"]
        for newcomer in (job.verify, job.new_trainer().launch):
            with pytest.raises(errors.WrongStore, match="mounted"):
                newcomer()
        assert (deleted_keys(job), list((job.store / RUN).iterdir())) == (deleted, [])
        disk.do("mount --bind disk store")
    job.ends_well()


@pytest.mark.peers
def test_a_read_only_store(job_on_disk, disk):
    job = job_on_disk
    job.start()
    with garbage_waiting(job) as let_go, job.held_back_by_an_outage() as outlast:
        wait_until(lambda: disk.succeeds("mount -o remount,bind,ro store"))  # not while a file is being written
        deleted, packs = deleted_keys(job), job.packs()
        let_go()
        outlast()
        job.until(lambda: "delete_failed" in job.collector_problems())
        assert (deleted_keys(job), job.packs()) == (deleted, packs)
        assert job.verify().faults == []
        disk.do("mount -o remount,bind,rw store")
    job.ends_well()


def fill(job, what):
    """True if there was no room to begin with."""
    filler = job.store / "filler"
    filler.mkdir(exist_ok=True)
    before = os.statvfs(filler)
    with pytest.raises(OSError, match="No space left"):
        for number in range(len(os.listdir(filler)), 10**6):
            (filler / str(number)).write_bytes(bytes(2**20 if what == "bytes" else 0))
    return (before.f_bavail if what == "bytes" else before.f_favail) == 0


@pytest.mark.peers
@pytest.mark.parametrize("what", ["bytes", "inodes"])
def test_a_full_disk_stops_the_job_and_not_the_collector_that_makes_room(job_on_disk, what):
    job = job_on_disk
    job.start()
    with garbage_waiting(job) as let_go, job.held_back_by_an_outage() as outlast:
        job.trainer.pause()
        job.until(lambda: job.trainer.attribute("is_parked"))
        job.until(
            lambda: job.rows("SELECT DISTINCT tokens FROM ledger.calls WHERE state = 'running'") == [(PARKED_AT,)]
        )
        job.until(lambda: fill(job, what))
        job.trainer.resume()
        outlast()
        assert "No space left" in (job.folder / "job.log").read_text()
        let_go()
    shutil.rmtree(job.store / "filler")  # only now, when a seal has gone into the room that the collector made
    job.ends_well()


def flip_a_bit(data):
    return data[:-9] + bytes([data[-9] ^ 4]) + data[-8:]


def truncate(data):
    return data[:-9]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_bit, truncate])
def test_damaged_prefixes_and_terminal_rows_never_reach_the_trainer(job, damage):
    job.start()
    job.park("w0")
    job.trainer.pause()
    job.until(lambda: job.trainer.attribute("is_parked"))
    calls = "SELECT DISTINCT shard, complete, state, tokens = %s FROM ledger.rollouts"
    calls += " LEFT JOIN ledger.calls USING (rollout)"
    settled = {("w0", False, "running", True), ("w0", False, "sealed", False), ("w1", True, "sealed", False)}
    job.until(lambda: set(job.rows(calls, PARKED_AT)) == settled)
    job.workers["w0"].kill()
    live = {key for (key,) in job.rows("SELECT key FROM ledger.protection WHERE reason IN ('prefix', 'terminal_row')")}
    for pack in {key.partition("#")[0] for key in live}:
        path = job.store / RUN / ".packs" / pack
        path.write_bytes(damage(path.read_bytes()))
    verdict = job.verify()
    assert verdict.store.bad > 0
    assert {fault.check for fault in verdict.faults} == {"store"}

    generated = job.tokens_generated()
    job.new_worker("w0").pause()
    job.workers["w0"].join("w0", job.launch)
    wait_until(lambda: len(job.failures()) + len(job.workers["w0"].waiting()[0]) == job.per_shard)
    job.workers["w0"].kill()
    assert (job.take_failures(), job.tokens_generated()) == ({"PayloadCorrupt"}, generated)

    job.new_worker("w0").join("w0", job.launch, on_mismatch="restart")
    job.trainer.resume()
    job.until(
        lambda: not job.rows("SELECT FROM ledger.protection WHERE state = 'protected' AND key = ANY (%s)", [*live])
    )
    job.ends_well(undisturbed=False)
    assert job.trainer.attribute("damaged")
    assert job.value("SELECT count(*) FROM ledger.events WHERE data ->> 'restart' LIKE 'payload_corrupt%'") > 0
