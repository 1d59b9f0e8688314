"""TRL's online trainers on the ledger: after a kill, training goes on from the stored rollouts."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from prefix_ledger.integrations.trl.ranks import Options
from prefix_ledger.integrations.trl.train import DurableTrain

if TYPE_CHECKING:
    from trl import AsyncGRPOTrainer, GRPOTrainer, RLOOTrainer

__all__ = ["durable"]

TrainerT = TypeVar("TrainerT", bound="GRPOTrainer | RLOOTrainer | AsyncGRPOTrainer")


def durable(
    trainer: TrainerT,
    *,
    run: str | None = None,
    url: str | None = None,
    store: str | os.PathLike[str] | None = None,
    fingerprint: Any = None,
    forward: bool = True,
    keep_for: float | str | timedelta | None = None,
    required: bool = False,
) -> TrainerT:
    """Makes `trainer.train` keep its rollouts, tool results and rewards in the ledger, and returns the same trainer.

    `run` is by default the one that the loaded checkpoint names. `url` and `store` are as for `open_job`.
    `fingerprint` describes what decides the rollouts or rewards and cannot be seen from here, such as a remote judge.
    `forward=False` gives up the work since the loaded checkpoint.
    `keep_for`, such as "12h", keeps the trained rollouts that long, for `prefix-ledger rollouts` to read.
    If the database or the store goes away, training carries on unprotected. With `required` it stops instead.
    A setting that cannot work is refused here, with a `UsageError` that names it.
    """
    trainer.train = DurableTrain(trainer, Options(run, url, store, fingerprint, forward, keep_for, required))
    return trainer
