"""The trainer's handle on one launch of a run."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, Generic, TypeVar

from prefix_ledger.client import arguments, reading
from prefix_ledger.client.checkpoint import AsyncCheckpoint, BaseCheckpoint, Checkpoint
from prefix_ledger.client.learner import Learner
from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import high_water, launch_notes, redo
from prefix_ledger.client.restore.first_checkpoint import give_up_what_is_aside
from prefix_ledger.client.restore.shards import reshard
from prefix_ledger.client.restore.weights import WeightWatch, checkpoints_of_weights
from prefix_ledger.client.results import Kept, Trajectory
from prefix_ledger.client.rollout import BaseRollout
from prefix_ledger.client.sync_async import Steps, awaitable, blocking, offload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Command, Outcome
from prefix_ledger.core.text import counted
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres.queries.runs import RunRecord, get_run

CheckpointT = TypeVar("CheckpointT", bound=BaseCheckpoint[Any])
Meta = Mapping[str, Any]
_Named = str | Trajectory | BaseRollout[Any]
Rollouts = _Named | Iterable[_Named]

_log = logging.getLogger("prefix_ledger")


def attempts_of(rollouts: Rollouts) -> dict[str, int | None]:
    """A trajectory or a handle names its attempt too, so that what was done again since is not taken for it."""
    arguments.require("rollouts", rollouts, Trajectory | BaseRollout | Iterable, "names, rollouts or trajectories")
    listed = [rollouts] if isinstance(rollouts, str | Trajectory | BaseRollout) else list(rollouts)
    names = arguments.names(each.name if isinstance(each, Trajectory | BaseRollout) else each for each in listed)
    return {name: getattr(each, "attempt", None) for name, each in zip(names, listed, strict=True)}


def _all_valid(commands: Iterable[Command]) -> list[Command]:
    """Before any is sent, so that a `UsageError` has changed nothing."""
    listed = list(commands)
    for command in listed:
        try:
            validate(command)
        except errors.Invalid as invalid:
            name = command["rollout"]
            raise errors.Invalid(f"rollout {name[:64]!r}: {invalid.message}", {**invalid.details}) from None
    return listed


class BaseRun(Generic[CheckpointT]):
    """`restored` is the checkpoint that `start_or_restore` restored, or None. `meta` is what the run started with.

    `went_forward` says whether this launch kept the work since that checkpoint, and `kept` counts what it found.
    """

    _checkpoint_type: type[CheckpointT]
    went_forward, kept = False, Kept()
    _weights: WeightWatch | None = None  # a pickle leaves it behind

    def __init__(
        self, link: RunLink, record: RunRecord, restored: int | None, weights: WeightWatch | None = None
    ) -> None:
        queries, self._link = link.queries, link
        self.name, self.launch, self.shards, self.store = link.name, link.launch, queries.shards(), link.store
        self.meta = launch_notes.removed_from(queries.meta())
        rows = queries.checkpoints([] if restored is None else [restored])
        self.restored = self._checkpoint_type._from_row(link, rows[0]) if rows else None
        self.went_forward, self._has_redo_log = record.went_forward, record.redo
        self._weights = weights
        if weights is not None and restored is not None:
            weights.note_restored(link, restored)

    def __getstate__(self) -> dict[str, Any]:
        """The model stays in its process."""
        return {name: value for name, value in vars(self).items() if name not in ("_weights", "_learner")}

    @cached_property
    def _learner(self) -> Learner:
        return Learner(self._link, self.went_forward, self._weights)

    def _count_what_was_kept(self) -> None:
        queries = self._link.queries
        self.kept = kept = Kept(*queries.kept(), queries.seconds_to_generate())
        saved = "its start" if self.restored is None else f"weight version {self.restored.weight_version}"
        _log.info(
            "run %s, launch %d, %s: %s tokens of %s rollouts are kept, which took about %s to generate",
            self.name,
            self.launch,
            f"goes forward from {saved} with all the later work" if self.went_forward else f"is back at {saved}",
            *(f"{kept.tokens:,}", f"{kept.rollouts:,}", timedelta(seconds=round(kept.seconds))),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, launch={self.launch})"

    def _admit(
        self,
        rollouts: str | Iterable[str] | Mapping[str, Meta | None],
        shard: str,
        *,
        meta: Meta | None = None,
        exist_ok: bool = False,
    ) -> Steps[list[str]]:
        """Gives rollouts to a shard, in one transaction, and returns the names that are new.

        A mapping gives each its own `meta`. One that the restored checkpoint brought back is passed over, so the same
        code runs after a crash. With `exist_ok`, so is any that is live or retired.
        """
        names, queries = arguments.names(rollouts), self._link.queries
        there: set[str] = set()
        if exist_ok or self.launch > 1:
            there = yield from offload(queries.admitted, names, in_an_earlier_launch=not exist_ok)
        if exist_ok:
            there |= yield from offload(queries.retired, names)
        if there:
            yield from offload(self._link.require_current)
        metas = rollouts if isinstance(rollouts, Mapping) else {}
        new = [name for name in names if name not in there]
        commands = (
            self._link.command("admit", rollout=name, shard=shard, meta=arguments.as_json(metas.get(name, meta)))
            for name in new
        )
        yield from self._link.link.send(_all_valid(commands))
        return new

    def _names(self, complete: bool | None, shard: str | None) -> list[str]:
        if shard is not None:
            arguments.names([shard])
        rows = self._link.queries.live(complete=complete, shard=shard)
        self._link.require_current()
        return [row.rollout for row in rows]

    def _live(self, shard: str | None = None) -> Steps[list[str]]:
        """The rollouts that are admitted and not retired, complete or not, oldest first."""
        return (yield from offload(self._names, None, shard))

    def _completed(self, shard: str | None = None) -> Steps[list[str]]:
        """The rollouts that wait to be trained on, oldest first, less those that `redo` gives or has yet to reach."""
        yield from self._learner.batches()
        return (yield from self._learner.without_those_to_redo((yield from offload(self._names, True, shard))))

    def _redo(self) -> Steps[list[redo.Batch]]:
        """`(outcome, names)` for each batch that came back from the redo log, in order. Retire them in that order.

        Each is whole. A loop over the list stops early if the redo ends.
        """
        return (yield from self._learner.batches())

    def _end_redo(self, weight_version: int, reason: str = "the job asked for that") -> Steps[None]:
        """For a trainer that will not learn again in order: the calls that came forward with newer tokens go."""
        arguments.require("reason", reason, str, "text")
        version = arguments.number("weight_version", weight_version)
        if self.went_forward:
            yield from self._learner.end(reason, version)

    def _read(self, rollouts: str | Iterable[str]) -> Steps[list[Trajectory]]:
        """These complete rollouts, in this order, each checked against the ledger's counts and digests."""
        try:
            return (yield from reading.trajectories(self._link, arguments.names(rollouts)))
        except errors.PayloadError as error:
            if not self.went_forward or "rollout" not in error.details:
                raise
            damage = error
        # Left as it is, the rollout would come forward again and fail every start.
        name = damage.details["rollout"]
        yield from self._supersede(name, carry=False, reason=damage.code)
        message = f"a payload of {name!r} cannot be read, so that rollout starts again. Read it once it is complete"
        raise type(damage)(message, damage.details) from damage

    def _retire(self, rollouts: Rollouts, outcome: Outcome = "trained", *, meta: Meta | None = None) -> Steps[None]:
        """Ends rollouts, in one transaction. Retire what the weights have learned from before you `prepare`.

        With a redo log, one call is one batch, and it must come before the weights that learned from it generate.
        """
        yield from self._send_retirements(self._retirements(attempts_of(rollouts), outcome, meta), outcome)

    def _retirements(self, attempts: Mapping[str, int | None], outcome: Outcome, meta: Meta | None) -> list[Command]:
        batch = redo.batch_number(attempts) if self._has_redo_log else None
        fields = {"outcome": outcome, "batch": batch, "meta": arguments.as_json(meta)}
        return _all_valid(self._link.command("retire", rollout=n, attempt=a, **fields) for n, a in attempts.items())

    def _send_retirements(self, commands: list[Command], outcome: Outcome) -> Steps[None]:
        if self._has_redo_log and commands:
            yield from self._learner.retire(commands, outcome)
        else:
            yield from self._link.link.send(commands)

    def _supersede(self, rollouts: Rollouts, *, carry: bool, reason: str | None = None) -> Steps[None]:
        """Has the shards try these rollouts again: with `carry` from what they have, without it from nothing."""
        attempts = attempts_of(rollouts)
        commands = yield from offload(self._superseding, attempts, carry, reason)
        if not carry and (yield from self._learner.before_restarting(attempts)):
            # Ending the redo has moved some of them on to their next attempts.
            commands = yield from offload(self._superseding, dict.fromkeys(attempts), carry, reason)
        yield from self._link.link.send(commands)

    def _superseding(self, attempts: Mapping[str, int | None], carry: bool, reason: str | None) -> list[Command]:
        rows, _ = self._link.queries.rollouts_and_calls(attempts)
        current = {row.rollout: row.attempt for row in rows}
        return _all_valid(
            self._link.command(
                "supersede", rollout=name, attempt=attempt or current.get(name, 0), carry=carry, reason=reason
            )
            for name, attempt in attempts.items()
        )

    def _prepare(
        self, weight_version: int, *, label: str | None = None, meta: Meta | None = None, last: bool = False
    ) -> Steps[CheckpointT]:
        """Opens a checkpoint of the rollouts that are live now. Save the weights, then `commit` it.

        `last` tells the shards that the job is about to stop: they turn `draining`.
        """
        started, version = time.time(), arguments.number("weight_version", weight_version)
        meta = arguments.as_json(meta)
        yield from offload(high_water.check_if_reachable, self._link)  # or its number might be given out twice
        evidence = yield from self._learner.before_saving()
        answer = yield from self._link.send(
            "prepare", weight_version=version, label=label, meta=meta, last=last or None, evidence=evidence
        )
        checkpoint = self._checkpoint_type(self._link, answer["checkpoint"], version, label, meta)
        checkpoint._since = started
        return checkpoint

    def _checkpoints(self) -> Steps[list[CheckpointT]]:
        """The open and the committed checkpoints, oldest first. No other's weights can be needed again."""
        rows = yield from offload(checkpoints_of_weights, self._link)
        return [self._checkpoint_type._from_row(self._link, row) for row in rows]

    def _release_checkpoints(self) -> Steps[None]:
        """Gives up every committed checkpoint that is not pinned or in use, so that the collector can free its data."""
        for row in (yield from offload(self._link.queries.retained_checkpoints)):
            with suppress(errors.CheckpointPinned, errors.CheckpointUnavailable, errors.CheckpointInUse):
                yield from self._checkpoint_type._from_row(self._link, row)._release()

    def _last_committed(self) -> Steps[CheckpointT | None]:
        """The newest checkpoint that was ever committed, even if released since. Its `meta` outlives its data."""
        rows = yield from offload(self._link.queries.last_committed_checkpoint)
        return self._checkpoint_type._from_row(self._link, rows[0]) if rows else None

    def _is_finished(self) -> Steps[bool]:
        """Whether the run's latest launch has ended with `finish`. `start_or_restore` would open it again."""
        record = yield from offload(get_run, self._link.link.database, self.name)
        return record.finished

    def _reshard(self, shards: Iterable[str], moves: Mapping[str, str] | None = None) -> Steps[None]:
        """Replaces the shards. A leaving shard's rollouts go to one that stays, unless `moves` sends them elsewhere."""
        names = arguments.names(shards)
        arguments.require("moves", moves, Mapping | None, "a mapping from rollout to shard")
        if not names:
            raise errors.UsageError("a run needs at least one shard")
        yield from reshard(self._link, names, moves or {})
        self.shards = sorted(names)

    def _finish(self) -> Steps[None]:
        """Ends the run and its live rollouts. Committed checkpoints stay, with their data, until they are released."""
        learns = self._has_redo_log and (yield from offload(self._link.learns))
        unsaved = (yield from offload(self._link.redo_queries.count_unsaved)) if learns else 0
        yield from give_up_what_is_aside(self._link)
        yield from self._link.send("finish")
        if unsaved:
            _log.warning(
                "run %s has finished, which gives up %s that no saved weights have learned from. Save the last weights "
                "in a checkpoint before `finish`, so that a crash in that save costs nothing",
                *(self.name, counted(unsaved, "trained rollout")),
            )


_Sync = BaseRun[Checkpoint]
_Async = BaseRun[AsyncCheckpoint]


class Run(BaseRun[Checkpoint]):
    _checkpoint_type = Checkpoint
    admit = blocking(_Sync._admit)
    live = blocking(_Sync._live)
    completed = blocking(_Sync._completed)
    redo = blocking(_Sync._redo)
    end_redo = blocking(_Sync._end_redo)
    read = blocking(_Sync._read)
    retire = blocking(_Sync._retire)
    supersede = blocking(_Sync._supersede)
    prepare = blocking(_Sync._prepare)
    checkpoints = blocking(_Sync._checkpoints)
    release_checkpoints = blocking(_Sync._release_checkpoints)
    last_committed = blocking(_Sync._last_committed)
    is_finished = blocking(_Sync._is_finished)
    reshard = blocking(_Sync._reshard)
    finish = blocking(_Sync._finish)


class AsyncRun(BaseRun[AsyncCheckpoint]):
    _checkpoint_type = AsyncCheckpoint
    admit = awaitable(_Async._admit)
    live = awaitable(_Async._live)
    completed = awaitable(_Async._completed)
    redo = awaitable(_Async._redo)
    end_redo = awaitable(_Async._end_redo)
    read = awaitable(_Async._read)
    retire = awaitable(_Async._retire)
    supersede = awaitable(_Async._supersede)
    prepare = awaitable(_Async._prepare)
    checkpoints = awaitable(_Async._checkpoints)
    release_checkpoints = awaitable(_Async._release_checkpoints)
    last_committed = awaitable(_Async._last_committed)
    is_finished = awaitable(_Async._is_finished)
    reshard = awaitable(_Async._reshard)
    finish = awaitable(_Async._finish)
