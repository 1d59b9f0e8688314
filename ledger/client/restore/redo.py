"""The batches that came back from the redo log: their order, and what was recorded of each."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from prefix_ledger.client.link import RunLink
from prefix_ledger.core.commands import Outcome
from prefix_ledger.core.digests import canonical_json

# In a result's name, this marks a note of which function gave a reward. No weights learn from that.
NOTE = "#given-by-"


class Batch(NamedTuple):
    """The rollouts of one `retire`."""

    outcome: Outcome
    names: list[str]


class StoredBatch(NamedTuple):
    outcome: Outcome
    names: list[str]
    position: int  # of its first `retire`
    number: int | None
    evidence: Mapping[str, Any]  # empty in a run of format 2

    def is_whole(self, contents: Iterable[Any]) -> bool:
        """Whether these, its rollouts as they are now, are all that was learned from, and no more."""
        if "digest" in self.evidence:
            return bool(self.evidence["digest"] == batch_digest(contents))
        return self.number in (None, batch_number(self.names))


def batch_number(names: Iterable[str]) -> int:
    """A name is retired once, so no two batches share a number, whichever processes retire them."""
    return int.from_bytes(hashlib.sha256(canonical_json(sorted(names))).digest()[:6])


def batch_digest(contents: Iterable[Any]) -> str:
    """Covers each call's prompt and tokens, each result, and what `complete` was given, which may be a reward."""

    def learned(calls: Mapping[str, str] | None) -> Mapping[str, str] | None:
        return calls and {call: digest for call, digest in calls.items() if NOTE not in call}

    rows = {row.rollout: [learned(row.calls), row.complete, row.meta] for row in contents}
    return hashlib.sha256(canonical_json(rows)).hexdigest()


def stored_batches(run: RunLink) -> list[StoredBatch]:
    """Those that came back and still wait, in the order of `ledger.redo`.

    Format 2 had no `end_redo`, so there a launch could depart from the order and leave the view as it was. What that
    launch retired replaces the rest of the order, since any tokens that came after were made by its weights.
    """
    trained: list[StoredBatch] = []
    dropped: list[StoredBatch] = []
    for _, rows in groupby(run.redo_queries.undone_retirements(), attrgetter("launch")):
        retired = by_batch(rows)
        dropped += (each for each in retired if each.outcome == "dropped")
        for index, batch in enumerate(each for each in retired if each.outcome == "trained"):
            if index == len(trained) or set(trained[index].names) != set(batch.names):
                trained[index:] = [batch]
    placed, seen = list(trained), {name for batch in trained for name in batch.names}
    for batch in dropped:
        if unseen := [name for name in batch.names if name not in seen]:
            placed.append(batch._replace(names=unseen))
            seen.update(unseen)
    return sorted(placed, key=attrgetter("position"))


def by_batch(retirements: Iterable[Any]) -> list[StoredBatch]:
    found: dict[object, StoredBatch] = {}
    for row in retirements:
        evidence = dict(row.evidence or {})
        position = evidence.pop("position", row.position)  # work that was set aside has been retired anew
        batch = StoredBatch(row.outcome, [], position, row.batch, evidence)
        key = row.outcome, row.rollout if row.batch is None else row.batch
        found.setdefault(key, batch).names.append(row.rollout)
    return list(found.values())


class RedoOrder:
    """What a trainer has yet to learn from again. The ledger is asked again only when a batch does not fit."""

    def __init__(self, run: RunLink) -> None:
        self._run = run
        self._trained: deque[StoredBatch] | None = None
        self._waiting: dict[str, StoredBatch] = {}

    def read(self) -> list[StoredBatch]:
        batches = stored_batches(self._run)
        self._waiting = {name: batch for batch in batches for name in batch.names}
        self._trained = deque(batch for batch in batches if batch.outcome == "trained")
        return batches

    def follow(self) -> None:
        """Passes over the trained batches that another process has retired since `read`."""
        trained = list(self._trained or ())
        waiting = self._run.redo_queries.waiting([batch.names[0] for batch in trained])
        self._trained = deque(batch for batch in trained if batch.names[0] in waiting)

    def first_waiting(self) -> StoredBatch | None:
        """The oldest batch that is yet to be retired again, be it trained or dropped."""
        return next(iter(self._waiting.values()), None)

    def up_to_the_next_step(self) -> list[Batch]:
        """The next batch that was trained on, behind those that were dropped before it. With none, nothing."""
        found: dict[int, Batch] = {}
        for batch in self._waiting.values():
            if batch.position not in found:
                found[batch.position] = Batch(batch.outcome, self.still_waiting(batch))
            if batch.outcome == "trained":
                return list(found.values())
        return []

    def still_waiting(self, batch: StoredBatch) -> list[str]:
        return [name for name in batch.names if name in self._waiting]

    @property
    def is_read(self) -> bool:
        return self._trained is not None

    @property
    def upcoming(self) -> StoredBatch | None:
        """The next batch that was trained on."""
        return next(iter(self._trained or ()), None)

    def batches_of(self, names: Iterable[str]) -> list[StoredBatch]:
        return list(filter(None, map(self._waiting.get, names)))

    def departure(self, outcome: Outcome, names: Collection[str]) -> str | None:
        """Neither the order within a batch nor the moment of a drop says anything about the weights."""
        outcomes, upcoming = {batch.outcome for batch in self.batches_of(names)}, self.upcoming
        if outcome == "dropped":
            return "a rollout that was trained on is now dropped" if "trained" in outcomes else None
        if "dropped" in outcomes:
            return "a rollout that was dropped is now trained on"
        is_another = upcoming and set(upcoming.names) != set(names)
        return "a batch has other rollouts than the recorded one" if is_another else None

    def note_retired(self, names: Collection[str]) -> None:
        for name in names:
            self._waiting.pop(name, None)
        if self._trained and set(self._trained[0].names) == set(names):
            self._trained.popleft()

    def clear(self) -> None:
        self._trained, self._waiting = deque(), {}


class Batches(list[Batch]):
    """A loop over it stops once the redo has ended, since the batches that are left are then no longer there."""

    def __init__(self, batches: Iterable[Batch], ended: list[str]) -> None:
        super().__init__(batches)
        self._ended = ended

    def __iter__(self) -> Iterator[Batch]:
        for batch in super().__iter__():
            if self._ended:
                return
            yield batch

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)
