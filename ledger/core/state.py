"""A run's state: what its events add up to.

Replay holds all of it. A transaction holds only the part that its batch touches, and the rules cannot tell the
difference. Field names are also the columns of the projections.

Time is the log's position. A call holds a key from `born` to `died`; a checkpoint captures a rollout `at` one position,
and so holds whatever the rollout held then without listing it. The redo log lists no keys either: it holds those that
a `retire` let go after `redo_from`. So a commit trims it by moving that one number, however long it is.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from prefix_ledger.core.commands import Outcome
from prefix_ledger.core.key_sets import KeySet

Kind = Literal["chunk", "terminal", "state", "orphan"]
CheckpointState = Literal["open", "committed", "aborted", "released"]
# Why no call holds a key any more.
Ground = Literal[
    "sealed",
    "restarted",
    "superseded",
    "forgotten",
    "retired",
    "withdrawn",
    "redo_ended",
    "abandoned",
    "finished",
    "checkpoint_gone",
    "orphan",
]


@dataclass(slots=True)
class Key:
    """A recorded key that is not condemned. It repeats its call's terms, so that keys alone can restore the call."""

    key: str
    kind: Kind
    digest: str
    recorded: int
    born: int
    rollout: str | None = None
    call: str | None = None
    attempt: int = 0
    tokens: int = 0  # the call's length where this payload ends
    weight_version: int = 0
    bytes: int | None = None
    admission: str = ""
    prompt_tokens: int = 0
    max_tokens: int = 0
    ending: dict[str, Any] | None = None  # a terminal row's finish_reason, stop_reason, reasoning_tokens and meta
    checkpoint: int | None = None  # the one whose shard state this is
    died: int | None = None
    ground: Ground | None = None
    earlier: list[int] | None = None  # born, died, born, died… of the lives before a restore revived it

    def was_held_at(self, position: int) -> bool:
        if self.born < position:
            return self.died is None or position <= self.died
        return self.earlier is not None and bisect_left(self.earlier, position) % 2 == 1


@dataclass(slots=True)
class Tombstone:
    """A condemned key. It stays for ever, unchanged, so that a slow delete can never hit new data."""

    key: str
    kind: Kind
    ground: Ground | None
    condemned: int
    rollout: str | None = None
    call: str | None = None
    checkpoint: int | None = None
    bytes: int | None = None
    recorded: int | None = None
    died: int | None = None


@dataclass(slots=True)
class Call:
    rollout: str
    call: str
    admission: str
    prompt_tokens: int
    max_tokens: int
    holder: int | None = None  # the last attempt of this launch that began or consumed it
    consumed: int | None = None  # where that attempt consumed it
    unsealed: bool = False  # true from that attempt's claim until a terminal row
    keys: list[Key] = field(default_factory=list)  # its prefix or its terminal row; a transaction may load only the end

    @classmethod
    def left_with(cls, key: Key) -> Call:
        return cls(key.rollout or "", key.call or "", key.admission, key.prompt_tokens, key.max_tokens)

    @property
    def sealed(self) -> bool:
        return bool(self.keys) and self.keys[-1].kind == "terminal"

    @property
    def tokens(self) -> int:
        return self.keys[-1].tokens if self.keys else 0

    @property
    def digest(self) -> str | None:
        return self.keys[-1].digest if self.keys else None


@dataclass(slots=True)
class Rollout:
    rollout: str
    shard: str
    attempt: int
    admitted: int
    completed: int | None = None
    # If it came back from the redo log: the first of its retirements that going forward undid.
    redo_position: int | None = None
    redo_outcome: Outcome | None = None
    redo_batch: int | None = None
    calls: dict[str, Call] = field(default_factory=dict)

    def find_call(self, name: str) -> Call | None:
        """An earlier attempt's call with no payload counts as forgotten, so superseding only has to raise `attempt`."""
        call = self.calls.get(name)
        return call if call is not None and (call.keys or call.holder == self.attempt) else None

    def leave_redo(self) -> None:
        """Its next retirement will count as its first."""
        self.redo_position = self.redo_outcome = self.redo_batch = None

    def has_payload_newer_than(self, version: int) -> bool:
        return any(call.keys and call.keys[-1].weight_version > version for call in self.calls.values())


@dataclass(slots=True)
class Capture:
    rollout: str
    checkpoint: int
    at: int
    shard: str
    attempt: int
    admitted: int
    completed: int | None


@dataclass(slots=True)
class RedoEntry:
    """A rollout as it was retired in a run with a redo log: where that was, and the fields it would come back with."""

    retired: int
    rollout: str
    shard: str
    attempt: int
    admitted: int
    completed: int | None
    redo_position: int
    redo_outcome: Outcome
    redo_batch: int | None


@dataclass(slots=True)
class Shard:
    shard: str
    active: bool = True
    incarnation: int = 0
    joined: int | None = None


@dataclass(slots=True)
class Fragment:
    """A shard's place in a checkpoint, from `prepare` on. `position` is None until the shard has contributed."""

    checkpoint: int
    shard: str
    position: int | None = None
    digest: str | None = None
    state_key: str | None = None
    state_digest: str | None = None


@dataclass(slots=True)
class Checkpoint:
    checkpoint: int
    launch: int
    label: str | None
    weight_version: int
    meta: dict[str, Any] | None
    parent: int | None
    prepared: int
    lineage: list[int]
    state: CheckpointState = "open"
    pinned: bool = False
    committed: int | None = None
    ended: int | None = None
    fragments: dict[str, Fragment] = field(default_factory=dict)

    @property
    def retained(self) -> bool:
        return self.state in ("open", "committed")

    def missing_shards(self) -> list[str]:
        return sorted(shard for shard, fragment in self.fragments.items() if fragment.position is None)


@dataclass(slots=True)
class RunState:
    position: int = 0
    launch: int = 0  # 0 until `start`
    finished: bool = False
    keep: int | None = None
    store: str | None = None
    head: int | None = None
    open: int | None = None
    last_checkpoint: int = 0
    newest_weights: int = 0  # no live payload is newer, which spares most `prepare`s a search
    # From, to, from, to, …, from: the ranges of the log whose retirements and checkpoints this launch descends from.
    lineage: list[int] = field(default_factory=list)
    redo_from: int | None = None  # the redo log has what was retired after this position; None in a run without one
    forwarded_at: int | None = None  # the `restore` that opened this launch, if it went forward

    shards: dict[str, Shard] = field(default_factory=dict)
    rollouts: dict[str, Rollout] = field(default_factory=dict)
    homes: defaultdict[str, dict[str, Rollout]] = field(default_factory=lambda: defaultdict(dict))
    retired: dict[str, list[int]] = field(default_factory=dict)
    redo_entries: list[RedoEntry] = field(default_factory=list)  # in order, with those that have left the redo log
    keys: dict[str, Key] = field(default_factory=dict)
    # Recorded keys that a transaction knows to be collectable and has left out of `keys`. It writes their tombstones.
    collectable_unloaded: Collection[str] = frozenset()
    # Likewise, the running calls that it knows to be just as a fragment lists them. It captures their rollouts.
    running_unloaded: Collection[tuple[str, str]] = frozenset()
    tombstones: dict[str, Tombstone] = field(default_factory=dict)
    undeleted: KeySet = field(default_factory=dict)  # of the condemned keys
    deletions: dict[int, KeySet] = field(default_factory=dict)  # by the position that first recorded them
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    captures: dict[str, dict[int, Capture]] = field(default_factory=dict)  # of retained checkpoints, by rollout
    holds: dict[str, int] = field(default_factory=dict)  # where each was set

    @property
    def redo(self) -> bool:
        return self.redo_from is not None

    def redo_log(self) -> list[RedoEntry]:
        return self.redo_entries[bisect_right(self.redo_entries, self.redo_from or 0, key=attrgetter("retired")) :]

    def active_shards(self) -> list[str]:
        return sorted(name for name, shard in self.shards.items() if shard.active)

    def came_forward(self, key: Key) -> bool:
        """For a key of a live rollout."""
        return self.forwarded_at is not None and key.recorded < self.forwarded_at

    def add_rollout(self, rollout: Rollout) -> None:
        self.rollouts[rollout.rollout] = self.homes[rollout.shard][rollout.rollout] = rollout

    def remove_rollout(self, rollout: Rollout) -> None:
        del self.rollouts[rollout.rollout], self.homes[rollout.shard][rollout.rollout]

    def in_lineage(self, position: int) -> bool:
        return bisect_right(self.lineage, position) % 2 == 1

    def is_retired(self, rollout: str) -> bool:
        return any(map(self.in_lineage, self.retired.get(rollout, ())))

    def awaits_capture(self, rollout: Rollout) -> bool:
        """Whether the open checkpoint includes this live rollout and has yet to capture it."""
        if self.open is None:
            return False
        checkpoint = self.checkpoints[self.open]
        fragment = checkpoint.fragments.get(rollout.shard)
        return rollout.admitted < checkpoint.prepared and fragment is not None and fragment.position is None

    def checkpoints_holding(self, key: Key) -> list[int]:
        if key.checkpoint is not None:
            owner = self.checkpoints.get(key.checkpoint)
            return [key.checkpoint] if owner is not None and owner.retained else []
        captures = self.captures.get(key.rollout or "", {})
        return [number for number, capture in captures.items() if key.was_held_at(capture.at)]

    def in_redo_log(self, key: Key) -> bool:
        return self.redo_from is not None and key.ground == "retired" and (key.died or 0) > self.redo_from

    def is_protected(self, key: Key) -> bool:
        """The rule."""
        return key.died is None or bool(self.checkpoints_holding(key)) or self.in_redo_log(key)
