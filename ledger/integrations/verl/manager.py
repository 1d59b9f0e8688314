"""The class that verl loads, and from which the plug-in reaches verl's trainer."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, PPOTrainer

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.verl import format_2, saves, settings, weights
from prefix_ledger.integrations.verl.training import Training
from prefix_ledger.integrations.verl.worker import DurableWorker
from prefix_ledger.layer.output_dir import OutputDir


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
        options, workers = trainer.config.trainer, self.agent_loop_workers
        saved, drawn = saves.loaded(trainer)
        evidence = weights.evidence(trainer, chosen.fingerprint)
        shards = {f"worker-{index}": worker for index, worker in enumerate(workers)}
        where = {"run": chosen.run, "url": chosen.url, "store": chosen.store}
        resume = options.resume_mode != "disable"
        with OutputDir(options.default_local_dir, saved, trainer="verl", resume=resume, **where) as folder:
            open_job = partial(
                folder.open_job,
                weight_version=trainer.global_steps,
                **evidence,
                forward=chosen.forward,
                required=chosen.required,
                keep_for=chosen.keep_for,
                shard=None,
                workers=list(shards),
                timed_batches=trainer.trainer_mode != "sync",
            )
            # A run whose weights cannot be read has no sketches either, and would pass for one of format 2.
            is_old = folder.is_of_format_2 and "weights" in evidence and chosen.fingerprint is None
            job, old = format_2.open_job(trainer, open_job) if is_old else (open_job(), {})
            ray.get([each.join.remote(job.invitation, name, chosen.slice_tokens, old) for name, each in shards.items()])
            self._training = Training(trainer, job, workers, drawn)
            self._training.fit(partial(stock, manager))
            ray.get([worker.leave.remote() for worker in workers])
            folder.finish(job)

    def generate_sequences(self, prompts: Any) -> None:
        if self._training is None or "validate" in prompts:
            super().generate_sequences(prompts)
        else:
            self._training.dispatch(prompts)
