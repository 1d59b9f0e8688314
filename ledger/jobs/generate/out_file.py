"""OUT, which only ever grows towards one final content.

A result is written only once a committed checkpoint holds it, and in order. So every launch of a run writes the same
bytes at the same offsets: a torn line is simply written again, and a fenced process that wakes up late does no harm.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import count
from pathlib import Path
from typing import NamedTuple

from prefix_ledger.errors import LedgerError, UsageError
from prefix_ledger.runtime.syncing import sync

_BLOCK = 2**20
LINE_OPENING = b'{"id"'


class Line(NamedTuple):
    data: bytes
    tokens: int
    finish_reason: str


class Receipt(NamedTuple):
    """What OUT durably began with when a checkpoint was prepared. It is part of the checkpoint's `meta`."""

    lines: int = 0
    tokens: int = 0
    bytes: int = 0
    sha256: str = hashlib.sha256().hexdigest()
    failed: int = 0
    skipped: int = 0

    def after(self, line: Line) -> Receipt:
        """Counts one more line. The caller has the running digest, and so must update `sha256` itself."""
        sizes = self.lines + 1, self.tokens + line.tokens, self.bytes + len(line.data)
        reason = line.finish_reason
        return Receipt(*sizes, self.sha256, self.failed + (reason == "error"), self.skipped + (reason == "skipped"))


def size_of(path: Path) -> int:
    """Gives the size of a file of results, or 0 where there is none."""
    with explained(UsageError, path):
        try:
            status = path.stat()
        except FileNotFoundError:
            return 0
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{path} is not a regular file, and a job can only be continued in one")
    return status.st_size


@contextmanager
def explained(kind: type[LedgerError], path: Path) -> Iterator[None]:
    """Turns the system's errors into ones that name the file of results."""
    try:
        yield
    except OSError as error:
        raise kind(f"cannot use {path} for the results: {error.strerror}") from None


def set_aside(path: Path) -> Path:
    """Renames the file, so that a mistaken --restart loses no result and a late writer harms no new one."""
    with explained(UsageError, path):
        path = path.resolve()
        names = (path.with_name(f"{path.name}.discarded-{number}") for number in count(1))
        return path.rename(next(name for name in names if not name.exists()))


class OutFile:
    def __init__(self, path: Path, origin: Path | None = None) -> None:
        """`origin` is the Parquet file whose lines these are, or will be."""
        self._path, self._origin = path, origin
        self._descriptor: int | None = None
        self._digest = hashlib.sha256()
        self.receipt = Receipt()

    def verify(self, receipt: Receipt, *, whole: bool = False) -> None:
        """Refuses a file that does not begin as the receipt says, or with `whole`, has more. It only reads."""
        if receipt.bytes < self.receipt.bytes:
            self._digest, self.receipt = hashlib.sha256(), Receipt()
        if (size := size_of(self._path)) < receipt.bytes:
            raise self._changed("is cut short" if size else "is missing or empty", receipt)
        following = b""
        if size:
            with explained(UsageError, self._path), self._path.open("rb") as file:
                file.seek(self.receipt.bytes)
                for start in range(self.receipt.bytes, receipt.bytes, _BLOCK):
                    self._digest.update(file.read(min(_BLOCK, receipt.bytes - start)))
                following = file.read(len(LINE_OPENING))
        if self._digest.hexdigest() != receipt.sha256:
            raise self._changed("has been edited or replaced", receipt)
        if following and (whole or not may_be_torn(following)):
            raise self._changed("has something that the job did not write", receipt)
        self.receipt = receipt

    def _changed(self, how: str, receipt: Receipt) -> UsageError:
        name = f"{self._path}" if self._origin is None else f"{self._path} or {self._origin}"
        return UsageError(
            f"{name} {how}: the job had written {receipt.lines:,} lines ({receipt.bytes:,} bytes) there. "
            "Put it back as it was, discard the job with --restart, or start a new one with another --run and -o"
        )

    def open(self) -> None:
        with explained(UsageError, self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            sync(self._path.resolve().parent)

    def drop_what_follows(self) -> None:
        """Cuts the file back to its receipt."""
        with explained(UsageError, self._path):
            os.ftruncate(descriptor := self._still_in_place(), self.receipt.bytes)
            os.fsync(descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _still_in_place(self) -> int:
        if self._descriptor is None:
            raise LedgerError(f"{self._path} is not open")
        status = os.fstat(self._descriptor)
        in_place = self._path.exists() and os.path.samestat(status, self._path.stat())
        if not in_place or status.st_size < self.receipt.bytes:
            raise self._changed("was removed, replaced or cut short while the job ran", self.receipt)
        return self._descriptor

    def extend(self, lines: list[Line]) -> None:
        """Returns once the lines are durable."""
        data, start = b"".join(line.data for line in lines), self.receipt.bytes
        with explained(LedgerError, self._path):
            descriptor = self._still_in_place()
            self._require_no_strangers(os.pread(descriptor, len(data), start), [line.data for line in lines])
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], start + written)
            os.fsync(descriptor)
        self._digest.update(data)
        self.receipt = reduce(Receipt.after, lines, self.receipt)._replace(sha256=self._digest.hexdigest())

    def _require_no_strangers(self, existing: bytes, lines: list[bytes]) -> None:
        """An earlier launch may have written any part of these lines, and a power cut may have left holes in them."""
        at = 0
        for number, line in enumerate(lines, self.receipt.lines + 1):
            found = existing[at : at + len(line)]
            differs = not line.startswith(found) and b"\0" not in found
            if differs and self._has_whole_line_from(self.receipt.bytes + at):
                raise self._changed(f"has a line {number:,} that the job did not write", self.receipt)
            at += len(line)

    def _has_whole_line_from(self, start: int) -> bool:
        descriptor = self._still_in_place()
        blocks = range(start, os.fstat(descriptor).st_size, _BLOCK)
        return any(b"\n" in os.pread(descriptor, _BLOCK, at) for at in blocks)

    def conclude(self) -> None:
        """After the last line: drops what is left of a torn one, and reads the whole file back."""
        receipt = self.receipt
        with explained(LedgerError, self._path):
            if not self._has_whole_line_from(receipt.bytes):
                self.drop_what_follows()
        self._digest, self.receipt = hashlib.sha256(), Receipt()
        self.verify(receipt, whole=True)


def may_be_torn(opening: bytes) -> bool:
    return LINE_OPENING.startswith(opening.partition(b"\0")[0])
