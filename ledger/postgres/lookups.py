"""Conditions that leave the planner one index to choose, whatever its statistics say."""

from __future__ import annotations


def by_index(column: str, value: str) -> str:
    """`column = value` as the last condition of a query, which only an index in that column's order can serve.

    Where statistics lag behind a table, any index that starts with `run` seems as cheap as the right one, and each
    look-up would read the whole run. A write transaction has sorting switched off, so asking for an order settles it.
    The range is there because the planner drops an order on a column that it knows to be constant.
    """
    return f"{column} BETWEEN {value} AND {value} ORDER BY {column}"
