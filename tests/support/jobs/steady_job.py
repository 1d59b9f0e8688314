"""A trainer, workers and collectors that keep going by themselves, for a test to inflict faults on.

With SOAK=1, faults last as long and come as often as they might in production.
"""

import json
import os
import time
from contextlib import contextmanager

import psycopg
from psycopg.conninfo import make_conninfo

from prefix_ledger.audit.verify.verifier import verify
from tests.support.jobs.puppets import Puppet
from tests.support.jobs.steady_roles import RUN, Collector, Trainer, Worker, unbroken
from tests.support.processes import wait_until

LONG = os.environ.get("SOAK", "") not in ("", "0")
OUTAGE_SECONDS = 60 if LONG else 1.5


class SteadyJob:
    """Its processes use `url`, each under its own application_name. The test's own queries use `direct`."""

    def __init__(self, url, folder, *, direct=None, store=None, shards=2, per_shard=3, pace=0.1):
        self.url, self.direct, self.folder, self.store = url, direct or url, folder, store or folder / "store"
        self.shards, self.per_shard, self.pace = [f"w{n}" for n in range(shards)], per_shard, pace
        self.trainer, self.workers, self.collectors, self._puppets = None, {}, [], []
        for name in ("failures", "tokens", "gc.log"):
            (folder / name).touch()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def kill(self):
        while self._puppets:
            self._puppets.pop().kill()
        self.workers, self.collectors = {}, []

    def _spawn(self, role, name, *args):
        self._puppets.append(Puppet(role, make_conninfo(self.url, application_name=name), *args))
        return self._puppets[-1]

    def new_trainer(self):
        return self._spawn(Trainer, "trainer", self.folder, self.store, self.shards, self.per_shard)

    def new_worker(self, shard):
        self.workers[shard] = self._spawn(Worker, shard, self.folder, self.pace)
        return self.workers[shard]

    def new_collector(self):
        self.collectors.append(self._spawn(Collector, "collector", self.folder))

    def start(self, collectors=1, **target):
        self.trainer = self.new_trainer()
        self.launch = self.trainer.launch(**target)
        for shard in self.shards:
            self.new_worker(shard).ask("join", shard, self.launch)
        for worker in self.workers.values():
            worker.answer()
        for _ in range(collectors):
            self.new_collector()
        self.carries_on()

    def rows(self, query, *parameters):
        with psycopg.connect(self.direct, autocommit=True) as sql:
            return sql.execute(query, parameters or None).fetchall()

    def value(self, query, *parameters):
        return self.rows(query, *parameters)[0][0]

    def count(self, event):
        return self.value("SELECT count(*) FROM ledger.events WHERE type = %s", event)

    def tokens_generated(self):
        return (self.folder / "tokens").stat().st_size

    def packs(self):
        return {path.name for path in (self.store / RUN / ".packs").glob("*")}

    def take_failures(self):
        """The types of the errors that have ended threads."""
        found = {kind for kind, _ in self.failures()}
        (self.folder / "failures").write_text("")
        return found

    def failures(self):
        return list(map(json.loads, (self.folder / "failures").read_text().split("\n")[:-1]))

    def collector_problems(self):
        lines = (self.folder / "gc.log").read_text().split("\n")[:-1]
        return {cause for line in lines if line.startswith("{") for cause in json.loads(line).get("problems", ())}

    def until(self, condition):
        """Fails as soon as any process does."""

        def healthy_and_true():
            assert not (failures := self.failures()), failures[0][1]
            assert all(collector.process.is_alive() for collector in self.collectors), "a collector has ended"
            return condition()

        healthy_and_true.__qualname__ = f"the condition at line {condition.__code__.co_firstlineno}"
        return wait_until(healthy_and_true, timeout=1200 if LONG else 240, interval=0.1)

    def carries_on(self):
        """Returns once the job has learned more, committed that, and had something collected."""
        deleted, retired = self.count("deleted"), self.count("retire")
        self.until(lambda: self.count("retire") > retired)
        commits = self.trainer.attribute("commits")
        self.until(lambda: self.trainer.attribute("commits") > commits)
        self.until(lambda: not self.collectors or self.count("deleted") > deleted)

    def park(self, *shards):
        """Returns once each of these shards' rollouts is in the middle of its last call."""
        for shard in shards:
            self.workers[shard].pause()
        self.until(lambda: all(len(self.workers[shard].waiting()[0]) == self.per_shard for shard in shards))

    @contextmanager
    def held_back_by_an_outage(self):
        """Gives a function to call once the outage has begun, which sees it out.

        Every running call must get to its end meanwhile, and then wait in `seal` with no token more.
        """
        self.park(*self.shards)
        parked = {shard: worker.waiting()[0] for shard, worker in self.workers.items()}
        before, sealed = self.tokens_generated(), self.count("seal")

        def outlast():
            for worker in self.workers.values():
                worker.resume()
            self.until(lambda: {shard: worker.waiting()[1] for shard, worker in self.workers.items()} == parked)
            generated = self.tokens_generated()
            time.sleep(OUTAGE_SECONDS)
            assert before < generated == self.tokens_generated()
            assert {shard: worker.waiting()[1] for shard, worker in self.workers.items()} == parked

        yield outlast
        self.until(lambda: self.count("seal") > sealed)

    def verify(self):
        return verify(RUN, self.direct, store=True)

    def ends_well(self, *, undisturbed=True):
        """`undisturbed` adds that no process had to start again, no token came twice and nothing was refused."""
        self.carries_on()
        verdict = self.verify()  # while the job runs, so that there are prefixes and terminal rows to check
        assert (verdict.faults, verdict.store.not_restorable) == ([], [])
        assert verdict.store.match_digest > 0
        self.trainer.stop_admitting()
        self.until(lambda: not self.trainer.is_training())
        assert self.failures() == []
        learned, admitted = self.trainer.attribute("learned"), self.trainer.attribute("admitted")
        assert sorted(learned) == sorted([f"r{n}", unbroken(f"r{n}")] for n in range(admitted))
        if undisturbed:
            assert self.tokens_generated() == sum(len(ids) for _, calls in learned for _, ids, _ in calls)
            assert [self.count(op) for op in ("restore", "join", "retire")] == [0, len(self.shards), admitted]
            assert self.rows("SELECT op, code FROM ledger.events WHERE type = 'refused'") == []
        self.trainer.give_everything_up()
        self.until(lambda: not self.packs() and not self.rows("SELECT FROM ledger.protection WHERE state <> 'deleted'"))
        assert self.verify().faults == []
        assert self.rows("SELECT * FROM ledger.violations") == []
        assert self.value("SELECT count(*) = max(position) FROM ledger.events")
        assert "unexpected" not in self.collector_problems()
