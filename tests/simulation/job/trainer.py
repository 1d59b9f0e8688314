"""The trainer's process, written as a user would, on the public client. It starts its own workers."""

from contextlib import suppress

from greenlet import getcurrent

from prefix_ledger import Ledger, Retry, errors
from tests.simulation.job.worker import Worker
from tests.simulation.parts.primitives import Thread, sleep
from tests.simulation.parts.transport import RUN
from tests.simulation.scheduler import fail

_SHARDS = ("w0", "w1", "w2", "w3")
_OVERTAKEN = (errors.CheckpointUnavailable, errors.CheckpointPinned, errors.CheckpointInUse)


def release_checkpoints(run):
    with suppress(*_OVERTAKEN):
        for checkpoint in run.checkpoints():
            checkpoint.pin(False)
            checkpoint.release()


class Trainer:
    """Fenced or cut off, it exits, and the next one restores."""

    def __init__(self, world):
        self._world, self._plan, self._disk = world, world.plan, world.saved_weights
        self._random, self._faults, self._judge = world.random, world.faults, world.judge
        self.run, self.recipe, self.weights = None, world.recipe, world.recipe.first_weights
        self._admitted = 0  # groups: the data loader's position
        self._open = None  # the checkpoint whose weights are being saved, with them

    def main(self):
        ledger = Ledger.connect("simulated", retry=Retry(timeout=self._random.choice([0.3, 30, 30])))
        with suppress(errors.Fenced, errors.Unreachable):
            with suppress(errors.UnknownRun):
                self.run = ledger.attach(RUN)
            if self.run is None or not self.run.is_finished():
                self._launch(ledger)
                Thread(self._keep_workers).start()
                self._train()
            release_checkpoints(self.run)

    def _some_shards(self):
        return self._random.sample(_SHARDS, self._random.randint(1, 3))

    def _launch(self, ledger):
        shards = self.run.shards if self.run else _SHARDS[: self._plan.shards]
        if self.run and self._faults.strikes("restore with other shards"):
            shards = self._some_shards()
        target = {}
        try:
            self.run = self._restore(ledger, shards, target := self._target())
        except errors.CheckpointUnavailable:
            self.run = self._restore(ledger, shards, {})
        if (restored := self.run.restored) and restored.meta:  # the empty first checkpoint has none
            if "weight_version" in target:  # whichever checkpoint has that version, the trainer has its weights
                self._disk.setdefault(restored.label, self._world.prepared_weights[restored.label])
            if restored.label not in self._disk:
                if self._judge.is_current(self.run.launch):
                    fail("needed payload missing", f"{restored} was restored after its weights were let go")
                raise errors.StaleLaunch("a rival has restored, and released this checkpoint")
            self.weights, self._admitted = self._disk[restored.label], restored.meta["admitted"]

    def _restore(self, ledger, shards, options):
        return ledger.start_or_restore(RUN, shards, "/simulated", keep=self._plan.keep, **options)

    def _target(self):
        if self.run and self._faults.strikes("restore from scratch"):
            return {"from_scratch": True}
        if self.run and len(kept := self.run.checkpoints()) > 1 and self._faults.strikes("rollback"):
            return {"checkpoint": self._random.choice(kept[:-1]).number}
        if self._disk and self._plan.restores_by_label:
            return {"label": next(reversed(self._disk))}
        return {}

    def _keep_workers(self):
        """One that was given up, or whose shard has left, runs on until it is fenced."""
        workers = {}
        while True:
            workers = {name: each for name, each in workers.items() if name in self.run.shards}
            for name in self.run.shards:
                if name not in workers or not workers[name].alive or workers[name].disowned:
                    workers[name] = self._world.scheduler.start("worker", Worker(self._world, self, name).main)
            sleep(0.3)

    def _train(self):
        plan = self._plan
        names = [name for group in plan.groups for name in group]
        while self._admit() or self.run.live():
            self._learn()
            self._meddle()
            if self._open and self._random.random() < 0.4:
                self._commit()
            elif not self._open and self._random.random() < plan.checkpoint_chance:
                self._prepare()
                self._update_without_a_batch()
            sleep(self._random.uniform(0.02, 0.2))
        self._judge.finishing(self.weights, names)
        if plan.lockstep and self._world.is_unchanged:
            self._judge.same_weights(self.weights, plan.groups)
        if self._open:
            self._commit()
        while not (self._prepare() and self._commit()):
            sleep(0.1)
        self.run.finish()

    def _update_without_a_batch(self):
        """It lands before the shards have heard of the checkpoint."""
        if self._random.random() < 0.3:
            self.weights = self.weights.after([], self._random.getrandbits(24))

    def _admit(self):
        groups, plan = self._plan.groups, self._plan
        while self._admitted < min(len(groups), len(self.weights.trained) // len(groups[0]) + plan.groups_in_flight):
            self.run.admit(groups[self._admitted], self._random.choice(self.run.shards), exist_ok=plan.redo)
            self._admitted += 1
        return self._admitted < len(groups)

    def _learn(self):
        completed = set(self.run.completed())
        if not (names := [name for group in self._plan.groups if completed.issuperset(group) for name in group]):
            return
        try:
            batch = self.run.read(names)
        except errors.PayloadError as error:
            self._judge.unreadable(error, self.run.launch)
            return
        for trajectory in batch:
            self._judge.learning(trajectory, self.weights, self.recipe)
        self.weights = self.weights.after(names, self._random.getrandbits(24))
        self.run.retire(batch)

    def _meddle(self):
        if self._faults.strikes("reshard"):
            shards, live = self._some_shards(), self.run.live()
            moves = {name: self._random.choice(shards) for name in live if self._random.random() < 0.3}
            with suppress(errors.CheckpointOpen):
                self.run.reshard(shards, moves)
        if self._faults.strikes("supersede") and (live := self.run.live()):
            with suppress(errors.StaleAttempt):
                self.run.supersede(self._random.choice(live), carry=self._random.random() < 0.5)

    def _prepare(self):
        """Training goes on while the weights are being saved."""
        label = f"step-{self.weights.version}-{self._random.getrandbits(32):x}"
        last = self._faults.strikes("preemption")
        self._world.prepared_weights[label] = self.weights
        checkpoint = self.run.prepare(self.weights.version, label=label, meta={"admitted": self._admitted}, last=last)
        self._open = checkpoint, self.weights
        if last:
            self._commit()
            self._die()
        return checkpoint

    def _commit(self):
        (checkpoint, weights), self._open = self._open, None
        if self._faults.strikes("abort"):
            checkpoint.abort()
            return False
        self._disk[checkpoint.label] = weights
        if self._faults.strikes("crash before commit"):
            checkpoint.wait(timeout=2)
            self._die()
        try:
            released = checkpoint.commit(timeout=self._random.choice([0.3, 2, 5]))
        except errors.MissingFragments:
            return False
        for each in released:
            self._disk.pop(each.label, None)
        if self._random.random() < 0.1:
            checkpoint.pin()
        return True

    def _die(self):
        getcurrent().process.kill()
        sleep(0)
