"""Letting the store vouch for the log: see `stores.high_water`."""

from __future__ import annotations

import logging
from collections.abc import Set
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from prefix_ledger.client.link import RunLink
from prefix_ledger.core.errors import HistoryRewound, LedgerError
from prefix_ledger.postgres.queries.runs import event_stamps, get_run
from prefix_ledger.stores.high_water import HighWater, Mark
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import RunFolder

_log = logging.getLogger("prefix_ledger")

# Old marks go this many at a time, so that most commits make no request for it.
_MARKS_TO_REMOVE = 16


@dataclass
class _Memory:
    """What spares a launch's later commits some work. No check is lost if it is forgotten."""

    checked: Set[Mark] = frozenset()
    left: int = 0
    """How many marks there were when the store last refused to delete them."""


_memories: WeakKeyDictionary[RunLink, _Memory] = WeakKeyDictionary()


def _high_water(run: RunLink, folder: RunFolder) -> HighWater:
    memory = _memories.setdefault(run, _Memory())
    marks = HighWater(folder, partial(event_stamps, run.link.database, run.name), memory.checked)
    memory.checked = marks.found
    return marks


def require_whole_history(run: RunLink, folder: RunFolder) -> None:
    _high_water(run, folder).check()


def check_if_reachable(run: RunLink) -> None:
    """For a handle that writes to the ledger alone, on a machine that need not have the store."""
    record = get_run(run.link.database, run.name)
    if record.store is None or record.mode != "live":
        return
    try:
        with closing(RunFolder(open_store(record.store, run.name))) as folder:
            # A store in memory may have lost its markers, and to look would mean joining its cluster.
            if folder.store.snapshots(record.uid) is None:
                folder.check(record.uid)
                require_whole_history(run, folder)
    except HistoryRewound:
        raise
    except LedgerError as error:
        _log.info("the log of run %s is not checked against its store: %s", run.name, error)


def mark_progress(run: RunLink) -> None:
    """Comes after a launch or a commit, which stands even if the store cannot take note of it."""
    if run.store is None:
        return
    try:
        marks = _high_water(run, run.folder())
        marks.advance()
    except HistoryRewound:
        raise
    except LedgerError as error:
        _log.warning("the store's high-water mark for run %s stays where it was: %s", run.name, error)
    else:
        _remove_passed(run, marks)


def _remove_passed(run: RunLink, marks: HighWater) -> None:
    """No collector may be running. A job need not be allowed to delete, so after a refusal it tries ever less often."""
    memory = _memories[run]
    if len(marks.found) < max(_MARKS_TO_REMOVE, 2 * memory.left):
        return
    try:
        reason = min(marks.remove_passed().values(), default=None)
    except LedgerError as error:
        reason = str(error)
    if reason is not None and not memory.left:
        _log.warning(
            "the old high-water marks of run %s stay in the store until a collector removes them: %s", run.name, reason
        )
    memory.left = 0 if reason is None else len(marks.found)
