"""What the plug-in does for every trainer: the metrics, the guarded save, and the end of the run."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, trainer_utils

from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl import saves
from prefix_ledger.integrations.trl.ranks import Ranks
from prefix_ledger.layer.randomness import own_randomness, seed_of

COUNTS = ("reused_tokens", "generated_tokens", "reused_rollouts")

Stock = Callable[..., Any]

_log = logging.getLogger("prefix_ledger")


def replace_methods(owner: Any, hooks: Mapping[str, Stock], patches: ExitStack) -> None:
    """Each hook gets the owner's own method first, and then that method's arguments."""
    for name, hook in hooks.items():
        stock = getattr(owner, name)
        patches.enter_context(replaced(owner, name, functools.wraps(stock)(functools.partial(hook, stock))))


class BaseHooks(TrainerCallback):
    def __init__(self, trainer: Any, ranks: Ranks, learning: dict[str, Any]) -> None:
        self._trainer, self._ranks, self._learning = trainer, ranks, learning
        self._is_open = self._has_reported = False
        self._saved_step = 0
        self._unlogged: list[Mapping[str, float]] = []
        self._reused: Counter[str] = Counter()

    def install(self, patches: ExitStack) -> None:
        replace_methods(self._trainer, {"log": self._log, "evaluate": self._evaluate}, patches)
        self._trainer.add_callback(self)
        patches.callback(self._trainer.remove_callback, self)

    def _open(self) -> None:
        raise NotImplementedError

    def _require_open(self) -> None:
        """The job opens only when a step needs it, so that a mistaken start which is stopped in time fences nothing."""
        if not self._is_open:
            self._open()
            self._is_open = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step = state.global_step
        if folder := self._ranks.saved.folder:
            saves.load_the_rest(self._trainer, folder)

    def _evaluate(self, stock: Stock, *args: Any, **options: Any) -> Any:
        trainer, settings = self._trainer, self._trainer.args
        seed = seed_of(settings.seed, "evaluate", trainer.state.global_step, data_parallel_rank(trainer))
        with own_randomness(seed, settings.device):
            return stock(*args, **options)

    def _note(self, counts: Mapping[str, int], protected: bool, *, has_caught_up: bool) -> None:
        """For one batch, of all processes."""
        self._unlogged.append({**{name: counts.get(name, 0) for name in COUNTS}, "protected": protected})
        self._reused.update(counts)
        if has_caught_up:
            self._report_reuse()

    def _report_reuse(self) -> None:
        if self._reused["reused_tokens"] and self._ranks.leads and not self._has_reported:
            self._has_reported = True
            _log.warning(
                "run %s has caught up at step %d: it reused %d tokens, and %d whole rollouts",
                *(self._ranks.name, self._trainer.state.global_step),
                *(self._reused["reused_tokens"], self._reused["reused_rollouts"]),
            )

    def _log(self, stock: Stock, logs: dict[str, float], *args: Any, **options: Any) -> Any:
        if "loss" in logs and (batches := self._unlogged):
            own = {name: sum(each[name] for each in batches) / len(batches) for name in COUNTS}
            of_the_job = self._ranks.job.metrics() if self._ranks.leads else {}
            protected = float(min(of_the_job.get("protected", 1), *(each["protected"] for each in batches)))
            logs.update({f"ledger/{name}": value for name, value in (own | of_the_job).items()})
            logs["ledger/protected"], self._unlogged = protected, []
        return stock(logs, *args, **options)

    def _write_own_state(self, folder: Path) -> None:
        raise NotImplementedError

    def _save(self, stock: Stock, model: Any, trial: Any) -> None:
        """transformers would upload the checkpoint and delete the old ones before this one is known to be whole."""
        trainer, args, folder = self._trainer, self._trainer.args, saves.folder_of_this_step(self._trainer)
        to_upload: list[str] = []
        self._require_open()
        with self._ranks.save(folder):
            with replaced(args, "save_total_limit", None), replaced(trainer, "_push_from_checkpoint", to_upload.append):
                stock(model, trial)
            self._write_own_state(folder)
        self._saved_step = trainer.state.global_step
        for each in to_upload:
            trainer._push_from_checkpoint(each)
        if args.should_save:
            best = trainer.state.best_model_checkpoint
            trainer_utils.rotate_checkpoints(args.output_dir, args.save_total_limit, best, use_mtime=True)

    def _has_trained_enough(self) -> bool:
        return bool(self._trainer.state.global_step >= self._trainer.state.max_steps)

    def _run_epoch(self, stock: Stock, **options: Any) -> None:
        """After a kill that follows the last save, transformers would train one step more than it should."""
        if self._has_trained_enough():
            self._trainer.control.should_training_stop = True  # data without a length has epochs without end
        else:
            stock(**options)

    def finish(self) -> None:
        """A run that a callback has stopped between two saves stays open, so that it can go on with its work."""
        self._report_reuse()
        if self._has_trained_enough() or self._trainer.state.global_step == self._saved_step:
            self._require_open()
            self._ranks.finish()


def tensor_parallel_size(trainer: Any) -> int:
    return int(getattr(trainer.accelerator.parallelism_config, "tp_size", 1))


def data_parallel_rank(trainer: Any) -> int:
    """The processes that hold one copy of the model between them have the same prompts, and must draw alike."""
    return int(trainer.args.process_index // tensor_parallel_size(trainer))
