"""Generation from the live model, inside transformers' own decoding loop.

TRL still pads the prompts and unwraps the model, and transformers still keeps the cache and applies every sampling
setting. Only the draw of a token is ours, so that it depends on the seed and the position and on nothing else.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from prefix_ledger.engines import Tokens
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl.turn import Row, Sigterm
from prefix_ledger.layer.randomness import seed_of

# Each copy to the host makes the host wait for the device.
STEPS_PER_APPEND = 8


class LiveModel:
    continues: Collection[str] = ()

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        config = trainer.generation_config
        self._max_tokens: int = config.max_new_tokens
        ends = config.eos_token_id
        self.eos_ids: Collection[int] = {*trainer.eos_token_ids, *(ends if isinstance(ends, list) else [ends])} - {None}
        # The other settings are compared for the whole batch, and all of them continue exactly.
        self.sampling: dict[str, Any] = {"temperature": config.temperature, "eos_token_id": sorted(self.eos_ids)}

    def budget(self, prompt_ids: list[int]) -> int:
        return self._max_tokens

    def generate(self, rows: list[Row], stock: Callable[[], object], sigterm: Sigterm) -> None:
        model = self._trainer.accelerator.unwrap_model(self._trainer.model_wrapped, keep_torch_compile=False)
        decoding = _Decoding(rows, self.eos_ids, sigterm, self._trainer.accelerator.num_processes)
        with replaced(model, "generate", partial(model.generate, custom_generate=decoding.run)):
            stock()


@contextmanager
def _without_dropout(model: torch.nn.Module) -> Iterator[None]:
    """What dropout did to a prefix could not be done again after a crash."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


class _Decoding:
    """Rows that have ended stay in the batch, as in `generate`, so each row meets the same noise after a crash."""

    def __init__(self, rows: list[Row], eos_ids: Collection[int], sigterm: Sigterm, processes: int) -> None:
        self._eos_ids, self._sigterm, self._processes = eos_ids, sigterm, processes
        self._seed = rows[0].progress.seed
        self._saved = [row.call.ids for row in rows]
        self._running = {index: row.progress for index, row in enumerate(rows) if not row.call.done}
        # A flush can fall between two rows' appends. What all have is read like a prompt, and the rest is forced.
        lengths = [progress.position for progress in self._running.values()] or [0]
        self._position, self._forced_until = min(lengths), max(lengths)
        self._drawn: list[tuple[torch.Tensor, torch.Tensor]] = []

    def run(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """The processors were made for the prompts alone, so those that count new tokens count the saved ones too."""
        self._generator = torch.Generator(input_ids.device)
        self._greedy = not generation_config.do_sample
        pad = generation_config.pad_token_id
        if shared := self._position:
            prefixes = input_ids.new_tensor([(ids + [pad] * shared)[:shared] for ids in self._saved])
            input_ids = torch.cat([input_ids, prefixes], dim=1)
            for _ in range(shared):
                model_kwargs = model._update_model_kwargs_for_generation({}, model_kwargs)
        ended = torch.tensor([row not in self._running for row in range(len(input_ids))], device=input_ids.device)
        stopping_criteria.append(lambda *_: ended)
        logits_processor.append(self)
        config = copy.copy(generation_config)
        config.do_sample = False
        synced = self._processes > 1 and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model))  # type: ignore[no-untyped-call]
        with _without_dropout(model):
            output = model._sample(input_ids, logits_processor, stopping_criteria, config, synced, **model_kwargs)
        self._append()
        for progress in self._running.values():  # a criterion of the user's, such as a stop string, has ended them
            progress.end("stop")
        return output

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """The last of the logits processors. It draws a token for each row, and makes that the greedy choice."""
        probabilities = race = scores.softmax(-1)
        if not self._greedy:
            # This is the Gumbel-max trick. Rounding changes its draw only when the best two nearly tie.
            self._generator.manual_seed(seed_of(self._seed, self._position))
            race = probabilities / torch.empty_like(scores).exponential_(generator=self._generator)
        tokens = race.argmax(-1, keepdim=True)
        if self._position < self._forced_until:
            for row in self._running:
                if self._position < len(self._saved[row]):
                    tokens[row] = self._saved[row][self._position]
        self._drawn.append((tokens, probabilities.gather(1, tokens).log()))
        self._position += 1
        if len(self._drawn) == STEPS_PER_APPEND or self._sigterm.pending:
            self._append()
            self._sigterm.let_through()
        return scores.scatter(1, tokens, math.inf)

    def _append(self) -> None:
        if not self._drawn:
            return
        first = self._position - len(self._drawn)
        tokens, logprobs = (torch.cat(columns, dim=1).tolist() for columns in zip(*self._drawn, strict=True))
        self._drawn.clear()
        for row, progress in list(self._running.items()):
            start = progress.position - first
            ids = tokens[row][start : start + progress.remaining]
            end = next((count for count, token in enumerate(ids, 1) if token in self._eos_ids), None)
            progress.take(Tokens(ids[:end], logprobs[row][start : start + len(ids)][:end], "stop" if end else "length"))
            if progress.ending:
                del self._running[row]
