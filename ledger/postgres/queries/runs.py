"""Finding runs, and the marks that tie each to its folder in the store."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches

from sqlalchemy import exists, func, select, text, tuple_
from sqlalchemy.dialects.postgresql import insert

from prefix_ledger.core.errors import StaleLaunch, UnknownRun
from prefix_ledger.core.rules.decisions import unknown_run
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.tables import events, keys, marked_stores, runs


class ExactName(str):
    """A run's name that means one run alone. A command with it is refused by a later run of the same name."""

    uid: str

    @classmethod
    def of(cls, name: str, uid: str) -> ExactName:
        exact = cls(name)
        exact.uid = uid
        return exact


@dataclass(frozen=True)
class RunRecord:
    id: int
    name: str
    uid: str
    mode: str
    launch: int
    finished: bool
    keep: int | None
    store: str | None
    head: int | None
    open: int | None
    position: int
    store_marked: bool
    has_keys: bool  # that are not condemned
    redo: bool = False
    went_forward: bool = False  # into the current launch


_POSITION = select(func.coalesce(func.max(events.c.position), 0)).where(events.c.run == runs.c.id).scalar_subquery()
_RECORDS = select(
    *runs.c["id", "name", "uid", "mode", "launch", "finished", "keep", "store", "head", "open"],
    _POSITION,
    exists().where(marked_stores.c.run == runs.c.id),
    select(func.min(keys.c.key)).where(keys.c.run == runs.c.id).scalar_subquery().is_not(None),
    runs.c.redo_from.is_not(None),
    runs.c.forwarded_at.is_not(None),
)
_RESTING = text("(SELECT unnest(CAST(:ids AS integer[])), unnest(CAST(:positions AS bigint[])))")
_AWAKE = _RECORDS.where(tuple_(runs.c.id, _POSITION).not_in(_RESTING)).order_by(runs.c.name)
# Through the public views, so that an auditor can ask too.
_STAMPS = """
SELECT w.position, CAST(extract(epoch FROM e.at) * 1000000 AS bigint)
FROM unnest(CAST(:positions AS bigint[]) || (SELECT position FROM ledger.runs WHERE run = :run)) AS w (position),
    LATERAL (SELECT at FROM ledger.events WHERE run = :run AND position = w.position OFFSET 0) AS e
"""


def all_runs(database: Database, resting: Mapping[int, int] | None = None) -> list[RunRecord]:
    """In order of name. It leaves out those whose log is still at the position that `resting` has for their id."""
    known = {"ids": array_literal(list(resting or ())), "positions": array_literal(list((resting or {}).values()))}
    return [RunRecord(*row) for row in database.rows(_AWAKE, known)]


def find_run(database: Database, name: str) -> RunRecord | None:
    if not (name.isascii() and name.isprintable()):
        return None
    return next((RunRecord(*row) for row in database.rows(_RECORDS.where(runs.c.name == name))), None)


def get_run(database: Database, name: str) -> RunRecord:
    record = find_run(database, name)
    if record is None:
        raise unknown_run_among(name, [known for (known,) in database.rows(select(runs.c.name))])
    return record


def was_removed(name: str) -> StaleLaunch:
    return StaleLaunch(f"run {name!r} has been removed", {"run": str(name)})


def unknown_run_among(name: str, known: list[str]) -> UnknownRun:
    error = unknown_run(name)
    if near := get_close_matches(name, known):
        return UnknownRun(f"{error.message} (near names: {', '.join(near)})", {**error.details, "near": near})
    return error


def event_stamps(database: Database, run: str, positions: Collection[int]) -> dict[int, int]:
    """What tells each of these events, and the run's last, from any other that could take its position.

    It is the event's time in microseconds, which a dump keeps. It is only ever compared for being equal.
    """
    return {row[0]: row[1] for row in database.rows(_STAMPS, {"run": run, "positions": list(positions)})}


def note_store_marked(database: Database, run: RunRecord) -> None:
    """From now on, a folder without the mark is one that is not mounted, and nobody marks it again."""
    if not run.store_marked:
        database.rows(insert(marked_stores).values(run=run.id).on_conflict_do_nothing())
