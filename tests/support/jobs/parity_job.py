"""A job of real processes, for the parity tests to drive and inspect. Each of their modules takes the two fixtures."""

import itertools
import json
from collections import Counter
from contextlib import closing

import psycopg
import pytest

from tests.support.jobs import parity_engine as engine
from tests.support.jobs.parity_roles import Collector, Shard, Trainer
from tests.support.jobs.puppets import Puppet
from tests.support.processes import wait_until

ROLLOUTS = [f"{kind}.0" for kind in engine.KINDS]

_numbers = itertools.count()


class Job:
    trainer_role, shard_role = Trainer, Shard

    def __init__(self, url, folder):
        self.url, self.folder, self.name = url, folder, f"job-{next(_numbers)}"
        self.store, self.jam, self.collector_log = folder / "store", folder / "jam", folder / "gc.log"
        self.shards, self.states, self.trainer = {}, {}, None
        self._puppets = []
        self._sql = psycopg.connect(url, autocommit=True)
        self.collector = self._spawn(Collector, url, self.name, self.jam, self.collector_log)

    def close(self):
        for puppet in self._puppets:
            puppet.kill()
        self._sql.close()

    def _spawn(self, role, *args):
        self._puppets.append(Puppet(role, *args))
        return self._puppets[-1]

    def new_trainer(self):
        self.trainer = self._spawn(self.trainer_role, self.url, self.name, self.store)
        return self.trainer

    def new_shard(self, name):
        self.shards[name] = self._spawn(self.shard_role, self.url, self.name, name, self.launch, self.folder / "work")
        return self.shards[name]

    def join(self, name):
        self.states[name] = self.new_shard(name).join()
        return self.shards[name]

    def restore(self, shards="a", **target):
        """Starts a trainer and its shards, a letter each. Returns the checkpoint restored."""
        self.launch, restored = self.new_trainer().start(list(shards), **target)
        self.shards, self.states = {}, {}
        for name in shards:
            self.join(name)
        return restored

    def start(self, shards="a", **settings):
        self.restore(shards, **settings)
        self.trainer.admit(dict(zip(ROLLOUTS, itertools.cycle(shards))))
        return self.shards[shards[0]]

    def each(self, method, *args):
        for shard in self.shards.values():
            shard.ask(method, *args)
        return {name: shard.answer() for name, shard in self.shards.items()}

    def checkpoint(self):
        number = self.trainer.prepare()
        self.each("contribute", number)
        self.trainer.commit()
        return number

    def let_the_collector_catch_up(self):
        """So that whatever it would wrongly take is gone before it is needed."""
        wait_until(lambda: not self.rows("SELECT 1 FROM ledger.protection WHERE run = %s AND state = 'collectable'"))

    def crash(self):
        for puppet in (self.trainer, *self.shards.values()):
            puppet.kill()
        self.let_the_collector_catch_up()

    def crash_and_restore(self, shards="a", **target):
        self.crash()
        return self.restore(shards, **target)

    def restart_shard(self, name="a"):
        """The trainer and the other shards live on."""
        self.shards[name].kill()
        self.let_the_collector_catch_up()
        return self.join(name)

    def finish(self):
        """What the trainer gets."""
        self.each("finish")
        self.let_the_collector_catch_up()
        results = self.trainer.read()
        self.give_everything_up()
        return results

    def give_everything_up(self):
        """The log must show no breach of the rule, and the store must end up empty."""
        self.trainer.give_everything_up()
        self.jam.unlink(missing_ok=True)
        wait_until(lambda: not self.files())
        assert self.rows("SELECT * FROM ledger.violations WHERE run = %s") == []

    def rows(self, query, *parameters):
        return self._sql.execute(query, (self.name, *parameters)).fetchall()

    def events(self, *types):
        """The type, the fields and the answer of each, in order."""
        query = "SELECT type, data, answer FROM ledger.events WHERE run = %s AND type = ANY(%s) ORDER BY position"
        return self.rows(query, list(types))

    def refusals(self):
        return [code for (code,) in self.rows("SELECT code FROM ledger.refusals WHERE run = %s ORDER BY position")]

    def calls(self, turn):
        """The state and length of each rollout's call, as the ledger has them."""
        query = "SELECT rollout, state, tokens FROM ledger.calls WHERE run = %s AND call = %s"
        return {rollout: (state, tokens) for rollout, state, tokens in self.rows(query, f"turn-{turn}")}

    def held_by(self, checkpoint, turn):
        """The kinds of payload that the checkpoint holds of these calls, each with its number of keys."""
        query = "SELECT kind FROM ledger.holders WHERE run = %s AND checkpoint = %s AND call = %s"
        return Counter(kind for (kind,) in self.rows(query, checkpoint, f"turn-{turn}"))

    def checkpoint_states(self):
        return dict(self.rows("SELECT checkpoint, state FROM ledger.checkpoints WHERE run = %s"))

    def files(self):
        return {path.name for path in (self.store / self.name / ".packs").glob("*")}

    def unrecorded_files(self):
        keys = self.rows("SELECT key FROM ledger.protection WHERE run = %s")
        return self.files() - {key.partition("#")[0] for (key,) in keys}

    def work(self, what):
        """What the engine and the tool have done, in all processes."""
        notes = map(json.loads, (self.folder / "work").read_text().split("\n")[:-1])
        return [tuple(note[1:]) for note in notes if note[0] == what]

    def requests(self, turn):
        """The length of the prefix in each request that the engine got, by rollout."""
        found = {rollout: [] for rollout in ROLLOUTS}
        for rollout, its_turn, prefix, budget in self.work("request"):
            assert prefix + budget == engine.kind_of(rollout).max_tokens
            if its_turn == turn:
                found[rollout].append(prefix)
        return found

    def regenerated(self):
        """The positions that the engine generated more than once, by rollout and turn."""
        found = {}
        for (rollout, turn, position), times in sorted(Counter(self.work("token")).items()):
            if times > 1:
                found.setdefault((rollout, turn), []).append(position)
        return found

    def repeated_tool_calls(self):
        return {call for call, times in Counter(self.work("tool")).items() if times > 1}


def everywhere(value, rollouts=ROLLOUTS):
    return dict.fromkeys(rollouts, value)


def in_every_call(turn, start, end=None, rollouts=ROLLOUTS):
    """What `regenerated` gives if these positions of each rollout were, by default up to the call's end."""
    return {(name, turn): list(range(start, end or engine.kind_of(name).tokens)) for name in rollouts}


@pytest.fixture
def job(module_url, tmp_path):
    with closing(Job(module_url, tmp_path)) as job:
        yield job


@pytest.fixture(scope="module")
def unbroken(module_url, tmp_path_factory):
    """What the trainer gets from a run with no cut, checkpoint or crash."""
    with closing(Job(module_url, tmp_path_factory.mktemp("unbroken"))) as job:
        job.start()
        return job.finish()
