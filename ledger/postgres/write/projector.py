"""Keeping a run's projections in step with its events, inside a transaction that holds its lock."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import TypeVar

from prefix_ledger.core.commands import Command
from prefix_ledger.core.events import Event
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.load.batch_state import Hints, Loader
from prefix_ledger.postgres.load.scope import Scope
from prefix_ledger.postgres.projections import (
    CAPTURES,
    CHECKPOINTS,
    KEYS,
    PROJECTIONS,
    RUN_COLUMNS,
    TOMBSTONES,
    Row,
    run_row,
)
from prefix_ledger.postgres.write import bulk_condemn, bulk_fragment
from prefix_ledger.postgres.write.transaction import Statement, Transaction

T = TypeVar("T")

_REPLACE_ROLLOUTS, _GO_FORWARD = (
    files(__package__).joinpath(name).read_text("utf-8").split("\n\n")
    for name in ("replace_rollouts.sql", "go_forward.sql")
)
# The server writes these while Python looks through the others, which mostly have not changed.
_DEAREST_FIRST = sorted(PROJECTIONS, key=lambda projection: projection not in (KEYS, TOMBSTONES, CAPTURES))
_MOST_HINTED_SHARDS = 64
_GROUND_OF_BULK_OP = {"restore": "abandoned", "finish": "finished"}
_SELECT_RUN = f"""
SELECT id, uid::text, mode, coalesce(last.position, 0), last.writer,
    (SELECT writer FROM ledger_state.events WHERE run = runs.id AND position = %(earlier)s), {", ".join(RUN_COLUMNS)}
FROM ledger_state.runs LEFT JOIN LATERAL (
    SELECT position, writer FROM ledger_state.events WHERE run = runs.id ORDER BY position DESC LIMIT 1) AS last ON true
WHERE name = %(name)s
"""
_UPDATE_RUN = f"""
UPDATE ledger_state.runs SET {", ".join(f"{column} = %({column})s" for column in RUN_COLUMNS)} WHERE id = %(id)s
"""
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


@dataclass
class LockedRun:
    """A run's own row, as of the last segment written."""

    name: str
    id: int
    uid: str
    mode: str
    position: int
    row: Row
    last_writer: int | None = None
    earlier_writer: int | None = None  # at the position that `query` was asked about
    hints: Hints = Hints()  # noqa: RUF009 - it is immutable

    @staticmethod
    def query(name: str, earlier: int = 0) -> Statement:
        return _SELECT_RUN, {"name": name, "earlier": earlier}

    @classmethod
    def find(cls, transaction: Transaction, name: str) -> LockedRun | None:
        return cls.from_rows(name, transaction.run([cls.query(name)])[0])

    @classmethod
    def from_rows(cls, name: str, rows: Sequence[Row]) -> LockedRun | None:
        if not rows:
            return None
        run_id, uid, mode, position, writer, earlier_writer, *row = rows[0]
        return cls(name, run_id, uid, mode, position, tuple(row), writer, earlier_writer)

    @classmethod
    def create(cls, transaction: Transaction, name: str) -> LockedRun:
        insert = "INSERT INTO ledger_state.runs (name) VALUES (%(name)s) RETURNING id, uid::text"
        [[(run_id, uid)]] = transaction.run([(insert, {"name": name})])
        return cls(name, run_id, uid, "live", 0, run_row(RunState()))


class Segment:
    """Loads what some commands need into `state`. Once their events are applied to it, `writes` stores the change."""

    def __init__(self, run: int, name: str, needs: Scope, hints: Hints) -> None:
        self.run, self.needs = run, needs
        self._loader = loader = Loader(run, name, needs, hints)
        self.state, self.by_id, self.first_reads = loader.state, loader.by_id, loader.first_reads
        self._collectable: dict[str, str] = {}

    @classmethod
    def of(cls, transaction: Transaction, run: LockedRun, commands: Sequence[Command]) -> Segment:
        if _is_large_fragment(commands[0]):
            listed_alike, needs = bulk_fragment.screen(transaction, run.id, commands[0])
            segment = cls(run.id, run.name, needs, run.hints)
            segment.state.running_unloaded = listed_alike
            return segment
        needs, collectable = Scope.of(commands), {}
        if _is_large_condemn(commands[0]):
            collectable = bulk_condemn.find_collectable(transaction, run.id, commands[0]["keys"])
            needs.judged_keys.difference_update(collectable)
        segment = cls(run.id, run.name, needs, run.hints)
        segment._collectable = segment.state.collectable_unloaded = collectable
        return segment

    def load(self, transaction: Transaction, run: LockedRun, first_rows: Iterable[list[Row]]) -> None:
        """Takes the rows of `first_reads`."""
        self.state.position = run.position
        for column, value in zip(RUN_COLUMNS, run.row, strict=True):
            setattr(self.state, column, value)
        self._loader.load(transaction, first_rows)

    def writes(self, run: LockedRun, events: Sequence[Event]) -> Iterator[Statement]:
        state, loaded = self.state, self._loader.loaded
        if self._collectable:
            yield from bulk_condemn.move_condemned(run.id, events[0], self._collectable)
        if self.needs.screened_shards and events[0].type == "fragment":
            prepared = state.checkpoints[events[0].command["checkpoint"]].prepared
            yield bulk_fragment.capture_the_rest(run.id, events[0].command, state.position, prepared, state.rollouts)
        for projection in _DEAREST_FIRST:
            yield from projection.changes(run.id, loaded[projection], state)
        ended = [
            number
            for number, checkpoint in state.checkpoints.items()
            if number in loaded[CHECKPOINTS] and (checkpoint.ended or 0) > run.position
        ]
        if ended:
            yield _DROP_CAPTURES, {"run": run.id, "numbers": ended}
        if events and events[0].type in _GROUND_OF_BULK_OP:
            yield from _bulk_writes(run.id, events[0])
        if (row := run_row(state)) != run.row:
            yield _UPDATE_RUN, {"id": run.id, **dict(zip(RUN_COLUMNS, row, strict=True))}
        run.position, run.row = state.position, row
        shards = frozenset(state.homes) if len(state.homes) <= _MOST_HINTED_SHARDS else frozenset()
        run.hints = Hints(shards or run.hints.shards, state.open)
