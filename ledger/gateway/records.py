"""What one gateway writes in the ledger about its rollouts, apart from their contents.

A *marker* is an empty rollout whose name states a fact, such as `weights.<launch>.<version>`. It lasts exactly as long
as the samples that it is about: a rollback gives up both, and going forward keeps both.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from prefix_ledger import AsyncWorker, Trajectory, errors
from prefix_ledger.gateway import requests
from prefix_ledger.gateway.requests import HttpError, Json

_log = logging.getLogger("prefix_ledger")
_COMMIT_SECONDS = 30.0
_ABANDONED_SECONDS = _COMMIT_SECONDS + 10  # by when a living gateway has committed its checkpoint, or aborted it
_POLL_SECONDS = 0.05
# Another gateway of the run has done the same, or the rollout was only ever in memory.
_DONE_ALREADY = ("rollout_exists", "rollout_retired", "unknown_rollout", "stale_attempt")


def numbers_in(name: str) -> list[int]:
    return [int(part) for part in name.split(".")[1:]]


class Records:
    """In an outage, what it writes goes out later, and what it reads is as if the ledger had nothing."""

    def __init__(self, worker: AsyncWorker) -> None:
        self.worker, self.run, self.shard = worker, worker.run, worker.shard
        self._salt: str = (self.run.meta or {})["serve"]["salt"]

    def digest(self, *parts: Any) -> str:
        """Salted, so that the log does not confirm a guess at a prompt or a key."""
        return requests.digest(self._salt, *parts)

    async def retire(self, names: Iterable[str], outcome: str) -> None:
        """As plain commands. `run.retire` expects the order of the redo log, and clients' requests come in no order."""
        await self._apply([{"op": "retire", "rollout": name, "outcome": outcome} for name in names])

    async def erase(self, attempts: Mapping[str, int]) -> None:
        """For good. What is merely dropped after it was once delivered comes forward again as delivered."""
        await self._apply(
            [{"op": "supersede", "rollout": n, "attempt": a, "carry": False} for n, a in attempts.items()]
        )
        await self.retire(attempts, "dropped")

    async def _apply(self, commands: list[Json]) -> None:
        for answer in await self.worker.apply(commands):
            if not answer["ok"] and answer["code"] not in _DONE_ALREADY:
                raise HttpError(503, answer["code"], answer["message"])

    async def mark(self, name: str, meta: Json | None = None) -> None:
        await self._apply([{"op": "admit", "rollout": name, "shard": self.shard.name, "meta": meta}])

    async def read(self, name: str) -> Trajectory | None:
        """None unless the ledger has it complete and undamaged."""
        with suppress(errors.UnknownRollout, errors.RolloutRetired, errors.UsageError, errors.PayloadError):
            return next(iter(await self.worker.attempt(lambda: self.run.read(name), [])), None)
        return None

    async def fate(self, name: str) -> str:
        """`live`, `retired` or `unknown`. Asking writes no event."""
        try:
            return "live" if await self.worker.attempt(lambda: self.run.read(name), None) else "unknown"
        except errors.RolloutRetired:
            return "retired"
        except errors.UnknownRollout:
            return "unknown"
        except (errors.UsageError, errors.PayloadError):
            return "live"

    async def checkpoint(self, version: int, meta: Json | None = None) -> int | None:
        """Gives its number, or None if it fell in an outage of this gateway's or another's."""
        try:
            if self.worker.protected:
                return await self.worker.attempt(lambda: self._checkpoint(version, meta), None)
        except errors.MissingFragments as error:
            if self.worker.invitation.required:
                raise
            _log.warning("The save of weight version %d is not recorded: %s", version, error)
        return None

    async def _checkpoint(self, version: int, meta: Json | None) -> int:
        """One that another gateway has open is waited for."""
        awaited, since = None, 0.0
        while True:
            other = await self._open_checkpoint()
            if other is None:
                with suppress(errors.CheckpointOpen):
                    checkpoint = await self.run.prepare(version, meta={"shard": self.shard.name, **(meta or {})})
                    await checkpoint.commit(_COMMIT_SECONDS)
                    return checkpoint.number
                continue
            if other.number != awaited:
                awaited, since = other.number, time.monotonic()
            # This gateway makes one at a time, so one of its own is from before a crash.
            if (other.meta or {}).get("shard") == self.shard.name or time.monotonic() - since > _ABANDONED_SECONDS:
                with suppress(errors.CheckpointUnavailable):
                    await other.abort()
            else:
                await asyncio.sleep(_POLL_SECONDS)

    async def _open_checkpoint(self) -> Any:
        newest = (await self.run.checkpoints())[-1:]
        return newest[0] if newest and (await newest[0].status()).state == "open" else None
