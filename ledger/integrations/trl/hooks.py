"""Where the ledger enters a trainer. Its methods are replaced on the instance, and only while `train` runs."""

from __future__ import annotations

import functools
import inspect
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import trl
from transformers import TrainerCallback

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.digests import digest
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl import fingerprint, rewards, saves
from prefix_ledger.integrations.trl.batch import COUNTS, Batch, Columns
from prefix_ledger.integrations.trl.launch import Destination, Launch, from_all, from_main, open_launch
from prefix_ledger.integrations.trl.position import Position, is_in_mid_batch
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

    def __init__(self, trainer: Any, destination: Destination, own_fingerprint: object) -> None:
        check_trainer(trainer)
        if isinstance(trainer.train, DurableTrain):
            raise UsageError("this trainer is durable already")
        self._trainer, self._destination, self._stock = trainer, destination, trainer.train
        self._own_fingerprint = own_fingerprint
        self._fingerprint: dict[str, Any] | None = None

    def __call__(self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **options: Any) -> Any:
        trainer = self._trainer
        check_trainer(trainer)
        if trial is not None:
            raise UsageError("durable cannot work with trial=: a search is many runs, and each needs its own trainer")
        start = from_main(lambda: saves.choose(trainer.args.output_dir, resume_from_checkpoint))
        # A second `train` in one process finds the weights and the optimizer changed, unless it loads them again.
        if self._fingerprint is None or start.folder is None:
            self._fingerprint = from_main(lambda: fingerprint.learning(trainer, self._own_fingerprint))
        with ExitStack() as held:
            hooks = Hooks(trainer, self._destination, start, self._fingerprint, held)
            with ExitStack() as patches:
                hooks.install(patches)
                output = self._stock(start.folder, None, *others, **options)
            hooks.finish()
        return output


class Hooks(TrainerCallback):
    """Each hook gets TRL's own method first, and then that method's arguments."""

    def __init__(
        self, trainer: Any, destination: Destination, start: saves.Start, learning: dict[str, Any], held: ExitStack
    ) -> None:
        self._trainer, self._destination, self._start, self._learning, self._held = (
            trainer,
            destination,
            start,
            learning,
            held,
        )
        self._position = Position(digest(learning))
        self._opened: Launch | None = None
        self._saved_step = start.weights.step
        self._inputs: Any = None  # None in evaluation
        self._batches: list[Batch] = []  # one, unless a subclass samples again
        self._backend: Backend | None = None  # None where generation shows no token until it returns
        self._tools: Tools | None = None
        self._sampler: Any = None
        self._reused: Counter[str] = Counter()

    def _launch(self) -> Launch:
        """It opens only when a step needs it, so that a mistaken start which is stopped in time fences nothing."""
        if self._opened is None:
            opening = open_launch(self._trainer, self._destination, self._start.weights, self._learning)
            self._opened = self._held.enter_context(opening)
            self._position.unretired = self._opened.live_among(self._position.unretired)
        return self._opened

    def _retire(self) -> None:
        """The weights have learned all that they will from the last batch."""
        self._launch().retire(self._position.unretired)
        self._position.unretired = []

    def finish(self) -> None:
        """A run that a callback has stopped between two saves stays open, so that it can go on with its work."""
        state = self._trainer.state
        if state.global_step >= state.max_steps or state.global_step == self._saved_step:
            self._launch().finish()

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
            "_calculate_rewards": self._rewards,
            **({"_tool_call_loop": self._tool_loop} if hasattr(trainer, "_tool_call_loop") else {}),
            **({"rollout_func": self._rollout_func} if getattr(trainer, "rollout_func", None) else {}),
        }
        hooks |= {name: functools.partial(self._in_batch, name, hook) for name, hook in in_a_batch.items()}
        for name, hook in hooks.items():
            stock = getattr(trainer, name)
            patches.enter_context(replaced(trainer, name, functools.wraps(stock)(functools.partial(hook, stock))))
        trainer.add_callback(self)
        patches.callback(trainer.remove_callback, self)

    def _get_train_sampler(self, stock: Stock, *args: Any, **options: Any) -> Any:
        self._sampler = stock(*args, **options)
        return self._sampler

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (folder := self._start.folder) is not None:
            saves.load_the_rest(self._trainer, Path(folder))
        self._position = Position.load(self._trainer, folder, self._position.learning)
        if self._trainer._buffered_inputs:  # they will change the weights before any batch is generated
            self._launch()
        # TRL's sampler shuffles once an epoch, and a resumed run would repeat the first epoch's order.
        for _epoch in range(int(state.epoch or 0)):
            next(iter(self._sampler or ()), None)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report_reuse()

    def _run_epoch(self, stock: Stock, **options: Any) -> None:
        trainer, position, epoch = self._trainer, self._position, options["epoch"]
        # After a kill that follows the last save, transformers would train one step more than `max_steps`.
        if trainer.state.global_step >= trainer.state.max_steps:
            return
        # It takes a stream for one long epoch, and would resume a later pass from that pass's start.
        if not hasattr(trainer.train_dataset, "__len__") and position.epoch is not None and epoch <= position.epoch:
            if epoch < position.epoch:
                return
            options.update(epochs_trained=epoch, steps_trained_in_current_epoch=trainer._step - position.epoch_began_at)
        skipped = options["steps_trained_in_current_epoch"] if epoch == options["epochs_trained"] else 0
        position.epoch, position.epoch_began_at = epoch, trainer._step - skipped
        stock(**options)

    def _save(self, stock: Stock, model: Any, trial: Any) -> None:
        if not is_in_mid_batch(self._trainer):
            self._retire()
        saves.save(self._trainer, self._launch(), self._position, lambda: stock(model, trial))
        self._saved_step = self._trainer.state.global_step

    def _evaluate(self, stock: Stock, *args: Any, **options: Any) -> Any:
        settings = self._trainer.args
        seed = seed_of(settings.seed, "evaluate", self._trainer.state.global_step, settings.process_index)
        with own_randomness(seed, settings.device):
            return stock(*args, **options)

    def _generate_and_score(self, stock: Stock, inputs: Any) -> Any:
        if not self._trainer.model.training:
            return stock(inputs)
        self._retire()
        self._inputs, self._batches = inputs, []
        try:
            output = stock(inputs)
        finally:
            self._inputs = self._tools = None
        every = from_all([batch.counts for batch in self._batches])
        counts = {name: sum(each[name] for own in every for each in own) for name in COUNTS}
        for name, count in counts.items():
            self._trainer._metrics["train"][f"ledger/{name}"].append(count)
        self._reused.update(counts)
        if not all(batch.replayed for batch in self._batches):
            self._report_reuse()
        return output

    def _report_reuse(self) -> None:
        if self._reused["reused_tokens"] and self._trainer.accelerator.is_main_process:
            _log.warning(
                "run %s has caught up at step %d: it reused %d tokens, and %d whole rollouts",
                self._launch().run.name,
                self._trainer.state.global_step,
                self._reused["reused_tokens"],
                self._reused["reused_rollouts"],
            )
        self._reused.clear()

    def _in_batch(self, name: str, hook: Stock, stock: Stock, /, *args: Any, **options: Any) -> Any:
        if self._inputs is None:
            return stock(*args, **options)
        if not self._batches or self._batches[-1].is_scored:
            if name == "_calculate_rewards":  # a subclass scores something of its own
                return stock(*args, **options)
            self._begin_batch(args[0])
        batch = self._batches[-1]
        settings, seed = self._trainer.args, batch.seed(name, batch.turns)
        if name == "_generate_single_turn" and settings.use_vllm and settings.vllm_mode == "colocate":
            # The processes of one tensor-parallel engine must all draw the same tokens.
            engine = settings.process_index // settings.vllm_tensor_parallel_size
            seed = seed_of(settings.seed, batch.number, batch.turns, engine)
        with own_randomness(seed, settings.device):
            return hook(batch, functools.partial(stock, *args, **options), *args, **options)

    def _begin_batch(self, prompts: Any) -> None:
        """The settings are read now, as TRL reads them. A subclass may sample again, and for other rows."""
        trainer, rows = self._trainer, self._inputs if len(self._inputs) == len(prompts) else [None] * len(prompts)
        self._batches.append(Batch(trainer, self._launch(), self._position, rows, self._learning))
        self._tools = self._backend = None
        if getattr(trainer, "rollout_func", None) is None and not trainer.use_transformers_continuous_batching:
            self._backend = vllm_backend(trainer) if trainer.use_vllm else LiveModel(trainer)

    def _generate_turn(self, batch: Batch, stock: Stock, prompt_ids: Any, *_: Any, **__: Any) -> Any:
        if isinstance(self._trainer, trl.RLOOTrainer):  # its turn is the ids alone
            return self._columns(batch, lambda: (stock(), None), prompt_ids, 2)[0]
        if self._tools is not None:
            self._tools.raise_failure()
        width = 3 if "sampling_mask" in inspect.signature(trl.GRPOTrainer._tool_call_loop).parameters else 2
        return self._columns(batch, stock, prompt_ids, width)

    def _columns(self, batch: Batch, stock: Stock, prompt_ids: Any, width: int) -> Columns:
        if self._backend is None:
            names = ("completion_ids", "logprobs", "sampling_mask")[:width]
            output = batch.whole_turn(prompt_ids, lambda: dict(zip(names, stock(), strict=True)))
            return tuple(output[name] for name in names)
        ids, logprobs = batch.turn(prompt_ids, self._backend, stock)
        # Given log-probabilities, TRL would correct for a sampler that is not the model.
        return (ids, logprobs if self._trainer.use_vllm else None, None)[:width]

    def _rollout_func(self, batch: Batch, stock: Stock, prompts: Any, *_: Any) -> dict[str, Any]:
        """It may use the trainer's own generation, whose output is then part of its own."""
        with replaced(self, "_inputs", None):
            return batch.whole_turn(prompts, stock)

    def _tool_loop(self, batch: Batch, stock: Stock, *_: Any, **__: Any) -> Any:
        self._tools = Tools(self._trainer, batch)
        with self._tools.installed():
            return stock()

    def _rewards(self, batch: Batch, stock: Stock, *asked: Any, **named: Any) -> Any:
        table = rewards.score(self._trainer, batch, stock, [asked, named])
        batch.complete()
        return table
