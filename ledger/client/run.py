"""The trainer's handle on one launch of a run."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Literal, TypeVar

from prefix_ledger.client import arguments, reading
from prefix_ledger.client.checkpoint import AsyncCheckpoint, BaseCheckpoint, Checkpoint
from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore.launch import reshard
from prefix_ledger.client.results import Trajectory
from prefix_ledger.client.sync_async import Steps, awaitable, blocking, offload
from prefix_ledger.core import errors
from prefix_ledger.postgres.queries.runs import get_run

CheckpointT = TypeVar("CheckpointT", bound=BaseCheckpoint[Any])
Meta = Mapping[str, Any]
Rollouts = str | Trajectory | Iterable[str | Trajectory]


def _attempts(rollouts: Rollouts) -> dict[str, int | None]:
    """A trajectory names its attempt too, so that what was done again since it was read is not taken for it."""
    arguments.require("rollouts", rollouts, Trajectory | Iterable, "names or trajectories")
    listed = [rollouts] if isinstance(rollouts, str | Trajectory) else list(rollouts)
    names = arguments.names(each.name if isinstance(each, Trajectory) else each for each in listed)
    return {name: getattr(each, "attempt", None) for name, each in zip(names, listed, strict=True)}


class BaseRun(Generic[CheckpointT]):
    """`restored` is the checkpoint that `start_or_restore` restored, or None. `meta` is what the run started with."""

    _checkpoint_type: type[CheckpointT]

    def __init__(self, link: RunLink, shards: list[str], store: str | None, meta: Any, restored: Any) -> None:
        self._link = link
        self.name, self.launch, self.shards, self.store = link.name, link.launch, shards, store
        self.meta: dict[str, Any] | None = meta
        self.restored = None if restored is None else self._checkpoint_type._from_row(link, restored)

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
        yield from self._link.link.send(
            self._link.command("admit", rollout=name, shard=shard, meta=arguments.as_json(metas.get(name, meta)))
            for name in new
        )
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
        """The rollouts that wait to be trained on, in the order of their admission."""
        return (yield from offload(self._names, True, shard))

    def _read(self, rollouts: str | Iterable[str]) -> Steps[list[Trajectory]]:
        """These complete rollouts, in this order, each checked against the ledger's counts and digests."""
        return (yield from reading.trajectories(self._link, arguments.names(rollouts)))

    def _retire(
        self, rollouts: Rollouts, outcome: Literal["trained", "dropped"] = "trained", *, meta: Meta | None = None
    ) -> Steps[None]:
        """Ends rollouts, in one transaction. Retire what the weights have learned from before you `prepare`."""
        yield from self._link.link.send(
            self._link.command("retire", rollout=name, attempt=attempt, outcome=outcome, meta=arguments.as_json(meta))
            for name, attempt in _attempts(rollouts).items()
        )

    def _supersede(self, rollouts: Rollouts, *, carry: bool, reason: str | None = None) -> Steps[None]:
        """Has the shards try these rollouts again: with `carry` from what they have, without it from nothing."""
        attempts = _attempts(rollouts)
        rows, _ = yield from offload(self._link.queries.rollouts_and_calls, attempts)
        current = {row.rollout: row.attempt for row in rows}
        yield from self._link.link.send(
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
        started, version, meta = (
            time.time(),
            arguments.number("weight_version", weight_version),
            arguments.as_json(meta),
        )
        answer = yield from self._link.send(
            "prepare", weight_version=version, label=label, meta=meta, last=last or None
        )
        checkpoint = self._checkpoint_type(self._link, answer["checkpoint"], version, label, meta)
        checkpoint._since = started
        return checkpoint

    def _checkpoints(self) -> Steps[list[CheckpointT]]:
        """The open and the committed checkpoints, oldest first. No other's weights can be needed again."""
        rows = yield from offload(self._link.queries.retained_checkpoints)
        return [self._checkpoint_type._from_row(self._link, row) for row in rows]

    def _last_committed(self) -> Steps[CheckpointT | None]:
        """The newest checkpoint that was ever committed, even if released since. Its `meta` outlives its data."""
        rows = yield from offload(self._link.queries.last_committed_checkpoint)
        return self._checkpoint_type._from_row(self._link, rows[0]) if rows else None

    def _is_finished(self) -> Steps[bool]:
        """Whether the run's latest launch has ended with `finish`. `start_or_restore` would open it again."""
        record = yield from offload(get_run, self._link.link.database, self.name)
        return record.finished

    def _reshard(self, shards: Iterable[str], moves: Mapping[str, str] | None = None) -> Steps[None]:
        """Replaces the shards. A leaving shard's rollouts go to one heir, unless `moves` sends them elsewhere."""
        names = arguments.names(shards)
        arguments.require("moves", moves, Mapping | None, "a mapping from rollout to shard")
        if not names:
            raise errors.UsageError("a run needs at least one shard")
        yield from reshard(self._link, names, moves or {})
        self.shards = sorted(names)

    def _finish(self) -> Steps[None]:
        """Ends the run and its live rollouts. Committed checkpoints stay, with their data, until they are released."""
        yield from self._link.send("finish")


_Sync = BaseRun[Checkpoint]
_Async = BaseRun[AsyncCheckpoint]


class Run(BaseRun[Checkpoint]):
    _checkpoint_type = Checkpoint
    admit = blocking(_Sync._admit)
    live = blocking(_Sync._live)
    completed = blocking(_Sync._completed)
    read = blocking(_Sync._read)
    retire = blocking(_Sync._retire)
    supersede = blocking(_Sync._supersede)
    prepare = blocking(_Sync._prepare)
    checkpoints = blocking(_Sync._checkpoints)
    last_committed = blocking(_Sync._last_committed)
    is_finished = blocking(_Sync._is_finished)
    reshard = blocking(_Sync._reshard)
    finish = blocking(_Sync._finish)


class AsyncRun(BaseRun[AsyncCheckpoint]):
    _checkpoint_type = AsyncCheckpoint
    admit = awaitable(_Async._admit)
    live = awaitable(_Async._live)
    completed = awaitable(_Async._completed)
    read = awaitable(_Async._read)
    retire = awaitable(_Async._retire)
    supersede = awaitable(_Async._supersede)
    prepare = awaitable(_Async._prepare)
    checkpoints = awaitable(_Async._checkpoints)
    last_committed = awaitable(_Async._last_committed)
    is_finished = awaitable(_Async._is_finished)
    reshard = awaitable(_Async._reshard)
    finish = awaitable(_Async._finish)
