"""The gateway's run over its launches: opening one, following another gateway's, and finishing."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prefix_ledger import AsyncLedger, AsyncRun, errors
from prefix_ledger.gateway.backends.base import Backend
from prefix_ledger.gateway.launch import Launch
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.requests import HttpError

_log = logging.getLogger("prefix_ledger")
_GLANCE_SECONDS = 0.25
_FOLLOW_AFTER_SECONDS = 1.0  # in which the gateway that opened a launch records its weight version


@dataclass(frozen=True)
class Settings:
    """The options of `prefix-ledger serve`."""

    run: str
    endpoints: list[str]
    model: str | None
    command: list[str]
    url: str | None
    store: str | None
    shard: str
    host: str
    port: int
    replays_delivered: bool
    fresh: bool
    keep_for: float | None
    server_wait: float
    max_requests: int


class Service:
    launch: Launch

    def __init__(self, settings: Settings, ledger: AsyncLedger, backend: Backend, metrics: Metrics) -> None:
        self.settings, self._ledger, self.backend, self.metrics = settings, ledger, backend, metrics
        self.changing = asyncio.Lock()  # held by whatever changes the launch, its weights or its checkpoints
        self._is_open = asyncio.Event()

    async def current(self) -> Launch:
        await self._is_open.wait()
        return self.launch

    async def start(self) -> int:
        """Gives the number of samples that were found."""
        settings, run = self.settings, None
        with suppress(errors.UnknownRun):
            run = await self._ledger.attach(settings.run)
        if run and "serve" not in (run.meta or {}):
            raise errors.UsageError(f"Run {settings.run} was not made by `serve`. Choose another name.")
        if run is None:
            run = await self._next_launch([])
        elif settings.fresh or await run.is_finished():
            run = await self._next_launch(run.shards, from_scratch=True)
            await _release_checkpoints(run)
        elif settings.command:
            run = await self._next_launch(run.shards, forward=True)
        return await self._join(run)

    async def _next_launch(self, shards: list[str], **how: Any) -> AsyncRun:
        settings, meta = self.settings, {"serve": {"salt": secrets.token_hex(16)}}
        names = sorted({*shards, settings.shard})
        return await self._ledger.start_or_restore(settings.run, names, settings.store, meta=meta, redo=True, **how)

    async def _join(self, run: AsyncRun, weight_version: int | None = None) -> int:
        name = self.settings.shard
        if name not in run.shards:
            await run.reshard([*run.shards, name])
        shard = await self._ledger.join(run.name, name, launch=run.launch, flush_seconds="auto")
        shard.watch()
        self.launch = Launch(self._ledger, run, shard, self.backend, self.metrics)
        found = await self.launch.load(self.settings.replays_delivered)
        if weight_version is not None:
            await self.launch.set_weights(weight_version)
        self._is_open.set()
        return found

    async def restart(self, weight_version: int, forward: bool) -> AsyncRun:
        """The trainer has started again from these weights."""
        old = await self._ledger.attach(self.settings.run)
        held = [checkpoint.weight_version for checkpoint in await old.checkpoints()]
        if held and weight_version not in held:
            message = f"No checkpoint has weight version {weight_version}. The versions held are {sorted(set(held))}."
            raise HttpError(409, "checkpoint_unavailable", message)
        await self.close()
        # Before the first save there is only the start of the run to go back to.
        how = {"weight_version": weight_version, "from_scratch": not held} if held or not forward else {}
        run = await self._next_launch(old.shards, forward=forward, **how)
        await self._join(run, weight_version)
        return run

    async def look_after(self) -> None:
        """Follows new launches and expires samples. It ends only by raising why this gateway can serve no more."""
        keep_for, expired_at = self.settings.keep_for, time.monotonic()
        while True:
            await asyncio.sleep(_GLANCE_SECONDS)
            async with self.changing:
                try:
                    if not self._is_open.is_set():
                        await self._follow()
                    self.launch.shard.checkpoint_due  # noqa: B018 (it raises once the shard is fenced)
                    if keep_for and not self.launch.has_trainer and time.monotonic() - expired_at >= keep_for:
                        expired_at = time.monotonic()
                        await self.launch.expire(keep_for)
                except errors.StaleLaunch:
                    if self.settings.command:
                        raise
                    self._is_open.clear()
                except errors.Fenced:
                    raise
                except (errors.Unreachable, errors.Refusal, HttpError) as error:
                    _log.warning("%s", error)

    async def _follow(self) -> None:
        await self.close()
        await asyncio.sleep(_FOLLOW_AFTER_SECONDS)
        run = await self._ledger.attach(self.settings.run)
        if await run.is_finished():
            raise errors.UsageError(f"Run {run.name} has been finished by another process.")
        await self._join(run)

    async def close(self) -> None:
        self._is_open.clear()
        await self.launch.close()

    async def finish(self) -> None:
        await self.launch.run.finish()
        await _release_checkpoints(self.launch.run)


async def _release_checkpoints(run: AsyncRun) -> None:
    for checkpoint in await run.checkpoints():
        with suppress(errors.CheckpointPinned):
            await checkpoint.release()
