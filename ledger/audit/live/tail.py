"""Reading a run's log in order, a page at a time, and following it as it grows."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from prefix_ledger.audit.live.public_views import Row, RunViews, read_run
from prefix_ledger.core.commands import SHAPES
from prefix_ledger.core.errors import REFUSALS, HistoryRewound, UsageError
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.archives import require_not_archived

_PAGE = 2000
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class EventFilter:
    types: Sequence[str] = ()
    launch: int | None = None
    rollout: str | None = None
    call: str | None = None
    code: str | None = None

    def __post_init__(self) -> None:
        if unknown := set(self.types) - {*SHAPES, "refused"}:
            raise UsageError(f"no event has the type {min(unknown)!r}; there are {', '.join(SHAPES)} and refused")
        if self.code is not None and self.code not in REFUSALS:
            raise UsageError(f"no refusal has the code {self.code!r}; there are {', '.join(sorted(REFUSALS))}")

    def condition(self) -> tuple[str, Row]:
        """On `op` and `code`, which are indexed, and not on `type`."""
        values = {name: value for name, value in vars(self).items() if name != "types" and value is not None}
        parts = [f"{name} = :{name}" for name in values]
        kinds = ["code IS NOT NULL"] if "refused" in self.types else []
        if ops := [op for op in self.types if op != "refused"]:
            kinds.append("code IS NULL AND op = ANY (CAST(:ops AS text[]))")
            values["ops"] = ops
        if kinds:
            parts.append(f"({' OR '.join(kinds)})")
        return " AND ".join(parts) or "true", values


def read_events(
    database: Database, run: str, wanted: EventFilter, *, after: int = 0, last: int | None = None, follow: bool = False
) -> Iterator[list[Row]]:
    """Pages of the matching events past position `after`, or of only the `last` so many of them."""
    reached = read_run(database, run, _position)
    require_not_archived(database, run)
    if last is not None:
        first = reached + 1
        for page in _walk(database, run, wanted, "position", after, reached, backwards=True):
            if last <= 0:
                break
            first, last = page[:last][-1]["position"], last - len(page)
        after = max(after, first - 1)
    while True:
        yield from _walk(database, run, wanted, "*", after, reached)
        if not follow:
            return
        time.sleep(_POLL_SECONDS)
        after, before, reached = max(after, reached), reached, read_run(database, run, _position)
        if reached < before:
            if read_run(database, run, lambda views: views.about("mode"))["mode"] == "archived":
                return
            raise HistoryRewound(f"run {run!r} had reached position {before}, and now ends at {reached}")


def _position(views: RunViews) -> int:
    return int(views.about("position")["position"])


def _walk(
    database: Database, run: str, wanted: EventFilter, columns: str, after: int, until: int, *, backwards: bool = False
) -> Iterator[list[Row]]:
    """Through the view, ORDER BY with LIMIT sorts all that matches. So each query covers a window of positions, which
    widens where matches are rare."""
    condition, values = wanted.condition()
    query = (
        f"SELECT {columns} FROM ledger.events WHERE run = :run AND position > :low AND position <= :high "
        f"AND {condition} ORDER BY position {'DESC' if backwards else ''} LIMIT {_PAGE}"
    )
    width = _PAGE
    while after < until:
        low, high = (max(after, until - width), until) if backwards else (after, min(until, after + width))
        page = read_run(database, run, partial(RunViews.rows, query=query, low=low, high=high, **values))
        if len(page) == _PAGE:
            low, high, width = page[-1]["position"] - 1, page[-1]["position"], _PAGE
        elif len(page) < _PAGE // 2:
            width *= 2
        after, until = (after, low) if backwards else (high, until)
        if page:
            yield page
