"""Which files a function may read, judging by the texts that it holds, and what is in them.

Watching what it opens would take an audit hook, which is process-wide and cannot be removed. A file that is taken for
an input by mistake costs only one more call of the function, so a doubtful one counts.
"""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

# These bound the work, which is done before and after each call.
_MOST_HASHED = 2**18  # bytes of a file. A larger one goes by its size and its time
_MOST_FOLDERS = 32
_MOST_MATCHES = 1024

_ENDING = re.compile(r"\.[A-Za-z]\w{0,9}")
_FILE_NAME = re.compile(rf"[^\s]+{_ENDING.pattern}")
_GLOBS = {"glob", "iglob", "rglob"}
_LISTINGS = {"listdir", "iterdir", "scandir", "walk", "rglob"}


def looks_like_a_file(text: str) -> bool:
    return len(text) < 1024 and _FILE_NAME.fullmatch(text) is not None


def named_files(texts: Collection[str], mentioned: set[str]) -> Iterator[tuple[str, Sequence[object]]]:
    """For each text that is or could be a file's name or a pattern, what it now finds, from any folder among them."""
    paths = sorted(os.path.expanduser(text) for text in texts if len(text) < 1024 and text.isprintable())
    folders = _folders(paths)
    for path in paths:
        if "*" in path and mentioned & _GLOBS:
            yield path, [_matches(_inside(glob.escape(folder), path)) for folder in folders]
        elif _ENDING.fullmatch(path):  # as in f"{folder}/{task}.json"
            yield f"*{path}", [_matches(f"{glob.escape(folder)}/*{path}") for folder in folders[1:]]
        elif (found := list(_contents(_inside(folder, path) for folder in folders))) or looks_like_a_file(path):
            yield path, found
    if mentioned & _LISTINGS:
        yield from ((f"in {folder}", [_matches(f"{glob.escape(folder)}/**")]) for folder in folders[1:])


def _inside(folder: str, path: str) -> str:
    """The empty folder is the current one. An f-string leaves a slash at the start of what follows a folder."""
    return f"{folder.rstrip('/')}/{path.lstrip('/')}" if folder else path


def _folders(paths: list[str]) -> list[str]:
    folders = [""]
    for folder in islice(folders, _MOST_FOLDERS):
        folders += filter(os.path.isdir, (_inside(folder, path) for path in paths if path.strip("./")))
    return folders[:_MOST_FOLDERS]


def _contents(paths: Iterator[str]) -> Iterator[object]:
    for file in filter(os.path.isfile, paths):
        with suppress(OSError):
            is_small = os.path.getsize(file) <= _MOST_HASHED
            yield hashlib.sha256(Path(file).read_bytes()).hexdigest() if is_small else _stamp(file)


def _matches(pattern: str) -> list[object]:
    found: list[object] = []
    for file in sorted(islice(glob.iglob(pattern, recursive=True), _MOST_MATCHES)):
        with suppress(OSError):
            found.append((os.path.basename(file), _stamp(file)))
    return found


def _stamp(file: str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns
