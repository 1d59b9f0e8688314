"""TRL's GRPO and RLOO on the ledger: after a kill, training goes on from the stored rollouts."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from prefix_ledger.integrations.trl.hooks import DurableTrain
from prefix_ledger.integrations.trl.launch import Destination

if TYPE_CHECKING:
    from trl import GRPOTrainer, RLOOTrainer

    from prefix_ledger.integrations.trl.async_loop import DurableRolloutLoop

__all__ = ["DurableRolloutLoop", "durable"]

TrainerT = TypeVar("TrainerT", bound="GRPOTrainer | RLOOTrainer")


def durable(
    trainer: TrainerT,
    *,
    run: str | None = None,
    url: str | None = None,
    store: str | os.PathLike[str] | None = None,
    fingerprint: Any = None,
    forward: bool = True,
    keep_for: float | str | timedelta | None = None,
) -> TrainerT:
    """Makes `trainer.train` keep its rollouts, tool results and rewards in the ledger, and returns the same trainer.

    `run` is by default made from `output_dir`. `url` and `store` are as for `Ledger.connect` and `start_or_restore`.
    `fingerprint` describes what decides the rollouts or rewards and cannot be seen from here, such as a remote judge.
    `forward=False` gives up the work since the loaded checkpoint.
    `keep_for`, such as "12h", keeps the trained rollouts that long, for `prefix-ledger rollouts` to read.
    A setting that cannot work is refused here, with a `UsageError` that names it.
    """
    trainer.train = DurableTrain(trainer, Destination(run, url, store, forward, keep_for), fingerprint)
    return trainer


def __getattr__(name: str) -> Any:
    """The loop is loaded on first use, because older versions of TRL have no such base class."""
    if name != "DurableRolloutLoop":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from prefix_ledger.integrations.trl.async_loop import DurableRolloutLoop

    return DurableRolloutLoop
