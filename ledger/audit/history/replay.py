"""Standing at any moment of a run."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain

from prefix_ledger.audit.history.fold import Fold
from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.history.source import Event, History
from prefix_ledger.core import views
from prefix_ledger.core.errors import UsageError
from prefix_ledger.core.state import Key, RunState, Tombstone
from prefix_ledger.core.views import Row


class State:
    """A run as of one event. The five methods give the rows of the SQL views of their names."""

    def __init__(self, run: str, fold: Fold) -> None:
        self.run = run
        self._fold = fold
        self._state = fold.state

    def __repr__(self) -> str:
        return f"State(run={self.run!r}, position={self.position}, launch={self.launch})"

    @property
    def position(self) -> int:
        return self._state.position

    @property
    def launch(self) -> int:
        return self._state.launch

    @property
    def finished(self) -> bool:
        return self._state.finished

    @property
    def head(self) -> int | None:
        return self._state.head

    @property
    def holds(self) -> list[str]:
        return sorted(self._state.holds)

    def protection(self, *, deleted_after: int = 0) -> Iterator[Row]:
        """Leaves out the keys that were deleted by the position `deleted_after`, which are most of an old run's."""
        state = self._state
        keys: Iterator[Key | Tombstone] = chain(state.keys.values(), state.tombstones.values())
        for row, key in zip(views.protection(state), keys, strict=True):
            yield {"run": self.run, **row, "rollout": key.rollout, "call": key.call}
        if deleted_after < state.position:
            yield from map(self._deleted_row, self._fold.on_disk.tombstones(deleted_after))

    def rollouts(self) -> Iterator[Row]:
        return ({"run": self.run, **row} for row in views.rollouts(self._state))

    def calls(self) -> Iterator[Row]:
        return ({"run": self.run, **row} for row in views.calls(self._state))

    def redo(self) -> Iterator[Row]:
        return ({"run": self.run, **row} for row in views.redo(self._state))

    def checkpoints(self) -> Iterator[Row]:
        for row, each in zip(views.checkpoints(self._state), self._state.checkpoints.values(), strict=True):
            shards, missing = self._fold.fragment_counts(each)
            moments = {"prepared_at": each.prepared, "committed_at": each.committed, "ended_at": each.ended}
            yield {
                "run": self.run,
                **row,
                "launch": each.launch,
                "head": each.checkpoint == self.head,
                "meta": each.meta,
                "retained": each.retained,
                "shards": shards,
                "missing_fragments": missing,
                **{name: position and self._fold.times[position] for name, position in moments.items()},
            }

    def _deleted_row(self, gone: Tombstone) -> Row:
        row = {"run": self.run, "key": gone.key, "kind": gone.kind, "bytes": gone.bytes, "state": "deleted"}
        return row | {"reason": gone.ground, "rollout": gone.rollout, "call": gone.call}


@dataclass(frozen=True)
class Moment:
    """Where a replay stops: at a position, a time or a checkpoint's commit, else at the end."""

    until: int | None = None
    at: datetime | None = None
    checkpoint: int | None = None

    @classmethod
    def of(cls, until: int | None, at: datetime | str | None, checkpoint: int | None) -> Moment:
        if [until, at, checkpoint].count(None) < 2:
            raise UsageError("give at most one of until, at and checkpoint")
        if isinstance(at, str):
            try:
                at = datetime.fromisoformat(at)
            except ValueError:
                raise UsageError(f"{at!r} is not an ISO 8601 time, such as 2026-03-01T02:15:00Z") from None
        return cls(until, at.replace(tzinfo=UTC) if at and at.tzinfo is None else at, checkpoint)

    def events(self, history: History, state: RunState) -> Iterator[Event]:
        """The events up to this moment. The caller applies each to `state` before asking for the next."""
        if self.until is not None and not 1 <= self.until <= history.last:
            raise UsageError(f"run {history.run!r} has the positions 1 to {history.last}, and no {self.until}")
        return history.events() if self == Moment() else self._events_until(history, state)

    def _events_until(self, history: History, state: RunState) -> Iterator[Event]:
        for event in history.events():
            if self.at is not None and event.at > self.at:
                if event.position == 1:
                    raise UsageError(f"run {history.run!r} started later, at {event.at.astimezone(UTC).isoformat()}")
                return
            yield event
            if event.position == self.until:
                return
            if self.checkpoint in state.checkpoints and self.checkpoint != state.open:
                return
        if self.checkpoint is not None and self.checkpoint not in state.checkpoints:
            raise UsageError(f"run {history.run!r} has no checkpoint {self.checkpoint}")


def replay(
    run: str | None = None,
    *,
    url: str | None = None,
    file: str | os.PathLike[str] | None = None,
    until: int | None = None,
    at: datetime | str | None = None,
    checkpoint: int | None = None,
) -> Iterator[tuple[Event, State]]:
    """Each event of a run, from the database or from an export, with the state just after it.

    The state is one object that moves on with the loop, so copy the rows that you want to keep. A time without a
    zone is in UTC.
    """
    moment = Moment.of(until, at, checkpoint)
    with open_history(run, url, file) as history:
        fold = Fold()
        state = State(history.run, fold)
        for event in moment.events(history, fold.state):
            fold.apply(event)
            yield event, state


VIEWS: dict[str, Callable[[State], Iterator[Row]]] = {name: getattr(State, name) for name in (*views.VIEWS, "redo")}


def keys_by_state(state: State) -> list[tuple[str, str | None, int, int]]:
    """State, reason, keys and bytes."""
    keys: Counter[tuple[str, str | None]] = Counter()
    size: Counter[tuple[str, str | None]] = Counter()
    for row in state.protection():
        group = (row["state"], row["reason"])
        keys[group] += 1
        size[group] += row["bytes"] or 0
    order = ("protected", "collectable", "condemned", "deleted")
    return [(*group, keys[group], size[group]) for group in sorted(keys, key=lambda g: (order.index(g[0]), g[1] or ""))]
