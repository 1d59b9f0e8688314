"""A run summed up for drawing, in a size that depends on neither its events nor its rollouts."""

from __future__ import annotations

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from prefix_ledger.audit.history.fold import Fold
from prefix_ledger.audit.history.recoveries import LATEST, Recoveries
from prefix_ledger.audit.history.source import Event
from prefix_ledger.audit.verify.custody import Custody
from prefix_ledger.core.commands import STAND_IN
from prefix_ledger.core.state import RunState
from prefix_ledger.runtime.groups import in_groups

SLICES = 400  # by position, and as many again by time
LANES = 24
_TURNING_POINTS = frozenset({"restore", "finish", "commit", "release", "abort", "condemn", "deleted"})
_SHARDS_NAMED = 5
_NO_SIGN_OF_LIFE = frozenset({"condemn", "deleted", "hold", "pin", "release", "refused"})  # others send these too


@dataclass(slots=True)
class Slice:
    """The events after the previous slice, up to `position`, and the run as it stood there."""

    position: int = 0
    time: float = 0.0
    protected_bytes: int = 0
    collectable_bytes: int = 0
    condemned_bytes: int = 0
    protected_keys: int = 0
    collectable_keys: int = 0
    condemned_keys: int = 0
    refusals: int = 0
    deleted: int = 0
    tokens: Counter[str] = field(default_factory=Counter)  # by shard, until `lanes` takes them


@dataclass
class Refusals:
    code: str
    first: int
    example: str
    last: int = 0
    count: int = 0
    ops: Counter[str] = field(default_factory=Counter)


class Timeline:
    """Applies each event to its fold, and notes what the page draws. Times are seconds since the first event."""

    def __init__(self, events: int, start: datetime, seconds: float) -> None:
        self.fold, self.custody, self.recoveries = Fold(), Custody(), Recoveries()
        self.start, self.time = start, 0.0
        self._slice_events, self._slice_seconds = events / SLICES, seconds / SLICES
        self._spare_slices = SLICES
        self.slices = [Slice()]
        self._slice = Slice()
        self._rejoined: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.launches: deque[dict[str, Any]] = deque(maxlen=LATEST)
        self.holds: deque[dict[str, Any]] = deque(maxlen=LATEST)
        self.times: dict[int, float] = {}  # of the events that opened, committed or ended a checkpoint
        self.refusals: dict[str, Refusals] = {}
        self.last_delete: dict[str, Any] | None = None
        self.last_of_the_job = {"time": 0.0}
        self._last_fragments: dict[int, dict[str, Any]] = {}  # by checkpoint
        self._missing: dict[int, list[str]] = {}  # some of the shards that each aborted checkpoint still waited for

    def apply(self, event: Event) -> None:
        state, kind = self.fold.state, event.type
        time = max(self.time, (event.at - self.start).total_seconds())
        # A step gets a slice of its own, so that it is drawn where it happened. So does the event after a silence.
        step = kind in _TURNING_POINTS and self._spare_slices > 0
        self._spare_slices -= step
        if step or time - self.time > self._slice_seconds:
            self.close_slice()
        self.time = time
        self.counts[kind] += 1
        if kind not in _NO_SIGN_OF_LIFE:
            self.last_of_the_job["time"] = time
        if kind in ("abort", "restore", "finish") and state.open is not None:
            self._missing[state.open] = state.checkpoints[state.open].missing_shards()[:_SHARDS_NAMED]
        self.custody.see(event, state)
        self.recoveries.before(event, state, time)
        self.fold.apply(event)
        self.recoveries.after(event, state, time)
        self._note(event, kind, state)
        last = self.slices[-1]
        if step or event.position - last.position >= self._slice_events or time - last.time > self._slice_seconds:
            self.close_slice()

    def close_slice(self) -> None:
        closing, custody = self._slice, self.custody
        if self.fold.state.position > self.slices[-1].position:
            closing.position, closing.time = self.fold.state.position, round(self.time, 4)
            closing.protected_bytes, closing.protected_keys = custody.protected.bytes, custody.protected.keys
            closing.collectable_bytes, closing.collectable_keys = custody.collectable.bytes, custody.collectable.keys
            closing.condemned_bytes, closing.condemned_keys = custody.condemned.bytes, custody.condemned.keys
            self.slices.append(closing)
            self._slice = Slice()

    def _note(self, event: Event, kind: str, state: RunState) -> None:
        command = event.command
        if kind in ("cut", "seal"):
            shard = state.rollouts[command["rollout"]].shard
            self._slice.tokens[shard] += command["tokens"] - command.get("prefix_tokens", 0)
        elif kind == "refused":
            code = event.answer["code"]
            group = self.refusals.setdefault(code, Refusals(code, event.position, event.answer["message"]))
            group.last, group.count = event.position, group.count + 1
            group.ops[command["op"]] += 1
            self._slice.refusals += 1
        elif "rollout" not in command:
            self._note_on_run(event, kind, state)

    def _note_on_run(self, event: Event, kind: str, state: RunState) -> None:
        place = {"position": event.position, "time": self.time}
        if kind == "join" and event.answer["incarnation"] > 1:
            self._rejoined.add(event.command["shard"])
        if kind in ("start", "restore"):
            self.launches.append({**place, "launch": state.launch})
        elif kind == "deleted":
            self._slice.deleted += len(event.command["keys"])
            self.last_delete = place
        elif kind == "fragment":
            self._last_fragments[event.command["checkpoint"]] = {**place, "shard": event.command["shard"]}
        elif kind == "hold":
            self.holds.append({**place, **{name: event.command.get(name) for name in ("name", "held", "reason")}})
        if kind in ("prepare", "commit", "abort", "release", "restore", "finish"):
            self.times[event.position] = self.time

    def lanes(self) -> list[dict[str, Any]]:
        """One for each shard, or for each group of neighbours where there are too many.

        A shard that has left without recording anything has nothing to draw.
        """
        active = set(self.fold.state.active_shards()) - {STAND_IN}
        shards = self._rejoined.union(active, *(part.tokens for part in self.slices))
        names = sorted(shards, key=lambda name: (len(name), name))
        return [
            {"shards": group, "tokens": [sum(part.tokens[shard] for shard in group) for part in self.slices]}
            for group in in_groups(names, math.ceil(len(names) / LANES))
        ]

    def checkpoints(self) -> list[dict[str, Any]]:
        state = self.fold.state

        def place(position: int | None) -> dict[str, Any] | None:
            return None if position is None else {"position": position, "time": self.times[position]}

        def is_first(number: int) -> bool:
            last = self._last_fragments.get(number, {}).get("shard")
            return STAND_IN in (last, *self._missing.get(number, ()), *state.checkpoints[number].fragments)

        return [
            {
                "first": is_first(each.checkpoint),
                **{
                    name: getattr(each, name) for name in ("checkpoint", "label", "parent", "state", "pinned", "launch")
                },
                "weights": each.weight_version,
                "abandoned": not state.in_lineage(each.prepared),
                "prepared": place(each.prepared),
                "committed": place(each.committed),
                "ended": place(each.ended),
                "last_fragment": self._last_fragments.get(each.checkpoint),
                "missing": self._missing.get(each.checkpoint) or each.missing_shards()[:_SHARDS_NAMED],
                "missing_count": self.fold.fragment_counts(each)[1],
            }
            for each in list(state.checkpoints.values())[-LATEST:]
        ]
