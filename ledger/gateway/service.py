"""The gateway's run over its launches: opening one, following another gateway's, and leaving it for the next."""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prefix_ledger import AsyncLedger, AsyncRun, Invitation, errors, join_async_job
from prefix_ledger.gateway import exits
from prefix_ledger.gateway.backends.base import Backend
from prefix_ledger.gateway.dispatcher import OUTAGES, Dispatcher
from prefix_ledger.gateway.exits import Closure
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.records import Records
from prefix_ledger.gateway.requests import HttpError
from prefix_ledger.gateway.settings import Settings

_log = logging.getLogger("prefix_ledger")
_GLANCE_SECONDS = 0.25
_FOLLOW_AFTER_SECONDS = 1.0  # in which the gateway that opened a launch records its weight version
_DYING_SECONDS = 2.0  # that a command may take from closing its streams to its end
_KILLED = range(128, 128 + signal.NSIG)  # a shell's statuses for a death by a signal


class Service:
    """`requests` counts those on the durable routes."""

    dispatcher: Dispatcher

    def __init__(self, settings: Settings, ledger: AsyncLedger, backend: Backend, metrics: Metrics) -> None:
        self.settings, self._ledger, self.backend, self.metrics = settings, ledger, backend, metrics
        self.changing = asyncio.Lock()  # held by whatever changes the launch, its weights or its checkpoints
        self._is_open = asyncio.Event()
        self.requests = 0
        self.has_sent_errors = False

    async def current(self) -> Dispatcher:
        await self._is_open.wait()
        return self.dispatcher

    async def start(self) -> None:
        settings, run = self.settings, None
        with suppress(errors.UnknownRun):
            run = await self._ledger.attach(settings.run)
        if run and "serve" not in (run.meta or {}):
            raise errors.UsageError(f"Run {settings.run} was not made by `serve`. Choose another name.")
        live = await run.live() if run and not await run.is_finished() else []
        if run is None:
            run = await self._next_launch([])
        elif settings.fresh or await run.is_finished() or exits.starts_afresh(live, run.launch, settings):
            run = await self._next_launch(run.shards, from_scratch=True)
            await run.release_checkpoints()
        elif settings.command or exits.has_ended(live, run.launch):
            run = await self._next_launch(run.shards, forward=True)
        await self._join(run)

    async def _next_launch(self, shards: list[str], **how: Any) -> AsyncRun:
        settings, meta = self.settings, {"serve": {"salt": secrets.token_hex(16), "started": time.time()}}
        names = sorted({*shards, settings.shard})
        return await self._ledger.start_or_restore(settings.run, names, settings.store, meta=meta, redo=True, **how)

    async def _join(self, run: AsyncRun, weight_version: int | None = None) -> None:
        name = self.settings.shard
        if name not in run.shards:
            await run.reshard([*run.shards, name])
        worker = await join_async_job(Invitation(run.name, run.launch, self.settings.url, self.settings.required), name)
        self.metrics.protected.set_function(lambda: worker.protected)
        self.dispatcher = Dispatcher(Records(worker), self.settings, self.backend, self.metrics)
        await self.dispatcher.load(None if weight_version is None else self.settings.trainers_replay)
        if weight_version is not None:
            await self.dispatcher.set_weights(weight_version)
        self._is_open.set()

    async def restart(self, version: int, forward: bool) -> AsyncRun:
        """The trainer has started again from these weights."""
        old, told = await self._ledger.attach(self.settings.run), self.dispatcher.weights.last_told
        held = [each.weight_version for each in await old.checkpoints() if "expired_at" not in (each.meta or {})]
        # The trainer may have died between saving weights and saying so, even before it had given them to the server.
        was_not_told = bool(held) and told is not None and held[-1] < version <= told + 1 and version not in held
        if held and version > max(held) and not (was_not_told or self.settings.required):
            _log.warning("No save of weight version %d was recorded, so the trainer starts from it afresh.", version)
        elif held and version not in held and not was_not_told:
            message = f"No checkpoint has weight version {version}. The versions held are {sorted(set(held))}."
            raise HttpError(409, "checkpoint_unavailable", message)
        await self.close()
        how: dict[str, Any] = {"weight_version": version}
        if version not in held:
            # No saved answer is known to be of weights that the last launch did not reach.
            how = {} if forward and (told is None or version <= told) else how | {"from_scratch": True}
        run = await self._next_launch(old.shards, forward=forward, **how)
        await self._join(run, version)
        if was_not_told and run.went_forward:
            await self.dispatcher.save(version)
        return run

    async def look_after(self, is_command_at_work: Callable[[], bool]) -> None:
        """Follows new launches and expires samples. It ends only by raising why this gateway can serve no more."""
        seconds, expired_at = self.settings.kept_seconds, await self._last_expiry()
        while True:
            await asyncio.sleep(_GLANCE_SECONDS)
            async with self.changing:
                try:
                    if not self._is_open.is_set():
                        await self._follow()
                    await self.dispatcher.check()
                    if is_command_at_work():
                        await self.dispatcher.drop_closed_streams(before=time.monotonic() - _DYING_SECONDS)
                    is_due = self.settings.expires_while_serving and time.time() - expired_at >= seconds
                    if is_due and self.dispatcher.weights.last_told is None:
                        expired_at = time.time()
                        await self.dispatcher.expire(seconds)
                except errors.StaleLaunch:
                    if self.settings.command:
                        raise
                    self._is_open.clear()
                except errors.Fenced:
                    raise
                except (errors.Unreachable, errors.Refusal, HttpError) as error:
                    if self.settings.required and isinstance(error, OUTAGES):
                        raise
                    _log.warning("%s", error)

    async def _last_expiry(self) -> float:
        """From the ledger, or a gateway that is restarted every day would never get to it."""
        run = self.dispatcher.run
        last = await self.dispatcher.records.worker.attempt(run.last_committed, None)
        started = (run.meta or {})["serve"].get("started") if not self.settings.command else None
        return float(((last and last.meta) or {}).get("expired_at") or started or time.time())

    async def _follow(self) -> None:
        await self.close()
        await asyncio.sleep(_FOLLOW_AFTER_SECONDS)
        run = await self._ledger.attach(self.settings.run)
        if await run.is_finished():
            raise errors.UsageError(f"Run {run.name} has been finished by another process.")
        await self._join(run)

    async def close(self) -> None:
        self._is_open.clear()
        await self.dispatcher.close()

    async def note_exit(self, status: int) -> Closure | None:
        """Records for the next start how the command ended by itself. Nothing is deleted: a status can lie."""
        dispatcher = self.dispatcher
        if status:
            if status not in _KILLED and not dispatcher.weights.has_trainer:
                await dispatcher.drop_first_closed_stream()
                if dispatcher.last_delivered:
                    await exits.note_failed(dispatcher.records, dispatcher.last_delivered)
            return None
        await dispatcher.drop_closed_streams(before=math.inf)
        # A command that got no answer at all has not shown that it is done with the saved ones.
        waiting = dispatcher.offered() if dispatcher.last_delivered else dispatcher.shelf
        if self.has_sent_errors or any(each.is_unclaimed for each in waiting):
            closure = Closure.OPEN
        else:
            closure = Closure.WITHHELD if any(each.is_unclaimed for each in dispatcher.shelf) else Closure.CLOSED
        await exits.note_ended(dispatcher.records, self.settings.kept_seconds, closure)
        return closure
