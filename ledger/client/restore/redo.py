"""Following the redo log after going forward, and ending the redo when the job departs from it.

The same batches in the same order rebuild the same weights. Once the job learns from anything else, the tokens that
came forward from later weights belong to a history that will not happen, and must not pass for fresh ones.
"""

from __future__ import annotations

import hashlib
import logging
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Command, Outcome
from prefix_ledger.core.digests import canonical_json

_log = logging.getLogger("prefix_ledger")


class Batch(NamedTuple):
    """The rollouts of one `retire`."""

    outcome: Outcome
    names: list[str]


def batch_number(names: Iterable[str]) -> int:
    """A name is retired once, so no two batches share a number, whichever processes retire them."""
    return int.from_bytes(hashlib.sha256(canonical_json(sorted(names))).digest()[:6])


def batches(run: RunLink) -> list[Batch]:
    """Those that came back and still wait, in the order that made the newest weights.

    That is the order of their first retirement, unless a launch departed from it. What that launch retired then
    replaces the rest of the order, since any tokens that came after were made by its weights.
    """
    trained: list[tuple[int, list[str]]] = []
    dropped: list[tuple[int, list[str]]] = []
    for _, rows in groupby(run.queries.undone_retirements(), attrgetter("launch")):
        retired = _by_batch(rows)
        dropped += retired["dropped"]
        for index, (position, names) in enumerate(retired["trained"]):
            if index == len(trained) or set(trained[index][1]) != set(names):
                trained[index:] = [(position, names)]
    placed = {position: Batch("trained", names) for position, names in trained}
    seen = {name for _, names in trained for name in names}
    for position, names in dropped:
        if unseen := [name for name in names if name not in seen]:
            placed[position] = Batch("dropped", unseen)
            seen.update(unseen)
    return [placed[position] for position in sorted(placed)]


def _by_batch(rows: Iterable[Any]) -> dict[str, list[tuple[int, list[str]]]]:
    found: dict[str, dict[object, tuple[int, list[str]]]] = {"trained": {}, "dropped": {}}
    for row in rows:
        batch = row.rollout if row.batch is None else row.batch
        found[row.outcome].setdefault(batch, (row.position, []))[1].append(row.rollout)
    return {outcome: list(each.values()) for outcome, each in found.items()}


class RedoOrder:
    """What a trainer has yet to learn from again. The ledger is asked again only when a batch does not fit."""

    def __init__(self, run: RunLink) -> None:
        self._run = run
        self._expected: deque[frozenset[str]] | None = None
        self._waiting: set[str] = set()
        self.over = False

    def _read(self) -> deque[frozenset[str]]:
        self._expected = deque(frozenset(each.names) for each in batches(self._run) if each.outcome == "trained")
        self._waiting = set[str]().union(*self._expected)
        return self._expected

    def _fits(self, outcome: str, names: Collection[str]) -> bool:
        # Neither the order within a batch nor the moment of a drop says anything about the weights.
        if outcome == "dropped":
            return self._waiting.isdisjoint(names)
        return not self._expected or self._expected[0] == set(names)

    def departs(self, outcome: str, names: Collection[str]) -> bool:
        if self.over or not names or (self._expected is not None and self._fits(outcome, names)):
            return False
        self._read()
        return not self._fits(outcome, names)

    def note_retired(self, names: Collection[str]) -> None:
        if self._expected and self._expected[0] == set(names):
            self._waiting -= self._expected.popleft()


def rebuilt_version(run: RunLink) -> int:
    """The newest weights that the job is known to have rebuilt, where the caller does not say.

    Those that made the next batch count: they came from the batches before it, which the job has learned from again.
    """
    upcoming = next((each.names for each in batches(run) if each.outcome == "trained"), [])
    return run.queries.newest_version_used(upcoming)


def end(run: RunLink, weight_version: int, reason: str, spared: Collection[str] = ()) -> Steps[set[str]]:
    """Supersedes, without carry, what came forward with newer tokens, and gives their names."""
    superseded: set[str] = set()
    while True:  # again for any whose attempt a restarted shard has changed meanwhile
        rows = yield from offload(run.queries.newer_calls_that_came_forward, weight_version)
        attempts = {row.rollout: row.attempt for row in rows if row.rollout not in spared}
        if not attempts:
            break
        with suppress(errors.StaleAttempt, errors.RolloutRetired):  # the others stand
            yield from run.link.send(superseding(run, attempts, reason))
        superseded.update(attempts)
    log_end(run, weight_version, reason, len(superseded))
    return superseded


def on_the_record(reason: str) -> str:
    return f"the redo has ended: {reason}"


def superseding(run: RunLink, attempts: Mapping[str, int], reason: str) -> list[Command]:
    return [
        run.command("supersede", rollout=name, attempt=attempt, carry=False, reason=on_the_record(reason))
        for name, attempt in attempts.items()
    ]


def log_end(run: RunLink, weight_version: int, reason: str, rollouts: int) -> None:
    _log.warning(
        "run %s ends its redo at weight version %d, because %s. %d rollouts with newer tokens start again",
        *(run.name, weight_version, reason, rollouts),
    )
