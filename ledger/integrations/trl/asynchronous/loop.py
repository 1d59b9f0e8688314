"""The rollout loop, which TRL runs in a process of its own. It is one worker of the job."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord

from prefix_ledger import AsyncEpisode, CallResult, join_async_job
from prefix_ledger.engines import continue_call
from prefix_ledger.errors import StaleAttempt
from prefix_ledger.integrations.trl import candidates
from prefix_ledger.integrations.trl.asynchronous.records import LOOP_SHARD, Go, Scored, Stored
from prefix_ledger.integrations.trl.vllm import TrlVllm
from prefix_ledger.layer.episode import LARGEST_RESULT
from prefix_ledger.layer.identity import digest, surroundings, unchanged
from prefix_ledger.layer.randomness import seed_of

_GLANCE_SECONDS = 0.05
_KEEPS_ARRAYS = "output_sampler_ids" in {each.name for each in fields(TurnRecord)}  # TRL 1.20 takes dicts


@dataclass
class _Underway:
    episode: AsyncEpisode
    row: str  # a digest of its row of data
    versions: set[int] = field(default_factory=set)
    tokens: Counter[str] = field(default_factory=Counter)
    has_stored_turn: bool = False  # whether the ledger has the turn that its next tools answer


_underway: ContextVar[_Underway] = ContextVar("underway")


def durable_loop(own: type, orders: Connection, **arguments: Any) -> Any:
    """The user's own loop class goes between the two halves, so that whatever it overrides works as it did."""
    bases = (_Rollouts, _Turns) if own is AsyncRolloutLoop else (_Rollouts, own, _Turns)
    loop = type(own.__name__, bases, {})(**arguments)
    loop._orders, loop._first = orders, arguments["dataset_start_index"]
    return loop


class _Rollouts(AsyncRolloutLoop):
    """Gives each conversation its episode, and stores each group's samples before the trainer gets them."""

    _orders: Connection
    _first: int

    async def _next_order(self) -> Any:
        """None if the trainer has stopped."""
        while not self._orders.poll():
            if self._stop_event.is_set():
                return None
            self._heartbeat_value.value = time.time()
            await asyncio.sleep(_GLANCE_SECONDS)
        return self._orders.recv()

    async def setup(self) -> None:
        self._held, self._taken = AsyncExitStack(), set[int]()
        self._rows: dict[int, tuple[str, Iterator[int]]] = {}
        self._unscored: dict[int, _Underway] = {}  # by the id of its list of tokens, which its group holds too
        await super().setup()
        if not (joining := await self._next_order()):
            return
        invitation, self._versions, self._generation = joining
        self._worker = await self._held.enter_async_context(join_async_job(invitation, LOOP_SHARD))
        self._orders.send("joined")
        self._worker.weight_version = lambda: self._versions.step_of(self.model_version)
        self._source = await self._held.enter_async_context(
            await TrlVllm.connect(self.vllm_server_url, self.model_name)
        )
        self._source.top, self._source.weight_version = self.num_sampler_logprobs, lambda: self._worker.weight_version
        self._width = candidates.width_for(self.config.top_k) if self.sampling_replay else None
        self._source.gives_candidates = self._width is not None
        salt = uuid.uuid4().hex  # the server may have cached what a killed job's other weights of this version gave
        self._source.fields = lambda: {"model": self._request_model, "cache_salt": f"{salt}-v{self.model_version}"}
        go: Go | None = await self._next_order()
        if go:
            self._taken, self._produced_tokens, self._tokens_per_rollout, self._may_reuse = go

    async def close(self) -> None:
        async with self._held:
            await super().close()

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        for group_id, row_index, row in super()._repeat_iterator():
            self._heartbeat_value.value = time.time()  # a stream is read again from its start
            if self._first + group_id not in self._taken:
                if row is not None and group_id not in self._rows:
                    self._rows[group_id] = digest(row), iter(range(self.config.num_generations))
                yield group_id, row_index, row

    async def _episode(self, name: str) -> AsyncEpisode:
        worker = self._worker
        [episode] = await worker.episodes([name])
        if self._may_reuse:
            return episode
        with suppress(StaleAttempt):  # the end of the redo has just done the same
            reason = "the job has gone on during an outage"
            await worker.attempt(lambda: worker.run.supersede(name, carry=False, reason=reason), None)
        return (await worker.episodes([name]))[0]

    async def generate_one(self, prompt: Any, tools: list[Callable[..., Any]], group_id: int = 0) -> Any:
        row, members = self._rows[group_id]
        _underway.set(underway := _Underway(await self._episode(f"{self._first + group_id}.{next(members)}"), row))
        rollout = await super().generate_one(prompt, tools, group_id=group_id)
        self._unscored[id(rollout.completion_ids)] = underway
        return rollout

    async def _score_group(self, group: Any) -> list[Any]:
        members, worker = [self._unscored.pop(id(ids)) for ids in group.completions_ids], self._worker
        del self._rows[group.group_id]
        # The trainer judges staleness by this, and stored tokens are older than the group.
        oldest = min([self._versions.step_of(group.model_version), *(min(m.versions) for m in members if m.versions)])
        group.model_version, newest = self._versions.version_of(oldest), worker.weight_version
        before = surroundings(self.reward_funcs)
        samples: list[Any] = await super()._score_group(group)
        read = unchanged(before, surroundings(self.reward_funcs))
        counts = [len(sequences) * bool(samples) for sequences in group.completions_sequences]
        each_in_turn, stored = iter(samples), {}
        for member, count in zip(members, counts, strict=True):
            own = Stored.of(member.row, oldest, newest, [next(each_in_turn) for _ in range(count)], read)
            data = await asyncio.to_thread(own.to_bytes)
            stored[member.episode.rollout] = data if len(data) <= LARGEST_RESULT else b""
            with member.episode.guarded():  # the user's agent may have swallowed an error of the ledger
                pass
        # Advantages belong together, so those of an earlier scoring that a crash cut short must not be mixed in.
        name = f"samples-{uuid.uuid4().hex[:8]}"
        await worker.shard.once(name, stored, lambda rollouts: [stored[rollout] for rollout in rollouts])
        await worker.shard.complete({rollout: {"samples": name} for rollout in stored})
        named = {member.episode.name: list(range(count)) for member, count in zip(members, counts, strict=True)}
        self.rollout_buffer.put_nowait(Scored(named, sum((m.tokens for m in members), Counter()), worker.protected))
        return samples


class _Turns(AsyncRolloutLoop):
    """Takes the place of TRL's own sampling and calls of tools."""

    async def generate_one_turn(self, prompt_ids: list[int]) -> TurnRecord:
        underway, config, width = _underway.get(), self.config, self._width
        sampling = {"temperature": config.temperature, "top_p": config.top_p, "top_k": config.top_k}
        sampling |= {
            "min_p": config.min_p or 0.0,
            "repetition_penalty": 1.0,
            "stop_token_ids": list(self.eos_token_ids),
        }
        sampling["of"] = digest(underway.row, self._generation, self.num_sampler_logprobs, self.sampling_replay)
        budget = max(min(config.max_completion_length, self._source.context_length - len(prompt_ids)), 1)
        if self.sampling_replay and width is None:
            return await super().generate_one_turn(prompt_ids)
        sampling |= {candidates.WIDTH: width} if width else {}
        call = await underway.episode.call(prompt_ids, sampling, max_tokens=budget, continues=self._source.continues)
        reused, seed = call.tokens, seed_of(config.seed, underway.episode.name, prompt_ids)
        with underway.episode.guarded():
            result = await continue_call(call, prompt_ids, self._source, seed=seed, labels=["of"])
        underway.has_stored_turn = True
        underway.tokens.update(reused_tokens=reused, generated_tokens=result.tokens - reused)
        underway.versions.update(span.weight_version for span in result.spans)
        sets = candidates.read(result) if width else None
        return TurnRecord(prompt_ids, result.ids, result.logprobs, output_sampling_mask=sets, **_likeliest(result))

    async def _execute_tool_calls(
        self, tool_calls: list[dict[str, Any]], tool_dict: dict[str, Callable[..., Any]]
    ) -> tuple[list[dict[str, str]], int, int]:
        """An environment's methods have a state. They always run here, since a rollout is complete only when scored."""
        underway, answers = _underway.get(), []
        is_stored, underway.has_stored_turn = underway.has_stored_turn, False
        for tool_call in tool_calls:
            has_state = tool_dict.get(tool_call["function"]["name"]) not in self._standalone_tools
            execute = partial(super()._execute_tool_calls, [tool_call], tool_dict)
            answers.append(await underway.episode.tool(execute, has_state=has_state or not is_stored))
        return [message for [message], _, _ in answers], len(answers), sum(failed for _, _, failed in answers)


def _likeliest(result: CallResult) -> dict[str, Any]:
    if "top_ids" not in result.arrays:
        return {}
    ids, logprobs = result.arrays["top_ids"], result.arrays["top_logprobs"]
    if _KEEPS_ARRAYS:
        padded = np.where(ids >= 0, logprobs, -np.inf).astype(np.float32)
        return {"output_sampler_ids": ids.astype(np.int64), "output_sampler_logprobs": padded}
    rows = map(zip, ids.tolist(), logprobs.tolist())
    return {"output_sampler_logprobs": [{token: logprob for token, logprob in row if token >= 0} for row in rows]}
