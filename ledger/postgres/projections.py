"""A state as rows of the projections, and the statements that turn one set of rows into another."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import attrgetter, eq, itemgetter
from typing import Any

from sqlalchemy import ARRAY, JSON, BigInteger, Boolean, LargeBinary, Table

from prefix_ledger.core.key_sets import to_bytes
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres import tables
from prefix_ledger.postgres.arrays import array_literal, json_text, placed, unnested
from prefix_ledger.postgres.lookups import by_index
from prefix_ledger.postgres.write.inserts import insert
from prefix_ledger.postgres.write.messages import Statement

Row = tuple[Any, ...]

RUN_COLUMNS = (
    "launch",
    "finished",
    "keep",
    "store",
    "head",
    "open",
    "last_checkpoint",
    "newest_weights",
    "lineage",
    "redo_from",
    "forwarded_at",
)
run_row = attrgetter(*RUN_COLUMNS)


_KINDS = {BigInteger: "bigint", Boolean: "boolean", JSON: "json", ARRAY: "bigint[]", LargeBinary: "bytea"}
_AS_TEXT: dict[str, Callable[[Any], str]] = {
    "json": json_text,
    "bigint[]": array_literal,
    "bytea": lambda value: f"\\x{value.hex()}",
}


def _sendable(kind: str, values: Sequence[Any]) -> Sequence[Any]:
    if kind not in _AS_TEXT or values.count(None) == len(values):
        return values
    return [None if value is None else _AS_TEXT[kind](value) for value in values]


class Projection:
    """One table. Its rows are tuples without `run`, which begin with the rest of the primary key."""

    def __init__(self, table: Table, contents: Callable[[RunState], Collection[Any]], *, as_rows: bool = False) -> None:
        self.table = table
        self._contents = contents
        self._table_name = str(table)
        self._kinds = {column.name: _KINDS.get(type(column.type), "text") for column in list(table.columns)[1:]}
        self._key = key = [column.name for column in list(table.primary_key)[1:]]
        self.names = list(self._kinds)
        self._row_of: Callable[[Any], Row] = tuple if as_rows else attrgetter(*self.names)
        self.identity = itemgetter(*range(len(key)))

        # Only the primary key is in the order of its first column, once the others are fixed.
        others = [f"t.{name} = wanted.{name}" for name in key[1:]]
        match = " AND ".join([*others, by_index(f"t.{key[0]}", f"wanted.{key[0]}")])
        # Updating and deleting by ctid leave the planner no join to get wrong.
        self._ctid = f"(SELECT ctid FROM {table} AS t WHERE t.run = %(run)s AND {match})"
        self._delete = f"DELETE FROM {table} WHERE ctid = ANY (ARRAY(SELECT {self._ctid} FROM {self._wanted(key)}))"

    def columns(self, alias: str) -> str:
        return ", ".join(f"{alias}.{name}" for name in self.names)

    def rows(self, state: RunState) -> Iterator[Row]:
        return map(self._row_of, self._contents(state))

    def changes(self, run: int, before: dict[Any, Row], state: RunState) -> list[Statement]:
        """From the rows that were loaded, by identity, to the state's."""
        if not (contents := self._contents(state)) and not before:
            return []
        current = map(self._row_of, contents)
        # The usual case: nothing has changed, but for new rows at the end.
        if len(contents) >= len(before) and all(map(eq, before.values(), current)):
            return [self._insert(run, new)] if (new := list(current)) else []
        rows = list(map(self._row_of, contents))
        after = dict(zip(map(self.identity, rows), rows, strict=True))
        statements: list[Statement] = []
        if gone := [row for identity, row in before.items() if identity not in after]:
            statements.append((self._delete, self._arrays(run, zip(self._key, zip(*gone, strict=True), strict=False))))
        if changed := [(old, row) for identity, old in before.items() if (row := after.get(identity, old)) != old]:
            statements.append(self._update(run, *zip(*changed, strict=True)))
        if added := [row for identity, row in after.items() if identity not in before]:
            statements.append(self._insert(run, added))
        return statements

    def _insert(self, run: int, rows: Sequence[Row]) -> Statement:
        columns = zip(self._kinds.items(), zip(*rows, strict=True), strict=True)
        sent = [(name, kind, _sendable(kind, values)) for (name, kind), values in columns]
        return insert(self._table_name, {"run": run}, sent)

    def _update(self, run: int, old: Sequence[Row], new: Sequence[Row]) -> Statement:
        """Only the columns that differ travel."""
        columns = zip(self.names, zip(*old, strict=True), zip(*new, strict=True), strict=True)
        sent = {name: values for name, was, values in columns if name in self._key or values != was}
        changed = (name for name in sent if name not in self._key)
        changes = ", ".join(f"{name} = {placed(f'new.{name}', self._kinds[name])}" for name in changed)
        rows = f"SELECT {self._ctid} AS place, * FROM {self._wanted(sent)} OFFSET 0"
        query = f"UPDATE {self._table_name} AS t SET {changes} FROM ({rows}) AS new WHERE t.ctid = new.place"
        return query, self._arrays(run, sent.items())

    def _wanted(self, names: Iterable[str]) -> str:
        return f"(SELECT {', '.join(f'{unnested(name, self._kinds[name])} AS {name}' for name in names)}) AS wanted"

    def _arrays(self, run: int, columns: Iterable[tuple[str, Sequence[Any]]]) -> dict[str, Any]:
        return {"run": run, **{name: array_literal(_sendable(self._kinds[name], values)) for name, values in columns}}


SHARDS = Projection(tables.shards, lambda state: state.shards.values())
ROLLOUTS = Projection(tables.rollouts, lambda state: state.rollouts.values())
RETIRED = Projection(
    tables.retired, lambda state: [(name, at) for name, times in state.retired.items() for at in times], as_rows=True
)
REDO_ENTRIES = Projection(tables.redo_entries, lambda state: state.redo_entries)
CLAIMS = Projection(
    tables.claims,
    lambda state: [c for rollout in state.rollouts.values() for c in rollout.calls.values() if c.holder is not None],
)
KEYS = Projection(tables.keys, lambda state: state.keys.values())
TOMBSTONES = Projection(tables.tombstones, lambda state: state.tombstones.values())
UNDELETED = Projection(
    tables.undeleted, lambda state: [(stem, to_bytes(bitmap)) for stem, bitmap in state.undeleted.items()], as_rows=True
)
DELETIONS = Projection(
    tables.deletions,
    lambda state: [(stem, at, to_bytes(bits)) for at, keys in state.deletions.items() for stem, bits in keys.items()],
    as_rows=True,
)
CHECKPOINTS = Projection(tables.checkpoints, lambda state: state.checkpoints.values())
FRAGMENTS = Projection(
    tables.fragments,
    lambda state: [f for checkpoint in state.checkpoints.values() for f in checkpoint.fragments.values()],
)
CAPTURES = Projection(tables.captures, lambda state: [c for held in state.captures.values() for c in held.values()])
HOLDS = Projection(tables.holds, lambda state: state.holds.items(), as_rows=True)

PROJECTIONS = (
    SHARDS,
    ROLLOUTS,
    RETIRED,
    REDO_ENTRIES,
    CLAIMS,
    KEYS,
    TOMBSTONES,
    UNDELETED,
    DELETIONS,
    CHECKPOINTS,
    FRAGMENTS,
    CAPTURES,
    HOLDS,
)
