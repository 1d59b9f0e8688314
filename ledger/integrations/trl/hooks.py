"""Where the ledger enters a GRPOTrainer or an RLOOTrainer of a version whose private methods it knows."""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import trl

from prefix_ledger.errors import Departed
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl import rewards
from prefix_ledger.integrations.trl.base_hooks import Stock, replace_methods, tensor_parallel_size
from prefix_ledger.integrations.trl.batch import Batch, Columns
from prefix_ledger.integrations.trl.batch_hooks import BatchHooks
from prefix_ledger.integrations.trl.position import Position, is_in_mid_batch
from prefix_ledger.integrations.trl.ranks import Ranks
from prefix_ledger.integrations.trl.sampler import LiveModel
from prefix_ledger.integrations.trl.tools import Tools
from prefix_ledger.integrations.trl.turn import Backend
from prefix_ledger.integrations.trl.vllm import vllm_backend
from prefix_ledger.layer.identity import digest
from prefix_ledger.layer.randomness import own_randomness


class Hooks(BatchHooks):
    def __init__(self, trainer: Any, ranks: Ranks, learning: dict[str, Any]) -> None:
        super().__init__(trainer, ranks, learning)
        self._position = Position(digest(learning))
        self._inputs: Any = None  # None in evaluation
        self._batches: list[Batch] = []  # one, unless a subclass samples again
        self._backend: Backend | None = None  # None where generation shows no token until it returns
        self._sampler: Any = None

    def install(self, patches: ExitStack) -> None:
        trainer = self._trainer
        hooks: dict[str, Stock] = {
            "_get_train_sampler": self._get_train_sampler,
            "_run_epoch": self._run_epoch,
            "_generate_and_score_completions": self._generate_and_score,
            "_save_checkpoint": self._save,
        }
        in_a_batch: dict[str, Stock] = {
            "_generate_single_turn": self._generate_turn,
            "_calculate_rewards": self._rewards,
            **({"_tool_call_loop": self._tool_loop} if hasattr(trainer, "_tool_call_loop") else {}),
            **({"rollout_func": self._rollout_func} if getattr(trainer, "rollout_func", None) else {}),
        }
        hooks |= {name: functools.partial(self._in_batch, name, hook) for name, hook in in_a_batch.items()}
        replace_methods(trainer, hooks, patches)
        super().install(patches)

    def _get_train_sampler(self, stock: Stock, *args: Any, **options: Any) -> Any:
        self._sampler = stock(*args, **options)
        return self._sampler

    def on_train_begin(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        super().on_train_begin(args, state, control, **options)
        self._position = Position.load(self._trainer, self._ranks.saved.folder, self._position.learning)
        self._unretired = self._position.unretired
        if self._trainer._buffered_inputs:  # they will change the weights before any batch is generated
            self._require_open()
        # An older TRL's sampler shuffles once an epoch, and a resumed run would repeat the first epoch's order.
        for _epoch in range(int(state.epoch or 0)):
            next(iter(self._sampler or ()), None)

    def _run_epoch(self, stock: Stock, **options: Any) -> None:
        trainer, position, epoch = self._trainer, self._position, options["epoch"]
        # transformers takes a stream for one long epoch, and would resume a later pass from that pass's start.
        if not hasattr(trainer.train_dataset, "__len__") and position.epoch is not None and epoch <= position.epoch:
            if epoch < position.epoch:
                return
            options.update(epochs_trained=epoch, steps_trained_in_current_epoch=trainer._step - position.epoch_began_at)
        skipped = options["steps_trained_in_current_epoch"] if epoch == options["epochs_trained"] else 0
        position.epoch, position.epoch_began_at = epoch, trainer._step - skipped
        super()._run_epoch(stock, **options)

    def _save(self, stock: Stock, model: Any, trial: Any) -> None:
        if not is_in_mid_batch(self._trainer):
            self._retire()
        super()._save(stock, model, trial)

    def _write_own_state(self, folder: Path) -> None:
        self._position.unretired = self._unretired
        self._position.save(self._trainer, folder)

    def _generate_and_score(self, stock: Stock, inputs: Any) -> Any:
        if not self._trainer.model.training:
            return stock(inputs)
        self._retire()
        self._batches = []
        with replaced(self, "_inputs", inputs):
            try:
                output = stock(inputs)
            except Departed:  # which every process raises at the same point
                self._batches = []
                output = stock(inputs)
        self._position.batches += len(self._batches)
        self._note_batches(self._batches)
        return output

    def _in_batch(self, name: str, hook: Stock, stock: Stock, /, *args: Any, **options: Any) -> Any:
        if self._inputs is None:
            return stock(*args, **options)
        if not self._batches or self._batches[-1].completed:
            if name == "_calculate_rewards":  # a subclass scores something of its own
                return stock(*args, **options)
            self._begin_batch(args[0])
        batch = self._batches[-1]
        seed = batch.seed_of_generation() if name == "_generate_single_turn" else batch.seed(name, batch.turns)
        with own_randomness(seed, self._trainer.args.device):
            return hook(batch, functools.partial(stock, *args, **options), *args, **options)

    def _begin_batch(self, prompts: Any) -> None:
        """The settings are read now, as TRL reads them. A subclass may sample again, and for other rows."""
        trainer, rows = self._trainer, self._inputs if len(self._inputs) == len(prompts) else [None] * len(prompts)
        self._batches.append(self._new_batch(self._position.batches + len(self._batches), rows))
        is_its_own = getattr(trainer, "rollout_func", None) or trainer.use_transformers_continuous_batching
        # Processes that share one copy of the model would each resume from a cut of their own, and fall out of step.
        if is_its_own or tensor_parallel_size(trainer) > 1:
            self._backend = None
        else:
            self._backend = vllm_backend(trainer) if trainer.use_vllm else LiveModel(trainer)

    def _generate_turn(self, batch: Batch, stock: Stock, prompt_ids: Any, images: Any, *_: Any, **__: Any) -> Any:
        batch.images = images
        if isinstance(self._trainer, trl.RLOOTrainer):  # its turn is the ids alone
            return self._columns(batch, lambda: (stock(), None), prompt_ids, 2)[0]
        width = 3 if "sampling_mask" in inspect.signature(trl.GRPOTrainer._tool_call_loop).parameters else 2
        return self._columns(batch, stock, prompt_ids, width)

    def _columns(self, batch: Batch, stock: Stock, prompt_ids: Any, width: int) -> Columns:
        if self._backend is None:
            names = ("completion_ids", "logprobs", "sampling_mask")[:width]
            output = batch.whole_turn(prompt_ids, lambda: dict(zip(names, stock(), strict=True)))
            return tuple(output[name] for name in names)
        ids, logprobs, candidates = batch.turn(prompt_ids, self._backend, stock)
        # Given log-probabilities, TRL would correct for a sampler that is not the model.
        return (ids, logprobs if self._trainer.use_vllm else None, candidates)[:width]

    def _rollout_func(self, batch: Batch, stock: Stock, prompts: Any, *_: Any) -> dict[str, Any]:
        """It may use the trainer's own generation, whose output is then part of its own."""
        with replaced(self, "_inputs", None):
            return batch.whole_turn(prompts, stock)

    def _tool_loop(self, batch: Batch, stock: Stock, *_: Any, **__: Any) -> Any:
        with Tools(self._trainer, batch).installed():
            return stock()

    def _rewards(self, batch: Batch, stock: Stock, *asked: Any, **named: Any) -> Any:
        batch.raise_if_departed()
        table = rewards.score(self._trainer, batch, stock, [asked, named, self._ranks.options.fingerprint])
        batch.complete()
        return table
