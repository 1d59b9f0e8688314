"""Making what is already written durable."""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path

NOT_SUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP}


def sync(path: Path) -> None:
    """Makes a file or a folder's list of names durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        (sync_folder if stat.S_ISDIR(os.fstat(descriptor).st_mode) else os.fsync)(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such call. Their server already has the entry.
        if error.errno not in {errno.EINVAL, *NOT_SUPPORTED}:
            raise
