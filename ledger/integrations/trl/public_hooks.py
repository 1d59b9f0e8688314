"""The plug-in for a TRL whose private methods it does not know. TRL generates, and each whole output is stored.

It stands on callbacks, `training_step`, `rollout_func` and the two public methods named `generate`. Wherever TRL does
not come through one of those, nothing is stored, and it trains as it would without us.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from prefix_ledger.errors import Departed, UsageError
from prefix_ledger.integrations.trl import saves
from prefix_ledger.integrations.trl.base_hooks import Stock, replace_methods
from prefix_ledger.integrations.trl.batch import Batch
from prefix_ledger.integrations.trl.batch_hooks import BatchHooks
from prefix_ledger.integrations.trl.ranks import Ranks
from prefix_ledger.integrations.trl.requirements import is_asynchronous, why_untested
from prefix_ledger.layer.randomness import own_randomness

_log = logging.getLogger("prefix_ledger")


class PublicHooks(BatchHooks):
    def __init__(self, trainer: Any, ranks: Ranks, learning: dict[str, Any]) -> None:
        super().__init__(trainer, ranks, learning)
        self._batches: list[Batch] = []  # of this micro-batch, one for each time that TRL generates
        self._made = 0  # how many this step has had
        # Up to TRL 1.15, `generate` also puts a colocated engine back to sleep, and so must not be skipped.
        engine = getattr(trainer, "vllm_generation", None)
        must_run = getattr(engine, "enable_sleep_mode", False) and not hasattr(engine, "sleep")
        self._keeps = not (is_asynchronous(trainer) or must_run or (trainer.args.use_vllm and engine is None))
        if not self._keeps and ranks.options.required:
            raise UsageError(f"{why_untested(trainer)}, and can keep no rollout of this trainer")
        if ranks.leads:
            kept = "only whole completions, and no reward or tool's answer" if self._keeps else "no rollout"
            _log.warning("%s, so it uses only public hooks and keeps %s", why_untested(trainer), kept)

    def install(self, patches: ExitStack) -> None:
        replace_methods(self._trainer, {"training_step": self._training_step}, patches)
        super().install(patches)

    def _training_step(self, stock: Stock, *args: Any, **options: Any) -> Any:
        """Only here is `generate` replaced, since a callback or an evaluation may use it in one process alone."""
        trainer, self._batches = self._trainer, []
        if not self._keeps:
            self._require_open()
            self._note({}, False, has_caught_up=False)
            return stock(*args, **options)
        with ExitStack() as patches:
            if getattr(trainer, "rollout_func", None):
                replace_methods(trainer, {"rollout_func": self._rollout_func}, patches)
            elif trainer.args.use_vllm:
                replace_methods(trainer.vllm_generation, {"generate": self._generate_by_vllm}, patches)
            else:
                model = trainer.accelerator.unwrap_model(trainer.model_wrapped, keep_torch_compile=False)
                replace_methods(model, {"generate": self._generate_by_the_model}, patches)
            loss = stock(*args, **options)
        if self._batches:
            self._note_batches(self._batches)
        return loss

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._made = 0

    def _kept(self, prompts: Sequence[Any], generate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        trainer, device = self._trainer, self._trainer.args.device
        if not self._batches:
            self._retire()
        elif trainer.args.world_size > 1:  # only at its first turn are all processes sure to be here together
            with own_randomness(self._batches[0].seed("later", prompts), device):
                return generate()
        number, self._made = f"{trainer.state.global_step}-{self._made}", self._made + 1

        def whole_batch() -> dict[str, Any]:
            batch = self._new_batch(number, [None] * len(prompts))
            with own_randomness(batch.seed_of_generation(), device):
                output = batch.whole_turn(prompts, generate)
            batch.complete()
            self._batches.append(batch)
            return output

        with suppress(Departed):  # as when another number of processes has the same rows
            return whole_batch()
        return whole_batch()

    def _rollout_func(self, stock: Stock, prompts: Any, *args: Any, **options: Any) -> dict[str, Any]:
        return self._kept(prompts, lambda: stock(prompts, *args, **options))

    def _generate_by_vllm(self, stock: Stock, prompts: Any, *args: Any, **options: Any) -> Any:
        def generate() -> dict[str, Any]:
            _, completion_ids, *rest = stock(prompts, *args, **options)
            return {"completion_ids": completion_ids, "logprobs": None, "rest": rest}

        output = self._kept(prompts, generate)
        return prompts, output["completion_ids"], *output["rest"]

    def _generate_by_the_model(self, stock: Stock, *args: Any, **options: Any) -> Any:
        ids, config = options.get("input_ids"), options.get("generation_config")
        if ids is None or config is None or config.return_dict_in_generate or "attention_mask" not in options:
            return stock(*args, **options)

        def generate() -> dict[str, Any]:
            padded = stock(*args, **options)[:, ids.shape[1] :]
            # Only the padding at the end is cut, so padding the rows again gives exactly what `generate` gave.
            lengths = (padded != config.pad_token_id).flip(1).cumsum(1).count_nonzero(1).clamp(min=1)
            completions = [row[:length].tolist() for row, length in zip(padded, lengths, strict=True)]
            return {"completion_ids": completions, "logprobs": None, "width": padded.shape[1]}

        prompts = [row[mask.bool()].tolist() for row, mask in zip(ids, options["attention_mask"], strict=True)]
        output = self._kept(prompts, generate)
        rows = [row + [config.pad_token_id] * (output["width"] - len(row)) for row in output["completion_ids"]]
        return torch.cat([ids, ids.new_tensor(rows)], dim=1)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """TRL has written the checkpoint by now. It must not be marked as unfinished while it is being uploaded."""
        if (upload := getattr(self._trainer, "push_in_progress", None)) and "checkpoint" in args.hub_strategy:
            upload.wait_until_done()
        self._retire()
        with self._ranks.save(saves.folder_of_this_step(self._trainer)):
            self._saved_step = state.global_step
