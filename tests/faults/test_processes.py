"""A job and its collectors while processes freeze, race, fork and crowd each other."""

import json
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from psycopg.conninfo import make_conninfo

from prefix_ledger import errors
from tests.support.jobs.steady_job import LONG, SteadyJob
from tests.support.jobs.steady_roles import RUN
from tests.support.journals import journal_on
from tests.support.processes import spawn_cli


@pytest.fixture
def job(url, tmp_path):
    with SteadyJob(url, tmp_path) as job:
        yield job


@contextmanager
def applying(job):
    """`apply` on the job's run, fed all the while. Its commands have no ids, so the log would show any repeat."""
    url, done = make_conninfo(job.url, application_name="apply"), threading.Event()

    def feed():
        sent = []
        while not done.wait(0.05):
            sent.append([f"stray-{len(sent)}"])
            print(json.dumps({"op": "condemn", "run": RUN, "keys": sent[-1]}), file=process.stdin, flush=True)
        process.stdin.close()
        return sent

    with (
        (job.folder / "answers").open("w+") as answers,
        ThreadPoolExecutor() as pool,
        spawn_cli("apply", "-", "--url", url, stdin=subprocess.PIPE, stdout=answers) as process,
    ):
        feeding = pool.submit(feed)
        try:
            yield process
        finally:
            done.set()
        keys = feeding.result()
        assert process.wait(240) == 0
        answers.seek(0)
        assert [json.loads(line)["condemned"] for line in answers] == keys
    recorded = job.rows("SELECT data -> 'keys' FROM ledger.events WHERE pid = %s ORDER BY position", process.pid)
    assert [named for (named,) in recorded] == keys


HOLDERS = """
SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND datname = current_database() AND application_name = %s
  AND wait_event_type = 'Client'
"""


@pytest.mark.slow
def test_a_writer_that_is_frozen_at_a_random_moment_hardly_ever_holds_the_lock(job):
    """Only a batch that was outdated several times, or that opens a launch, takes the lock before it is decided."""
    chance, held = random.Random(3), []
    job.start()
    with applying(job) as apply, journal_on(job.direct) as other:
        puppets = {"trainer": job.trainer, "w0": job.workers["w0"], "collector": job.collectors[0]}
        victims = {"apply": apply.pid, **{name: puppet.process.pid for name, puppet in puppets.items()}}
        for name, pid in [*victims.items()] * (250 if LONG else 25):
            time.sleep(chance.uniform(0, 0.02))
            os.kill(pid, signal.SIGSTOP)
            try:
                held.append(bool(job.rows(HOLDERS, name)))
                assert other.apply([{"op": "condemn", "run": RUN, "keys": []}])[0]["ok"]
            finally:
                os.kill(pid, signal.SIGCONT)
    job.ends_well()
    print(f"the lock was held at {sum(held)} of {len(held)} moments")
    assert sum(held) <= len(held) // 50


@pytest.mark.slow
@pytest.mark.parametrize("over_a_running_one", [False, True], ids=["first", "later"])
def test_two_launches_at_once(job, over_a_running_one):
    if over_a_running_one:
        job.start()
    else:
        job.new_collector()
    earlier = [job.trainer] if over_a_running_one else []
    rivals = [job.new_trainer(), job.new_trainer()]
    for method, args in [("attribute", ["commits"]), ("launch", [])]:  # both are connected before either launches
        for rival in rivals:
            rival.ask(method, *args)
        launches = [rival.answer() for rival in rivals]
    assert sorted(launches) == [len(earlier) + 1, len(earlier) + 2]
    (lost, loser), (won, job.trainer) = sorted(zip(launches, rivals, strict=True))
    for shard in job.shards:
        job.new_worker(shard).join(shard, won)
        with pytest.raises(errors.StaleLaunch):
            job.new_worker(shard).join(shard, lost)
    job.until(lambda: not any(trainer.is_training() for trainer in (loser, *earlier)))
    job.ends_well(undisturbed=False)
    since = job.value("SELECT max(position) FROM ledger.events WHERE type = 'restore'")
    accepted = "SELECT DISTINCT pid FROM ledger.events WHERE type IN ('admit', 'retire', 'commit') AND position > %s"
    assert job.rows(accepted, since) == [(job.trainer.process.pid,)]


def test_workers_and_visitors_forked_from_a_connected_trainer(job):
    job.trainer = job.new_trainer()
    job.trainer.launch()
    job.until(lambda: job.count("prepare"))  # it is now asking for the fragments, again and again
    job.trainer.fork_workers()
    job.new_collector()
    job.carries_on()
    visitors = [job.trainer.fork_a_visitor(f"visit-{number}") for number in range(50 if LONG else 10)]
    job.ends_well()
    visits = job.rows("SELECT pid FROM ledger.events WHERE pid = ANY (%s) ORDER BY position", visitors)
    assert [pid for (pid,) in visits] == visitors
    assert "cannot reach" not in (job.folder / "job.log").read_text(), "a child ended its parent's connection"


@pytest.mark.slow
def test_32_writers_and_3_collectors(url, tmp_path, database):
    with SteadyJob(url, tmp_path, shards=32, per_shard=1, pace=1) as job:
        job.start(collectors=3)
        time.sleep(60 if LONG else 0)
        job.ends_well()
        assert job.value("SELECT count(DISTINCT pid) FROM ledger.events WHERE type = 'seal'") == 32
        assert job.collector_problems() == set()
        job.kill()
        # A session's statistics are in once it has ended.
        job.until(lambda: job.value("SELECT count(*) FROM pg_stat_activity WHERE datname = %s", database) == 1)
        assert job.value("SELECT deadlocks FROM pg_stat_database WHERE datname = %s", database) == 0
