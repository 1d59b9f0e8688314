"""Any number of rows in one INSERT, with each column in the form that costs the server least."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from prefix_ledger.postgres.arrays import array_literal, placed, unnested
from prefix_ledger.postgres.write.messages import Statement


def insert(table: str, same: Mapping[str, int], columns: Iterable[tuple[str, str, Sequence[Any]]]) -> Statement:
    """`same` is what all rows share. Each column has its name, its SQL type and its values, and no row comes twice."""
    parameters: dict[str, Any] = dict(same)
    shape = []
    for name, kind, values in columns:
        if values.count(None) == len(values):
            continue
        if kind in ("text", "json") and (lines := _as_lines(values)):
            form, parameters[name] = "lines", lines
        else:
            form, parameters[name] = "array", array_literal(values)
        shape.append((name, kind, form))
    return _query(table, tuple(same), tuple(shape)), parameters


def _as_lines(values: Sequence[Any]) -> str | None:
    """Splitting lines is quicker than parsing an array, above all one of JSON with every quote escaped."""
    try:
        lines = "\n".join(values)
    except TypeError:  # a null
        return None
    return lines if lines.count("\n") == len(values) - 1 else None


@lru_cache(maxsize=512)
def _query(table: str, same: tuple[str, ...], shape: tuple[tuple[str, str, str], ...]) -> str:
    names = [*same, *(name for name, _, _ in shape)]
    values = [*(f"%({name})s" for name in same), *(placed(f"sent.{name}", kind) for name, kind, _ in shape)]
    sent = ", ".join(f"{_value(name, kind, form)} AS {name}" for name, kind, form in shape)
    return f"INSERT INTO {table} ({', '.join(names)}) SELECT {', '.join(values)} FROM (SELECT {sent}) AS sent"


def _value(name: str, kind: str, form: str) -> str:
    if form == "lines":
        return f"string_to_table(%({name})s::text COLLATE \"C\", E'\\n')::{kind}"
    return unnested(name, kind)
