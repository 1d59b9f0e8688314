"""One generation batch in one process: its rollouts, their calls and their results, whether new or stored.

A complete rollout is read whole when the batch begins, and never asked for again. So an outage in the middle of a batch
cannot make one process generate alone, or leave an environment without the state that its rollout needs to go on.
"""

from __future__ import annotations

import functools
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from prefix_ledger import CallRequest, Episode, Rollout, Trajectory, Worker
from prefix_ledger.errors import Departed, PayloadError, UsageError
from prefix_ledger.integrations.trl import candidates, fingerprint
from prefix_ledger.integrations.trl.base_hooks import data_parallel_rank
from prefix_ledger.integrations.trl.ranks import from_all
from prefix_ledger.integrations.trl.turn import Backend, Row, Sigterm
from prefix_ledger.layer.episode import encode
from prefix_ledger.layer.identity import digest
from prefix_ledger.layer.randomness import seed_of

ASIDE = ".rewards"  # ends the name of a rollout that only holds slow rewards, and that no step learns from
# What TRL's generation gives for each row: its ids, their log-probabilities, and in newer versions their candidates.
Columns = tuple[list[Any] | None, ...]

_log = logging.getLogger("prefix_ledger")


class _Ended:
    """A call of a complete rollout, as a back end sees a call."""

    done, remaining = True, 0

    def __init__(self, result: Any) -> None:
        self.result, self.ids, self.logprobs, self.tokens = result, result.ids, result.logprobs, result.tokens
        self.sampling: dict[str, Any] = {}


class Batch:
    """`stored` has the complete rollouts by row. `replayed` says that every process has them all, and runs nothing."""

    def __init__(
        self, trainer: Any, worker: Worker, number: object, inputs: Sequence[Any], learning: dict[str, Any]
    ) -> None:
        self._trainer, self._worker, self._shard, self._number = trainer, worker, worker.shard, number
        self._version: int = trainer.state.global_step
        first = trainer.args.process_index * len(inputs)
        self.names = [f"{number}.{first + row}" for row in range(len(inputs))]
        self._inputs = [digest(row) for row in inputs]
        self._generation = fingerprint.generation(trainer, learning)
        self._contexts: dict[int, list[int]] = {}
        self._media: dict[int, str] = {}  # by row, a digest of this turn's images
        self.images: Sequence[Any] | None = None  # for each prompt of the next turn
        self.turns = 0
        self.episodes: list[Episode] = []
        self.stored: dict[int, Trajectory] = {}
        self.replayed = self.has_departed = False
        self.completed: list[str] = []
        self.counts: Counter[str] = Counter()

    def seed(self, *place: object) -> int:
        first = data_parallel_rank(self._trainer) * len(self.names)
        return seed_of(self._trainer.args.seed, f"{self._number}.{first}", *place)

    def seed_of_generation(self) -> int:
        """The processes of one colocated engine must all draw the same tokens."""
        args = self._trainer.args
        if not (args.use_vllm and args.vllm_mode == "colocate" and args.vllm_tensor_parallel_size > 1):
            return self.seed("_generate_single_turn", self.turns)
        return seed_of(args.seed, self._number, self.turns, args.process_index // args.vllm_tensor_parallel_size)

    def _open(self, prompts: Sequence[object]) -> None:
        """All processes check what is stored before any uses it, so that they leave the redo together."""
        asked = [
            f"{digest(*each, self._version)} {self._generation}" for each in zip(self._inputs, prompts, strict=True)
        ]
        verdicts = from_all((self._objection(asked), len(self.stored), self._worker.protected))
        reason = next((reason for reason, _, _ in verdicts if reason), None)
        if any(count for _, count, _ in verdicts) and not verdicts[0][2]:
            reason = "an outage has kept the weights from being checked"
        if reason:
            self._start_again(reason)
            self._admit(asked)
        self.replayed = not reason and all(count == len(asked) for _, count, _ in verdicts)
        self.counts["reused_rollouts"] = len(self.stored)

    def _admit(self, asked: list[str]) -> list[Any]:
        self.episodes = self._worker.episodes(self.names)
        return self.once("input", range(len(asked)), asked.__getitem__)

    def _objection(self, asked: list[str]) -> str | None:
        try:
            stored = self._admit(asked)
            done = {row: episode.name for row, episode in enumerate(self.episodes) if episode.rollout.done}
            if done:
                read: list[Trajectory] = self._worker.attempt(lambda: self._worker.run.read(done.values()), [])
                if not read:
                    return f"batch {self._number} cannot be read during an outage"
                self.stored = dict(zip(done, read, strict=True))
        except PayloadError as error:
            return f"what is stored of batch {self._number} cannot be read ({error.code})"
        for name, was, now in zip(self.names, stored, asked, strict=True):
            if was.split()[0] != now.split()[0]:
                return f"the prompt or the row of data of rollout {name} is not the one stored"
            if not now.startswith(was):  # format 2 stored the first part alone
                return "the model, a tool or a setting of generation has changed"
        return None

    def _start_again(self, reason: str) -> None:
        """If the batch was trained on, that also ends the redo."""
        run, self.stored = self._worker.run, {}
        if self._trainer.accelerator.is_main_process:
            _log.warning("run %s: %s, so the rollouts from here on start again", run.name, reason)
        with self._trainer.accelerator.main_process_first():
            self._worker.attempt(lambda: run.supersede(self.names, carry=False, reason=reason), None)

    def raise_if_departed(self) -> None:
        """For a later turn or a tool that a complete rollout does not have. The caller begins the batch again."""
        self._raise_failure()
        if any(from_all(self.has_departed)):
            self._start_again(reason := f"batch {self._number} does not go the way that is stored")
            raise Departed(reason)

    def _raise_failure(self) -> None:
        """TRL takes any exception in a tool for the tool's own, and would train on the ledger's."""
        for episode in self.episodes:
            with episode.guarded():
                pass

    def once(self, name: str, rows: Sequence[int], value: Callable[[int], Any]) -> list[Any]:
        """The result of that name of each of these rows. `value` makes those that are not stored."""
        asked = {self.episodes[row].rollout: row for row in rows if row not in self.stored}
        made = iter(self._shard.once(name, asked, lambda missing: [value(asked[rollout]) for rollout in missing]))
        return [self.stored[row].results.get(name) if row in self.stored else next(made) for row in rows]

    def _begin_turn(self, prompts: Sequence[Any]) -> tuple[str, list[int]]:
        """The name of this turn's calls, and the row that each prompt belongs to."""
        self._raise_failure()
        self.turns += 1
        if self.turns == 1:
            self._open(prompts)
            return "turn-0", list(range(len(prompts)))
        # TRL does not say which rows go on after their tools. They keep their order, and each extends its last turn.
        rows, earlier = [], iter(self._contexts.items())
        for prompt in prompts:
            row = next((row for row, context in earlier if prompt[: len(context)] == context), None)
            if row is None:
                raise UsageError("durable needs each turn's prompt to begin with the tokens of the turn before")
            rows.append(row)
        # A tool may give another image of the same size, which the tokens would not show.
        self._media = {row: digest(images) for row, images in zip(rows, self.images or (), strict=False) if images}
        return f"turn-{self.turns - 1}", rows

    def _must_generate(self, lacks_tokens: bool) -> bool:
        """Generating is a collective under FSDP, under ZeRO-3 and with vLLM, so no process decides alone to skip it.

        The processes of a tool loop need not meet at each turn. So each then does what it would in stock TRL.
        """
        if self.replayed or self._trainer.args.world_size == 1:
            return lacks_tokens and not self.replayed
        return bool(getattr(self._trainer, "tools", None)) or any(from_all(lacks_tokens))

    def _calls(self, name: str, requests: Mapping[int, tuple[Any, int]], backend: Backend | None = None) -> list[Any]:
        """Given each row's prompt and budget."""
        sampling, continues = (backend.sampling, backend.continues) if backend else ({}, ())
        terms: dict[str, Any] = {"weight_version": self._version, "on_mismatch": "restart", "continues": continues}
        asked = self._shard.calls(
            CallRequest(
                self.episodes[row].rollout,
                name,
                prompt,
                sampling,
                max_tokens=budget,
                media=self._media.get(row),
                **terms,
            )
            for row, (prompt, budget) in requests.items()
            if row not in self.stored
        )
        new = iter(asked)
        return [self._ended(row, name, ids) if row in self.stored else next(new) for row, (ids, _) in requests.items()]

    def _ended(self, row: int, name: str, prompt: list[int]) -> _Ended:
        """If the rollout has no such call, its last takes the batch to the point where all processes meet."""
        calls = {call.name: call for call in self.stored[row].calls}
        call = calls.get(name, self.stored[row].calls[-1])
        self.has_departed |= call.prompt_ids != prompt
        return _Ended(call)

    def turn(self, prompts: list[list[int]], backend: Backend, stock: Callable[[], object]) -> Columns:
        """Generates what is not stored of a call for each prompt."""
        name, rows = self._begin_turn(prompts)
        requests = {row: (prompt, backend.budget(prompt)) for row, prompt in zip(rows, prompts, strict=True)}
        calls = self._calls(name, requests, backend)
        reused = sum(call.tokens for call in calls)
        if self._must_generate(not all(call.done for call in calls)):
            running = list(map(Row, calls, prompts, [self.seed(name, row) for row in rows]))
            with Sigterm(self._shard) as sigterm:
                backend.generate(running, stock, sigterm)
                # Until now, flushes have kept the calls that ended early. A seal for each would stall the device.
                self._shard.seal({row.call: row.ending for row in running if not row.call.done})
        self.counts.update(reused_tokens=reused, generated_tokens=sum(call.tokens for call in calls) - reused)
        self._contexts = {row: prompt + call.ids for row, prompt, call in zip(rows, prompts, calls, strict=True)}
        sets = [candidates.read(call.result) for call in calls] if candidates.WIDTH in backend.sampling else None
        return [call.ids for call in calls], [call.logprobs for call in calls], sets

    def whole_turn(self, prompts: Sequence[Any], generate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """For generation that shows no token until it returns. Its output is stored as one result, of the first row.

        Each row also gets a call with its tokens, which is how the ledger knows of them and of their weights.
        """
        name, rows = self._begin_turn(prompts)
        fresh = functools.cache(lambda: encode(generate()))
        result, first = f"{name}-{digest(prompts, *self._media.values())}", rows[0] if rows else None
        if first is None:  # only other processes have tool calls left
            is_stored = True
        elif first in self.stored:
            is_stored = result in self.stored[first].results
            self.has_departed |= not is_stored
        else:
            is_stored = result in self.episodes[first].rollout.results()
        if self.turns == 1:
            self.raise_if_departed()
        if self._must_generate(not is_stored):
            fresh()
        if first is None:
            return defaultdict(list)

        def with_its_calls(_: int) -> bytes:
            """The ledger binds a result to the calls made inside it, so the output goes when their tokens do."""
            self._record(name, rows, prompts, json.loads(fresh()))
            return fresh()

        if (encoded := self.once(result, [first], with_its_calls)[0]) is None:  # it has departed, so anything will do
            end = [[self._trainer.eos_token_ids[0]] for _ in rows]
            return {"completion_ids": end, "logprobs": [[0.0] for _ in rows], "sampling_mask": [[ids] for ids in end]}
        output: dict[str, Any] = json.loads(encoded)
        self._record(name, rows, prompts, output)
        self.counts["reused_tokens" if is_stored else "generated_tokens"] += sum(map(len, output["completion_ids"]))
        return output

    def _record(self, name: str, rows: list[int], prompts: Sequence[Any], output: dict[str, Any]) -> None:
        completions, prompt_ids = output["completion_ids"], output.get("prompt_ids", prompts)
        if not len(completions) == len(prompt_ids) == len(rows):
            raise UsageError(f"{len(rows)} prompts got {len(completions)} completions")
        listed = list(zip(rows, prompt_ids, completions, strict=True))
        calls = self._calls(name, {row: (prompt, max(len(ids), 1)) for row, prompt, ids in listed})
        for call, ids, logprobs in zip(calls, completions, output["logprobs"] or [None] * len(rows), strict=True):
            if not call.done:
                call.append(ids, np.array(logprobs or [None] * len(ids), dtype=float))
        self._shard.seal({call: "stop" for call in calls if not call.done})
        self._contexts = {row: prompt + ids for row, prompt, ids in listed}

    @functools.cached_property
    def aside(self) -> Rollout:
        """Where this process keeps the batch's slow rewards, each under a digest of its inputs."""
        return self._worker.rollout(self.names[0] + ASIDE)

    def complete(self) -> None:
        unfinished = [episode for row, episode in enumerate(self.episodes) if row not in self.stored]
        if getattr(self._trainer, "environments", None):
            for episode in unfinished:
                episode.complete()  # which stores its environment's answers
        else:
            self._shard.complete([episode.rollout for episode in unfinished])
        self.completed = [*self.names, *([self.aside.name] if "aside" in vars(self) else [])]
