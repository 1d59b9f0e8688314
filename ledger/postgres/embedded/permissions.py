"""Folders that other users cannot enter, and file locks that end with their holder."""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefix_ledger.core.errors import UsageError


def own_folder(folder: Path, mode: int = 0o700) -> None:
    """Makes the folder with this mode, or checks that the one already there is under this user's control."""
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
        link, target = folder.lstat(), folder.stat()
    except OSError as error:
        raise UsageError(f"cannot use {folder} as a folder: {error.strerror}") from error
    if target.st_uid != os.geteuid() or link.st_uid not in (0, os.geteuid()):
        raise UsageError(f"{folder} belongs to another user, who could read or replace what is kept there")
    if target.st_mode & stat.S_IWOTH and not target.st_mode & stat.S_ISVTX:
        raise UsageError(f"any user can replace what is kept in {folder}: close it with `chmod o-w`")


def closed_folder(folder: Path) -> None:
    own_folder(folder)
    folder.chmod(0o700)


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for every other holder, thread or process."""
    with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing would not be enough if another thread had forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def inheritable_lock(path: Path) -> Iterator[int]:
    """A descriptor that keeps the lock for as long as any process that inherits it lives."""
    with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor


def is_locked(path: Path) -> bool:
    try:
        with opened(path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
