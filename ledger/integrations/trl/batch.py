"""One generation batch in one process: its rollouts, their calls and their results, whether new or stored."""

from __future__ import annotations

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prefix_ledger import CallRequest, Rollout
from prefix_ledger.errors import PayloadError, RolloutExists, UsageError
from prefix_ledger.integrations.digests import digest
from prefix_ledger.integrations.trl import fingerprint
from prefix_ledger.integrations.trl.launch import ASIDE, Launch, from_all
from prefix_ledger.integrations.trl.position import Position
from prefix_ledger.integrations.trl.randomness import seed_of
from prefix_ledger.integrations.trl.turn import Backend, Row, Sigterm

COUNTS = ("reused_tokens", "generated_tokens", "reused_rollouts")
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

    def __init__(
        self, trainer: Any, launch: Launch, position: Position, inputs: Sequence[Any], learning: dict[str, Any]
    ) -> None:
        self._trainer, self._launch, self._shard, self._position = trainer, launch, launch.shard, position
        self._version: int = trainer.state.global_step
        self.number = position.batches
        position.batches += 1
        first = trainer.args.process_index * len(inputs)
        self.names = [f"{self.number}.{first + row}" for row in range(len(inputs))]
        self._inputs = [digest(row) for row in inputs]
        self._generation = fingerprint.generation(trainer, learning)
        self.own_fingerprint = learning.get("fingerprint")
        self.is_scored = False
        self._contexts: dict[int, list[int]] = {}
        self.turns = 0
        self.rollouts: list[Rollout] = []
        self.replayed = False
        self.counts: Counter[str] = Counter()

    def seed(self, *place: object) -> int:
        return seed_of(self._trainer.args.seed, self.names[0], *place)

    def _open(self, prompts: Sequence[object]) -> None:
        """All processes check what is stored before any uses it, so that they leave the redo together."""
        asked = [
            f"{digest(*each, self._version)} {self._generation}" for each in zip(self._inputs, prompts, strict=True)
        ]
        if self._launch.run.launch > 1 and any(from_all(self._is_elsewhere())):
            self._launch.claim([*self.names, self.names[0] + ASIDE])
        objection = self._objection(asked)
        verdicts = from_all((objection, all(rollout.done for rollout in self.rollouts)))
        if reason := next((reason for reason, _ in verdicts if reason), None):
            self._launch.end_redo(reason)
            self._admit(asked)
        self.replayed = not reason and all(done for _, done in verdicts)
        self.counts["reused_rollouts"] = sum(rollout.done for rollout in self.rollouts)

    def _is_elsewhere(self) -> bool:
        try:
            self._shard.rollouts([*self.names, self.names[0] + ASIDE])
        except RolloutExists:
            return True
        return False

    def _admit(self, asked: list[str]) -> list[Any]:
        self.rollouts = self._shard.rollouts(self.names)
        return self.once("input", range(len(asked)), asked.__getitem__)

    def _objection(self, asked: list[str]) -> str | None:
        try:
            stored = self._admit(asked)
            self._launch.run.read([rollout.name for rollout in self.rollouts if rollout.done])
        except PayloadError as error:
            return f"what is stored of batch {self.number} cannot be read ({error.code})"
        for name, was, now in zip(self.names, stored, asked, strict=True):
            if was.split()[0] != now.split()[0]:
                return f"the prompt or the row of data of rollout {name} is not the one stored"
            if not now.startswith(was):  # format 2 stored the first part alone
                return "the model, a tool or a setting of generation has changed"
        return None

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
        # A step's first generation sends vLLM the weights, which is a collective. A later turn cannot do that alone.
        here |= args.use_vllm and self.turns == 1 and not self.replayed and args.world_size > 1
        return any(from_all(here)) if together or self.turns == 1 else here

    def _request(
        self, row: int, name: str, prompt_ids: Any, budget: int, backend: Backend | None = None
    ) -> CallRequest:
        return CallRequest(
            self.rollouts[row],
            name,
            prompt_ids,
            backend.sampling if backend else {},
            max_tokens=budget,
            weight_version=self._version,
            on_mismatch="restart",
            continues=backend.continues if backend else (),
        )

    def turn(self, prompts: list[list[int]], backend: Backend, stock: Callable[[], object]) -> Columns:
        """Generates what is not stored of a call for each prompt."""
        name, rows = self._begin_turn(prompts)
        calls = self._shard.calls(
            self._request(row, name, prompt, backend.budget(prompt), backend)
            for row, prompt in zip(rows, prompts, strict=True)
        )
        reused = sum(call.tokens for call in calls)
        if self._must_generate(not all(call.done for call in calls)):
            running = list(map(Row, calls, prompts, [self.seed(name, row) for row in rows]))
            with Sigterm(self._shard) as sigterm:
                backend.generate(running, stock, sigterm)
                # Until now, flushes have kept the calls that ended early. A seal for each would stall the device.
                self._shard.seal({row.call: row.ending for row in running if not row.call.done})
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

        def with_its_calls(_: int) -> bytes:
            """The ledger binds a result to the calls made inside it, so the output goes when their tokens do."""
            self._record(name, rows, prompts, json.loads(fresh()))
            return fresh()

        output: dict[str, Any] = json.loads(self.once(result, rows[:1], with_its_calls)[0])
        self._record(name, rows, prompts, output)
        self.counts["reused_tokens" if stored else "generated_tokens"] += sum(map(len, output["completion_ids"]))
        return output

    def _record(self, name: str, rows: list[int], prompts: Sequence[Any], output: dict[str, Any]) -> None:
        completions, prompt_ids = output["completion_ids"], output.get("prompt_ids", prompts)
        if not len(completions) == len(prompt_ids) == len(rows):
            raise UsageError(f"{len(rows)} prompts got {len(completions)} completions")
        calls = self._shard.calls(
            self._request(row, name, prompt, max(len(ids), 1))
            for row, prompt, ids in zip(rows, prompt_ids, completions, strict=True)
        )
        for call, ids, logprobs in zip(calls, completions, output["logprobs"] or [None] * len(rows), strict=True):
            if not call.done:
                call.append(ids, np.array(logprobs or [None] * len(ids), dtype=float))
        self._shard.seal({call: "stop" for call in calls if not call.done})
        self._contexts = {row: prompt + ids for row, prompt, ids in zip(rows, prompt_ids, completions, strict=True)}

    def aside(self) -> Rollout:
        """Where this process keeps the batch's slow rewards, each under a digest of its inputs."""
        return self._shard.rollout(self.names[0] + ASIDE)

    def complete(self) -> None:
        self._shard.complete([rollout for rollout in self.rollouts if not rollout.done])
        self._position.unretired += [*self.names, self.aside().name]
        self.is_scored = True
