"""The record of which samples a step took, and how far the weights have come in the data."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

_FILE = "prefix_ledger_progress.json"

Place = tuple[str, int]  # a rollout, and which of its samples. It has several if its chat template rewrote a turn


@dataclass
class Progress:
    """What the weights have had of the data. A checkpoint holds it, because TRL's own has only whole prompts."""

    begun: set[int] = field(default_factory=set)  # prompts of which a sample was taken, or that had none to give
    counted: set[int] = field(default_factory=set)  # prompts that TRL counts towards the epoch
    partly: dict[str, list[int]] = field(default_factory=dict)  # the samples taken of rollouts that have more

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self), default=sorted))

    @classmethod
    def load(cls, folder: Path | None, first: int) -> Progress:
        """TRL does not come back to the prompts before `first`."""
        if folder is None or not (folder / _FILE).exists():
            return cls()
        saved = json.loads((folder / _FILE).read_bytes())
        begun, counted = ({each for each in saved[name] if each >= first} for name in ("begun", "counted"))
        return cls(begun, counted, saved["partly"])


@dataclass
class Step:
    """The record of one step. `shape` is what its micro-batches were packed for."""

    shape: list[int]
    batches: list[list[list[Place]]]  # each micro-batch has a row of samples for each process
    trained: list[str]  # the rollouts that end with this step
    dropped: list[str]
    begun: list[int]
    without_samples: list[int]  # prompts that were filtered out, or whose rewards were all equal
    partly: dict[str, list[int]]
