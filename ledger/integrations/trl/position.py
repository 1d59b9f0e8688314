"""Where in its data and its batches a trainer stood at a save. TRL and transformers keep too little of that."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from prefix_ledger.integrations.trl.ranks import from_all


@dataclass
class Position:
    learning: str  # a digest of the fingerprint
    batches: int = 0  # how many have been generated, which is the next one's number
    unretired: list[str] = field(default_factory=list)  # this process's rollouts that are still being learned from
    epoch: int | None = None
    epoch_began_at: int = 0  # in micro-batches, as TRL's `_step` counts them

    def save(self, trainer: Any, folder: Path) -> None:
        """A batch can serve several steps. TRL forgets one that a save falls into, and would generate it again."""
        inputs = trainer._buffered_inputs if is_in_mid_batch(trainer) else []
        folder.mkdir(parents=True, exist_ok=True)
        torch.save({**vars(self), "step": trainer._step, "inputs": inputs}, _file(trainer, folder))

    @classmethod
    def load(cls, trainer: Any, folder: Path | None, learning: str) -> Position:
        """Also puts the trainer there. A save by stock TRL has no such file, and one of format 2 fewer fields."""
        trainer._step = trainer.state.global_step * trainer.args.gradient_accumulation_steps
        trainer._buffered_inputs, saved = None, {}
        if folder is not None and (file := _file(trainer, folder)).exists():
            saved = torch.load(file, map_location=trainer.args.device, weights_only=True)
        epoch_began_at = 0
        # After a change in their number, some processes have no such file.
        if all(from_all(saved.get("learning") == learning)):
            trainer._step, trainer._buffered_inputs = saved["step"], saved["inputs"]
        if "epoch" in saved:  # in steps it is the same, whatever has become of the accumulation
            done = (saved["step"] - saved["epoch_began_at"]) * trainer._step // max(saved["step"], 1)
            epoch_began_at = trainer._step - done
        begun = -(-trainer._step // _steps_of_a_batch(trainer))
        return cls(
            learning, saved.get("batches", begun), saved.get("unretired", []), saved.get("epoch"), epoch_began_at
        )


def _steps_of_a_batch(trainer: Any) -> int:
    return int(trainer.args.steps_per_generation * trainer.num_iterations)


def is_in_mid_batch(trainer: Any) -> bool:
    return bool(trainer._step % _steps_of_a_batch(trainer))


def _file(trainer: Any, folder: Path) -> Path:
    return folder / f"prefix_ledger_{trainer.args.process_index}.pt"
