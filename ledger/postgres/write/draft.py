"""Deciding before locking. This is the usual way in which a run changes.

A draft reads with no lock, and notes a checksum of each row. Its commands are decided on those rows. One message then
has the server take the lock, repeat the reads, write if they give the same rows, and commit. So the outcome is the one
that deciding under the lock would have had, and no rule has to say which commands conflict with which.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache

from psycopg.rows import TupleRow

from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.load.statements import OF_NAMED_ROLLOUTS
from prefix_ledger.postgres.write.messages import Messenger, Sql, Statement
from prefix_ledger.postgres.write.run_row import RunRow
from prefix_ledger.postgres.write.transaction import BEGIN, COMMIT, Change

FIRST_POSITION = 2**61  # a draft's events count from here, and the server's `placed` gives their real positions

_ALWAYS, _AFTER_ANY_EVENT, _AFTER_A_RELATED_EVENT = range(3)  # when a read is repeated: the levels of `append_draft`
_ONE_MOMENT = b"SET LOCAL TRANSACTION ISOLATION LEVEL REPEATABLE READ"
_APPEND = b"SELECT * FROM ledger_state.append_draft(%d, %d, %d, %d, %d, %b, '{%b}', %b, %b, %b)"
_NOW = Sql(b"SELECT extract(epoch FROM clock_timestamp())")  # a number, since the display settings end at COMMIT


class Outdated(Exception):
    """Something that the draft read has changed. Nothing was written."""


@lru_cache(maxsize=128)
def _with_checksums(query: str) -> str:
    # OFFSET 0 keeps the planner from working each column out twice.
    rows = f"(SELECT * FROM ({query}) AS query OFFSET 0) AS found"
    return f"SELECT found.*, hashtextextended(found::text, 0) AS checksum FROM {rows}"


class Draft(Change):
    """Its first read also fills in `run`. No read sees the draft's own writes."""

    def __init__(self, messenger: Messenger, run: RunRow, patience: float) -> None:
        super().__init__(messenger, run.name, patience)
        self._run, run.position = run, FIRST_POSITION
        self._reads: list[tuple[int, Sql, str]] = []  # each with its level and its rows' checksums
        self._is_open = False

    def run(self, statements: Sequence[Statement]) -> list[list[TupleRow]]:
        levels = [_AFTER_A_RELATED_EVENT if query in OF_NAMED_ROLLOUTS else _AFTER_ANY_EVENT for query, _ in statements]
        reads = [self._checked(statement) for statement in statements]
        return [self._note(*each) for each in zip(levels, reads, self._read(reads), strict=True)]

    def search(self, statement: Statement) -> list[TupleRow]:
        return self._read([self.messenger.render(statement)])[0]

    def expect_no_rows(self, statement: Statement) -> None:
        self._note(_ALWAYS, self._checked(statement), [])

    def _checked(self, statement: Statement) -> Sql:
        return self.messenger.render((_with_checksums(statement[0]), statement[1]))

    def _note(self, level: int, read: Sql, rows: list[TupleRow]) -> list[TupleRow]:
        self._reads.append((level, read, array_literal([row[-1] for row in rows])))
        return [row[:-1] for row in rows]

    def _read(self, reads: list[Sql]) -> list[list[TupleRow]]:
        if self._is_open:
            return self.messenger.exchange(reads, _ONE_MOMENT)
        run, self._is_open = self._run, True
        own = self._checked(run.query(run.name, run.last.position))
        opening = [own, self.messenger.render(run.last_event_query())]
        own_rows, last_event, *rows = self.messenger.exchange([*opening, *reads], _ONE_MOMENT)
        found = RunRow.from_rows(run.name, self._note(_ALWAYS, own, own_rows))
        if found is None or (found.uid, found.id, found.mode) != (run.uid, run.id, "live") or found.has_lost(run.last):
            raise Outdated
        run.row = found.row
        run.note_last_event(last_event)
        return rows

    def commit(self, writers: range, rollouts: Collection[str] | None) -> None:
        """Gives `run` its real position, or raises `Outdated`.

        `writers` are the ids of this try and of any later one. `rollouts` are those that the commands name, or None if
        one of them is on the run as a whole.
        """
        messenger, run = self.messenger, self._run
        levels, reads, checksums = zip(*self._reads, strict=True)
        names = messenger.literal(None if rollouts is None else array_literal(rollouts))
        checks = b",".join(b"%d" % level for level in levels), messenger.texts(read.text for read in reads)
        writes = messenger.texts(write.text for write in self._unsent)
        place = self._lock, run.id, run.last.position, writers[0], writers[-1]
        needs = {name: text for each in (*reads, *self._unsent) for name, text in each.needs.items()}
        append = Sql(_APPEND % (*place, names, *checks, messenger.texts(checksums), writes), needs)

        def try_to_append() -> bool:
            [(outcome, before, locked_at)], _, [(now,)] = messenger.exchange([append, COMMIT, _NOW], BEGIN)
            if outcome == "outdated":
                raise Outdated
            if outcome == "appended":
                run.position, self.lock_seconds = run.position - FIRST_POSITION + before, float(now - locked_at)
            return bool(outcome == "appended")

        self._until_locked(try_to_append)
