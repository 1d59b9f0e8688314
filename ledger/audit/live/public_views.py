"""Reading the schema `ledger`, which is all that an auditor may do."""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

import sqlalchemy

from prefix_ledger.core.errors import UsageError
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import unknown_run_among

T = TypeVar("T")
Row = dict[str, Any]


def plain(value: Any) -> Any:
    """A value for JSON. SQL's sums are `numeric`, and should show as numbers; NaN and bytes can only be text."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(Decimal(value))
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if isinstance(value, Decimal) and value.is_finite():
        return int(value) if value == value.to_integral_value() else float(value)
    return [plain(item) for item in value] if isinstance(value, list) else value


def require_storable(what: str, text: str) -> None:
    """A command line can hold bytes that are not text, and the driver would raise on them."""
    if any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise UsageError(f"{what} must be UTF-8 text without NUL")


def all_runs(database: Database) -> list[Row]:
    return [row._asdict() for row in database.rows("SELECT * FROM ledger.runs ORDER BY run")]


class RunViews:
    """One run, as of one moment. Every query can use `:run`."""

    def __init__(self, connection: sqlalchemy.Connection, run: str) -> None:
        self._connection = connection
        self.run = run
        # Statistics from a quiet moment would otherwise turn a look-up for each key into a scan for each key.
        connection.exec_driver_sql("SET LOCAL enable_seqscan = off")

    def rows(self, query: str, **parameters: Any) -> list[Row]:
        for name, value in (parameters := {"run": self.run, **parameters}).items():
            for text in value if isinstance(value, list) else [value]:
                require_storable(name, str(text))
        result = self._connection.execute(sqlalchemy.text(query), parameters)
        return [{name: plain(value) for name, value in row.items()} for row in result.mappings()]

    def first(self, query: str, **parameters: Any) -> Row | None:
        return next(iter(self.rows(query, **parameters)), None)

    def about(self, columns: str = "*") -> Row:
        """The run's row of `ledger.runs`."""
        row = self.first(f"SELECT {columns} FROM ledger.runs WHERE run = :run")
        if row is None:
            raise unknown_run_among(self.run, [each["run"] for each in self.rows("SELECT run FROM ledger.runs")])
        return row

    def holds(self) -> list[Row]:
        return self.rows("SELECT name, reason, at, role, host FROM ledger.holds WHERE run = :run ORDER BY name")

    def checkpoints(self, *, retained_only: bool) -> list[Row]:
        condition = "AND retained" if retained_only else ""
        return self.rows(f"SELECT * FROM ledger.checkpoints WHERE run = :run {condition} ORDER BY checkpoint")


def read_run(database: Database, run: str, reader: Callable[[RunViews], T]) -> T:
    """Raises UnknownRun, with the near names, unless the run exists."""

    def read(connection: sqlalchemy.Connection) -> T:
        views = RunViews(connection, run)
        views.about("run")
        return reader(views)

    return database.read(read)
