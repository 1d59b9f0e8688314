"""What one pass over one run did."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, field

from prefix_ledger.core.errors import DatabaseUnreachable, LedgerError, StoreUnreachable, Unreachable
from prefix_ledger.core.text import printable

UNREACHABLE = frozenset({Unreachable.code, DatabaseUnreachable.code, StoreUnreachable.code})


@dataclass
class Problem:
    """How often one cause was met, and the first case."""

    count: int
    message: str


@dataclass
class Report:
    """In a dry run, the figures are what a real pass would have done."""

    run: str
    dry_run: bool = False
    keys_freed: int = 0
    bytes_freed: int = 0
    keys_condemned: int = 0
    kept: dict[str, int] = field(default_factory=dict)
    """Keys that stay for now, by reason: hold, min_age, terminal_missing, protected, awaiting_delete."""
    problems: dict[str, Problem] = field(default_factory=dict)
    """By cause: terminal_missing, delete_failed, unexpected, or an error's code."""
    skipped: str | None = None
    """Why the run was left alone: no_store, imported, archived, removing."""
    interrupted: bool = False


def add_kept(report: Report, reason: str, count: int) -> None:
    if count > 0:
        report.kept[reason] = report.kept.get(reason, 0) + count


def add_problem(report: Report, cause: str, message: str, count: int = 1) -> None:
    report.problems.setdefault(cause, Problem(0, printable(message))).count += count


def add_error(report: Report, error: Exception) -> None:
    if isinstance(error, LedgerError):
        add_problem(report, error.code, str(error))
    else:  # Another library's text may quote a credential or a payload.
        place = traceback.extract_tb(error.__traceback__)[-1]
        add_problem(report, "unexpected", f"{type(error).__name__} at {place.filename}:{place.lineno}")
