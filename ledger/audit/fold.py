"""Adding events up to a state. It applies what was decided, and never decides again."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from operator import attrgetter
from typing import Any

from prefix_ledger.audit.history import Event, History, damage_at
from prefix_ledger.audit.settled import Settled
from prefix_ledger.core import effects
from prefix_ledger.core.errors import DamagedLog
from prefix_ledger.core.state import Checkpoint, RunState, Tombstone
from prefix_ledger.postgres.projections import FRAGMENTS, RETIRED, TOMBSTONES, Projection, Row

# What applying an event raises where its fields are not a command's, or name what the state does not have.
MISFITS = (LookupError, TypeError, AttributeError, ValueError, OverflowError)

_MAY_END_CHECKPOINTS = frozenset({"restore", "finish", "commit", "abort", "release"})
_SETTLING = _MAY_END_CHECKPOINTS | {"prepare", "retire", "condemn", "deleted"}
_tombstone_row = attrgetter(*TOMBSTONES.names)
_fragment_row = attrgetter(*FRAGMENTS.names)


def misfit(event: Event) -> DamagedLog:
    return damage_at(event.position, f"event {event.position} ({event.type}) cannot follow the events before it")


class Fold:
    """`state` has what is live, and a small row for each checkpoint. `settled` has the rest."""

    def __init__(self) -> None:
        self.state = RunState()
        self.settled = Settled()
        self.times: dict[int, datetime] = {}  # by position, of the events that open, commit and end checkpoints
        self._ended_counts: dict[int, tuple[int, int]] = {}

    def apply(self, event: Event) -> None:
        try:
            if event.command["op"] in _SETTLING and event.answer["ok"]:
                self._apply_and_settle(event)
            else:
                effects.apply(self.state, event)
        except MISFITS:
            raise misfit(event) from None

    def catch_up(self, history: History) -> None:
        if self.state.position < history.last:
            for event in history.events(self.state.position):
                self.apply(event)

    def tombstone(self, key: str) -> Tombstone | None:
        return self.state.tombstones.get(key) or self.settled.tombstone(key)

    def fragment_counts(self, checkpoint: Checkpoint) -> tuple[int, int]:
        """Its shards, and those of them that sent no fragment."""
        ended = self._ended_counts.get(checkpoint.checkpoint)
        return ended or (len(checkpoint.fragments), len(checkpoint.missing_shards()))

    def rows(self, projection: Projection) -> Iterator[Row]:
        """All that the projection should hold, in the order of its primary key."""
        live = sorted(projection.rows(self.state), key=projection.identity)
        return heapq.merge(live, self.settled.rows(projection), key=projection.identity)

    def _apply_and_settle(self, event: Event) -> None:
        state, op = self.state, event.command["op"]
        if op == "retire":
            effects.apply(state, event)
            self.settled.add(RETIRED, RETIRED.rows(state))
            state.retired.clear()
        elif op == "prepare":
            effects.apply(state, event)
            self.times[event.position] = event.at
        elif op in _MAY_END_CHECKPOINTS:
            self.times[event.position] = event.at
            ending: list[Any] = [state.open, event.command.get("checkpoint"), *event.answer.get("released", ())]
            effects.apply(state, event)
            for checkpoint in filter(None, map(state.checkpoints.get, ending)):
                if not checkpoint.retained:
                    self.settled.add(FRAGMENTS, map(_fragment_row, checkpoint.fragments.values()))
                    self._ended_counts[checkpoint.checkpoint] = self.fragment_counts(checkpoint)
                    checkpoint.fragments = {}
        else:
            with self._with_tombstones(event.command["keys"]):
                effects.apply(state, event)

    @contextmanager
    def _with_tombstones(self, keys: list[str]) -> Iterator[None]:
        """Lends the state those of these keys that were deleted before, and takes all the deleted ones out after."""
        live, tombstones = self.state.keys, self.state.tombstones
        for key in keys:
            if key not in live and key not in tombstones and (earlier := self.settled.tombstone(key)):
                tombstones[key] = earlier
        yield
        deleted = [tombstones.pop(key) for key in keys if key in tombstones and tombstones[key].deleted is not None]
        self.settled.add(TOMBSTONES, map(_tombstone_row, deleted))
