"""What a person changes between two launches of a job with a redo log."""

from typing import NamedTuple

from tests.simulation.job.model import Weights


class Recipe(NamedTuple):
    reward: int = 0  # which rule the judge follows
    update: int = 0  # which rule the optimizer follows
    start: int = 0  # which weights are loaded while none are saved
    order: int = 0  # how the data is shuffled
    edits: int = 0  # to the fingerprint

    @property
    def fingerprint(self):
        return {"reward": self.reward, "edits": self.edits}

    @property
    def first_weights(self):
        return Weights((self.start,))

    def changed(self, world):
        """Only what the ledger can see: where it gets no weights, a change of them must be in the fingerprint."""
        recipe, strikes = self, world.faults.strikes
        if strikes("changed fingerprint"):
            recipe = recipe._replace(edits=recipe.edits + 1)
        if strikes("another reward"):
            recipe = recipe._replace(reward=recipe.reward + 1)
        if world.plan.one_process and strikes("another order"):
            recipe = recipe._replace(order=recipe.order + 1)
        for kind, field in (("another update rule", "update"), ("other first weights", "start")):
            if strikes(kind):
                is_declared = not world.plan.gives_weights or world.random.random() < 0.3
                recipe = recipe._replace(edits=recipe.edits + is_declared, **{field: getattr(recipe, field) + 1})
        return recipe


def rounding(world):
    """Each launch may add its sums in another order."""
    return world.random.getrandbits(24) if world.faults.strikes("other rounding") else 0


def verdict(world, recipe, rollout):
    """The reward that a slow judge gives through `once`, or None if it timed out."""

    def judge():
        world.faults.travel()
        if world.faults.strikes("flaky judge"):
            raise TimeoutError
        return recipe.reward

    try:
        return rollout.once("verdict", judge)
    except TimeoutError:
        return None
