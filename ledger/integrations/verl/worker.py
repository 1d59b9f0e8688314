"""verl's agent-loop worker as a shard of the run."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Collection
from typing import Any

from verl.trainer.ppo.v1 import AgentLoopWorkerTQ

from prefix_ledger import AsyncLedger
from prefix_ledger.errors import LedgerError, RolloutComplete, StaleAttempt
from prefix_ledger.integrations.digests import digest
from prefix_ledger.integrations.verl.launch import Invitation, rollout_name
from prefix_ledger.integrations.verl.session import Departed, Session, current
from prefix_ledger.integrations.verl.slices import SlicingClient
from prefix_ledger.integrations.verl.tools import replace_the_stock_loop

# Ray lets no class inherit from an actor.
_StockWorker: Any = AgentLoopWorkerTQ.__ray_actor_class__


class LeftOut(Exception):
    """The rollout had failed when its batch was first trained on, so the redo does without it too."""


class DurableWorker(_StockWorker):
    llm_client: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)  # were it inherited, Ray would send a copy that belongs to a copy of the class
        self._failure: LedgerError | None = None
        self._allowed: dict[str, Collection[str]] = {}

    async def join(self, invitation: Invitation, shard: str) -> None:
        """The URL comes this way because Ray keeps a constructor's arguments in the cluster's metadata."""
        self._ledger = await AsyncLedger.connect(invitation.url)
        self._run = await self._ledger.attach(invitation.run)
        self._shard = await self._ledger.join(invitation.run, shard, launch=invitation.launch, flush_seconds="auto")
        self._invitation = invitation
        self.llm_client = SlicingClient(
            self.llm_client, self.rollout_config, self.model_config, invitation.slice_tokens
        )
        replace_the_stock_loop()

    async def generate(self, prompts: Any, only: Collection[str] | None) -> None:
        self._raise_failure()
        if only is not None:
            self._allowed.update(dict.fromkeys(prompts["uid"], only))
        await self.generate_sequences(prompts)

    async def contribute(self, checkpoint: int) -> None:
        await self._shard.contribute(checkpoint)

    async def report(self) -> Counter[str]:
        """The tokens since the last report."""
        self._raise_failure()
        counts: Counter[str] = self.llm_client.counts.copy()
        self.llm_client.counts.clear()
        return counts

    async def leave(self) -> None:
        """An asynchronous trainer ends with rollouts under way."""
        for task in (tasks := list(self.background_tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._ledger.close()

    def _raise_failure(self) -> None:
        """verl takes any exception for the failure of one rollout, and would train on without the ledger."""
        if self._failure is not None:
            raise self._failure

    async def _run_prompt(self, prompt: dict[str, Any], *args: Any, **options: Any) -> None:
        try:
            await super()._run_prompt(prompt, *args, **options)
        finally:
            self._allowed.pop(prompt["uid"], None)

    async def _run_agent_loop(self, sampling: Any, trajectory: Any, *, trace: bool = True, **row: Any) -> None:
        if trajectory["validate"]:
            await super()._run_agent_loop(sampling, trajectory, trace=trace, **row)
            return
        name = rollout_name(row["uid"], row["session_id"])
        if name not in self._allowed.get(row["uid"], [name]):
            raise LeftOut(f"rollout {name} was not in this batch before the restart")
        # The row has the step that drew it, so no rollout passes for that of a later step.
        origin = digest(self._invitation.learning, sorted(row.items()))
        version = max(row["global_steps"] - 1, self._invitation.loaded_version)
        try:
            try:
                current.set(Session(await self._shard.rollout(name), origin, version))
                await super()._run_agent_loop(sampling, trajectory, trace=trace, **row)
            except (Departed, RolloutComplete, StaleAttempt):  # the last if another worker has just ended the redo
                await self._run.supersede(name, carry=False, reason="its agent loop did not go the same way again")
                current.set(Session(await self._shard.rollout(name), origin, version))
                await super()._run_agent_loop(sampling, trajectory, trace=trace, **row)
        except LedgerError as error:
            self._failure = self._failure or error
            raise

    async def _compute_score(self, outputs: list[Any], kwargs: dict[str, Any]) -> None:
        """It is the last thing that verl does before it hands a rollout to the trainer."""
        stock, last = super()._compute_score, outputs[-1]
        if (session := current.get()) is None:
            await stock(outputs, kwargs)
            return

        async def score() -> object:
            await stock(outputs, kwargs)
            return last.reward_score, last.extra_fields.get("reward_extra_info")

        # A loop of the user's own may put other tokens around the same calls. It then finds no reward of this name.
        tokens = digest([(each.prompt_ids, each.response_ids, each.response_mask) for each in outputs])
        last.reward_score, details = await session.once(f"reward-{tokens}", score)
        if details is not None:
            last.extra_fields["reward_extra_info"] = details
        await session.complete()
