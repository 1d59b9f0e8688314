"""verl's agent-loop worker as a worker of the job. Each run of an agent loop is an episode."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from verl.trainer.ppo.v1 import AgentLoopWorkerTQ

from prefix_ledger import AsyncEpisode, Invitation, join_async_job
from prefix_ledger.integrations.verl import format_2, tools
from prefix_ledger.integrations.verl.groups import rollout_name
from prefix_ledger.integrations.verl.rewards import Rewards
from prefix_ledger.integrations.verl.slices import Playing, SlicingClient, current
from prefix_ledger.layer.identity import digest

# Ray lets no class inherit from an actor.
_StockWorker: Any = AgentLoopWorkerTQ.__ray_actor_class__
# These change what a server answers, and are not in a request.
_OF_THE_SERVER = ("name", "dtype", "quantization", "logprobs_mode", "enable_rollout_routing_replay")


class LeftOut(Exception):
    """The rollout failed before the restart, so the redo does without it too."""


class DurableWorker(_StockWorker):
    llm_client: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)  # were it inherited, Ray would send a copy that belongs to a copy of the class

    async def join(self, invitation: Invitation, shard: str, slice_tokens: int, of_format_2: dict[str, str]) -> None:
        """The invitation comes this way because Ray keeps a constructor's arguments in the cluster's metadata."""
        self._worker = await join_async_job(invitation, shard)
        self._of_format_2 = of_format_2
        self._rewards = await Rewards.of(self.config, self.reward_loop_worker_handles or [])
        self._setup = [tools.identity(self.tools), *(self.rollout_config.get(name) for name in _OF_THE_SERVER)]
        self.llm_client = SlicingClient(
            self.llm_client, self.rollout_config, self.model_config, slice_tokens, lambda: self._worker.weight_version
        )
        tools.replace_the_stock_loop()

    async def generate(self, parts: list[Any], weight_version: int) -> None:
        """verl takes any exception for the failure of one rollout, so the ledger's are raised here and in `report`."""
        self._worker.raise_failure()
        self._worker.weight_version = weight_version
        for prompts in parts:
            await self.generate_sequences(prompts)

    async def report(self) -> Counter[str]:
        """The tokens since the last report, and whether this worker is `unprotected`."""
        self._worker.raise_failure()
        counts, self.llm_client.counts = self.llm_client.counts, Counter()
        return Counter(counts, unprotected=not self._worker.protected)

    async def leave(self) -> None:
        """An asynchronous trainer ends with rollouts under way."""
        for task in (tasks := list(self.background_tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._worker.close()

    async def _run_agent_loop(self, sampling: Any, trajectory: Any, *, trace: bool = True, **row: Any) -> None:
        stock = partial(super()._run_agent_loop, sampling, trajectory, trace=trace, **row)
        if trajectory["validate"]:
            await stock()
        else:
            await self._worker.play(rollout_name(row["uid"], row["session_id"]), partial(self._play, stock, row))

    async def _play(self, stock: Callable[[], Awaitable[object]], row: dict[str, Any], episode: AsyncEpisode) -> None:
        if not episode.rollout.done and await self._worker.was_dropped(episode.name):
            raise LeftOut(f"rollout {episode.name} failed before the restart")
        # The row has the step that drew it, so no rollout passes for that of a later step.
        old = self._of_format_2.get(episode.name)
        current.set(Playing(episode, digest(old or self._setup, sorted(row.items())), is_of_format_2=bool(old)))
        await stock()

    async def _compute_score(self, outputs: list[Any], kwargs: dict[str, Any]) -> None:
        """It is the last thing that verl does before it hands a rollout to the trainer."""
        stock = partial(super()._compute_score, outputs, kwargs)
        if (playing := current.get()) is None:
            await stock()
            return
        if playing.is_of_format_2:
            await format_2.score(playing.episode, outputs, stock)
        elif outputs[-1].reward_score is None and self.reward_loop_worker_handles:
            await self._rewards.score(playing.episode, outputs, stock)
        await playing.episode.complete()
