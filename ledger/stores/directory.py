"""A store in a local or shared file system.

Below the store's own path, which may be a symlink, every step is taken from an open folder and follows no symlink.
So nothing outside the run's folder is read or deleted, however the folder changes meanwhile.
"""

from __future__ import annotations

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path

from prefix_ledger.core.errors import PayloadCorrupt, PayloadError, PayloadMissing, StoreUnreachable, WrongStore
from prefix_ledger.runtime.syncing import NOT_SUPPORTED, sync, sync_folder
from prefix_ledger.stores.base import Entry, Range, Store, stays_inside
from prefix_ledger.stores.registry import file_path

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG}
_NO_RENAMES = {errno.EPERM, *NOT_SUPPORTED}
_NO_HARD_LINKS = {errno.EMLINK, *_NO_RENAMES}


class _Outside(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ELOOP, "the path has a symlink or leads out of the run's folder")


class DirectoryStore(Store):
    def __init__(self, url: str, run: str) -> None:
        self._path = Path(file_path(url), run)
        self._durable_folders: set[str] = set()

    def __str__(self) -> str:
        return str(self._path)

    def create(self) -> None:
        with self._reporting("create"):
            missing = [folder for folder in self._path.parents if not folder.exists()]
            for folder in [*reversed(missing), self._path]:
                with suppress(FileExistsError):
                    folder.mkdir()
                sync(folder.parent)

    def remove_if_empty(self) -> None:
        with self._reporting("remove"), _unless_absent(), self._folder("") as top:
            for _, folders, _, parent in os.fwalk(topdown=False, dir_fd=top):
                for name in folders:
                    with suppress(OSError):
                        os.rmdir(name, dir_fd=parent)
        with suppress(OSError):
            self._path.rmdir()

    def put(self, name: str, data: bytes) -> bool:
        path, _, leaf = name.rpartition("/")
        with self._reporting("write to"), self._folder(_checked(name, path), make=True) as folder:
            partial = _partial_name(leaf)
            try:
                _write_file(folder, partial, data)
                # NFS answers "exists" to a link that it had to send twice, so look at what is there.
                stored = _publish(folder, partial, leaf) or self.read([Range(name, 0, len(data) + 1)])[0] == data
            finally:
                with suppress(OSError):
                    os.unlink(partial, dir_fd=folder)
            sync_folder(folder)
            return stored

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | PayloadError]:
        results: list[bytes | PayloadError] = []
        with self._reporting("read from"):
            for name, group in groupby(ranges, key=lambda wanted: wanted.name):
                results += self._read_object(name, tuple(group))
        return results

    def _read_object(self, name: str, ranges: Sequence[Range]) -> Sequence[bytes | PayloadError]:
        path, _, leaf = name.rpartition("/")
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # A named pipe must not hang the reader.
        try:
            with self._folder(_checked(name, path)) as folder, _closing(os.open(leaf, flags, dir_fd=folder)) as file:
                status = os.fstat(file)
                if stat.S_ISREG(status.st_mode):
                    return [_read_range(file, wanted, status.st_size) for wanted in ranges]
        except OSError as error:
            if error.errno == errno.ELOOP:
                return [PayloadCorrupt(f"{name!r} is not read, because {_Outside().strerror}")] * len(ranges)
            if error.errno not in _ABSENT:
                raise
        return [PayloadMissing(f"The store has no {name!r}")] * len(ranges)

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        found = {}
        with self._reporting("read from"):
            for path, leaves in _by_folder(names).items():
                with _unless_absent(), self._folder(path) as folder:
                    for name, leaf in leaves.items():
                        with _unless_absent():
                            status = os.stat(leaf, dir_fd=folder, follow_symlinks=False)
                            if stat.S_ISREG(status.st_mode):
                                found[name] = status.st_size
        return found

    def list(self) -> Iterator[Entry]:
        return self._walk([""])

    def list_folder(self, path: str) -> Iterator[Entry]:
        return self._walk([path] if stays_inside(path) else [])

    def _walk(self, paths: Sequence[str]) -> Iterator[Entry]:
        pending = [*paths]
        with self._reporting("list"):
            while pending:
                path = pending.pop()
                with _unless_absent(), self._folder(path) as folder, os.scandir(folder) as entries:
                    for entry in entries:
                        name = f"{path}/{entry.name}" if path else entry.name
                        with _unless_absent():
                            if entry.is_dir(follow_symlinks=False):
                                pending.append(name)
                            elif entry.is_file(follow_symlinks=False):
                                yield Entry(name, entry.stat(follow_symlinks=False).st_size)

    def delete(self, names: Sequence[str]) -> dict[str, str]:
        failed = {name: _reason(_Outside()) for name in names if not stays_inside(name)}
        for path, leaves in _by_folder(names).items():
            try:
                with self._folder(path) as folder:
                    for name, leaf in leaves.items():
                        try:
                            os.unlink(leaf, dir_fd=folder)
                        except OSError as error:
                            if error.errno not in _ABSENT:
                                failed[name] = _reason(error)
                    sync_folder(folder)  # Or a power cut could bring back what the ledger records as deleted.
            except OSError as error:
                if error.errno not in _ABSENT:
                    failed.update(dict.fromkeys(leaves, _reason(error)))
        return failed

    @contextmanager
    def _folder(self, path: str, *, make: bool = False) -> Iterator[int]:
        """Opens a folder within the run's. The run's own is never made here: if it has gone, so has its mark."""
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(_closing(_open_folder(str(self._path), None)))
            except _Outside:
                advice = "Link the whole store instead, or use a bind mount"
                raise WrongStore(f"The run's folder {self} is a symlink, which is never followed. {advice}") from None
            for part in path.split("/") if path else ():
                # Another process may have made the folder, and died before syncing its parent.
                if make and (_make_folder(folder, part) or path not in self._durable_folders):
                    sync_folder(folder)
                folder = stack.enter_context(_closing(_open_folder(part, folder)))
            if make:
                self._durable_folders.add(path)
            yield folder

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreUnreachable(f"Could not {verb} the store at {self}: {_reason(error)}") from error


def _reason(error: OSError) -> str:
    return error.strerror or str(error)


def _checked(name: str, path: str) -> str:
    if not stays_inside(name):
        raise _Outside
    return path


def _by_folder(names: Sequence[str]) -> dict[str, dict[str, str]]:
    folders: dict[str, dict[str, str]] = defaultdict(dict)
    for name in filter(stays_inside, names):
        path, _, leaf = name.rpartition("/")
        folders[path][name] = leaf
    return folders


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT and not isinstance(error, _Outside):
            raise


def _open_folder(name: str, parent: int | None) -> int:
    try:
        return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except OSError as error:
        # Linux gives a symlink the same error as a file.
        if error.errno in (errno.ENOTDIR, errno.ELOOP) and stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            raise _Outside from None
        raise


def _make_folder(parent: int, name: str) -> bool:
    try:
        os.mkdir(name, dir_fd=parent)
    except FileExistsError:
        return False
    return True


def _partial_name(name: str) -> str:
    return f".{os.fsdecode(os.fsencode(name)[:200])}.{os.urandom(8).hex()}.partial"


def _write_file(folder: int, name: str, data: bytes) -> None:
    with _closing(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)) as file:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(file, rest) :]
        os.fsync(file)


def _publish(folder: int, partial: str, name: str) -> bool:
    """Gives a finished file its name, unless that is taken."""
    with suppress(FileExistsError):
        try:
            os.link(partial, name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            _publish_by_rename(folder, partial, name)
        return True
    return False


def _publish_by_rename(folder: int, partial: str, name: str) -> None:
    """A rename would overwrite, so an empty file first wins the name. It must not stay there if the rename fails."""
    moved = _partial_name(name)
    try:
        # A trial, since a file system that cannot rename, such as a mounted bucket, may not delete either.
        os.rename(partial, moved, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError as error:
        if error.errno not in _NO_RENAMES:
            raise
        raise WrongStore(
            "The store's file system can neither link nor rename a file, so it cannot hold a store. "
            "If it is a mounted bucket, use the bucket's own URL, such as s3://bucket/prefix"
        ) from None
    try:
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder))
        try:
            os.rename(moved, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            if not os.lstat(name, dir_fd=folder).st_size:  # NFS can report a failure for a rename that it made.
                os.unlink(name, dir_fd=folder)
            raise
    finally:
        with suppress(OSError):
            os.unlink(moved, dir_fd=folder)


def _read_range(file: int, wanted: Range, size: int) -> bytes:
    position, end = wanted.start, size if wanted.end is None else min(wanted.end, size)
    parts = []
    while position < end and (part := os.pread(file, end - position, position)):
        parts.append(part)
        position += len(part)
    return b"".join(parts)
