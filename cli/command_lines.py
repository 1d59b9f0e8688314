"""Reading commands as they arrive, from a file or a pipe, and writing their answers."""

from __future__ import annotations

import codecs
import os
import queue
import select
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from prefix_ledger.core.errors import Invalid, UsageError
from prefix_ledger.core.fields import MAX_BATCH, MAX_LINE_BYTES
from prefix_ledger.core.validation import parse_line

_BLOCK_BYTES = 2**20
_READ_AHEAD_BLOCKS = 256  # a pipe gives 64 KiB at a time
_GATHER_BYTES = 16 * 2**20
_PAUSE_SECONDS = 0.002
_KEPT_OF_A_LINE = MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r") + 1


@contextmanager
def opened(file: str) -> Iterator[int]:
    if file == "-":
        if sys.stdin is None:
            raise UsageError("cannot read the commands: standard input is closed")
        yield sys.stdin.fileno()
        return
    try:
        stream = open(file, "rb", buffering=0)  # noqa: SIM115 - only this call's errors are the user's
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    with stream:
        yield stream.fileno()


def read_batches(descriptor: int) -> Iterator[tuple[list[int], list[object]]]:
    """Line numbers and what the lines hold, with an `Invalid` for a bad one. Blank lines are passed over."""
    count = 0
    for lines in _lines(_as_utf8(_arrivals(descriptor))):
        # A byte order mark may start any line, since files get concatenated.
        bare = (line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r") for line in lines)
        numbered = [(number, line) for number, line in enumerate(bare, count + 1) if not _is_blank(line)]
        count += len(lines)
        for start in range(0, len(numbered), MAX_BATCH):
            batch = numbered[start : start + MAX_BATCH]
            yield [number for number, _ in batch], [_parsed(line) for _, line in batch]


def _is_blank(line: bytes) -> bool:
    return not line or (len(line) <= MAX_LINE_BYTES and line.isspace())  # the end of a longer one was never seen


def _parsed(line: bytes) -> object:
    try:
        return parse_line(line)
    except Invalid as invalid:
        return invalid


def _read_block(descriptor: int) -> bytes:
    while True:
        try:
            return os.read(descriptor, _BLOCK_BYTES)
        except BlockingIOError:  # event loops hand their children non-blocking pipes
            select.select([descriptor], [], [])


def write_answers(lines: list[bytes]) -> None:
    """Past Python's buffer, which would try again at exit what could not be written now."""
    descriptor, unwritten = sys.stdout.fileno(), memoryview(b"\n".join([*lines, b""]))
    while unwritten:
        try:
            unwritten = unwritten[os.write(descriptor, unwritten) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def _arrivals(descriptor: int) -> Iterator[bytes]:
    """All that has arrived, whenever the input pauses.

    A thread reads ahead, so that the next batch gathers while this one is being committed.
    """
    blocks: queue.Queue[bytes | OSError] = queue.Queue(_READ_AHEAD_BLOCKS)

    def read() -> None:
        try:
            while block := _read_block(descriptor):
                blocks.put(block)
            blocks.put(b"")
        except OSError as error:
            blocks.put(error)

    threading.Thread(target=read, daemon=True).start()
    arrived = bytearray()
    patience: float | None = None
    while True:
        try:
            block = blocks.get(timeout=patience)
        except queue.Empty:
            yield bytes(arrived)
            arrived, patience = bytearray(), None
            continue
        if isinstance(block, OSError) or not block:
            yield bytes(arrived)
            if isinstance(block, OSError):
                raise UsageError(f"cannot read the commands: {block.strerror}")
            return
        arrived += block
        # A short block is all that its writer had to say, and waiting for more would only delay the answer.
        patience = _PAUSE_SECONDS if len(block) >= 4096 else 0
        if len(arrived) >= _GATHER_BYTES:
            yield bytes(arrived)
            arrived, patience = bytearray(), None


def _as_utf8(arrivals: Iterator[bytes]) -> Iterator[bytes]:
    """Recodes UTF-16, which Windows shells write. Broken text stays broken, so that only its own line is invalid."""
    head = b""
    while len(head) < 2 and (more := next(arrivals, None)) is not None:
        head += more
    if not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield from chain([head], arrivals)
        return
    decoder = codecs.getincrementaldecoder("utf-16")("surrogatepass")
    for arrived in chain([head], arrivals):
        yield decoder.decode(arrived).encode("utf-8", "surrogatepass")
    if decoder.getstate()[0]:
        yield b"\xff"


def _lines(arrivals: Iterable[bytes]) -> Iterator[list[bytes]]:
    """The lines that each arrival completes. Of one that is too long, just enough is kept to refuse it."""
    unfinished = bytearray()
    for arrived in arrivals:
        first, *others = arrived.split(b"\n")
        unfinished += first[: max(0, _KEPT_OF_A_LINE - len(unfinished))]
        if others:
            lines = [bytes(unfinished), *others[:-1]]
            unfinished = bytearray(others[-1])
            yield lines
    yield [bytes(unfinished)]
