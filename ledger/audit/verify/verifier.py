"""Proving a run's record: its log against the rule, its projections against its log, its store against both."""

from __future__ import annotations

import os
from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import sqlalchemy

from prefix_ledger.audit.admin.export_format import FileHistory
from prefix_ledger.audit.history.fold import MISFITS, Fold, misfit
from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.history.source import History, LedgerHistory, Progress, unobserved
from prefix_ledger.audit.verify.breaches import breach
from prefix_ledger.audit.verify.custody import Custody
from prefix_ledger.audit.verify.store_check import check_history, check_store
from prefix_ledger.core.errors import DamagedLog, HistoryRewound
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres.projections import PROJECTIONS, RUN_COLUMNS, Row, run_row
from prefix_ledger.postgres.queries import drift, log_pages
from prefix_ledger.postgres.queries.runs import get_run

FAULTS_NAMED = 100
# The columns of projections that hold the position of the event that wrote them.
_POSITIONS = {"position", "at", "joined", "admitted", "completed", "consumed", "prepared", "committed", "ended"}
_POSITIONS |= {"recorded", "born", "died", "condemned", "deleted", "retired"}
_WRITTEN_WITH = {"ground": "died", "state": "ended"}


@dataclass(frozen=True)
class Fault:
    position: int
    check: str  # log, rule, projection or store
    message: str


@dataclass
class Payloads:
    protected: int
    match_digest: int
    intact: int  # there, and right in all that can be checked, but the digest cannot be computed
    bad: int
    restorable: list[int]
    not_restorable: list[int]


@dataclass
class Verdict:
    run: str | None
    ok: bool = True
    events: int = 0
    position: int | None = None  # of the first fault
    fault_count: int = 0
    faults: list[Fault] = field(default_factory=list)  # the earliest
    projections_compared: bool = False
    hash: str | None = None  # an export's
    store: Payloads | None = None

    def add(self, position: int, check: str, message: str) -> None:
        insort(self.faults, Fault(position, check, message), key=attrgetter("position"))
        del self.faults[FAULTS_NAMED:]
        self.ok, self.position, self.fault_count = False, self.faults[0].position, self.fault_count + 1


def verify(
    run: str | None,
    url: str | None = None,
    file: str | os.PathLike[str] | None = None,
    *,
    store: bool = False,
    progress: Progress = unobserved,
) -> Verdict:
    verdict = Verdict(run)
    try:
        with open_history(run, url, file, progress) as history:
            Verifier(history, verdict).check(store=store)
    except DamagedLog as damage:
        verdict.add(damage.details["position"], "log", damage.message)
    return verdict


class Verifier:
    def __init__(self, history: History, verdict: Verdict) -> None:
        self.history, self.verdict = history, verdict
        self.fold = Fold()
        self._custody = Custody()
        verdict.run = history.run

    def check(self, *, store: bool = False) -> None:
        """Raises DamagedLog where the log cannot be followed any further."""
        history = self.history
        self._check_new_events()
        if isinstance(history, LedgerHistory):
            history.refresh()  # so that little is left to fold while the snapshot is open
            self._check_new_events()
            run = get_run(history.database, history.run).id
            with history.database.snapshot() as snapshot:
                self._compare_projections(snapshot, run)
        elif isinstance(history, FileHistory):
            self.verdict.hash = history.hash
        self._compare_with_custody()
        if store:
            self._check_high_water()
            self._check_store()

    def _check_new_events(self) -> None:
        fold, custody = self.fold, self._custody
        if fold.state.position >= self.history.last:
            return
        for event in self.history.events(fold.state.position):
            try:
                if wrong := breach(event, fold, custody):
                    self.verdict.add(event.position, "rule", f"{event.type}: {wrong}")
                custody.see(event, fold.state)
            except MISFITS:
                raise misfit(event) from None
            fold.apply(event)
            self.verdict.events = event.position

    def _compare_with_custody(self) -> None:
        state = self.fold.state
        for key in state.keys.values():
            if state.is_protected(key) != (key.key in self._custody.holders):
                self.verdict.add(key.died or key.born, "rule", f"the ledger is wrong about what holds {key.key!r}")

    def _compare_projections(self, snapshot: sqlalchemy.Connection, run: int) -> None:
        fetch, state = log_pages.fetch_in_snapshot(snapshot), self.fold.state
        self.history.last = log_pages.last_position(fetch, run)
        if self.history.last < state.position:
            self.history.refresh()  # which says so if the run has just been archived
            self.verdict.add(self.history.last + 1, "log", "events that were read a moment ago are gone")
            return
        self._check_new_events()
        if wrong := list(_differing(RUN_COLUMNS, run_row(state), drift.stored_run_row(fetch, run))):
            self.verdict.add(state.position, "projection", f"runs: {_in_words(wrong)}")
        for projection in PROJECTIONS:
            for difference in drift.differences(fetch, run, projection, self.fold.rows(projection)):
                self.verdict.add(_origin(difference, state), "projection", _describe(difference))
        self.verdict.projections_compared = True

    def _check_high_water(self) -> None:
        if isinstance(history := self.history, LedgerHistory):
            try:
                check_history(history.database, get_run(history.database, history.run))
            except HistoryRewound as loss:
                self.verdict.add(loss.details["expected"], "log", f"events were lost: {loss.message}")

    def _check_store(self) -> None:
        history, state, custody = self.history, self.fold.state, self._custody
        if not custody.holders.keys() <= state.keys.keys():
            return  # A protected key was condemned. That fault is on record, and the rest cannot be trusted.
        marked = isinstance(history, LedgerHistory) and get_run(history.database, history.run).store_marked
        protected = len(custody.holders)
        committed = [number for number in custody.saved if number != state.open]
        found = check_store(history, state, custody, marked=marked)
        if found.bad:
            # A key is condemned before it is deleted, so the log now accounts for whatever was collected meanwhile.
            history.refresh()
            self._check_new_events()
        bad = {key: why for key, why in found.bad.items() if key in state.keys}
        for key, why in bad.items():
            self.verdict.add(state.keys[key].recorded, "store", why)
        whole = {n: bad.keys().isdisjoint(custody.saved[n].held()) for n in committed if n in custody.saved}
        self.verdict.store = Payloads(
            protected - len(found.bad) + len(bad),
            found.proved,
            found.intact,
            len(bad),
            [number for number in whole if whole[number]],
            [number for number in whole if not whole[number]],
        )


_Wrong = tuple[str, object, object]


def _differing(names: Sequence[str], expected: Row, actual: Row) -> Iterator[_Wrong]:
    return (column for column in zip(names, expected, actual, strict=True) if column[1] != column[2])


def _in_words(wrong: list[_Wrong]) -> str:
    return "; ".join(f"{name} is {actual!r:.100}, where the log gives {right!r:.100}" for name, right, actual in wrong)


def _describe(difference: drift.Difference) -> str:
    projection, expected, actual = difference
    row = f"{projection.table.name}: the row {projection.identity(expected or actual or ())!r}"
    if expected is None or actual is None:
        return f"{row} {'is missing' if actual is None else 'should not be there'}"
    return f"{row}: {_in_words(list(_differing(projection.names, expected, actual)))}"


def _origin(difference: drift.Difference, state: RunState) -> int:
    """The event that the row fails to reflect: the one behind the wrong column, else the one that made the row."""
    projection, expected, actual = difference
    row = dict(zip(projection.names, expected or actual or (), strict=True))
    if expected is not None and actual is not None:
        wrong = [_WRITTEN_WITH.get(name, name) for name, _, _ in _differing(projection.names, expected, actual)]
        if known := [row[name] for name in wrong if name in _POSITIONS and row.get(name)]:
            return int(min(known))
    if expected is None:
        return state.position
    known = [row[name] for name in ("at", "condemned", "retired") if row.get(name)]
    known = known or [row[name] for name in _POSITIONS if row.get(name)]
    return int(min(known, default=state.position))
