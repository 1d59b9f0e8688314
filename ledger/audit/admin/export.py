"""Writing a run's log to a file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from prefix_ledger.audit.admin.export_format import FileHistory, compressing, write_lines
from prefix_ledger.audit.history.source import History
from prefix_ledger.core.errors import DamagedLog, SchemaMismatch, UsageError
from prefix_ledger.runtime.whole_files import holds_something, written_whole


@dataclass(frozen=True)
class Exported:
    run: str
    file: str
    events: int
    hash: str


def export(history: History, file: str | os.PathLike[str]) -> Exported:
    """Replaces only a file that has nothing to lose: an empty one, or an earlier export of the same events."""
    path = Path(file).absolute()
    if not history.last:
        raise UsageError(f"run {history.run!r} has no events")
    _require_replaceable(path, history, None)
    with (
        written_whole(path, lambda draft: _require_replaceable(path, history, draft)) as draft,
        compressing(draft, path.suffix) as lines,
    ):
        last_hash = write_lines(history, lines)
    return Exported(history.run, os.path.realpath(path), history.last, last_hash)


def _require_replaceable(path: Path, history: History, draft: Path | None) -> None:
    """Before there is a draft it reads only the first line, so that most mistakes show at once."""
    if not holds_something(path):
        return
    try:
        old = FileHistory(path)
        earlier = (old.run, old.uid) == (history.run, history.uid) and old.last <= history.last
        if earlier and draft is not None:
            earlier = all(was == now for was, now in zip(old.raw(), FileHistory(draft).raw(), strict=False))
    except (DamagedLog, SchemaMismatch, UsageError):
        earlier = False
    if not earlier:
        raise UsageError(f"{path} exists, and is not a sound, earlier export of this run. Choose another name.")
