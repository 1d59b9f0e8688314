"""Keeping a run's projections in step with its events."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from typing import TypeVar

from prefix_ledger.core.commands import Command
from prefix_ledger.core.events import Event
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.load.batch_state import Hints, Loader
from prefix_ledger.postgres.load.scope import Scope
from prefix_ledger.postgres.projections import CHECKPOINTS, PROJECTIONS, RUN_COLUMNS
from prefix_ledger.postgres.write import bulk_condemn, bulk_fragment
from prefix_ledger.postgres.write.messages import Statement
from prefix_ledger.postgres.write.run_row import RunRow
from prefix_ledger.postgres.write.transaction import Change

T = TypeVar("T")

_REPLACE_ROLLOUTS, _GO_FORWARD = (
    files(__package__).joinpath(name).read_text("utf-8").split("\n\n")
    for name in ("replace_rollouts.sql", "go_forward.sql")
)
_MOST_HINTED_SHARDS = 64
_GROUND_OF_BULK_OP = {"restore": "abandoned", "finish": "finished"}
_DROP_CAPTURES = "DELETE FROM ledger_state.captures WHERE run = %(run)s AND checkpoint = ANY (%(numbers)s::bigint[])"


def split_into_segments(items: Sequence[T], command_of: Callable[[T], Command]) -> Iterator[Sequence[T]]:
    """Each can be loaded, decided and written at once. A command whose work SQL does stands alone."""
    start = 0
    for index, command in enumerate(map(command_of, items)):
        if command["op"] in _GROUND_OF_BULK_OP or _is_large_condemn(command) or _is_large_fragment(command):
            if start < index:
                yield items[start:index]
            yield items[index : index + 1]
            start = index + 1
    if start < len(items):
        yield items[start:]


def can_be_drafted(commands: Sequence[Command]) -> bool:
    """Not if a later segment must read what an earlier one wrote, or if a position goes anywhere but in its own column.

    The commands that open or end a launch put theirs into lists, and a repeated id puts one into an answer.
    """
    ids = [command["id"] for command in commands if "id" in command]
    if len(set(ids)) < len(ids) or any(command["op"] in ("start", *_GROUND_OF_BULK_OP) for command in commands):
        return False
    return len(next(split_into_segments(commands, lambda command: command))) == len(commands)


def _is_large_condemn(command: Command) -> bool:
    return bool(command["op"] == "condemn") and len(command["keys"]) >= bulk_condemn.MANY_KEYS


def _is_large_fragment(command: Command) -> bool:
    return bool(command["op"] == "fragment") and len(command["calls"]) >= bulk_fragment.MANY_CALLS


def _bulk_writes(run: int, event: Event) -> list[Statement]:
    """What a `restore` or `finish` does to rollouts and keys. They must come before the run's own row is written."""
    parameters = {
        "run": run,
        "checkpoint": event.answer.get("checkpoint"),
        "position": event.position,
        "ground": _GROUND_OF_BULK_OP[event.type],
        "shards": array_literal(event.answer.get("shards", [])),
    }
    return [
        (statement, parameters) for statement in (_GO_FORWARD if event.answer.get("forward") else _REPLACE_ROLLOUTS)
    ]


class Segment:
    """Loads what some commands need into `state`. Once their events are applied to it, `write` stores the change."""

    def __init__(self, change: Change, run: RunRow, needs: Scope) -> None:
        self._change, self._run, self._needs = change, run, needs
        self.loader = Loader(run.id, run.name, needs, run.hints)
        self.state = self.loader.state
        self._collectable: dict[str, str] = {}

    @classmethod
    def of(cls, change: Change, run: RunRow, commands: Sequence[Command]) -> Segment:
        if _is_large_fragment(commands[0]):
            listed_alike, needs = bulk_fragment.screen(change, run.id, commands[0])
            segment = cls(change, run, needs)
            segment.state.running_unloaded = listed_alike
            return segment
        needs, collectable = Scope.of(commands), {}
        if _is_large_condemn(commands[0]):
            collectable = bulk_condemn.find_collectable(change, run.id, commands[0]["keys"])
            needs.judged_keys.difference_update(collectable)
        segment = cls(change, run, needs)
        segment._collectable = segment.state.collectable_unloaded = collectable
        return segment

    def load(self) -> None:
        self.loader.load_what_is_asked_for(self._change)  # a draft reads the run's own row in this round trip
        self.state.position = self._run.position
        for column, value in zip(RUN_COLUMNS, self._run.row, strict=True):
            setattr(self.state, column, value)
        self.loader.load_the_rest(self._change)

    def write(self, events: Sequence[Event]) -> None:
        state, run = self.state, self._run
        for statement in self._writes(events):
            self._change.send(statement)
        run.update(self._change, state)
        shards = frozenset(state.homes) if len(state.homes) <= _MOST_HINTED_SHARDS else frozenset()
        run.hints = Hints(shards or run.hints.shards, state.open)

    def _writes(self, events: Sequence[Event]) -> Iterator[Statement]:
        state, run, loaded = self.state, self._run, self.loader.loaded
        if self._collectable:
            yield from bulk_condemn.move_condemned(run.id, events[0], self._collectable)
        if self._needs.screened_shards and events[0].type == "fragment":
            prepared = state.checkpoints[events[0].command["checkpoint"]].prepared
            yield bulk_fragment.capture_the_rest(run.id, events[0].command, state.position, prepared, state.rollouts)
        for projection in PROJECTIONS:
            yield from projection.changes(run.id, loaded[projection], state)
        ended = [
            number
            for number, checkpoint in state.checkpoints.items()
            if number in loaded[CHECKPOINTS] and (checkpoint.ended or 0) > run.position
        ]
        if ended:
            yield _DROP_CAPTURES, {"run": run.id, "numbers": array_literal(ended)}
        if events and events[0].type in _GROUND_OF_BULK_OP:
            yield from _bulk_writes(run.id, events[0])
