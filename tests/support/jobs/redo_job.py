"""A job of real processes that trains in steps, saves its weights every few, and has a redo log.

Its weights are a digest of all that they have learned from, and every token depends on them.
"""

import hashlib
import itertools
import json
import os

from tests.support.jobs import parity_engine as engine
from tests.support.jobs.parity_job import Job
from tests.support.jobs.parity_roles import Shard, Trainer
from tests.support.jobs.puppets import reach

STEPS, STEPS_BETWEEN_SAVES = 7, 3


def batch(step):
    return [f"{kind}.{step}" for kind in ("eos", "length", "stop_token")]


class RedoTrainer(Trainer):
    def start(self, shards):
        self.saved = self.store.with_name("weights")
        self.step, self.weights = json.loads(self.saved.read_text()) if self.saved.exists() else (0, "")
        return super().start(shards, redo=True, weight_version=self.step)

    def position(self):
        return self.step, self.weights

    def admit_batch(self):
        """False if it came back from the redo log, and so needs no shard."""
        if self.run.redo():
            return False
        for rollout, shard in zip(batch(self.step), itertools.cycle(self.run.shards)):
            self.run.admit(rollout, shard)
        return True

    def learn(self):
        trajectories = self.run.read(batch(self.step))
        learned = [[each.results, [(c.ids, c.logprobs, c.versions) for c in each.calls]] for each in trajectories]
        self.run.retire(trajectories)
        self.step, self.weights = self.step + 1, hashlib.sha256(repr([self.weights, learned]).encode()).hexdigest()

    def save(self):
        checkpoint = self.run.prepare(self.step)
        assert checkpoint.wait().ready
        self.saved.with_suffix(".new").write_text(json.dumps([self.step, self.weights]))
        reach("mid-save")
        os.replace(self.saved.with_suffix(".new"), self.saved)
        checkpoint.commit()


class RedoShard(Shard):
    def play(self, step, weights, stop_at=None):
        """`stop_at` leaves each rollout with so many tokens of its last call, all of them durable."""
        for rollout in self.shard.rollouts():
            kind, episode = engine.kind_of(rollout.name), engine.new_episode(weights[:8])
            for turn in range(engine.TURNS):
                asked = {"max_tokens": kind.max_tokens, "weight_version": step}
                call = rollout.call(f"turn-{turn}", episode["context"], kind.sampling, **asked)
                for _ in () if call.done else self._generate(rollout.name, turn, call, episode["context"]):
                    if (turn + 1, call.tokens) == (engine.TURNS, stop_at):
                        break
                if not call.done:
                    break
                episode = rollout.once(f"tool-{turn}", lambda: self._use_tool(rollout.name, turn, episode, call))  # noqa: B023
            else:
                rollout.complete()
        self.shard.flush()

    def _use_tool(self, name, turn, episode, call):
        self._note("tool", name, turn)
        return engine.use_tool(episode, call.result.ids)


class RedoJob(Job):
    trainer_role, shard_role = RedoTrainer, RedoShard

    def join(self, name):
        shard = super().join(name)
        shard.watch()
        return shard

    def generate(self, stop_at=None):
        if self.trainer.admit_batch():
            self.each("play", *self.trainer.position(), stop_at)

    def train(self, until, save_last=True):
        while (step := self.trainer.position()[0]) < until:
            self.generate()
            self.trainer.learn()
            if (step + 1) % STEPS_BETWEEN_SAVES == 0 and (save_last or step + 1 < until):
                self.trainer.save()

    def finish(self):
        """The last weights."""
        self.train(STEPS)
        weights = self.trainer.position()
        self.give_everything_up()
        return weights
