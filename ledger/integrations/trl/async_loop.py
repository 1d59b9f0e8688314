"""AsyncGRPOTrainer's rollout loop on the ledger.

That trainer forms its batches by timing, so it cannot learn the same weights again. What weights newer than the loaded
ones generated is therefore dropped at the start. All else is kept: whole rollouts, tool results, rewards and prefixes.
"""

from __future__ import annotations

import asyncio
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TurnRecord

from prefix_ledger import AsyncLedger, AsyncRollout
from prefix_ledger.engines import continue_call
from prefix_ledger.errors import UsageError
from prefix_ledger.gc.background import collecting
from prefix_ledger.integrations.digests import data_digest, digest
from prefix_ledger.integrations.housekeeping import sync_folder
from prefix_ledger.integrations.trl import fingerprint, saves
from prefix_ledger.integrations.trl.launch import Destination
from prefix_ledger.integrations.trl.randomness import seed_of
from prefix_ledger.integrations.trl.requirements import check_hooks
from prefix_ledger.integrations.trl.vllm import TrlVllm, top_logprobs

_SHARD = "rollout-loop"
_HOOKS = {
    "_repeat_iterator": ("self",),
    "_execute_tool_calls": ("self", "tool_calls", "tool_dict"),
    "_calculate_rewards": ("self", "group"),
    "_request_model": None,
}


@dataclass
class _Underway:
    rollout: AsyncRollout
    row: str  # a digest of its row of data
    asked: Counter[str] = field(default_factory=Counter)
    versions: set[int] = field(default_factory=set)

    def next_name(self, kind: str) -> str:
        self.asked[kind] += 1
        return f"{kind}-{self.asked[kind] - 1}"


_underway: ContextVar[_Underway] = ContextVar("underway")


class DurableRolloutLoop(AsyncRolloutLoop):
    """Set it as the trainer's `loop_cls`. A subclass may set `run`, `url`, `store` and `keep_for`, as for `durable`."""

    run: ClassVar[str | None] = None
    url: ClassVar[str | None] = None
    store: ClassVar[str | os.PathLike[str] | None] = None
    keep_for: ClassVar[float | str | timedelta | None] = None

    def __init__(self, *args: Any, dataset_start_index: int = 0, **options: Any) -> None:
        check_hooks(AsyncRolloutLoop, _HOOKS)
        super().__init__(*args, **{**options, "dataset_start_index": dataset_start_index})
        self._first = self._retired_below = dataset_start_index
        self._rows: dict[int, tuple[str, Iterator[int]]] = {}
        self._drawn = 0
        self._unscored: dict[int, _Underway] = {}  # by the id of its list of tokens, which its group holds too
        self._held = AsyncExitStack()

    async def setup(self) -> None:
        if self.sampling_replay:
            raise UsageError("DurableRolloutLoop cannot work with top_p or top_k: it does not keep candidate sets")
        self._output_dir = Path(str(self.config.output_dir))
        name = Destination(self.run, self.url, self.store).run_name(str(self._output_dir))
        ledger = await self._held.enter_async_context(await AsyncLedger.connect(self.url))
        options: dict[str, Any] = {"keep": 1, "keep_for": self.keep_for, "redo": True, "fingerprint": self._learning()}
        run = await ledger.start_or_restore(name, [_SHARD], self.store, **options)
        head = (run.restored.meta or {}) if run.restored else {}
        if run.launch > 1 and (not run.went_forward or head.get("prompt_index", 0) > self._first):
            run = await ledger.start_or_restore(name, [_SHARD], self.store, from_scratch=True, **options)
        # Each start raises the version by one, so a resumed trainer's weights had the number before.
        await run.end_redo(max(self.model_version - 1, 1), "the trainer cannot learn again in the same order")
        self._launch = run
        self._shard = await ledger.join(name, _SHARD, launch=run.launch, flush_seconds="auto")
        self._held.enter_context(collecting(self.url, name))
        self._source = source = await self._held.enter_async_context(await TrlVllm.connect(self.vllm_server_url))
        source.top, source.weight_version = self.num_sampler_logprobs, lambda: self.model_version
        source.fields = lambda: {"model": self._request_model, "cache_salt": f"v{self.model_version}"}

    async def close(self) -> None:
        await self._held.aclose()

    def _learning(self) -> dict[str, Any]:
        return {
            **fingerprint.settings(self.config),
            "model": digest(self.model_name),
            "train_dataset": data_digest(self.dataset),
            **fingerprint.functions(self),
        }

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        for group_id, row_index, row in super()._repeat_iterator():
            self._drawn = group_id + 1
            if row is not None and group_id not in self._rows:
                self._rows[group_id] = digest(row), iter(range(self.config.num_generations))
            yield group_id, row_index, row

    async def generate_one(self, prompt: Any, tools: list[Callable[..., Any]], group_id: int = 0) -> Any:
        row, samples = self._rows[group_id]
        underway = _Underway(await self._shard.rollout(f"{self._first + group_id}.{next(samples)}"), row)
        _underway.set(underway)
        generated = await super().generate_one(prompt, tools, group_id)
        self._unscored[id(generated.completion_ids)] = underway
        return generated

    async def generate_one_turn(self, prompt_ids: list[int]) -> TurnRecord:
        underway, config, ends = _underway.get(), self.config, list(self.eos_token_ids)
        name = underway.next_name("turn")
        sampling = {"temperature": config.temperature, "top_p": 1.0, "top_k": 0, "min_p": config.min_p or 0.0}
        call = await underway.rollout.call(
            name,
            prompt_ids,
            {**sampling, "repetition_penalty": 1.0, "stop_token_ids": ends, "row": underway.row},
            max_tokens=max(min(config.max_completion_length, self._source.context_length - len(prompt_ids)), 1),
            weight_version=self.model_version,
            on_mismatch="restart",
            max_staleness=config.max_staleness,
        )
        reused = call.tokens
        seed = seed_of(config.seed, underway.rollout.name, name)
        await continue_call(call, prompt_ids, self._source, seed=seed, labels=("row",))
        self._counters["ledger/reused_tokens"] += reused
        self._counters["ledger/generated_tokens"] += call.tokens - reused
        underway.versions.update(version for _, _, version in call.result.spans)
        return TurnRecord(prompt_ids, call.ids, call.logprobs, output_sampler_logprobs=top_logprobs(call.result))

    async def _execute_tool_calls(
        self, tool_calls: list[dict[str, Any]], tool_dict: dict[str, Callable[..., Any]]
    ) -> tuple[list[dict[str, str]], int, int]:
        """An environment's methods always run, because TRL asks the environment itself for its reward."""
        underway, execute = _underway.get(), super()._execute_tool_calls

        async def answer(tool_call: dict[str, Any]) -> Any:
            if tool_dict.get(tool_call["function"]["name"]) not in self._standalone_tools:
                return await execute([tool_call], tool_dict)
            return await underway.rollout.once(underway.next_name("tool"), lambda: execute([tool_call], tool_dict))

        answers = [await answer(tool_call) for tool_call in tool_calls]
        return [message for [message], _, _ in answers], len(answers), sum(failed for _, _, failed in answers)

    async def _calculate_rewards(self, group: Any) -> np.ndarray[Any, Any]:
        members = [self._unscored.pop(id(ids)) for ids in group.completions_ids]
        rollouts, calculate = [member.rollout for member in members], super()._calculate_rewards
        del self._rows[group.group_id]

        async def score(missing: list[AsyncRollout]) -> list[bytes]:
            table = (await calculate(group)).astype("<f8")
            return [table[:, rollouts.index(rollout)].tobytes() for rollout in missing]

        columns = await self._shard.once("rewards", rollouts, score)
        await self._shard.complete([rollout for rollout in rollouts if not rollout.done])
        # The trainer judges staleness by this, and stored tokens are older than the group.
        group.model_version = min(group.model_version, *(version for each in members for version in each.versions))
        await self._follow_saves()
        return np.stack([np.frombuffer(column, "<f8") for column in columns], axis=1)

    async def _follow_saves(self) -> None:
        """The loop is not told of a save, but finds it on disk. A resumed trainer skips the prompts before it."""
        folder = await asyncio.to_thread(saves.newest_whole, self._output_dir)
        if folder is None or not (file := folder / "rollout_state.json").exists():
            return
        saved = json.loads(file.read_text())
        # One that lies ahead of us was left by a launch that got further.
        if self._retired_below < (index := saved["prompt_index"]) <= self._first + min(self._rows, default=self._drawn):
            await asyncio.to_thread(sync_folder, folder)
            run = self._launch
            await run.retire([name for name in await run.live() if int(name.partition(".")[0]) < index])
            version = max(self.model_version, run.restored.weight_version if run.restored else 0)
            checkpoint = await run.prepare(version, meta={"prompt_index": index})
            await self._shard.contribute(checkpoint)
            await checkpoint.commit()
            self._retired_below = index
