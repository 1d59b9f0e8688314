"""Adding events up to a state. It applies what was decided, and never decides again."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from datetime import datetime
from operator import attrgetter
from typing import Any

from prefix_ledger.audit.history.disk_rows import DiskRows
from prefix_ledger.audit.history.source import Event, History, damage_at
from prefix_ledger.core import effects
from prefix_ledger.core.errors import DamagedLog
from prefix_ledger.core.state import Checkpoint, RunState, Tombstone
from prefix_ledger.postgres.projections import DELETIONS, FRAGMENTS, REDO_ENTRIES, RETIRED, Projection, Row

# What applying an event raises where its fields are not a command's, or name what the state does not have.
MISFITS = (LookupError, TypeError, AttributeError, ValueError, OverflowError)

_MAY_END_CHECKPOINTS = frozenset({"restore", "finish", "commit", "abort", "release"})
_MAY_END_ROWS = _MAY_END_CHECKPOINTS | {"prepare", "retire", "condemn", "deleted"}
_fragment_row = attrgetter(*FRAGMENTS.names)
_redo_row = attrgetter(*REDO_ENTRIES.names)


def misfit(event: Event) -> DamagedLog:
    return damage_at(event.position, f"event {event.position} ({event.type}) cannot follow the events before it")


class Fold:
    """`state` has what is live, and a small row for each checkpoint. `on_disk` has the rest."""

    def __init__(self) -> None:
        self.state = RunState()
        self.on_disk = DiskRows()
        self.times: dict[int, datetime] = {}  # by position, of the events that open, commit and end checkpoints
        self._ended_counts: dict[int, tuple[int, int]] = {}

    def apply(self, event: Event) -> None:
        try:
            if event.command["op"] in _MAY_END_ROWS and event.answer["ok"]:
                self._apply_and_move_to_disk(event)
            else:
                effects.apply(self.state, event)
        except MISFITS:
            raise misfit(event) from None

    def catch_up(self, history: History) -> None:
        if self.state.position < history.last:
            for event in history.events(self.state.position):
                self.apply(event)

    def tombstone(self, key: str) -> Tombstone | None:
        return self.state.tombstones.get(key) or self.on_disk.tombstone(key)

    def fragment_counts(self, checkpoint: Checkpoint) -> tuple[int, int]:
        """Its shards, and those of them that sent no fragment."""
        ended = self._ended_counts.get(checkpoint.checkpoint)
        return ended or (len(checkpoint.fragments), len(checkpoint.missing_shards()))

    def rows(self, projection: Projection) -> Iterator[Row]:
        """All that the projection should hold, in the order of its primary key."""
        live = sorted(projection.rows(self.state), key=projection.identity)
        return heapq.merge(live, self.on_disk.rows(projection), key=projection.identity)

    def _apply_and_move_to_disk(self, event: Event) -> None:
        state, op = self.state, event.command["op"]
        if op == "retire":
            effects.apply(state, event)
            self.on_disk.add(RETIRED, RETIRED.rows(state))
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
                    self.on_disk.add(FRAGMENTS, map(_fragment_row, checkpoint.fragments.values()))
                    self._ended_counts[checkpoint.checkpoint] = self.fragment_counts(checkpoint)
                    checkpoint.fragments = {}
            redo_log = state.redo_log()
            self.on_disk.add(
                REDO_ENTRIES, map(_redo_row, state.redo_entries[: len(state.redo_entries) - len(redo_log)])
            )
            state.redo_entries = redo_log
        elif op == "condemn":
            self._condemn(event)
        else:
            self._deleted(event)

    def _condemn(self, event: Event) -> None:
        """Lends the state the tombstones of those of its keys that were deleted before."""
        live, tombstones = self.state.keys, self.state.tombstones
        unknown = (key for key in event.answer["condemned"] if key not in live and key not in tombstones)
        lent = {earlier.key: earlier for earlier in map(self.on_disk.tombstone, unknown) if earlier}
        tombstones.update(lent)
        effects.apply(self.state, event)
        for key in lent:
            del tombstones[key]

    def _deleted(self, event: Event) -> None:
        state, keys = self.state, event.command["keys"]
        if not all(self.on_disk.tombstone(key) for key in keys if key not in state.tombstones):
            raise misfit(event)
        effects.apply(state, event)
        gone = [state.tombstones.pop(key) for key in keys if key in state.tombstones]
        self.on_disk.add_tombstones(gone, event.position)
        self.on_disk.add(DELETIONS, DELETIONS.rows(state))
        state.deletions.clear()
