"""The gateway's part in one launch of its run: which sample a request gets, and what becomes of samples.

A sample without a key is retired when it is delivered. That puts it in the redo log, from which going forward brings
it back, and which a checkpoint trims. A sample with a key stays live until a checkpoint, since it can be asked for
again. The weight version is kept as the name of an empty rollout, so it too lasts exactly as long as the launch.
"""

from __future__ import annotations

import asyncio
import bisect
import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from prefix_ledger import AsyncLedger, AsyncRollout, AsyncRun, AsyncShard, errors
from prefix_ledger.gateway import requests
from prefix_ledger.gateway.backends.base import Backend, Model
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.requests import Caller, HttpError, Json, Request
from prefix_ledger.gateway.sample import Elsewhere, Place, Sample

# Rollouts are named <identity>.<weight version>.<asking>, key.<digest>.<use> or weights.<launch>.<version>.
# An asking is <launch>.<incarnation>.<count>, and so orders the samples of one identity.
_KEYED, _WEIGHTS = "key.", "weights."
_CHECKPOINT_SECONDS = 30.0


def _group(name: str) -> str:
    return name.rsplit(".", 3)[0]


def _numbers(name: str) -> list[int]:
    return [int(part) for part in name.split(".")[1:]]


def _other_body() -> HttpError:
    return HttpError(422, "idempotency_key_reused", "This Idempotency-Key was used with another body or model.")


class Launch:
    def __init__(self, ledger: AsyncLedger, run: AsyncRun, shard: AsyncShard, backend: Backend, metrics: Metrics):
        self._ledger, self.run, self.shard, self.backend, self.metrics = ledger, run, shard, backend, metrics
        self.weight_version, self.has_trainer = 0, False
        self._salt: str = (run.meta or {})["serve"]["salt"]
        self._count = itertools.count()
        self._waiting: dict[str, list[str]] = {}  # by identity and version: neither delivered nor attached, in order
        self._samples: dict[str, Sample] = {}  # attached, or still saving what they had
        self._bodies: dict[str, str] = {}  # of the samples with a key among those
        self._idle_since: dict[str, float] = {}  # of the live rollouts that nobody is asking for

    async def load(self, replays_delivered: bool) -> int:
        """Takes stock of what this shard has. Gives the number of samples that can still be asked for."""
        own = set(await self.run.live(self.shard.name))
        unwanted: dict[str, list[str]] = {"trained": [], "dropped": []}
        for outcome, names in await self.run.redo():
            if outcome == "dropped" or not replays_delivered:
                unwanted[outcome] += own.intersection(names)
        for name in await self.run.live():
            if name.startswith(f"{_WEIGHTS}{self.run.launch}."):
                self.weight_version, self.has_trainer = max(self.weight_version, _numbers(name)[1]), True
            elif name.startswith(_WEIGHTS) and name in own:
                unwanted["dropped"].append(name)
        for first_outcome, again in unwanted.items():
            await self.retire(set(again), first_outcome)
        for name in own.difference(*unwanted.values()):
            if not name.startswith(_WEIGHTS):
                self._set_aside(name)
        return len(self._idle_since)

    def samples_for(self, whole: Request, choices: list[Request], model: Model, caller: Caller) -> list[Sample]:
        """A sample for each choice. Each must be given a listener at once, and to `detach` later."""
        body = requests.digest(self._salt, requests.identity(whole), model.identity)
        if caller.idempotency_key is None:
            groups = [
                requests.digest(self._salt, body, self.shard.name, caller.api_key, n) for n in range(len(choices))
            ]
            return [self._unkeyed(group, choice, model) for group, choice in zip(groups, choices, strict=True)]
        keys = [_KEYED + requests.digest(self._salt, *caller, number) for number in range(len(choices))]
        if any(self._bodies[key] != body for key in keys if key in self._samples and not self._samples[key].is_paused):
            raise _other_body()
        return [self._keyed(key, body, choice, model) for key, choice in zip(keys, choices, strict=True)]

    def _next_asking(self) -> str:
        return f"{self.run.launch}.{self.shard.incarnation}.{next(self._count)}"

    def _unkeyed(self, identity: str, request: Request, model: Model) -> Sample:
        group, asking = f"{identity}.{self.weight_version}", self._next_asking()
        waiting = self._waiting.get(group)
        name = waiting[0] if waiting else f"{group}.{asking}"
        place = Place(name, partial(self.shard.rollout, name), not waiting, asking)
        self._take(name)
        return self._start(place, request, model)

    def _keyed(self, key: str, body: str, request: Request, model: Model) -> Sample:
        if (running := self._samples.get(key)) and not running.is_paused:
            return running
        asking, self._bodies[key] = self._next_asking(), body
        return self._start(Place(key, partial(self._find_keyed, key, body, asking), False, asking), request, model)

    async def _find_keyed(self, key: str, body: str, asking: str) -> AsyncRollout:
        """A retired name cannot be admitted again, so a key that has been forgotten gets the next."""
        for use in itertools.count():
            name = f"{key}.{use}"
            try:
                rollout = await self.shard.rollout(name, {"body": body, "asking": asking})
            except errors.RolloutRetired:
                continue
            except errors.RolloutExists:
                raise await self._from_another_gateway(name, body) from None
            break
        if (rollout.meta or {}).get("body") != body:
            raise _other_body()
        return rollout

    async def _from_another_gateway(self, name: str, body: str) -> Exception:
        try:
            (trajectory,) = await self.run.read(name)
        except errors.UsageError:
            return HttpError(409, "idempotency_key_in_use", "This Idempotency-Key is unfinished on another gateway.")
        is_same = (trajectory.admit_meta or {}).get("body") == body
        return Elsewhere(trajectory) if is_same else _other_body()

    def _start(self, place: Place, request: Request, model: Model) -> Sample:
        sample = self._samples[place.name] = Sample(self, place, request, model, self._samples.get(place.name))
        return sample

    async def deliver(self, samples: list[Sample]) -> None:
        """Returns once it is durable that these are not to be given again in this launch."""
        unkeyed = [sample for sample in samples if not sample.name.startswith(_KEYED)]
        await self.retire([sample.name for sample in unkeyed], "trained")
        for sample in unkeyed:
            sample.is_gone = True

    def detach(self, sample: Sample, listener: Callable[[Json], None]) -> None:
        sample.listeners.remove(listener)
        if sample.listeners:
            return
        sample.pause()
        # At once, so that a retry which comes before the sample has stopped finds it.
        if not (sample.is_gone or sample.name.startswith(_KEYED)):
            self._set_aside(sample.name)
        sample.task.add_done_callback(lambda _: self._forget(sample))

    def _forget(self, sample: Sample) -> None:
        if not sample.task.cancelled():
            sample.task.exception()  # its client has had it, or has left
        if self._samples.get(sample.name) is sample:
            del self._samples[sample.name]
            self._bodies.pop(sample.name, None)
            if sample.is_gone:
                self._take(sample.name)
            elif sample.rollout and sample.name.startswith(_KEYED):
                self._set_aside(sample.rollout.name)

    def _set_aside(self, name: str) -> None:
        self._idle_since[name] = time.monotonic()
        if not name.startswith(_KEYED):
            bisect.insort(self._waiting.setdefault(_group(name), []), name, key=_numbers)

    def _take(self, name: str) -> None:
        if self._idle_since.pop(name, None) is not None and not name.startswith(_KEYED):
            waiting = self._waiting[_group(name)]
            waiting.remove(name)
            if not waiting:
                del self._waiting[_group(name)]

    async def retire(self, names: Iterable[str], outcome: str) -> None:
        """As plain commands. `run.retire` expects the order of the redo log, and clients' requests come in no order."""
        common = {"op": "retire", "run": self.run.name, "launch": self.run.launch, "outcome": outcome}
        commands = [{**common, "rollout": name} for name in names]
        for command in commands:
            self._take(str(command["rollout"]))
        for answer in await self._ledger.apply(commands) if commands else ():
            if not answer["ok"] and answer["code"] not in ("rollout_retired", "unknown_rollout"):
                raise HttpError(503, answer["code"], answer["message"])

    async def _drop_idle(self, names: list[str]) -> None:
        if names:
            await self.retire(names, "dropped")
            await self.shard.rollouts()  # so that the shard lets go of those that were paused

    async def set_weights(self, version: int) -> None:
        if version < self.weight_version:
            message = f"The weights are at version {self.weight_version}. To go back, use /ledger/restart."
            raise HttpError(409, "weights_regressed", message)
        before = f"{_WEIGHTS}{self.run.launch}.{self.weight_version}"
        with suppress(errors.RolloutExists, errors.RolloutRetired):  # every gateway of the run is told
            await self.run.admit(f"{_WEIGHTS}{self.run.launch}.{version}", self.shard.name)
        if self.has_trainer and version > self.weight_version:
            await self.retire([before], "dropped")
        self.weight_version, self.has_trainer = max(version, self.weight_version), True
        await self._drop_idle([n for names in self._waiting.values() for n in names if _numbers(n)[0] < version])

    async def save(self, version: int) -> int:
        """The trainer's checkpoint. Gives its number."""
        came_back = [name for _, names in await self.run.redo() for name in names]
        whole = [*await self.run.completed(), *came_back]
        await self.retire([n for n in whole if n.startswith(_KEYED) and not self._is_attached(n)], "trained")
        return await self._checkpoint(version)

    async def expire(self, seconds: float) -> None:
        """Drops the samples that nobody has asked for in so long, and all that were delivered without a key."""
        deadline = time.monotonic() - seconds
        await self._drop_idle(
            [n for n, since in self._idle_since.items() if since < deadline and not self._is_attached(n)]
        )
        await self._checkpoint(self.weight_version)

    def _is_attached(self, name: str) -> bool:
        return name.rpartition(".")[0] in self._samples

    async def _checkpoint(self, version: int) -> int:
        try:
            checkpoint = await self.run.prepare(version)
        except errors.CheckpointOpen:  # left by a gateway that died
            await (await self.run.checkpoints())[-1].abort()
            checkpoint = await self.run.prepare(version)
        await checkpoint.commit(_CHECKPOINT_SECONDS)
        return checkpoint.number

    async def close(self) -> None:
        """Makes durable what has been generated. The requests that are running fail."""
        for sample in self._samples.values():
            sample.pause()
        if self._samples:
            await asyncio.wait([sample.task for sample in self._samples.values()])
        await self.shard.close()
