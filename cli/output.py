"""Printing: results go to stdout, progress to stderr, and users' text stays text in both."""

from __future__ import annotations

import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from prefix_ledger.core.errors import LedgerError
from prefix_ledger.core.text import printable

EXIT_FAULT = 1
EXIT_USAGE = 2
EXIT_UNREACHABLE = 3

_SECONDS_BETWEEN_LOGGED_STEPS = 5.0


def write(pieces: Iterable[str]) -> None:
    """To stdout, at once. The parser ends the program quietly on a BrokenPipeError."""
    if sys.stdout is None:
        return
    try:
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
            sys.stdout.reconfigure(errors="backslashreplace")  # the locale's encoding may lack a character of a name
        sys.stdout.writelines(pieces)
        sys.stdout.flush()
    except OSError as error:
        with open(os.devnull, "w") as nowhere:  # or Python would try the rest again at exit
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise LedgerError(f"cannot write to standard output: {error.strerror}") from None


def say(*lines: str) -> None:
    """A newline within a line is escaped like any control character, so that no text can forge a line."""
    write(["\n".join(map(printable, lines)) + "\n"])


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _as_json(value: object) -> object:
    if isinstance(value, datetime):
        return (value.astimezone(UTC) if value.tzinfo else value).isoformat()
    return value.total_seconds() if isinstance(value, timedelta) else str(value)


def say_json(value: object) -> None:
    write([json.dumps(value, default=_as_json) + "\n"])


def say_result(as_json: bool, value: object, *lines: str) -> None:
    """A command's result: the value for `--json`, and otherwise the lines for people."""
    if as_json:
        say_json(value)
    else:
        say(*lines)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut or wrapped, so that a key can be copied whole."""
    from rich.cells import cell_len

    lines = [["-" if cell is None else printable(str(cell)) for cell in row] for row in (header, *rows)]
    lines = [line for line in lines if line]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)).rstrip())


def moment(at: datetime | None) -> str | None:
    """In UTC, like `why` and `replay`, so that a time copied into `replay --at` means the same."""
    return None if at is None else f"{at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def ago(at: datetime | None, now: datetime) -> str:
    """`now` is the database's, whose clock gave `at`."""
    return "never" if at is None else f"{duration(now - at)} ago"


def duration(span: timedelta) -> str:
    seconds = max(0, int(span.total_seconds()))
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length} {unit}"
    return f"{seconds} s"


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


@contextmanager
def progress(title: str) -> Iterator[Callable[..., None]]:
    """Gives `report(done, total, detail)`, which draws a bar on a terminal and writes an occasional line to a log."""
    title = printable(title)
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import MofNCompleteColumn, Progress, TextColumn

        detail = TextColumn("{task.fields[detail]}", markup=False)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), detail)
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(title), total=None, detail="")
            yield lambda done, total, detail="": bar.update(task, completed=done, total=total, detail=detail)
        return
    logged = time.monotonic()

    def report(done: int, total: int | None, detail: str = "") -> None:
        nonlocal logged
        if time.monotonic() - logged >= _SECONDS_BETWEEN_LOGGED_STEPS:
            logged = time.monotonic()
            note(f"{title}: {done:,}" + (f" of {total:,}" if total is not None else "") + (detail and f", {detail}"))

    yield report
