"""A run's events in order, from wherever they are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from typing import NamedTuple

from pydantic_core import from_json

from prefix_ledger.core import events
from prefix_ledger.core.errors import DamagedLog
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.log import command_from
from prefix_ledger.postgres.projections import Row
from prefix_ledger.postgres.queries import log_pages
from prefix_ledger.postgres.queries.archives import require_not_archived
from prefix_ledger.postgres.queries.log_pages import RawEvent
from prefix_ledger.runtime.cycle_collector import no_cycle_search

Progress = Callable[[int, int | None], None]

_EVENTS_BETWEEN_SEARCHES = 8192
_PRESENT = "SELECT now(), max(last_heard) FROM ledger.shards WHERE run = :run AND active"


class Present(NamedTuple):
    """By the database's clock, which is also that of the events."""

    now: datetime
    last_heard: datetime | None  # from any shard, which keeps in touch even while it has nothing to record


def unobserved(done: int, total: int | None) -> None:
    """The progress of work that nobody watches."""


def damage_at(position: int, what: str) -> DamagedLog:
    return DamagedLog(what, {"position": position})


@dataclass(slots=True)
class Event(events.Event):
    """An event, with when it was written and by whom."""

    at: datetime
    role: str | None
    host: str | None
    pid: int | None


def parse(run: str, raw: RawEvent) -> Event:
    position, version, launch, op, code, rollout, call, command_id, at, role, host, pid, data, answer_text = raw
    events.require_readable(position, op, version)
    try:
        command = command_from(from_json(data, cache_strings="keys"), run, op, rollout, call, command_id)
        answer = {"ok": True} if answer_text == '{"ok":true}' else from_json(answer_text, cache_strings="keys")
        sound = answer["ok"] is (code is None) and answer.get("code") == code
    except (ValueError, TypeError, KeyError):
        sound = False
    if not sound:
        raise damage_at(position, f"event {position} does not hold a command and its answer")
    return Event(position, launch, command, answer, at, role, host, pid)


class History(ABC):
    """Positions 1 to `last`, which can be read any number of times."""

    run: str
    uid: str
    last: int

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    @abstractmethod
    def _read(self, after: int) -> Iterator[RawEvent]: ...

    def raw(self, after: int = 0) -> Iterator[RawEvent]:
        unread = self._read(after)
        for first in unread:
            with no_cycle_search():  # or a growing state would be searched over and over
                for raw in chain([first], islice(unread, _EVENTS_BETWEEN_SEARCHES)):
                    if raw.position % 1024 == 0:
                        self.progress(raw.position, self.last)
                    yield raw

    def events(self, after: int = 0) -> Iterator[Event]:
        return map(self.event_of, self.raw(after))

    def event_of(self, raw: RawEvent) -> Event:
        return parse(self.run, raw)

    def refresh(self) -> None:  # noqa: B027
        """Moves `last` on, where the run may have gone on."""

    def present(self) -> Present | None:
        """None for a copy of the log, which cannot tell what has happened since its last event."""
        return None


class PagedHistory(History):
    """A log that `page(after, until)` gives a page at a time."""

    def __init__(self, run: str, last: int, page: Callable[[int, int], list[Row]], progress: Progress) -> None:
        super().__init__(progress)
        self.run, self.last, self._page = run, last, page

    def _read(self, after: int) -> Iterator[RawEvent]:
        while after < self.last:
            page = self._page(after, self.last)
            if not page:
                raise self._gap(after + 1)
            for raw in map(log_pages.raw_event, page):
                after += 1
                if raw.position != after:
                    raise self._gap(after)
                yield raw

    def _gap(self, position: int) -> DamagedLog:
        return damage_at(position, f"the log of {self.run!r} has no event {position}")


class LedgerHistory(PagedHistory):
    """The log in a database, as far as it reached when this was made. No transaction outlasts a page."""

    def __init__(self, database: Database, run: str, progress: Progress = unobserved) -> None:
        def page(after: int, until: int) -> list[Row]:
            return database.read(lambda each: log_pages.page(log_pages.fetch_in_snapshot(each), run, after, until))

        super().__init__(run, 0, page, progress)
        self.database = database
        self.refresh()

    def refresh(self) -> None:
        self.uid, self.last = log_pages.uid_and_position(self.database, self.run)
        require_not_archived(self.database, self.run)

    def present(self) -> Present:
        [row] = self.database.rows(_PRESENT, {"run": self.run})
        return Present(*row)

    def _gap(self, position: int) -> DamagedLog:
        require_not_archived(self.database, self.run)
        return super()._gap(position)
