"""The trainer's handle on a job: it opens the launch, records each step and each save, collects, and finishes."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.checkpoint import AsyncCheckpoint, BaseCheckpoint, Checkpoint
from prefix_ledger.client.ledger import BaseLedger, open_link
from prefix_ledger.client.protection import retry_for
from prefix_ledger.client.restore.redo import Batch
from prefix_ledger.client.results import Trajectory
from prefix_ledger.client.rollout import AsyncRollout, Rollout
from prefix_ledger.client.run import AsyncRun, Run, attempts_of
from prefix_ledger.client.shard import AsyncShard, Shard
from prefix_ledger.client.sketch import MAX_DRIFT, Weights
from prefix_ledger.client.sync_async import Steps, awaitable, blocking, offload, wait
from prefix_ledger.client.worker.operations import upkeep
from prefix_ledger.core import errors
from prefix_ledger.core.commands import DEFAULT_KEEP, Command, Outcome
from prefix_ledger.gc.background import BackgroundCollector
from prefix_ledger.layer import saves
from prefix_ledger.layer.checkpoints import Checkpoints
from prefix_ledger.layer.episode import AsyncEpisode, Episode
from prefix_ledger.layer.fallback import start_or_fall_back
from prefix_ledger.layer.saves import Save
from prefix_ledger.layer.worker import (
    AsyncWorker,
    BaseWorker,
    Batches,
    EpisodeT,
    Invitation,
    Meta,
    RolloutT,
    RunT,
    ShardT,
    Worker,
)

T = TypeVar("T")

_log = logging.getLogger("prefix_ledger")


class BaseJob(BaseWorker[RunT, ShardT, RolloutT, EpisodeT]):
    """It is also the worker of its own process's shard. `weight_version` counts the trained batches."""

    def __init__(
        self, ledger: BaseLedger[RunT, ShardT], run: RunT, shard: ShardT | None, invitation: Invitation, saved: Save
    ) -> None:
        super().__init__(ledger, run, shard, invitation)
        if shard is not None:
            run._learner.writer, shard._learner = shard._writer, run._learner
        self._checkpoints = Checkpoints(run, shard, self._protection, invitation.required)
        self._saved_in, self._drawn, self._pending = saved.folder, saved.drawn, dict.fromkeys(saved.pending)
        self._finished = False
        self._collector: BackgroundCollector | None = None

    @classmethod
    def _open(
        cls,
        name: str,
        *,
        weight_version: int | None = 0,
        weights: Weights | None = None,
        max_drift: float = MAX_DRIFT,
        url: str | None = None,
        store: str | os.PathLike[str] | None = None,
        keep: int | None = DEFAULT_KEEP,
        keep_for: float | str | timedelta | None = None,
        flush_seconds: float | Literal["auto"] = "auto",
        forward: bool = True,
        fingerprint: Any = None,
        from_scratch: bool = False,
        collect: bool = True,
        required: bool = False,
        label: str | None = None,
        saved: Save | None = None,
        shard: str | None = "main",
        workers: Iterable[str] = (),
        timed_batches: bool = False,
        meta: Meta | None = None,
    ) -> Steps[Self]:
        """Starts the run, or carries on from the weights of `weight_version`, which the caller has loaded.

        It goes forward where it can: every rollout since those weights is there again, to be learned from in the same
        order. `forward=False` rolls back to the weights instead, and `from_scratch` gives up all rollouts. A `label`
        names the weights more exactly than a version, and `saved` has both. With neither, it is the last checkpoint.

        `weights` is the model, a mapping of arrays, or a function that gives one. Stored work is then reused only while
        each step gives the weights that it gave before, up to `max_drift`. `fingerprint` is JSON that describes the
        learning, by default the program's own code. When it changes, rewards are computed again, and a job without
        `weights` rolls back. `collect` deletes what the run no longer needs, in the background.

        `url` is the database, by default PREFIX_LEDGER_URL or else the embedded server. `store` is a folder or a URL
        for the tokens, by default in PREFIX_LEDGER_HOME. `keep` is how many checkpoints to retain. Running calls are
        saved every `flush_seconds`, and "auto" is about a second for a small job. If the database or the store goes
        away later, the job waits under a minute and then carries on unprotected. With `required` it raises instead.

        `keep_for` keeps each retired rollout in the store for at least that long, for `prefix-ledger rollouts` to read.
        It is seconds, a timedelta or a time such as "12h". Each launch gives its own.

        `shard` is this process's own, or None if it does not generate. `workers` are the shards of other processes,
        which join with `job.invitation`. `timed_batches` is for a trainer that takes rollouts as they happen to end.
        """
        arguments.require("name", name, str, "text")
        arguments.require("saved", saved, Save | None, "what newest_save or read_save gives")
        arguments.flush_seconds(flush_seconds)  # before the last launch is fenced
        for flag, value in {"collect": collect, "required": required, "timed_batches": timed_batches}.items():
            arguments.require(flag, value, bool, "True or False")
        if saved is not None:
            label, weight_version = saved.label, saved.weight_version or weight_version
        shards = [*([] if shard is None else [shard]), *arguments.names(workers)]
        ledger = cls._ledger_type((yield from offload(open_link, url, retry_for(required))))
        start = partial(
            ledger._start_or_restore,
            *(name, shards, store),
            keep=keep,
            keep_for=keep_for,
            meta=meta,
            fingerprint=fingerprint,
            max_drift=max_drift,
            redo=True,
            label=label,
            weight_version=weight_version,
            weights=weights,
            forward=forward,
            from_scratch=from_scratch,
        )
        try:
            run = yield from start_or_fall_back(start, name, label, required)
            own = shard and (yield from ledger._join(name, shard, launch=run.launch, flush_seconds=flush_seconds))
            batches: Batches | None = None if fingerprint is False else "timed" if timed_batches else "ordered"
            invitation = Invitation(name, run.launch, url, required, batches, weight_version or 0, flush_seconds)
            job = cls(ledger, run, own or None, invitation, saved or Save())
            if job._checkpoints.has_workers or timed_batches:
                run._learner.stated_version = job.weight_version
            if own:
                yield from job._take_charge_of(own)
                own._memory.keeps_complete = True
        except BaseException:
            yield from ledger._close()
            raise
        job._collector = BackgroundCollector(ledger._link.database.url, name) if collect else None
        return job

    @property
    def protected(self) -> bool:
        """False in an outage. If a step or a save fell in it, nothing can rebuild the weights until the next save."""
        return self._protection.is_up_to_date and not self._checkpoints.has_a_gap

    def metrics(self) -> dict[str, float]:
        """For the trainer's log: `protected` as 1 or 0, and the `drift` of the last step that a redo has compared."""
        drift = self.run._learner.drift
        return {"protected": float(self.protected)} | ({} if drift is None else {"drift": drift})

    def draw(self, count: int = 1) -> list[str]:
        """Names for the next rollouts, which are the same after a restart: "0", "1" and so on, across `save`s."""
        names = [str(number) for number in range(self._drawn, self._drawn + arguments.number("count", count))]
        self._drawn += count
        self._pending.update(dict.fromkeys(names))
        return names

    @property
    def pending(self) -> list[str]:
        """The names that are drawn and not retired. After a restart these are the rollouts to start first."""
        return list(self._pending)

    def _next_batch(self, size: int | None = None) -> Steps[Batch | None]:
        """`(outcome, names)` of the recorded batch that is to be retired next, or None once the job has caught up.

        The redo ends at a trained batch of another `size`, and at one with a name that `draw` has yet to give.
        """
        size = None if size is None else arguments.number("size", size)
        if (batch := (yield from self._recorded(self.run._learner.next_batch()))) is None:
            return None
        if batch.outcome == "trained" and size not in (None, len(batch.names)):
            yield from self._end_redo(f"a recorded batch has {len(batch.names)} rollouts, and the job now takes {size}")
        elif self._drawn and not self._pending.keys() >= set(batch.names):
            yield from self._end_redo("a recorded batch has rollouts that the job has not drawn")
        else:
            return batch
        return None

    def _next_step(self) -> Steps[list[Batch]]:
        """The next recorded batch that was trained on, behind those dropped before it. Empty once there is none."""
        return (yield from self._recorded(self.run._learner.next_step())) or []

    def _recorded(self, lookup: Steps[T]) -> Steps[T | None]:
        """An outage gives None and ends the redo, or the workers would wait for batches that never come."""
        protection = self._protection
        found = (yield from protection.attempt(lookup, None)) if protection.is_up_to_date else None
        if found is None and not protection.is_up_to_date:
            protection.catch_up_with(self.run._learner.end_if_behind)
        return found

    def _end_redo(self, reason: str) -> Steps[None]:
        """Gives up the recorded batches that are left, and the tokens of their weights. Waiting workers then go on."""
        arguments.require("reason", reason, str, "text")
        learner = self.run._learner
        is_redoing = yield from self._recorded(learner.next_batch())
        if is_redoing and not (yield from self._protection.succeeds(learner.end(reason))):
            self._protection.catch_up_with(learner.end_if_behind)

    def _retire(
        self,
        rollouts: RolloutT | Trajectory | str | Iterable[RolloutT | Trajectory | str],
        outcome: Outcome = "trained",
        *,
        meta: Meta | None = None,
        weight_version: int | None = None,
    ) -> Steps[None]:
        """Ends a batch, complete or not. Call it after learning from the batch, and before the new weights generate.

        `weight_version` is that of the new weights, where it is not simply one more.
        """
        attempts, learner, protection = attempts_of(rollouts), self.run._learner, self._protection
        new_version = None if weight_version is None else arguments.number("weight_version", weight_version)
        if protection.was_ever_lost:
            attempts = dict.fromkeys(attempts)  # the ledger has moved on from those that went on in memory
        commands = self.run._retirements(attempts, outcome, meta)  # a mistake is refused now, even in an outage
        if not (protection.is_up_to_date and (yield from protection.succeeds(self._retire_now(commands, outcome)))):
            self._checkpoints.has_a_gap |= outcome == "trained"
            protection.catch_up_with(partial(self._retire_late, list(attempts), outcome, meta, learner.claimed_version))
            protection.raise_if_fenced()
        for name in attempts:
            self._pending.pop(name, None)
        if self._shard is not None:
            self._shard._memory.let_go(attempts)
        if new_version is not None or (outcome == "trained" and attempts and not callable(self._version)):
            self._version = self.weight_version + 1 if new_version is None else new_version
        if learner.stated_version is not None:
            learner.stated_version = self.weight_version

    def _retire_now(self, commands: list[Command], outcome: Outcome) -> Steps[None]:
        writer, names = self.run._learner.writer, [command["rollout"] for command in commands]
        # A redo must find the very tokens that were learned from. It dates those without a version by their cuts.
        if writer and writer.has_unflushed_tokens(None if writer.has_unversioned_calls else names):
            yield from wait(writer.submit_flush())
        if self._checkpoints.has_workers or self._drawn or self._protection.was_ever_lost:
            yield from self._admit_the_missing(names)
        yield from self.run._send_retirements(commands, outcome)
        yield from self._tell_the_shard(names)

    def _retire_late(self, names: list[str], outcome: Outcome, meta: Meta | None, version: int | None) -> Steps[None]:
        retired = yield from offload(self.run._link.queries.retired, names)  # by the try that the job gave up on
        if waiting := [name for name in names if name not in retired]:
            yield from self._admit_the_missing(waiting)
            commands = self.run._retirements(dict.fromkeys(waiting), outcome, meta)
            yield from self.run._learner.retire_late(commands, outcome, version)
        yield from self._tell_the_shard(names)

    def _admit_the_missing(self, names: list[str]) -> Steps[None]:
        """A rollout that was only in memory is recorded empty. A redo then sees that the batch is not whole."""
        with suppress(errors.RolloutExists):  # its worker has got there at the same moment
            yield from self.run._admit(names, self.run.shards[0], exist_ok=True)

    def _tell_the_shard(self, retired: list[str]) -> Steps[None]:
        if self._shard is not None:
            with suppress(errors.LedgerError):  # they are retired, whatever has become of the shard
                yield from self._shard._writer.do(upkeep.note_retired, retired)

    def _begin_checkpoint(
        self, weight_version: int, *, label: str | None = None, meta: Meta | None = None
    ) -> Steps[Any]:
        """The first half of `checkpoint`, for a save that ends later. In an outage its `number` is 0."""
        return (yield from self._checkpoints.begin(weight_version, label, meta))

    def _end_checkpoint(self, checkpoint: BaseCheckpoint[Any]) -> Steps[None]:
        """The second half of `checkpoint`. Call it once the weights are durable."""
        yield from self._checkpoints.end(checkpoint)

    def _begin_save(self, folder: Path, weight_version: int | None) -> Steps[Any]:
        version = self.weight_version if weight_version is None else weight_version
        label = f"{version}-{uuid.uuid4().hex[:16]}"  # a later launch may save other weights under the same version
        checkpoint = yield from self._begin_checkpoint(version, label=label)
        save = Save(folder, label, self.run.name, version, self._drawn, self.pending)
        yield from offload(saves.begin, save, folder, self._saved_in)
        return checkpoint

    def _end_save(self, folder: Path, checkpoint: BaseCheckpoint[Any]) -> Steps[None]:
        yield from offload(saves.end, folder)
        self._saved_in = folder
        yield from self._end_checkpoint(checkpoint)

    def _finish(self) -> Steps[None]:
        """Ends the run. It empties the redo log, and warns if that has work that no saved weights learned from."""
        self._finished = yield from self._protection.succeeds(self.run._finish())
        if not self._finished:
            name = self.run.name
            _log.warning("run %s stays open in the ledger. To end it: prefix-ledger finish %s", name, name)

    def _close(self) -> Steps[None]:
        """Flushes, and lets go of threads and connections. It does not finish the run."""
        if self._collector is not None:
            self._collector.stop(last_pass=self._finished)
        yield from super()._close()
        if self._collector is not None:
            yield from offload(self._collector.wait, self._protection.seconds_to_close())


_Sync = BaseJob[Run, Shard, Rollout, Episode]
_Async = BaseJob[AsyncRun, AsyncShard, AsyncRollout, AsyncEpisode]


class Job(BaseJob[Run, Shard, Rollout, Episode], Worker):
    next_batch = blocking(_Sync._next_batch)
    next_step = blocking(_Sync._next_step)
    end_redo = blocking(_Sync._end_redo)
    retire = blocking(_Sync._retire)
    begin_checkpoint = blocking(_Sync._begin_checkpoint)
    end_checkpoint = blocking(_Sync._end_checkpoint)
    finish = blocking(_Sync._finish)

    @contextmanager
    def checkpoint(
        self, weight_version: int, *, label: str | None = None, meta: Meta | None = None
    ) -> Iterator[Checkpoint]:
        """Save the weights inside this block. If it raises, they may be saved or not, and a restart takes either."""
        yield (checkpoint := self.begin_checkpoint(weight_version, label=label, meta=meta))
        self.end_checkpoint(checkpoint)

    @contextmanager
    def save(self, folder: str | os.PathLike[str], weight_version: int | None = None) -> Iterator[None]:
        """`checkpoint` for a block that writes the weights into this folder, for `newest_save` to find."""
        checkpoint = blocking(self._begin_save)(Path(folder), weight_version)
        yield
        blocking(self._end_save)(Path(folder), checkpoint)


class AsyncJob(BaseJob[AsyncRun, AsyncShard, AsyncRollout, AsyncEpisode], AsyncWorker):
    next_batch = awaitable(_Async._next_batch)
    next_step = awaitable(_Async._next_step)
    end_redo = awaitable(_Async._end_redo)
    retire = awaitable(_Async._retire)
    begin_checkpoint = awaitable(_Async._begin_checkpoint)
    end_checkpoint = awaitable(_Async._end_checkpoint)
    finish = awaitable(_Async._finish)

    @asynccontextmanager
    async def checkpoint(
        self, weight_version: int, *, label: str | None = None, meta: Meta | None = None
    ) -> AsyncIterator[AsyncCheckpoint]:
        """As `Job.checkpoint`, for `async with`."""
        yield (checkpoint := await self.begin_checkpoint(weight_version, label=label, meta=meta))
        await self.end_checkpoint(checkpoint)

    @asynccontextmanager
    async def save(self, folder: str | os.PathLike[str], weight_version: int | None = None) -> AsyncIterator[None]:
        """As `Job.save`, for `async with`."""
        checkpoint = await awaitable(self._begin_save)(Path(folder), weight_version)
        yield
        await awaitable(self._end_save)(Path(folder), checkpoint)
