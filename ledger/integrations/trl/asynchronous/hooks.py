"""Where the ledger enters an AsyncGRPOTrainer. Only its first process has the queue, and so the job."""

from __future__ import annotations

import multiprocessing
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl import fingerprint
from prefix_ledger.integrations.trl.asynchronous import redo
from prefix_ledger.integrations.trl.asynchronous.intake import Intake
from prefix_ledger.integrations.trl.asynchronous.loop import durable_loop
from prefix_ledger.integrations.trl.asynchronous.records import LOOP_SHARD, Versions
from prefix_ledger.integrations.trl.asynchronous.steps import Progress, Step
from prefix_ledger.integrations.trl.base_hooks import BaseHooks, Stock, replace_methods
from prefix_ledger.integrations.trl.ranks import Ranks, from_main
from prefix_ledger.layer.identity import digest, of_function
from prefix_ledger.layer.randomness import own_randomness, seed_of


class AsyncHooks(BaseHooks):
    def __init__(self, trainer: Any, ranks: Ranks, learning: dict[str, Any]) -> None:
        super().__init__(trainer, ranks, learning)
        self._is_redoing = True
        self._recorded: tuple[str, Step] | None = None  # the step that is being learned again
        self._micro_batch = 0

    def install(self, patches: ExitStack) -> None:
        trainer = self._trainer
        hooks: dict[str, Stock] = {
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._training_step,
            "_run_epoch": self._run_epoch,
            "_save_checkpoint": self._save,
        }
        if self._ranks.leads:
            hooks["get_train_dataloader"] = self._get_train_dataloader
            theirs, self._orders = map(patches.enter_context, multiprocessing.Pipe())
            worker = trainer.rollout_worker
            self._loop_class = worker._loop_cls
            patches.enter_context(replaced(worker, "_loop_cls", partial(durable_loop, self._loop_class, theirs)))
            replace_methods(trainer.vllm_client, {"load_lora_adapter": self._load_adapter}, patches)
        replace_methods(trainer, hooks, patches)
        super().install(patches)

    def _load_adapter(self, stock: Stock, name: str, folder: str) -> None:
        """A server that has outlived the killed job still has an adapter of this name, and would refuse another."""
        self._trainer.vllm_client.unload_lora_adapter(name)
        stock(name, folder)

    def _get_train_dataloader(self, stock: Stock) -> Any:
        trainer = self._trainer
        self._first: int = trainer.rollout_worker._loop_kwargs["dataset_start_index"]
        self._progress = Progress.load(self._ranks.saved.folder, self._first)
        trainer._dropped_groups.update(prompt - self._first for prompt in self._progress.counted)
        self._intake = Intake(trainer.rollout_queue, self._first)
        with replaced(trainer, "rollout_queue", self._intake):
            prepared = stock()
        loader = prepared.base_dataloader
        self._collate = loader.collate_fn
        loader.dataset.dataset = self._intake.watch_fresh(loader.dataset.dataset)
        loader.collate_fn = partial(self._intake.watch_packing, self._collate)
        return prepared

    def _open(self) -> None:
        """Stored samples hold their advantages. So whatever decides those is in the fingerprint."""
        trainer, args, identity = self._trainer, self._trainer.args, {}
        if self._ranks.leads:
            generation = fingerprint.generation(trainer, self._learning)
            own_loop = self._loop_class is not AsyncRolloutLoop and of_function(self._loop_class)
            scoring = digest(fingerprint.of_rewards(trainer), own_loop, args.num_generations, args.score_centering)
            identity = {"generation": generation, "scoring": scoring}
        self._ranks.open(identity, shard="trainer", workers=[LOOP_SHARD], timed_batches=True)

    def _invite_the_loop(self) -> None:
        """It is not part of `_open`, because a job that had no step left opens only once its loop has stopped."""
        trainer, args, job = self._trainer, self._trainer.args, self._ranks.job
        versions = Versions(trainer.model_version, self._saved_step, args.weight_sync_steps)
        self._redo = redo.Redo(trainer, job, self._first, versions)
        self._orders.send((job.invitation, versions, fingerprint.generation(trainer, self._learning)))
        # Only a worker that has joined can carry on in an outage, so training waits for that.
        while not self._orders.poll(1):
            trainer.rollout_worker.check_health(args.rollout_worker_timeout)

    @property
    def _shape(self) -> list[int]:
        args = self._trainer.args
        return [args.token_budget, args.world_size, args.gradient_accumulation_steps]

    def _get_batch_samples(self, stock: Stock, live: Any, count: int, device: Any) -> Any:
        """The redo goes around TRL's loader, which reads ahead and would wait for weights that are not yet rebuilt."""
        if not self._is_open:
            self._require_open()
            from_main(self._invite_the_loop)
        self._micro_batch = 0
        if not self._is_redoing or (recorded := from_main(self._next_recorded)) is None:
            self._is_redoing = False
            return stock(live, count, device)
        row = slice(self._trainer.args.process_index, self._trainer.args.process_index + 1)
        own = [{name: rows[row] for name, rows in batch.items()} for batch in recorded]
        return stock(iter(send_to_device(own, device)), count, device)

    def _next_recorded(self) -> list[dict[str, Any]] | None:
        if (found := self._redo.next_step(self._shape)) is None:
            self._recorded = None
            self._orders.send(self._redo.catch_up(self._intake, self._progress))
            return None
        name, step, batches = found
        self._recorded, collated = (name, step), [self._collate([rows]) for rows in batches]
        tokens = sum(int(batch["global_n_tokens"][0]) for batch in collated)
        self._intake.tokens.update(reused_tokens=tokens, reused_rollouts=len(step.trained))
        return collated

    def _training_step(self, stock: Stock, *args: Any, **options: Any) -> Any:
        """Starting TRL's loader draws a random number, and a redo starts it later. Dropout must not depend on that."""
        settings, self._micro_batch = self._trainer.args, self._micro_batch + 1
        seed = seed_of(settings.seed, self._trainer.state.global_step, self._micro_batch, settings.process_index)
        with own_randomness(seed, settings.device):
            return stock(*args, **options)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """This comes before TRL sends the new weights to vLLM."""
        trainer, number = self._trainer, state.global_step + 1
        if not self._ranks.leads:
            self._ranks.retire([], [], number)
            return
        if self._recorded:
            name, step = self._recorded
            trainer._dropped_groups.update(prompt - self._first for prompt in step.without_samples)
        else:
            step = self._intake.step(self._shape, self._progress, trainer.model_version - args.max_staleness)
            name = redo.record(self._ranks.job, number, step)
        self._ranks.retire([name, *step.trained], step.dropped, number)
        self._progress.begun.update(step.begun)
        self._progress.partly = step.partly
        # The rest of a group that was begun before the loaded checkpoint must not count towards the epoch again.
        for groups in trainer._trained_groups, trainer._dropped_groups:
            groups.difference_update([prompt - self._first for prompt in step.begun if prompt < self._first])
        tokens, self._intake.tokens = self._intake.tokens, Counter()
        self._note(tokens, self._intake.is_protected, has_caught_up=not self._recorded)

    def _counted(self) -> set[int]:
        return {self._first + group for group in self._trainer._trained_groups | self._trainer._dropped_groups}

    def _write_own_state(self, folder: Path) -> None:
        if self._ranks.leads:
            Progress(self._progress.begun, self._counted(), self._progress.partly).save(folder)

    def _has_trained_enough(self) -> bool:
        trainer, target = self._trainer, self._trainer._epoch_stop_groups
        if super()._has_trained_enough() or target is None:
            return super()._has_trained_enough()
        return from_main(lambda: bool(trainer._groups_before_resume + len(self._counted()) >= target))
