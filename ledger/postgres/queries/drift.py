"""Where a run's projections differ from the rows that they should hold, and putting them right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from prefix_ledger.core.state import RunState, Tombstone
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.projections import RUN_COLUMNS, TOMBSTONES, Projection, Row, run_row
from prefix_ledger.postgres.queries.log_pages import Fetch
from prefix_ledger.postgres.write.transaction import Transaction

_PAGE_ROWS = 8192
_SELECT_RUN = f"SELECT {', '.join(RUN_COLUMNS)} FROM ledger_state.runs WHERE id = %(run)s"
_UPDATE_RUN = f"""
UPDATE ledger_state.runs SET {", ".join(f"{column} = %({column})s" for column in RUN_COLUMNS)} WHERE id = %(run)s
"""
# Gives each tombstone of these rollouts a row of its own, which can then be changed or deleted.
_UNGROUP_TOMBSTONES = f"""
WITH gone AS (DELETE FROM ledger_state.chunk_tombstones WHERE run = %(run)s AND rollout = ANY (%(rollouts)s::text[]))
INSERT INTO ledger_state.tombstones SELECT run, {TOMBSTONES.columns("t")} FROM ledger_state.all_tombstones AS t
WHERE grouped AND run = %(run)s AND rollout = ANY (%(rollouts)s::text[]) AND key IS NOT NULL ON CONFLICT DO NOTHING
"""
_LOST_IDENTITY = """
SELECT i.run, i.name, i.uid,
    CASE WHEN a.run IS NOT NULL THEN 'archived' WHEN i.imported THEN 'imported' ELSE coalesce(r.mode, 'live') END
FROM ledger_state.identities AS i
LEFT JOIN ledger_state.runs AS r ON r.id = i.run
LEFT JOIN ledger_state.archives AS a ON a.run = i.run
WHERE i.name = :name AND (r.name, r.uid) IS DISTINCT FROM (i.name, i.uid)
"""
_RESTORE_IDENTITY = f"""
INSERT INTO ledger_state.runs (id, name, uid, mode) OVERRIDING SYSTEM VALUE
{_LOST_IDENTITY.replace(":name", "%(name)s")}
ON CONFLICT (id) DO UPDATE SET name = excluded.name, uid = excluded.uid, mode = excluded.mode
"""


class Difference(NamedTuple):
    """`expected` is None for a row that should not be there, and `actual` for one that is missing."""

    projection: Projection
    expected: Row | None
    actual: Row | None


def identity_is_lost(database: Database, name: str) -> bool:
    """Whether the run's own row is missing, or has another name or uid than it was made with."""
    return name.isascii() and name.isprintable() and bool(database.rows(_LOST_IDENTITY, {"name": name}))


def restore_identity(transaction: Transaction, name: str) -> tuple[int, str]:
    """Gives the run's id and mode. A row that had to be made again is otherwise blank."""
    find = "SELECT id, mode FROM ledger_state.runs WHERE name = %(name)s"
    [_, [(run, mode)]] = transaction.run([(_RESTORE_IDENTITY, {"name": name}), (find, {"name": name})])
    return run, mode


def stored_run_row(fetch: Fetch, run: int) -> Row:
    return fetch(_SELECT_RUN, {"run": run})[0]


def write_run_row(transaction: Transaction, run: int, state: RunState) -> None:
    transaction.run([(_UPDATE_RUN, {"run": run, **dict(zip(RUN_COLUMNS, run_row(state), strict=True))})])


def _stored_rows(fetch: Fetch, run: int, projection: Projection) -> Iterator[Row]:
    """Through a cursor, which sorts only once, and does not see what `correct` writes meanwhile."""
    source = "ledger_state.all_tombstones" if projection is TOMBSTONES else projection.table
    key = ", ".join(projection.names[: len(projection.table.primary_key) - 1])
    select = f"SELECT {projection.columns('t')} FROM {source} AS t WHERE run = {run:d} ORDER BY {key}"
    fetch(f"DECLARE stored NO SCROLL CURSOR FOR {select}", None)
    while rows := fetch(f"FETCH {_PAGE_ROWS} FROM stored", None):
        yield from rows
    fetch("CLOSE stored", None)


def differences(fetch: Fetch, run: int, projection: Projection, expected: Iterable[Row]) -> Iterator[Difference]:
    """`expected` is in the order of the primary key. Neither side is ever whole in memory."""
    identity, stored = projection.identity, _stored_rows(fetch, run, projection)
    actual = next(stored, None)
    for row in expected:
        if row == actual:
            actual = next(stored, None)
            continue
        while actual is not None and identity(actual) < identity(row):
            yield Difference(projection, None, actual)
            actual = next(stored, None)
        if actual is None or identity(actual) != identity(row):
            yield Difference(projection, row, None)
            continue
        if actual != row:
            yield Difference(projection, row, actual)
        actual = next(stored, None)
    while actual is not None:
        yield Difference(projection, None, actual)
        actual = next(stored, None)


def correct(transaction: Transaction, run: int, found: Sequence[Difference]) -> None:
    """Safe while `differences` goes on."""
    by_projection: defaultdict[Projection, list[Difference]] = defaultdict(list)
    for difference in found:
        by_projection[difference.projection].append(difference)
    if rollouts := {Tombstone(*each.actual).rollout for each in by_projection.get(TOMBSTONES, ()) if each.actual}:
        transaction.run([(_UNGROUP_TOMBSTONES, {"run": run, "rollouts": array_literal(list(rollouts))})])
    for projection, wrong in by_projection.items():
        before = {projection.identity(each.actual): each.actual for each in wrong if each.actual is not None}
        after = _holding(projection, [each.expected for each in wrong if each.expected is not None])
        transaction.run(list(after.changes(run, before, RunState())))


def _holding(projection: Projection, rows: list[Row]) -> Projection:
    return Projection(projection.table, lambda _: rows, as_rows=True)
