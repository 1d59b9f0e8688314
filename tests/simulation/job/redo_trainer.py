"""A trainer whose run has a redo log. After a crash it learns again from the stored batches, in their order."""

from prefix_ledger import errors
from tests.simulation.job import model
from tests.simulation.job.trainer import Trainer


class RedoTrainer(Trainer):
    def __init__(self, world):
        super().__init__(world)
        if self._faults.strikes("changed fingerprint"):
            world.learning_rate += 1
        self._learning_rate = world.learning_rate

    def _settings(self):
        return {**super()._settings(), "redo": True, "fingerprint": {"learning_rate": self._learning_rate}}

    def _target(self):
        target = super()._target()
        if self._plan.loses_nothing and "label" in target:
            return {}  # a rival may commit newer weights meanwhile, and naming the older ones would then roll back
        if not target and not self._plan.loses_nothing and self._random.random() < 0.5:
            return {"weight_version": next(reversed(self._disk.values()), model.Weights()).version}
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
            self._judge.learning(trajectory, self.weights)
        learned = [call.logprobs for each in batch for call in each.calls]
        weights = self.weights.learning_from(names, learned, self._learning_rate)
        self.run.retire(batch)
        self.weights = weights
        if self.run.went_forward and not self._open and self._faults.strikes("checkpoint in a redo"):
            self._prepare()
        if self._faults.strikes("crash after a batch"):
            self._die()

    def _update_without_a_batch(self):
        """A redo could not repeat it."""
