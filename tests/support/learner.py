"""A training loop in the test's process, whose weights are a vector and whose tokens show which weights made them."""

import numpy as np
import pytest

from prefix_ledger import open_job
from tests.support.job import NO_TIMED_FLUSH, ask, generate

SIZE = 600


class Learner:
    """No launch is finished, so each after the first is a restart. `generated` has this launch's steps that did."""

    def __init__(self, url, store):
        self.options = {"url": url, "store": store, "collect": False, "flush_seconds": NO_TIMED_FLUSH}
        self.saved = {0: np.linspace(-1, 1, SIZE)}

    def open(self, first=0, *, checked=True, shift=0.0, **options):
        self.weights, self.generated = self.saved[first] + shift, []
        weights = {"weights": lambda: {"w": self.weights}} if checked else {}
        return open_job("job", weight_version=first, **{**self.options, **weights, **options})

    def rollout(self, job, step, name=None, versioned=True):
        rollout = job.rollout(name or str(step))
        call = ask(rollout, **({"weight_version": step} if versioned else {}))
        if not call.done:
            generate(call, int(abs(self.weights.sum()) * 1e6) % 50_000).seal("stop")
            self.generated.append(step)
        return rollout

    def update(self, step, rate=1e-3, noise=0.0):
        rounding = np.random.default_rng([step, 1]).normal(size=SIZE)
        self.weights = self.weights + rate * (np.random.default_rng(step).normal(size=SIZE) + noise * rounding)

    def train(self, job, steps, reward=lambda step: 1, **update):
        for step in steps:
            rollout = self.rollout(job, step)
            rate = update.get("rate", 1e-3) * rollout.once("reward", lambda step=step: reward(step))
            self.update(step, **{**update, "rate": rate})
            job.retire(rollout)

    def save(self, job, version):
        with job.checkpoint(version):
            self.saved[version] = self.weights

    def life(self, steps=4, *, training=None, **options):
        with self.open(**options) as job:
            self.train(job, range(steps), **training or {})
        return self.generated


@pytest.fixture
def learner(url, tmp_path):
    return Learner(url, tmp_path / "store")
