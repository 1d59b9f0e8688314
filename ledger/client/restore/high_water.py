"""Letting the store vouch for the log: see `stores.high_water`."""

from __future__ import annotations

import logging
from contextlib import closing
from functools import partial

from prefix_ledger.client.link import RunLink
from prefix_ledger.core.errors import HistoryRewound, LedgerError
from prefix_ledger.postgres.queries.runs import event_stamps, get_run
from prefix_ledger.stores.high_water import HighWater
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import RunFolder

_log = logging.getLogger("prefix_ledger")

# Old marks go this many at a time, so that most commits make no request for it.
_MARKS_TO_REMOVE = 16


def _high_water(run: RunLink, folder: RunFolder) -> HighWater:
    marks = HighWater(folder, partial(event_stamps, run.link.database, run.name), run.marks_checked)
    run.marks_checked = marks.found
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
    if len(marks.found) < max(_MARKS_TO_REMOVE, 2 * run.marks_left):
        return
    try:
        reason = min(marks.remove_passed().values(), default=None)
    except LedgerError as error:
        reason = str(error)
    if reason is not None and not run.marks_left:
        _log.warning(
            "the old high-water marks of run %s stay in the store until a collector removes them: %s", run.name, reason
        )
    run.marks_left = 0 if reason is None else len(marks.found)
