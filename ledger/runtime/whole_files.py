"""Writing a file so that its name holds all of it or none, even after a kill or a power cut."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import IO

from prefix_ledger.core.errors import LedgerError, UsageError
from prefix_ledger.runtime.syncing import sync


def holds_something(path: Path) -> bool:
    """Says whether a file with contents has this name. A folder or a device is an error, since it is never replaced."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file")
        return path.exists() and path.stat().st_size > 0
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _take_draft(draft: Path, path: Path) -> IO[bytes]:
    """Opens and locks the draft. Its name follows from the file's, so a second try reuses what a killed one left."""
    try:
        file = os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666), "wb")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        ours = os.path.samestat(os.fstat(file.fileno()), draft.stat())  # or its last holder has just renamed it
    except (BlockingIOError, FileNotFoundError):
        ours = False
    except OSError:  # a file system without locks
        ours = True
    if not ours:
        file.close()
        raise LedgerError(f"another process is writing {path}")
    return file


@contextmanager
def written_whole(path: Path, approve: Callable[[Path], None] = lambda draft: None) -> Iterator[IO[bytes]]:
    """Gives a draft to write. Once that is durable, and `approve(draft)` has not raised, it takes the name."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".prefix-ledger-{sha256(os.fsencode(path.name)).hexdigest()[:16]}.partial")
    file = _take_draft(draft, path)
    try:
        try:
            file.truncate()
            yield file
            file.flush()
            os.fsync(file.fileno())
            approve(draft)
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        sync(path.parent)
    except OSError as error:
        raise LedgerError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):  # on a full disk, closing tries the failed write again
            file.close()
