"""Rows that can no longer change, kept on disk so that a replay's memory does not grow with the run's age."""

from __future__ import annotations

import sqlite3
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from prefix_ledger.core.errors import LedgerError
from prefix_ledger.core.state import Tombstone
from prefix_ledger.postgres.projections import DELETIONS, FRAGMENTS, REDO_ENTRIES, RETIRED, TOMBSTONES, Projection, Row

_ROWS_A_WRITE = 256
_tombstone_row = attrgetter(*TOMBSTONES.names)


def _select(projection: Projection) -> str:
    return f"SELECT {', '.join(projection.names)} FROM {projection.table.name}"


def _key_of(projection: Projection) -> str:
    return ", ".join(projection.names[: len(projection.table.primary_key) - 1])


class DiskRows:
    """Deleted keys, retirements, trimmed redo entries and ended checkpoints' fragments, as their projections' rows.

    SQLite holds them in a few MiB of cache, and past that in a nameless temporary file that goes with the process.
    """

    PROJECTIONS = (TOMBSTONES, DELETIONS, RETIRED, FRAGMENTS, REDO_ENTRIES)

    def __init__(self) -> None:
        self._scratch = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._scratch.close)
        self._scratch.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -8192")
        self._waiting: defaultdict[Projection, list[Row]] = defaultdict(list)
        self._inserts: dict[Projection, str] = {}
        for projection in self.PROJECTIONS:
            name, columns = projection.table.name, [*projection.names, *["deleted"] * (projection is TOMBSTONES)]
            self._scratch.execute(
                f"CREATE TABLE {name} ({', '.join(columns)}, PRIMARY KEY ({_key_of(projection)})) WITHOUT ROWID"
            )
            self._inserts[projection] = f"INSERT OR REPLACE INTO {name} VALUES ({', '.join('?' * len(columns))})"

    def add(self, projection: Projection, rows: Iterable[Row]) -> None:
        waiting = self._waiting[projection]
        waiting += rows
        if len(waiting) >= _ROWS_A_WRITE:
            self._write(projection)

    def _write(self, projection: Projection) -> None:
        """Comes before each read."""
        if not (rows := self._waiting.pop(projection, None)):
            return
        try:
            self._scratch.executemany(self._inserts[projection], rows)
        except sqlite3.OperationalError as error:
            raise LedgerError(f"cannot write replay's temporary file ({error}). Point TMPDIR at more space.") from None

    def add_tombstones(self, tombstones: Iterable[Tombstone], deleted: int) -> None:
        self.add(TOMBSTONES, ((*row, deleted) for row in map(_tombstone_row, tombstones)))

    def rows(self, projection: Projection) -> Iterator[Row]:
        """In the order of the primary key. Bytes of UTF-8 sort alike in SQLite, PostgreSQL's "C" and Python."""
        if projection not in self._inserts:
            return iter(())
        self._write(projection)
        return self._scratch.execute(f"{_select(projection)} ORDER BY {_key_of(projection)}")

    def tombstone(self, key: str) -> Tombstone | None:
        self._write(TOMBSTONES)
        row = self._scratch.execute(f"{_select(TOMBSTONES)} WHERE key = ?", (key,)).fetchone()
        return None if row is None else Tombstone(*row)

    def tombstones(self, deleted_after: int = 0) -> Iterator[Tombstone]:
        self._write(TOMBSTONES)
        rows = self._scratch.execute(f"{_select(TOMBSTONES)} WHERE deleted > ? ORDER BY key", (deleted_after,))
        return (Tombstone(*row) for row in rows)
