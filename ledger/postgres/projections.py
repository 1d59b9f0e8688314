"""A state as rows of the projections, and the statements that turn one set of rows into another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from sqlalchemy import ARRAY, JSON, BigInteger, Boolean, Column, Table

from prefix_ledger.core.state import RunState
from prefix_ledger.postgres import tables
from prefix_ledger.postgres.arrays import array_literal, json_text
from prefix_ledger.postgres.lookups import by_index
from prefix_ledger.postgres.transaction import Statement

Row = tuple[Any, ...]

RUN_COLUMNS = ("launch", "finished", "keep", "store", "head", "open", "last_checkpoint", "newest_weights", "lineage")
run_row = attrgetter(*RUN_COLUMNS)


def _unnest(column: Column[Any]) -> str:
    if isinstance(column.type, ARRAY):
        return f"unnest(%({column.name})s::text[])::bigint[]"
    kind = {BigInteger: "bigint", Boolean: "boolean", JSON: "json"}.get(type(column.type), "text")
    return f"unnest(%({column.name})s::{kind}[])"


def _wanted(columns: Iterable[Column[Any]]) -> str:
    return f"(SELECT {', '.join(f'{_unnest(column)} AS {column.name}' for column in columns)}) AS wanted"


def _parameters(run: int, columns: Iterable[tuple[Column[Any], Sequence[Any]]]) -> dict[str, Any]:
    parameters: dict[str, Any] = {"run": run}
    for column, values in columns:
        if isinstance(column.type, JSON | ARRAY):
            as_text = json_text if isinstance(column.type, JSON) else array_literal
            values = [None if value is None else as_text(value) for value in values]
        parameters[column.name] = array_literal(values)
    return parameters


class Projection:
    """One table. Its rows are tuples without `run`, which begin with the rest of the primary key."""

    def __init__(self, table: Table, contents: Callable[[RunState], Iterable[Any]], *, as_rows: bool = False) -> None:
        self.table = table
        self._columns = list(table.columns)[1:]
        self._identifying = list(table.primary_key)[1:]
        self._contents = contents
        self.names = [column.name for column in self._columns]
        self._row_of: Callable[[Any], Row] = tuple if as_rows else attrgetter(*self.names)
        self.identity = itemgetter(*range(len(self._identifying)))

        key = [column.name for column in self._identifying]
        values = ", ".join(map(_unnest, self._columns))
        self._insert = f"INSERT INTO {table} (run, {', '.join(self.names)}) SELECT %(run)s, {values}"
        # Only the primary key is in the order of its first column, once the others are fixed.
        others = [f"t.{name} = wanted.{name}" for name in key[1:]]
        match = " AND ".join([*others, by_index(f"t.{key[0]}", f"wanted.{key[0]}")])
        # Updating and deleting by ctid leave the planner no join to get wrong.
        self._ctid = f"(SELECT ctid FROM {table} AS t WHERE t.run = %(run)s AND {match})"
        wanted = _wanted(self._identifying)
        self._delete = f"DELETE FROM {table} WHERE ctid = ANY (ARRAY(SELECT {self._ctid} FROM {wanted}))"

    def columns(self, alias: str) -> str:
        return ", ".join(f"{alias}.{name}" for name in self.names)

    def rows(self, state: RunState) -> Iterator[Row]:
        return map(self._row_of, self._contents(state))

    def changes(self, run: int, before: dict[Any, Row], state: RunState) -> Iterator[Statement]:
        """From the rows that were loaded, by identity, to the state's."""
        rows = list(self.rows(state))
        after = dict(zip(map(self.identity, rows), rows, strict=True))
        if after == before:
            return
        if gone := [row for identity, row in before.items() if identity not in after]:
            yield self._delete, _parameters(run, zip(self._identifying, zip(*gone, strict=True), strict=False))
        if changed := [(old, row) for identity, old in before.items() if (row := after.get(identity, old)) != old]:
            yield self._update(run, *zip(*changed, strict=True))
        if added := [row for identity, row in after.items() if identity not in before]:
            yield self._insert, _parameters(run, zip(self._columns, zip(*added, strict=True), strict=True))

    def _update(self, run: int, old: Sequence[Row], new: Sequence[Row]) -> Statement:
        """Only the columns that differ travel."""
        columns = list(zip(self._columns, zip(*old, strict=True), zip(*new, strict=True), strict=True))
        sent = [(column, values) for column, was, values in columns if column.primary_key or values != was]
        changes = ", ".join(f"{column.name} = new.{column.name}" for column, _ in sent if not column.primary_key)
        rows = f"SELECT {self._ctid} AS place, * FROM {_wanted(column for column, _ in sent)} OFFSET 0"
        return f"UPDATE {self.table} AS t SET {changes} FROM ({rows}) AS new WHERE t.ctid = new.place", _parameters(
            run, sent
        )


SHARDS = Projection(tables.shards, lambda state: state.shards.values())
ROLLOUTS = Projection(tables.rollouts, lambda state: state.rollouts.values())
RETIRED = Projection(
    tables.retired, lambda state: ((name, at) for name, times in state.retired.items() for at in times), as_rows=True
)
CLAIMS = Projection(
    tables.claims,
    lambda state: (c for rollout in state.rollouts.values() for c in rollout.calls.values() if c.holder is not None),
)
KEYS = Projection(tables.keys, lambda state: state.keys.values())
TOMBSTONES = Projection(tables.tombstones, lambda state: state.tombstones.values())
CHECKPOINTS = Projection(tables.checkpoints, lambda state: state.checkpoints.values())
FRAGMENTS = Projection(
    tables.fragments,
    lambda state: (f for checkpoint in state.checkpoints.values() for f in checkpoint.fragments.values()),
)
CAPTURES = Projection(tables.captures, lambda state: (c for held in state.captures.values() for c in held.values()))
HOLDS = Projection(tables.holds, lambda state: state.holds.items(), as_rows=True)

PROJECTIONS = (SHARDS, ROLLOUTS, RETIRED, CLAIMS, KEYS, TOMBSTONES, CHECKPOINTS, FRAGMENTS, CAPTURES, HOLDS)
