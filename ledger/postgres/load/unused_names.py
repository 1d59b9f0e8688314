"""Showing that a batch's ids and keys are all new, with one look-up for each range of them and not for each one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.write.transaction import Statement

_FEW = 16


def _in_one_range(table: str, column: str) -> str:
    return f"(SELECT true {_first_between(table, column, f'%(least_{column})s', f'%(most_{column})s')}) IS TRUE"


def _in_any_range(table: str, column: str) -> str:
    ranges = f"SELECT unnest(%(least_{column})s::text[]) AS least, unnest(%(most_{column})s::text[]) AS most"
    first = _first_between(table, column, "w.least", "w.most")
    return f"EXISTS (SELECT FROM ({ranges}) AS w, LATERAL (SELECT {first}) AS t)"


def _first_between(table: str, column: str, least: str, most: str) -> str:
    within = f"{column} BETWEEN {least} AND {most} ORDER BY {column} LIMIT 1"
    return f"FROM ledger_state.{table} WHERE run = %(run)s AND {within}"


_ONE_RANGE_EACH, _ANY_RANGES = (
    f"SELECT {used('events', 'id')}, {used('keys', 'key')} OR {used('tombstones', 'key')}"
    for used in (_in_one_range, _in_any_range)
)


def screen(run: int, ids: Collection[str], keys: Collection[str]) -> Statement:
    """Gives whether some id, and whether some key, may have been used before. False is certain."""
    (least_id, most_id), (least_key, most_key) = _ranges(ids, "."), _ranges(keys, "#")
    bounds = {"least_id": least_id, "most_id": most_id, "least_key": least_key, "most_key": most_key}
    if len(least_id) <= 1 and len(least_key) <= 1:
        return _ONE_RANGE_EACH, {"run": run, **{name: each[0] if each else None for name, each in bounds.items()}}
    return _ANY_RANGES, {"run": run, **{name: array_literal(each) for name, each in bounds.items()}}


def _ranges(names: Collection[str], separator: str) -> tuple[list[str], list[str]]:
    """A client's ids count up after a dot, and a pack's keys after a `#`. Any other name is a range of its own."""
    if len(names) <= _FEW:
        return list(names), list(names)
    groups = grouped(names, separator)
    return list(map(min, groups)), list(map(max, groups))


def grouped(names: Collection[str], separator: str) -> Collection[Collection[str]]:
    """By what comes before the last separator. If the least and the greatest share that, all go together."""
    if (stem := min(names, default="").rpartition(separator)[0]) and max(names).startswith(stem + separator):
        return [names]
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        groups[name.rpartition(separator)[0] or name].append(name)
    return groups.values()
