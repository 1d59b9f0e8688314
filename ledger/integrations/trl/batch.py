"""One generation batch in one process: its rollouts, their calls and their rewards, whether new or stored."""

from __future__ import annotations

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather

from prefix_ledger import CallRequest, Rollout
from prefix_ledger.errors import PayloadError, UsageError
from prefix_ledger.integrations.digests import digest
from prefix_ledger.integrations.trl.launch import Launch, from_all
from prefix_ledger.integrations.trl.randomness import seed_of
from prefix_ledger.integrations.trl.turn import CONTINUES, Backend, Row, Sigterm, finish_reason

# What TRL's generation gives for each row: its ids, their log-probabilities, and in newer versions their candidates.
Columns = tuple[list[Any] | None, ...]


def encode(value: object, what: str) -> bytes:
    """JSON that may hold NaN, with arrays and tensors as lists. A pickle would let the store run code here."""

    def as_list(item: Any) -> object:
        if not hasattr(item, "tolist"):
            raise UsageError(f"{what} has a {type(item).__name__}, and only JSON, arrays and tensors can be stored")
        return item.tolist()

    return json.dumps(value, default=as_list).encode()


class Batch:
    """`replayed` says that every process found all its rollouts complete, so that nothing at all has to run."""

    def __init__(self, trainer: Any, launch: Launch, inputs: Sequence[dict[str, Any]]) -> None:
        self._trainer, self._launch, self._shard = trainer, launch, launch.shard
        self._version: int = trainer.state.global_step
        self.number: int = trainer._step // (trainer.args.steps_per_generation * trainer.num_iterations)
        first = trainer.args.process_index * len(inputs)
        self.names = [f"{self.number}.{first + row}" for row in range(len(inputs))]
        self._inputs = [digest(row) for row in inputs]
        self._contexts: dict[int, list[int]] = {}
        self.turns = 0
        self.rollouts: list[Rollout] = []
        self.replayed = False
        self.counts: Counter[str] = Counter(reused_tokens=0, generated_tokens=0, reused_rollouts=0)

    def seed(self, *place: object) -> int:
        return seed_of(self._trainer.args.seed, self.names[0], *place)

    def _open(self, prompts: Sequence[object]) -> None:
        """All processes check what is stored before any uses it, so that they leave the redo together."""
        asked = [digest(*each, self._version) for each in zip(self._inputs, prompts, strict=True)]
        objection = self._objection(asked)
        verdicts = from_all((objection, all(rollout.done for rollout in self.rollouts)))
        if reason := next((reason for reason, _ in verdicts if reason), None):
            self._launch.end_redo(reason)
            self._admit(asked)
        self.replayed = not reason and all(done for _, done in verdicts)
        self.counts["reused_rollouts"] = sum(rollout.done for rollout in self.rollouts)

    def _admit(self, asked: list[str]) -> list[Any]:
        self.rollouts = self._shard.rollouts(self.names)
        return self.once("input", range(len(asked)), asked.__getitem__)

    def _objection(self, asked: list[str]) -> str | None:
        try:
            stored = self._admit(asked)
            self._launch.run.read([rollout.name for rollout in self.rollouts if rollout.done])
        except PayloadError as error:
            return f"what is stored of batch {self.number} cannot be read ({error.code})"
        changed = [name for name, was, now in zip(self.names, stored, asked, strict=True) if was != now]
        return f"the prompt or the row of data of rollout {changed[0]} is not the one stored" if changed else None

    def once(self, name: str, rows: Sequence[int], value: Callable[[int], Any]) -> list[Any]:
        """The result of that name of each of these rows. `value` makes those that are not stored."""
        asked = {self.rollouts[row]: row for row in rows}
        return self._shard.once(name, asked, lambda missing: [value(asked[rollout]) for rollout in missing])

    def _begin_turn(self, prompts: Sequence[Any]) -> tuple[str, list[int]]:
        """The name of this turn's calls, and the row that each prompt belongs to."""
        self.turns += 1
        if self.turns == 1:
            self._open(prompts)
            return "turn-0", list(range(len(prompts)))
        # TRL does not say which rows go on after their tools. They keep their order, and each extends its last turn.
        rows, candidates = [], iter(self._contexts.items())
        for prompt in prompts:
            row = next((row for row, context in candidates if prompt[: len(context)] == context), None)
            if row is None:
                raise UsageError("durable needs each turn's prompt to begin with the tokens of the turn before")
            rows.append(row)
        return f"turn-{self.turns - 1}", rows

    def _must_generate(self, here: bool) -> bool:
        """Where TRL's processes generate together, one that has nothing left to do must take part all the same."""
        args = self._trainer.args
        together = args.use_vllm and (args.vllm_mode == "server" or args.vllm_tensor_parallel_size > 1)
        return any(from_all(here)) if together or self.turns == 1 else here

    def _request(self, row: int, name: str, prompt_ids: Any, sampling: dict[str, Any], budget: int) -> CallRequest:
        return CallRequest(
            self.rollouts[row],
            name,
            prompt_ids,
            sampling,
            max_tokens=budget,
            weight_version=self._version,
            on_mismatch="restart",
            continues=CONTINUES,
        )

    def turn(self, prompts: list[list[int]], backend: Backend, stock: Callable[[], object]) -> Columns:
        """Generates what is not stored of a call for each prompt."""
        name, rows = self._begin_turn(prompts)
        calls = self._shard.calls(
            self._request(row, name, prompt, backend.sampling, backend.budget(prompt))
            for row, prompt in zip(rows, prompts, strict=True)
        )
        reused = sum(call.tokens for call in calls)
        if self._must_generate(not all(call.done for call in calls)):
            seeds = [self.seed(name, row) for row in rows]
            with Sigterm(self._shard) as sigterm:
                backend.generate(list(map(Row, calls, prompts, seeds)), stock, sigterm)
                # Until now, flushes have kept the calls that ended early. A seal for each would stall the device.
                self._shard.seal({call: finish_reason(call, backend.eos_ids) for call in calls if not call.done})
        self.counts.update(reused_tokens=reused, generated_tokens=sum(call.tokens for call in calls) - reused)
        self._contexts = {row: prompt + call.ids for row, prompt, call in zip(rows, prompts, calls, strict=True)}
        return [call.ids for call in calls], [call.logprobs for call in calls]

    def whole_turn(self, prompts: Sequence[Any], generate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """For generation that shows no token until it returns. Its output is stored as one result, of the first row.

        Each row also gets a call with its tokens, which is how the ledger knows of them and of their weights.
        """
        name, rows = self._begin_turn(prompts)
        fresh = functools.cache(lambda: encode(generate(), "the output of generation"))
        result = f"{name}-{digest(prompts)}"
        stored = not rows or result in self.rollouts[rows[0]].results()
        if self._must_generate(not stored):
            fresh()
        if not rows:  # only other processes have tool calls left
            return defaultdict(list)
        output: dict[str, Any] = json.loads(self.once(result, rows[:1], lambda _: fresh())[0])
        completions, prompt_ids = output["completion_ids"], output.get("prompt_ids", prompts)
        if not len(completions) == len(prompt_ids) == len(rows):
            raise UsageError(f"{len(rows)} prompts got {len(completions)} completions")
        calls = self._shard.calls(
            self._request(row, name, prompt, {}, max(len(ids), 1))
            for row, prompt, ids in zip(rows, prompt_ids, completions, strict=True)
        )
        for call, ids, logprobs in zip(calls, completions, output["logprobs"] or [None] * len(rows), strict=True):
            if not call.done:
                call.append(ids, np.array(logprobs or [None] * len(ids), dtype=float))
        self._shard.seal({call: "stop" for call in calls if not call.done})
        self.counts["reused_tokens" if stored else "generated_tokens"] += sum(map(len, completions))
        self._contexts = {row: prompt + ids for row, prompt, ids in zip(rows, prompt_ids, completions, strict=True)}
        return output

    def rewards(self, stock: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A row of rewards for each rollout of all processes, as TRL gives them. The batch is then complete."""
        rows = range(len(self.names))
        fresh = None if self.replayed else stock().cpu().numpy()[self._trainer.args.process_index * len(rows) :]
        stored = self.once("rewards", rows, lambda row: None if fresh is None else fresh[row].astype("<f4").tobytes())
        self._shard.complete([rollout for rollout in self.rollouts if not rollout.done])
        self._launch.retire(self.names)
        own = torch.tensor(np.stack([np.frombuffer(row, "<f4") for row in stored]), device=self._trainer.args.device)
        rewards: torch.Tensor = gather(own)
        return rewards
