"""The class that verl loads, and from which the plug-in reaches verl's trainer."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, PPOTrainer

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.verl import saves, settings
from prefix_ledger.integrations.verl.launch import open_launch
from prefix_ledger.integrations.verl.training import Training
from prefix_ledger.integrations.verl.worker import DurableWorker


def _calling_trainer() -> Any:
    """verl hands no plug-in its trainer before the first save, but the task runner that creates a manager has it."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(trainer := getattr(frame.f_locals.get("self"), "trainer", None), PPOTrainer):
            return trainer
    raise UsageError("prefix-ledger needs verl's V1 trainer: run verl.trainer.main_ppo with trainer.use_v1=True")


class DurableManager(AgentLoopManagerTQ):
    """Name it as verl's `agent_loop_manager_class`. It has nothing for other code to call."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.agent_loop_workers_class = ray.remote(DurableWorker)
        self._training: Training | None = None

    @classmethod
    def create(cls, *args: Any, **options: Any) -> Any:
        trainer = _calling_trainer()
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        chosen = settings.read(trainer.config, len({node["NodeManagerAddress"] for node in nodes if node["Alive"]}))
        manager = super().create(*args, **options)
        # A job that only validates must not fence the one that trains.
        if not (trainer.config.trainer.val_only and trainer.config.trainer.val_before_train):
            trainer.fit = partial(manager._fit, trainer, trainer.fit, chosen)
        return manager

    def _fit(self, trainer: Any, stock: Callable[[Any], object], chosen: settings.Settings, manager: Any) -> None:
        position = saves.loaded(trainer)
        with open_launch(trainer, self.agent_loop_workers, chosen, position.label) as launch:
            self._training = Training(trainer, launch, position.drawn)
            self._training.fit(partial(stock, manager))

    def generate_sequences(self, prompts: Any) -> None:
        if self._training is None or "validate" in prompts:
            super().generate_sequences(prompts)
        else:
            self._training.dispatch(prompts)
