"""A trainer whose run has a redo log. After a crash it learns again from the stored batches, in their order."""

from contextlib import suppress

from prefix_ledger import errors
from tests.simulation.job.recipe import rounding
from tests.simulation.job.trainer import Trainer


class RedoTrainer(Trainer):
    def __init__(self, world):
        if world.log.state.launch:
            world.recipe = world.recipe.changed(world)
        super().__init__(world)
        self._rounding = rounding(world)
        self._model = None  # ahead of `weights`, which the workers get only once the batch is retired

    def _restore(self, ledger, shards, options):
        options = {**options, "redo": True, "fingerprint": self.recipe.fingerprint}
        if not self._plan.gives_weights:
            return super()._restore(ledger, shards, options)
        oracle = self._judge.oracle
        number = None if "from_scratch" in options else options.get("checkpoint", oracle.head)
        self._model = self._weights_of(oracle.checkpoints.get(number))
        run = None
        with suppress(errors.WrongWeights):
            run = super()._restore(ledger, shards, {**options, "weights": lambda: self._model.numbers()})
        if run is None or self._weights_of(run.restored) != self._model:
            raise errors.StaleLaunch("a rival has committed since the weights were loaded")
        return run

    def _weights_of(self, checkpoint):
        return self._world.prepared_weights[checkpoint.label] if checkpoint and checkpoint.meta else self.weights

    def _target(self):
        target = super()._target()
        if "label" in target and (self._plan.loses_nothing or self._plan.gives_weights):
            return {}  # a rival may commit newer weights meanwhile, and naming the older ones would then roll back
        by_version = not self._plan.loses_nothing and not (self._plan.gives_weights and self._disk)
        if not target and by_version and self._random.random() < 0.5:
            return {"weight_version": next(reversed(self._disk.values()), self.weights).version}
        return target

    def _next_batch(self):
        came_back = [names for _, names in self.run.redo()]
        completed = set(self.run.completed())
        ready = [list(group) for group in self._plan.groups if completed.issuperset(group)]
        if self._plan.lockstep:
            groups = self._plan.groups[self.weights.version :]
            return list(groups[0]) if groups and list(groups[0]) in came_back + ready else []
        if came_back and not self._faults.strikes("departure from the redo"):
            return came_back[0]
        singles = [[name] for name in sorted(completed)]
        return self._random.choice([*came_back, *ready] or singles or [[]])

    def _learn(self):
        if not (names := self._next_batch()):
            return
        try:
            batch = self.run.read(names)
        except errors.UsageError:  # it came back, and was then reopened
            return
        except errors.PayloadError as error:
            self._judge.unreadable(error, self.run.launch)
            return
        if any(version > self.weights.version for each in batch for call in each.calls for version in call.versions):
            return  # only a trainer that departs from the order comes across these
        for trajectory in batch:
            self._judge.learning(trajectory, self.weights, self.recipe)
        learned = [call.logprobs for each in batch for call in each.calls]
        verdicts = [each.results.get("verdict") for each in batch]
        self._model = self.weights.learning_from(names, learned, verdicts, self.recipe.update, self._rounding)
        self.run.retire(batch)
        self.weights = self._model
        if self.run.went_forward and not self._open and self._faults.strikes("checkpoint in a redo"):
            self._prepare()
        if self._faults.strikes("crash after a batch"):
            self._die()

    def _update_without_a_batch(self):
        """A redo could not repeat it."""
