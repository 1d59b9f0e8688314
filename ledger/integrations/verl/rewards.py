"""verl's reward function, which runs in processes of its own and is called once for each rollout."""

from __future__ import annotations

import asyncio
import json
import logging
import math
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self

from omegaconf import OmegaConf

from prefix_ledger import AsyncEpisode, RemoteReward
from prefix_ledger.errors import Departed
from prefix_ledger.layer import identity
from prefix_ledger.layer.episode import encode

# In an output's extra fields, it says that a tool which did not run again had put something there that was not stored.
FIELDS_LOST = "prefix_ledger_fields_lost"

_log = logging.getLogger("prefix_ledger")


def _identity(process: Any) -> tuple[str, dict[str, str]]:
    """Runs in one of verl's reward workers. Where the function's file lies says nothing about it."""
    manager, settings = process.reward_manager, OmegaConf.to_container(process.config.reward, resolve=True)
    function = manager.compute_score.args[0] if settings["custom_reward_function"].pop("path") else None
    model = settings.pop("reward_model")
    if model["enable"]:
        path = Path(model["model_path"]).expanduser()
        settings["reward_model"] = identity.of_file(path) if path.exists() else model["model_path"]
    known_as = identity.digest(identity.of_function([type(manager), function]), {**settings, "num_workers": None})
    return known_as, identity.surroundings(function)


def details_of(output: Any) -> Any:
    """What the reward function said besides the score. verl only logs it, so an object may become its text."""
    return json.loads(encode(output.extra_fields.get("reward_extra_info"), str))


class Rewards:
    """Knows the function's identity, and watches for a state, which would change that identity as it is called."""

    def __init__(self, processes: list[Any], rollouts_in_a_batch: int) -> None:
        self._processes, self._rollouts_in_a_batch = processes, rollouts_in_a_batch
        self._identities: set[str | None] = set()
        self._surroundings: dict[str, str] | None = None  # those that have been the same at every look
        self._calls = 0
        self._look = asyncio.ensure_future(self._look_at_the_function())

    @classmethod
    async def of(cls, config: Any, processes: list[Any]) -> Self:
        rewards = cls(processes, config.data.train_batch_size * config.actor_rollout_ref.rollout.n)
        await rewards._look
        return rewards

    async def _look_at_the_function(self) -> None:
        """An error counts as a state, since reading the function fails if a call changes it meanwhile."""
        if self._has_state:
            return
        found = await asyncio.gather(
            *(p.__ray_call__.remote(_identity) for p in self._processes), return_exceptions=True
        )
        for known_as, around in (each if isinstance(each, tuple) else (None, {}) for each in found):
            self._identities.add(known_as)
            self._surroundings = (
                around if self._surroundings is None else identity.unchanged(self._surroundings, around)
            )
        if self._has_state:
            _log.warning("the reward function has a state or cannot be read, so a restart will call it again")

    @property
    def _has_state(self) -> bool:
        return None in self._identities or len(self._identities) > 1

    def _identity(self) -> str | None:
        return None if self._has_state else next(iter(self._identities))

    async def score(self, episode: AsyncEpisode, outputs: list[Any], stock: Callable[[], Awaitable[object]]) -> None:
        """Gives the last output its reward, as `stock` does."""
        last = outputs[-1]

        async def call(_tokens: object) -> object:
            if FIELDS_LOST in last.extra_fields:
                raise Departed(f"the reward of {episode.name!r} needs what a tool had noted")
            await stock()
            self._calls += 1
            if self._calls.bit_count() == 1:  # a look may be slow, so it follows only calls 1, 2, 4, 8 and so on
                self._look = asyncio.ensure_future(self._look_at_the_function())
            await asyncio.shield(self._look)
            is_missing = last.reward_score is None or math.isnan(last.reward_score)
            return None if is_missing else (last.reward_score, details_of(last))

        tokens = [(each.prompt_ids, each.response_ids, each.response_mask) for each in outputs]
        reward = RemoteReward(call, self._identity, self._rollouts_in_a_batch, lambda: self._surroundings or {})
        if given := await episode.reward(reward, tokens):
            last.reward_score, last.extra_fields["reward_extra_info"] = given
