"""The trainer's handle on one checkpoint."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection
from typing import Any, Generic, Self, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import high_water, snapshots
from prefix_ledger.client.results import CheckpointStatus, Contribution
from prefix_ledger.client.sync_async import GRACE_SECONDS, OutOfTime, Steps, awaitable, blocking, offload, sleep, within
from prefix_ledger.core import errors
from prefix_ledger.core.rules.checkpoints import missing_fragments

CheckpointT = TypeVar("CheckpointT")
T = TypeVar("T")

_log = logging.getLogger("prefix_ledger")

DEFAULT_TIMEOUT = 180.0
_FIRST_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.1


def _contribution(checkpoint: int, report: dict[str, Any] | None) -> Contribution:
    """A shard in another language may report anything, or nothing."""
    given = {name: value for name, value in (report or {}).items() if isinstance(value, int | float)}
    return Contribution(
        checkpoint, int(given.get("cut", 0)), int(given.get("fell_back", 0)), given.get("hold_seconds", 0)
    )


class BaseCheckpoint(Generic[CheckpointT]):
    """After `commit`, `timings` says in seconds where the time went."""

    _commit_id: str | None = None  # of a `commit` whose answer the caller has not had

    def __init__(self, run: RunLink, number: int, weight_version: int, label: str | None, meta: Any) -> None:
        self._run = run
        self.number, self.weight_version, self.label = number, weight_version, label
        self.meta: dict[str, Any] | None = meta
        self.timings: dict[str, float] = {}
        self._since = time.time()  # not monotonic, because the handle may move to another machine
        self._waited = 0.0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.number}, weight_version={self.weight_version}, label={self.label!r})"

    @classmethod
    def _from_row(cls, run: RunLink, row: Any) -> Self:
        return cls(run, row.checkpoint, row.weight_version, row.label, row.meta)

    def _others(self, numbers: Collection[int]) -> list[Any]:
        return [self._from_row(self._run, row) for row in self._run.queries.checkpoints(numbers)]

    def _read_status(self) -> CheckpointStatus:
        queries = self._run.queries
        fragments = queries.fragments(self.number)
        contributed = {row.shard: _contribution(self.number, row.report) for row in fragments if row.position}
        missing = [row.shard for row in fragments if not row.position]
        return CheckpointStatus(queries.checkpoints([self.number])[0].state, contributed, missing)

    def _status(self) -> Steps[CheckpointStatus]:
        """Which shards have contributed, and how many calls they cut or left at an older prefix."""
        return (yield from offload(self._read_status))

    def _wait(self, timeout: float = DEFAULT_TIMEOUT) -> Steps[CheckpointStatus]:
        """The status once every shard has contributed, the checkpoint is no longer open, or time is up.

        If the database has given no status 3 seconds after that, it raises `DatabaseUnreachable`.
        """
        timeout = arguments.timeout(timeout)
        return (yield from self._by(time.monotonic() + timeout + GRACE_SECONDS, self._poll(timeout), "is unchanged"))

    def _by(self, deadline: float, steps: Steps[T], fate: str) -> Steps[T]:
        try:
            return (yield from within(deadline - time.monotonic(), steps))
        except OutOfTime:
            message = f"the database or the store did not answer within the timeout. Checkpoint {self.number} {fate}"
            raise errors.DatabaseUnreachable(message, {"checkpoint": self.number}) from None

    def _poll(self, timeout: float) -> Steps[CheckpointStatus]:
        started, pause = time.monotonic(), _FIRST_POLL_SECONDS
        while True:
            status = yield from self._status()
            waited = time.monotonic() - started
            if not status.missing or status.state != "open" or waited >= timeout:
                self._waited += waited
                return status
            yield from sleep(min(pause, timeout - waited))
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)

    def _commit(self, timeout: float = DEFAULT_TIMEOUT) -> Steps[list[CheckpointT]]:
        """Waits for the shards and makes this the head. Returns the checkpoints released, whose weights may now go.

        After `timeout` seconds it aborts the checkpoint and raises `MissingFragments`, which names the shards. The
        database has 3 seconds more to answer. After `DatabaseUnreachable`, keep the weights and call `commit` again.
        """
        timeout = arguments.timeout(timeout)
        deadline = time.monotonic() + timeout + GRACE_SECONDS
        status = yield from self._wait(timeout)
        started = time.monotonic()
        in_memory = status.state == "open" and (
            yield from self._by(deadline, offload(snapshots.is_needed, self._run), "is unchanged")
        )
        if in_memory and not status.missing:
            # Saving a store is work and not a wait, with the store's own limit. The clock stands still for it.
            saving = time.monotonic()
            yield from offload(snapshots.save, self._run, self.number)
            deadline += time.monotonic() - saving
        # Were `commit` sent with a shard missing, its fragment could slip in ahead of it, with no snapshot taken.
        deciding = self._commit_or_abort(status.missing if in_memory else [], timeout)
        released = yield from self._by(deadline, deciding, "may or may not be committed: call `commit` again")
        try:
            yield from self._by(deadline, offload(high_water.mark_progress, self._run), "is committed all the same")
        except errors.DatabaseUnreachable as error:
            _log.warning("the store's high-water mark may lag behind: %s", error)
        self.timings = {
            "total_save_seconds": max(time.time() - self._since, 0.0),
            "barrier_wait_seconds": self._waited,
            "exclusive_hold_seconds": max((each.hold_seconds for each in status.contributed.values()), default=0.0),
            "snapshot_commit_seconds": time.monotonic() - started,
        }
        return released

    def _commit_or_abort(self, missing: list[str], timeout: float) -> Steps[list[CheckpointT]]:
        self._commit_id = self._commit_id or self._run.link.batcher.new_id()
        try:
            if missing:
                raise missing_fragments(self.number, missing)
            answer = yield from self._run.send("commit", checkpoint=self.number, id=self._commit_id)
        except errors.MissingFragments as late:
            yield from self._abort()
            raise errors.MissingFragments(f"{late.message} after {timeout:g} s, and is aborted", late.details) from None
        released = yield from offload(self._others, answer["released"])
        if released and not self._run.warned_of_lost_weights:
            yield from offload(self._warn_if_weights_were_pushed_out, released)
        self._commit_id = None
        return released

    def _warn_if_weights_were_pushed_out(self, released: list[Any]) -> None:
        """Checkpoints on a timer use up `keep`, which their user probably meant for versions of the weights."""
        kept = [row.weight_version for row in self._run.queries.retained_checkpoints() if row.state == "committed"]
        lost = {each.weight_version for each in released}.difference(kept)
        if lost and len(set(kept)) < len(kept):
            self._run.warned_of_lost_weights = True
            _log.warning(
                "run %s can no longer go back to weight version %d: checkpoints that share a version have pushed its "
                "last one out. Pin one checkpoint of each version, or use redo=True, which needs no others",
                *(self._run.name, max(lost)),
            )

    def _abort(self) -> Steps[None]:
        """Gives up this open checkpoint."""
        yield from self._run.send("abort", checkpoint=self.number)

    def _pin(self, pinned: bool = True) -> Steps[None]:
        """Keeps this committed checkpoint however many come after it, or with False no longer."""
        yield from self._send_even_if_finished("pin", pinned=pinned)

    def _release(self) -> Steps[None]:
        """Gives up this committed checkpoint for good."""
        yield from self._send_even_if_finished("release")

    def _send_even_if_finished(self, op: str, **fields: Any) -> Steps[None]:
        """A finished run has no current launch to name. A trainer of an earlier launch stays fenced."""
        record = yield from offload(self._run.record)
        launch = None if record.finished and record.launch == self._run.launch else self._run.launch
        yield from self._run.send(op, checkpoint=self.number, launch=launch, **fields)


class Checkpoint(BaseCheckpoint["Checkpoint"]):
    status = blocking(BaseCheckpoint["Checkpoint"]._status)
    wait = blocking(BaseCheckpoint["Checkpoint"]._wait)
    commit = blocking(BaseCheckpoint["Checkpoint"]._commit)
    abort = blocking(BaseCheckpoint["Checkpoint"]._abort)
    pin = blocking(BaseCheckpoint["Checkpoint"]._pin)
    release = blocking(BaseCheckpoint["Checkpoint"]._release)


class AsyncCheckpoint(BaseCheckpoint["AsyncCheckpoint"]):
    status = awaitable(BaseCheckpoint["AsyncCheckpoint"]._status)
    wait = awaitable(BaseCheckpoint["AsyncCheckpoint"]._wait)
    commit = awaitable(BaseCheckpoint["AsyncCheckpoint"]._commit)
    abort = awaitable(BaseCheckpoint["AsyncCheckpoint"]._abort)
    pin = awaitable(BaseCheckpoint["AsyncCheckpoint"]._pin)
    release = awaitable(BaseCheckpoint["AsyncCheckpoint"]._release)
