"""Reading commands as they arrive, from a file or a pipe."""

from __future__ import annotations

import codecs
import os
import queue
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


@contextmanager
def opened(file: str) -> Iterator[int]:
    if file == "-":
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
        numbered = [(number, line) for number, line in enumerate(lines, count + 1) if line and not line.isspace()]
        count += len(lines)
        for start in range(0, len(numbered), MAX_BATCH):
            batch = numbered[start : start + MAX_BATCH]
            yield [number for number, _ in batch], [_parsed(line) for _, line in batch]


def _parsed(line: bytes) -> object:
    try:
        return parse_line(line.removeprefix(codecs.BOM_UTF8))  # on any line, since files get concatenated
    except Invalid as invalid:
        return invalid


def _arrivals(descriptor: int) -> Iterator[bytes]:
    """All that has arrived, whenever the input pauses.

    A thread reads ahead, so that the next batch gathers while this one is being committed.
    """
    blocks: queue.Queue[bytes | OSError] = queue.Queue(_READ_AHEAD_BLOCKS)

    def read() -> None:
        try:
            while block := os.read(descriptor, _BLOCK_BYTES):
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
        unfinished += first[: max(0, MAX_LINE_BYTES + 4 - len(unfinished))]
        if others:
            lines = [bytes(unfinished), *others[:-1]]
            unfinished = bytearray(others[-1])
            yield lines
    yield [bytes(unfinished)]
