"""What a job writes into a folder of saved weights, so that a restart finds a whole one and its place in the ledger.

It goes with the weights and not into the database, because a save must be usable even if it fell in an outage.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from prefix_ledger.core.errors import UsageError
from prefix_ledger.layer.identity import digest
from prefix_ledger.runtime.syncing import sync

UNFINISHED = "prefix_ledger.unfinished"
_LABEL = "prefix_ledger.label"  # all that format 2 wrote
_NOTE = "prefix_ledger.json"


@dataclass(frozen=True)
class Save:
    """Weights to start from. Without a `folder` they are the first ones, which no job has saved.

    `label` is what the ledger calls them. `run` and `weight_version` are None if they were saved without the ledger.
    `drawn` counts the names that `job.draw` had given, and `pending` has those of them that were not yet retired.
    """

    folder: Path | None = None
    label: str = "start"
    run: str | None = None
    weight_version: int | None = None
    drawn: int = 0
    pending: Sequence[str] = ()


def read_save(folder: str | os.PathLike[str]) -> Save:
    folder = Path(folder)
    if not folder.is_dir():
        raise UsageError(f"there is no folder of saved weights at {folder}")
    if (note := folder / _NOTE).exists():
        try:
            return Save(folder, **json.loads(note.read_bytes()))
        except (TypeError, ValueError):
            raise UsageError(f"{note} is damaged. Delete it to start from these weights and reuse nothing") from None
    if (folder / _LABEL).exists():
        return Save(folder, (folder / _LABEL).read_text())
    written = max((file.stat().st_mtime_ns for file in _files(folder)), default=0)
    return Save(folder, f"unlabelled-{digest(folder.name, written)}")


def newest_save(folders: Iterable[str | os.PathLike[str]]) -> Save:
    """Of a trainer's folders, oldest first, the last whose save was not cut short. With none, the first weights."""
    if isinstance(folders, str | os.PathLike):
        raise UsageError("newest_save takes a list of folders, one for each save. read_save takes one")
    whole = next(filter(is_whole, reversed([*map(Path, folders)])), None)
    return Save() if whole is None else read_save(whole)


def is_whole(folder: Path) -> bool:
    """Most trainers delete older weights as the last part of a save. If that has begun, the new ones are all there."""
    try:
        before = json.loads((folder / UNFINISHED).read_bytes() or b"null")
    except FileNotFoundError:
        return folder.is_dir() and any(folder.iterdir())
    return before is not None and len(_files(folder / before["folder"])) < before["files"]


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def begin(save: Save, folder: Path, previous: Path | None) -> None:
    """`previous` is the folder that a restart would load until this one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    before = previous and {"folder": os.path.relpath(previous, folder), "files": len(_files(previous))}
    (folder / UNFINISHED).write_text(json.dumps(before) if previous and previous != folder else "")
    sync(folder)
    note = asdict(replace(save, pending=list(save.pending)))
    (folder / _NOTE).write_text(json.dumps({name: value for name, value in note.items() if name != "folder"}))


def end(folder: Path) -> None:
    """Most trainers do not sync what they save, and the ledger is about to delete the work that could rebuild it."""
    for path in (*folder.rglob("*"), folder, folder.parent):
        sync(path)
    (folder / UNFINISHED).unlink(missing_ok=True)
    sync(folder)
