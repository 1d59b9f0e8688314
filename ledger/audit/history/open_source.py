"""Choosing between a database and an export."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from prefix_ledger.audit.admin.export_format import FileHistory
from prefix_ledger.audit.history.source import History, LedgerHistory, Progress, unobserved
from prefix_ledger.core.errors import UsageError
from prefix_ledger.postgres.database import Database


@contextmanager
def open_history(
    run: str | None, url: str | None, file: str | os.PathLike[str] | None, progress: Progress = unobserved
) -> Iterator[History]:
    """With a file, no database is contacted, and the embedded server is not started."""
    if file is not None:
        history = FileHistory(file, progress)
        if run is not None and run != history.run:
            raise UsageError(f"{history.path} holds the run {history.run!r}, not {run!r}")
        yield history
    elif run is None:
        raise UsageError("name a run, or an export with --file")
    else:
        with Database(url) as database:
            yield LedgerHistory(database, run, progress)
