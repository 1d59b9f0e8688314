"""Where the ledger enters a GRPOTrainer. Its methods are replaced on the instance, and only while `train` runs."""

from __future__ import annotations

import functools
import inspect
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import trl
from transformers import TrainerCallback

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.trl import fingerprint, saves
from prefix_ledger.integrations.trl.batch import Batch, Columns
from prefix_ledger.integrations.trl.launch import Destination, Launch, from_all, from_main, open_launch
from prefix_ledger.integrations.trl.randomness import own_randomness, seed_of
from prefix_ledger.integrations.trl.requirements import check_trainer
from prefix_ledger.integrations.trl.sampler import LiveModel
from prefix_ledger.integrations.trl.tools import Tools
from prefix_ledger.integrations.trl.turn import Backend
from prefix_ledger.integrations.trl.vllm import vllm_backend

_log = logging.getLogger("prefix_ledger")

Stock = Callable[..., Any]


class DurableTrain:
    """Takes the place of `trainer.train`."""

    def __init__(self, trainer: Any, destination: Destination) -> None:
        check_trainer(trainer)
        if isinstance(trainer.train, DurableTrain):
            raise UsageError("this trainer is durable already")
        self._trainer, self._destination, self._stock = trainer, destination, trainer.train
        self._fingerprint: dict[str, Any] | None = None

    def __call__(self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **options: Any) -> Any:
        trainer = self._trainer
        check_trainer(trainer)
        if trial is not None:
            raise UsageError("durable cannot work with trial=: a search is many runs, and each needs its own trainer")
        start = from_main(lambda: saves.choose(trainer.args.output_dir, resume_from_checkpoint))
        # A second `train` in one process finds the weights and the optimizer changed, unless it loads them again.
        if self._fingerprint is None or start.folder is None:
            self._fingerprint = from_main(lambda: fingerprint.learning(trainer))
        with open_launch(trainer.args, self._destination, start.weights, self._fingerprint) as launch:
            with ExitStack() as patches:
                Hooks(trainer, launch, start.folder).install(patches)
                output = self._stock(start.folder, None, *others, **options)
            launch.finish()
        return output


class Hooks(TrainerCallback):
    """Each hook gets TRL's own method first, and then that method's arguments."""

    def __init__(self, trainer: Any, launch: Launch, loaded: str | None) -> None:
        self._trainer, self._launch, self._loaded = trainer, launch, loaded
        self._backend: Backend | None = None  # None where generation shows no token until it returns
        if trainer.rollout_func is None and not trainer.use_transformers_continuous_batching:
            self._backend = vllm_backend(trainer) if trainer.use_vllm else LiveModel(trainer)
        self._batch: Batch | None = None  # None in evaluation
        self._tools: Tools | None = None
        self._sampler: Any = None
        self._reused: Counter[str] = Counter()

    def install(self, patches: ExitStack) -> None:
        trainer = self._trainer
        hooks: dict[str, Stock] = {
            "_get_train_sampler": self._get_train_sampler,
            "_run_epoch": self._run_epoch,
            "_generate_and_score_completions": self._generate_and_score,
            "_save_checkpoint": self._save,
            "evaluate": self._evaluate,
        }
        in_a_batch: dict[str, Stock] = {
            "_generate_single_turn": self._generate_turn,
            "_tool_call_loop": self._tool_loop,
            "_calculate_rewards": self._rewards,
            **({"rollout_func": self._rollout_func} if trainer.rollout_func else {}),
        }
        hooks |= {name: functools.partial(self._in_batch, name, hook) for name, hook in in_a_batch.items()}
        for name, hook in hooks.items():
            stock = getattr(trainer, name)
            patches.enter_context(patch.object(trainer, name, functools.wraps(stock)(functools.partial(hook, stock))))
        trainer.add_callback(self)
        patches.callback(trainer.remove_callback, self)

    def _get_train_sampler(self, stock: Stock, *args: Any, **options: Any) -> Any:
        self._sampler = stock(*args, **options)
        return self._sampler

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saves.load_position(self._trainer, self._launch, self._loaded)
        # TRL's sampler shuffles once an epoch, and a resumed run would repeat the first epoch's order.
        for _epoch in range(int(state.epoch or 0)):
            next(iter(self._sampler or ()), None)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report_reuse()

    def _run_epoch(self, stock: Stock, *args: Any, **options: Any) -> None:
        """After a kill that follows the last save, transformers would train one step more than `max_steps`."""
        if self._trainer.state.global_step < self._trainer.state.max_steps:
            stock(*args, **options)

    def _save(self, stock: Stock, model: Any, trial: Any) -> None:
        saves.save(self._trainer, self._launch, lambda: stock(model, trial))

    def _evaluate(self, stock: Stock, *args: Any, **options: Any) -> Any:
        settings = self._trainer.args
        seed = seed_of(settings.seed, "evaluate", self._trainer.state.global_step, settings.process_index)
        with own_randomness(seed, settings.device):
            return stock(*args, **options)

    def _generate_and_score(self, stock: Stock, inputs: Any) -> Any:
        if not self._trainer.model.training:
            return stock(inputs)
        batch = self._batch = Batch(self._trainer, self._launch, inputs)
        try:
            output = stock(inputs)
        finally:
            self._batch = self._tools = None
        every = from_all(batch.counts)
        counts = {name: sum(each[name] for each in every) for name in batch.counts}
        for name, count in counts.items():
            self._trainer._metrics["train"][f"ledger/{name}"].append(count)
        self._reused.update(counts)
        if not batch.replayed:
            self._report_reuse()
        return output

    def _report_reuse(self) -> None:
        if self._reused["reused_tokens"] and self._trainer.accelerator.is_main_process:
            _log.warning(
                "run %s has caught up at step %d: it reused %d tokens, and %d whole rollouts with their rewards",
                self._launch.run.name,
                self._trainer.state.global_step,
                self._reused["reused_tokens"],
                self._reused["reused_rollouts"],
            )
        self._reused.clear()

    def _in_batch(self, name: str, hook: Stock, stock: Stock, /, *args: Any, **options: Any) -> Any:
        if (batch := self._batch) is None:
            return stock(*args, **options)
        with own_randomness(batch.seed(name, batch.turns), self._trainer.args.device):
            return hook(batch, functools.partial(stock, *args, **options), *args, **options)

    def _generate_turn(self, batch: Batch, stock: Stock, prompt_ids: Any, images: Any, *_: Any, **__: Any) -> Columns:
        if self._tools is not None:
            self._tools.raise_failure()
        width = 3 if "sampling_mask" in inspect.signature(trl.GRPOTrainer._tool_call_loop).parameters else 2
        if self._backend is None:
            names = ("completion_ids", "logprobs", "sampling_mask")[:width]
            output = batch.whole_turn(prompt_ids, lambda: dict(zip(names, stock(), strict=True)))
            return tuple(output[name] for name in names)
        ids, logprobs = batch.turn(prompt_ids, self._backend, stock)
        # Given log-probabilities, TRL would correct for a sampler that is not the model.
        return (ids, logprobs if self._trainer.use_vllm else None, None)[:width]

    def _rollout_func(self, batch: Batch, stock: Stock, prompts: Any, *_: Any) -> dict[str, Any]:
        """It may use the trainer's own generation, whose output is then part of its own."""
        with patch.object(self, "_batch", None):
            return batch.whole_turn(prompts, stock)

    def _tool_loop(self, batch: Batch, stock: Stock, *_: Any, **__: Any) -> Any:
        self._tools = Tools(self._trainer, batch)
        with self._tools.installed():
            return stock()

    def _rewards(self, batch: Batch, stock: Stock, *_: Any, **__: Any) -> Any:
        return batch.rewards(stock)
