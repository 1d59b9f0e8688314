"""Reading commands as they arrive, from a file or a pipe, and writing their answers."""

from __future__ import annotations

import codecs
import os
import queue
import re
import select
import stat
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

from prefix_ledger.core.errors import Invalid, UsageError
from prefix_ledger.core.fields import MAX_BATCH, MAX_LINE_BYTES
from prefix_ledger.core.validation import parse_line, parse_plain_lines
from prefix_ledger.runtime.cycle_collector import no_cycle_search

_BLOCK_BYTES = 2**20
_PIPE_BLOCK_BYTES = 2**16
_GATHER_BYTES = 16 * 2**20
_PAUSE_SECONDS = 0.002
_KEPT_OF_A_LINE = MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r") + 1
_UTF16_BY_START = {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    b"{\0": "utf-16-le",
    b"\0{": "utf-16-be",
}
_OPENS_ARRAY = re.compile(rb"\s*+\[\s*+(\{|$)")
_ONE_A_LINE = "Write one command a line, as `jq -c '.[]'` does"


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


def read_batches(descriptor: int) -> Iterator[tuple[Sequence[int], list[object]]]:
    """Line numbers and what the lines hold, with an `Invalid` for a bad one. Blank lines are passed over."""
    count, begun = 0, False
    for lines in _lines(_as_utf8(_arrivals(descriptor))):
        if 0 < len(lines) <= MAX_BATCH:
            with no_cycle_search(len(lines)):
                plain = parse_plain_lines(lines)
            if plain:
                yield range(count + 1, count + 1 + len(lines)), plain
                count, begun = count + len(lines), True
                continue
        # A byte order mark may start any line, since files get concatenated.
        bare = (line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r") for line in lines)
        numbered = ((number, line) for number, line in enumerate(bare, count + 1) if not _is_blank(line))
        count += len(lines)
        while batch := list(islice(numbered, MAX_BATCH)):
            with no_cycle_search(len(batch)):
                values = [_parsed(line) for _, line in batch]
            if not begun:
                _refuse_spread_array(*batch[0], values[0])
                begun = True
            yield [number for number, _ in batch], values


def _is_blank(line: bytes) -> bool:
    return not line or (len(line) <= MAX_LINE_BYTES and line.isspace())  # the end of a longer one was never seen


def _refuse_spread_array(number: int, line: bytes, value: object) -> None:
    """Read line by line, its last command would be applied without the others, since it alone has no comma."""
    if isinstance(value, Invalid) and "EOF while parsing" in value.message and _OPENS_ARRAY.match(line):
        raise UsageError(f"line {number} opens a JSON array, so nothing was applied. {_ONE_A_LINE}")


def _parsed(line: bytes) -> object:
    try:
        value = parse_line(line)
    except Invalid as invalid:
        return Invalid(invalid.message + _likely_cause(line), invalid.details)
    if isinstance(value, list):
        return Invalid(f"a command must be a JSON object, and this is an array. {_ONE_A_LINE}")
    return value


def _likely_cause(line: bytes) -> str:
    """What the way that a file was saved has to do with a line that does not parse."""
    if len(line) > MAX_LINE_BYTES:
        return ""
    if b"\0" in line or not _is_utf8(line):
        return ". It is not UTF-8 text, or has a NUL: save the file as UTF-8"
    if b"}\r" in line:  # Inside a line, JSON takes a CR for a space, so it cannot also end one.
        return ". It has a bare CR: end each line with LF or CRLF"
    return ". A command must be whole on one line" if line.strip() == b"{" else ""


def _is_utf8(line: bytes) -> bool:
    try:
        return line.isascii() or bool(line.decode())
    except UnicodeError:
        return False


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
    block_bytes = _BLOCK_BYTES if stat.S_ISREG(os.fstat(descriptor).st_mode) else _PIPE_BLOCK_BYTES
    blocks: queue.Queue[bytes | OSError] = queue.Queue(_GATHER_BYTES // block_bytes)

    def read(own: int) -> None:
        try:
            while block := _read_block(own):
                blocks.put(block)
            blocks.put(b"")
        except OSError as error:
            blocks.put(error)
        finally:
            os.close(own)

    # The thread may outlive the caller's descriptor, whose number could by then be another file's.
    threading.Thread(target=read, args=[os.dup(descriptor)], daemon=True).start()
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
    if (encoding := _UTF16_BY_START.get(head[:2])) is None:
        yield from chain([head], arrivals)
        return
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    for arrived in chain([head], arrivals):
        yield decoder.decode(arrived).encode("utf-8", "surrogatepass")
    if decoder.getstate()[0]:
        yield b"\xff"


def _lines(arrivals: Iterable[bytes]) -> Iterator[list[bytes]]:
    """The lines that each arrival completes.

    One that is too long is given as soon as there is enough of it to refuse, since its end may never come.
    """
    unfinished, given = bytearray(), False
    for arrived in arrivals:
        lines = arrived.split(b"\n")
        if not given:
            unfinished += lines[0][: max(0, _KEPT_OF_A_LINE - len(unfinished))]
        if len(lines) > 1:
            lines[:1] = [] if given else [bytes(unfinished)]
            unfinished, given = bytearray(lines.pop()), False
            yield lines
        elif len(unfinished) >= _KEPT_OF_A_LINE:
            lines, unfinished, given = [bytes(unfinished)], bytearray(), True
            yield lines
    yield [bytes(unfinished)]
