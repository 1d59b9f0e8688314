"""The gateway's part in one launch of its run: which sample a request gets, and what becomes of samples.

A sample without a key is retired when it is delivered. That puts it in the redo log, from which going forward brings
it back, and which a checkpoint trims. A sample with a key stays live until a checkpoint, since it can be asked for
again. One that has an owner stays for as long as that rollout is live.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Iterable
from functools import partial

from prefix_ledger import AsyncRollout, errors
from prefix_ledger.engines.servers import witness
from prefix_ledger.gateway import conversation
from prefix_ledger.gateway.asking import Asking
from prefix_ledger.gateway.backends.base import Backend
from prefix_ledger.gateway.causes import Causes
from prefix_ledger.gateway.doubt import Doubt
from prefix_ledger.gateway.history import History
from prefix_ledger.gateway.keys import Keys, other_body
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.records import Records
from prefix_ledger.gateway.requests import Json, Request
from prefix_ledger.gateway.sample import Answer, Listener, Place, Sample
from prefix_ledger.gateway.settings import Replay, Settings
from prefix_ledger.gateway.shelf import GIVEN_UP, KEYED, Saved, Shelf, group_of, owner_of
from prefix_ledger.gateway.stock import take_stock
from prefix_ledger.gateway.tape import Tape
from prefix_ledger.gateway.weights import Weights

OUTAGES = (errors.DatabaseUnreachable, errors.StoreUnreachable)  # raised only with --required


class Dispatcher:
    weights: Weights
    _causes: Causes

    def __init__(self, records: Records, settings: Settings, backend: Backend, metrics: Metrics) -> None:
        self.records, self.run, self.shard = records, records.run, records.shard
        self._settings, self.backend, self.metrics = settings, backend, metrics
        self.shelf, self.history, self._keys = Shelf(), History(records), Keys(records)
        self.last_delivered: list[str] = []
        self._turns = conversation.Turns()
        self._count = itertools.count()
        self._samples: dict[str, Sample] = {}  # attached, or still saving what they had
        self._closed: dict[Sample, float] = {}  # streams that the command has closed, or has died in, and when
        self._left: dict[str, float] = {}  # later turns that no request waits for any more, and since when
        self._saved_at = 0.0
        self._doubt = Doubt(records, settings.home)
        self._outage: BaseException | None = None

    async def load(self, replay: Replay | None = None) -> None:
        live = await self.run.live()
        await self._doubt.load()
        self.weights = Weights(self.records, self.shelf, live)
        replay = replay or (self._settings.trainers_replay if self.weights.has_trainer else self._settings.replay)
        for saved in await take_stock(self.records, live, self.history, replay, self._doubt.exists):
            self.shelf.put(saved)
        await self.weights.load()
        self._causes = Causes(self.offered())

    async def check(self) -> None:
        """Raises if this gateway is fenced, or requires a ledger that has gone away."""
        self.shard.checkpoint_due  # noqa: B018 (it raises once the shard is fenced)
        if self._outage:
            raise self._outage
        if self.records.worker.protected:
            await self._doubt.set(False)

    def offered(self) -> list[Saved]:
        return [each for each in self.shelf if not each.is_withheld or each.meta.get("repeatable")]

    def has_saved(self, asking: Asking, choices: Iterable[int]) -> bool:
        groups = (asking.group(choice, self.weights.version) for choice in choices)
        is_keyed = asking.caller.idempotency_key is not None
        return any(
            (is_keyed and group in self._samples) or any(self.shelf.candidates(group, asking.is_repeatable))
            for group in (groups if self.shelf or is_keyed else ())
        )

    def samples_for(self, asking: Asking, choices: dict[int, Request]) -> list[Sample]:
        """A sample for each choice, by its number. Each must be given a listener at once, and to `detach` later."""
        groups = {asking.group(number, self.weights.version): choice for number, choice in choices.items()}
        meta = asking.meta(self._turns.before(asking.who, asking.whole) if self._settings.command else None)
        if asking.caller.idempotency_key is None:
            samples = [self._unkeyed(group, asking, choice, meta) for group, choice in groups.items()]
        else:
            running = [each for key in groups if (each := self._samples.get(key)) and not each.is_paused]
            if any(each.place.saved.meta["body"] != asking.body for each in running):
                raise other_body()
            samples = [self._keyed(key, asking, choice, meta) for key, choice in groups.items()]
        if any(sample.place.saved.meta is meta for sample in samples):
            self._causes.explain(meta, asking.whole, self.weights.version)
        return samples

    def _next_asking(self) -> str:
        return f"{self.run.launch}.{self.shard.incarnation}.{next(self._count)}"

    def _unkeyed(self, group: str, asking: Asking, request: Request, meta: Json) -> Sample:
        found = self.shelf.find(group, asking.is_repeatable, asking.model.witness)
        saved = found or Saved(f"{group}.{self._next_asking()}", meta)
        self.shelf.take(saved.name)
        self._left.pop(saved.name, None)
        saved.is_unclaimed = False
        find = partial(self.shard.rollout, saved.name, saved.meta or None)
        return self._start(Place(saved, find, is_new=found is None), asking, request)

    def _keyed(self, key: str, asking: Asking, request: Request, meta: Json) -> Sample:
        if (running := self._samples.get(key)) and not running.is_paused:
            return running
        meta = meta | {"body": asking.body, "asking": self._next_asking(), "version": self.weights.version}

        def is_stale(saved: Saved) -> bool:
            if saved.meta.get("body") != asking.body:  # a trainer may use its keys for other things than it did
                return self.weights.has_trainer and self.weights.came_forward(saved)
            # A trainer's answer may go on under later weights, and then says which tokens are whose.
            is_of_this_version = saved.version == self.weights.version
            return is_of_this_version and not witness.agree(saved.meta.get("model"), asking.model.witness)

        async def find() -> AsyncRollout:
            known = next(self.shelf.candidates(key), None)
            rollout = await self._keys.find(key, meta, known, is_stale)
            if known:
                self.shelf.take(known.name)
                if known.name != rollout.name:
                    self._causes.explain(meta, asking.whole, self.weights.version)
                known.is_unclaimed = False
            return rollout

        return self._start(Place(Saved(key, meta), find, is_new=False), asking, request)

    def _start(self, place: Place, asking: Asking, request: Request) -> Sample:
        name = place.saved.name
        sample = self._samples[name] = Sample(self, place, asking, request, self._samples.get(name))
        return sample

    async def deliver(self, asking: Asking, samples: list[Sample], answers: list[Answer], asked_at: float) -> None:
        """Returns once it is durable that these are not to be given again in this launch."""
        if any(sample.is_first_asked or (sample.rollout and not sample.rollout.protected) for sample in samples):
            await self.weights.note_departure()
        if isinstance(answers[0], Tape):
            await self.history.keep(asking.caller.api_key, asking.whole, answers[0])
        await self.drop_closed_streams(before=asked_at)  # the command has asked since, and is waiting, so it lives
        unkeyed = [sample for sample in samples if not sample.name.startswith(KEYED)]
        await self.records.retire([sample.name for sample in unkeyed], "trained")
        if not self.records.worker.protected:
            await self._doubt.set(True)
        for sample in unkeyed:
            sample.is_gone = True
        self.last_delivered = [sample.name for sample in unkeyed]
        for sample, answer in zip(samples, answers, strict=True) if self._settings.command else ():
            name = sample.rollout.name if sample.rollout else sample.name
            self._turns.note(name, asking.who, asking.whole, _summary(answer))

    def detach(self, sample: Sample, listener: Listener, *, was_closed: bool = False) -> None:
        """`was_closed` if the client closed a stream that had begun."""
        sample.listeners.remove(listener)
        if sample.listeners:
            return
        sample.pause()
        if not sample.is_gone and sample.place.saved.meta.get("after") and not sample.name.startswith(KEYED):
            self._left[sample.name] = time.monotonic()
        if not (sample.is_gone or sample.name.startswith(KEYED)):
            if was_closed and self._settings.command:
                self._closed[sample] = time.monotonic()
            else:  # at once, so that a retry which comes before the sample has stopped finds it
                sample.place.saved.idle_since = time.time()
                self.shelf.put(sample.place.saved)
        sample.task.add_done_callback(lambda _: self._forget(sample))

    async def drop_closed_streams(self, before: float) -> None:
        """Only a command that has outlived a stream has closed it on purpose. A kill closes its streams too."""
        await self.note_given_up([name for name, at in self._left.items() if at < before])
        closed = [sample for sample, at in self._closed.items() if at < before]
        for sample in closed:
            del self._closed[sample]
        if closed:
            await asyncio.wait([sample.task for sample in closed])
            await asyncio.gather(*(sample.discard() for sample in closed if not sample.is_gone))

    async def note_given_up(self, names: Iterable[str]) -> None:
        for name in names:
            if self._left.pop(name, None) is not None:
                await self.records.mark(f"{GIVEN_UP}{self._next_asking()}", {"sample": name})

    async def drop_first_closed_stream(self) -> None:
        """A command that fails closes all its streams. The first may be one that it rejected, and then failed on."""
        if self._closed:
            await self.drop_closed_streams(before=math.nextafter(min(self._closed.values()), math.inf))

    def _forget(self, sample: Sample) -> None:
        error = None if sample.task.cancelled() else sample.task.exception()  # its client has had it, or has left
        if isinstance(error, OUTAGES):
            self._outage = error
        rollout, is_newest = sample.rollout, self._samples.get(sample.name) is sample
        if is_newest:
            del self._samples[sample.name]
        if not sample.name.startswith(KEYED):
            if is_newest and sample.is_gone:
                self.shelf.take(sample.name)
        elif rollout and sample.is_gone:
            self._keys.note_retired(rollout.name)
        elif rollout:
            self.shelf.put(Saved(rollout.name, rollout.meta or {}, was_delivered=rollout.done))

    async def _retire(self, names: list[str], outcome: str) -> None:
        for name in names:
            self.shelf.take(name)
        await self.records.retire(names, outcome)
        for name in (name for name in names if name.startswith(KEYED)):
            self._keys.note_retired(name)
        if names and outcome == "dropped":
            await self.shard.rollouts()  # so that the shard lets go of those that were paused

    async def drop_delivered(self, asking: Asking) -> None:
        """Frees a key whose answer this gateway has given since it started, so that the next is drawn afresh."""
        saved = self.shelf.candidates(asking.group(0, self.weights.version))
        await self._retire([each.name for each in saved if each.was_delivered and not each.is_unclaimed], "dropped")

    async def _retire_orphans(self) -> None:
        """Retires the samples whose owner is gone, also those of other gateways."""
        own = [each.name for each in self.shelf if owner_of(each.name)]
        live = await self.records.worker.attempt(self.run.live, None)
        if live is not None and (owned := {*own, *filter(owner_of, live)}):
            owners = {self.records.digest(name) for name in live if not name.startswith(KEYED)}
            orphans = (name for name in owned if owner_of(name) not in owners and not self._is_attached(name))
            await self._retire(list(orphans), "trained")

    async def set_weights(self, version: int) -> None:
        self.backend.doubt_models()
        await self.weights.set(version)
        await self._retire(
            [each.name for each in self.shelf if not each.is_keyed and each.version < version], "dropped"
        )
        if any(owner_of(each.name) for each in self.shelf):
            await self._retire_orphans()

    async def save(self, version: int) -> int | None:
        """The trainer's checkpoint. Gives its number, unless it fell in an outage."""
        attempt = self.records.worker.attempt
        came_back = [name for _, names in await attempt(self.run.redo, []) for name in names]
        whole = {*await attempt(self.run.completed, []), *came_back}
        whole |= {each.name for each in self.shelf if each.was_delivered}
        whole -= {each.name for each in self.shelf if self.weights.came_forward(each) and each.version >= version}
        unowned = (name for name in whole if name.startswith(KEYED) and not owner_of(name))
        await self._retire([name for name in unowned if not self._is_attached(name)], "trained")
        await self._retire_orphans()
        await self.history.drop_unused(since=self._saved_at)
        self._saved_at = time.time()
        return await self.records.checkpoint(version)

    async def expire(self, seconds: float) -> None:
        """Drops the samples that nobody has asked for in so long, and all that were delivered without a key."""
        since = time.time() - seconds
        idle = [each.name for each in self.shelf if each.idle_since < since and not self._is_attached(each.name)]
        await self._retire(idle, "dropped")
        await self.history.drop_unused(since)
        await self.records.checkpoint(self.weights.version, {"expired_at": time.time()})

    def _is_attached(self, name: str) -> bool:
        return name.startswith(KEYED) and group_of(name) in self._samples

    async def close(self) -> None:
        """Makes durable what has been generated. The requests that are running fail."""
        for sample in self._samples.values():
            sample.pause()
        if self._samples:
            await asyncio.wait([sample.task for sample in self._samples.values()])
        await self.records.worker.close()


def _summary(answer: Answer) -> Json:
    if isinstance(answer, Tape):
        return answer.summary
    return {"said": conversation.mark([answer["choice"]["delta"]])} if "delta" in answer["choice"] else {}
