"""A run's own row, and where its log ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefix_ledger.core.state import RunState
from prefix_ledger.postgres.load.batch_state import Hints
from prefix_ledger.postgres.projections import RUN_COLUMNS, Row, run_row
from prefix_ledger.postgres.write.messages import Statement
from prefix_ledger.postgres.write.transaction import Change, Transaction

# `xmin` changes whenever the row is written. That is how `rebuild`, which appends no event, outdates every draft.
_SELECT = f"""
SELECT id, uid::text, mode, (SELECT writer FROM ledger_state.events WHERE run = runs.id AND position = %(earlier)s),
    xmin, {", ".join(RUN_COLUMNS)}
FROM ledger_state.runs WHERE name = %(name)s
"""
_LAST_EVENT = "SELECT position, writer FROM ledger_state.events WHERE run = %(run)s ORDER BY position DESC LIMIT 1"
_VALUES = {column: f"%({column})s" for column in RUN_COLUMNS} | {"redo_from": "ledger_state.placed(%(redo_from)s)"}
_UPDATE = f"UPDATE ledger_state.runs SET {', '.join(map(' = '.join, _VALUES.items()))} WHERE id = %(id)s"


class Mark(NamedTuple):
    """An event that a writer has seen. If the database is restored from a backup, another may take its position."""

    position: int = 0
    writer: int | None = None


@dataclass
class RunRow:
    name: str
    id: int
    uid: str
    mode: str
    row: Row  # this and `position` follow the commands as they are decided
    position: int = 0
    last: Mark = Mark()  # noqa: RUF009 - it is immutable
    earlier_writer: int | None = None  # at the position that `query` was asked about
    hints: Hints = Hints()  # noqa: RUF009 - it is immutable

    @staticmethod
    def query(name: str, earlier: int = 0) -> Statement:
        return _SELECT, {"name": name, "earlier": earlier}

    @classmethod
    def from_rows(cls, name: str, rows: Sequence[Row]) -> RunRow | None:
        if not rows:
            return None
        run_id, uid, mode, earlier_writer, _, *row = rows[0]
        return cls(name, run_id, uid, mode, tuple(row), earlier_writer=earlier_writer)

    @classmethod
    def find(cls, transaction: Transaction, name: str, earlier: int = 0) -> RunRow | None:
        if run := cls.from_rows(name, transaction.search(cls.query(name, earlier))):
            run.note_last_event(transaction.search(run.last_event_query()))
            run.position = run.last.position
        return run

    @classmethod
    def create(cls, transaction: Transaction, name: str) -> RunRow:
        insert = "INSERT INTO ledger_state.runs (name) VALUES (%(name)s) RETURNING id, uid::text"
        [[(run_id, uid)]] = transaction.run([(insert, {"name": name})])
        return cls(name, run_id, uid, "live", run_row(RunState()))

    def last_event_query(self) -> Statement:
        return _LAST_EVENT, {"run": self.id}

    def note_last_event(self, rows: Sequence[Row]) -> None:
        self.last = Mark(*rows[0]) if rows else Mark()

    def has_lost(self, seen: Mark) -> bool:
        """For the event that `query` was asked about."""
        return self.earlier_writer != seen.writer

    def update(self, change: Change, state: RunState) -> None:
        if (row := run_row(state)) != self.row:
            change.send((_UPDATE, {"id": self.id, **dict(zip(RUN_COLUMNS, row, strict=True))}))
        self.position, self.row = state.position, row
