"""What the trainer and its rollout loop tell each other, directly and through the ledger."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from trl.trainer.async_grpo_trainer import RolloutSample

from prefix_ledger import Trajectory
from prefix_ledger.layer.episode import encode

LOOP_SHARD = "rollout-loop"
_NOT_STORED = ("model_version", "group_id", "enqueued_at")  # each launch counts these anew


@dataclass(frozen=True)
class Versions:
    """The ledger's weight version is the step of the weights. TRL's counts their syncs, and each start adds one."""

    first: int  # TRL's version of the weights that this launch loaded
    first_step: int
    sync_steps: int

    def step_of(self, version: int) -> int:
        later = version - self.first
        return (self.first_step // self.sync_steps + later) * self.sync_steps if later else self.first_step

    def version_of(self, step: int) -> int:
        return self.first + step // self.sync_steps - self.first_step // self.sync_steps


class Go(NamedTuple):
    """Lets the loop begin. It passes over the prompts in `taken`, whose samples the trainer has had or holds."""

    taken: set[int]
    queued_tokens: int
    tokens_per_rollout: float
    may_reuse: bool  # False if an outage has kept the trainer from sorting out what the ledger holds


class Scored(NamedTuple):
    """Goes into TRL's queue ahead of a group's samples, and says which samples of which rollouts they are."""

    samples: dict[str, list[int]]
    tokens: dict[str, int]  # for the metrics
    is_protected: bool


class Stored(NamedTuple):
    """A scored rollout. `oldest` and `newest` are the steps of the weights between which its group was generated."""

    row: str  # a digest of its row of data
    oldest: int
    newest: int
    samples: list[dict[str, Any]]  # the fields of each `RolloutSample`
    surroundings: dict[str, str]  # of the reward functions

    @classmethod
    def of(cls, row: str, oldest: int, newest: int, samples: list[Any], surroundings: dict[str, str]) -> Stored:
        names = [each.name for each in fields(RolloutSample) if each.name not in _NOT_STORED]
        plain = [{name: getattr(sample, name) for name in names} for sample in samples]
        return cls(row, oldest, newest, plain, surroundings)

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {}
        plain = []
        for index, sample in enumerate(self.samples):
            arrays |= {f"{index} {name}": value for name, value in sample.items() if isinstance(value, np.ndarray)}
            plain.append({name: value for name, value in sample.items() if not isinstance(value, np.ndarray)})
        rest = np.frombuffer(encode(self._replace(samples=plain)), np.uint8)
        np.savez_compressed(file := io.BytesIO(), rest=rest, **arrays)
        return file.getvalue()

    @classmethod
    def read(cls, trajectory: Trajectory) -> Stored | None:
        """None if it was too large to be stored."""
        if not (data := trajectory.results[(trajectory.meta or {})["samples"]]):
            return None
        arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
        stored = cls(*json.loads(arrays.pop("rest").tobytes()))
        for key, value in arrays.items():
            index, name = key.split()
            stored.samples[int(index)][name] = value
        return stored


def prompt_of(name: str) -> int:
    """The place in the data of a rollout's prompt, counted across epochs."""
    return int(name.partition(".")[0])
