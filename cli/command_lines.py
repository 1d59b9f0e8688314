"""Reading commands as they arrive, from a file or a pipe, and writing their answers."""

from __future__ import annotations

import io
import os
import re
import select
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from prefix_ledger.core.errors import Invalid, UsageError
from prefix_ledger.core.fields import MAX_BATCH, MAX_LINE_BYTES
from prefix_ledger.core.validation import parse_line
from prefix_ledger.jobs.text_files import NOT_TEXT, Line, fault, read_document, read_lines

_BATCH_CHARACTERS = 2**24
_OPENS_ARRAY = re.compile(r"\s*+\[\s*+(\{|\]|$)")
_TOO_LONG = "a line must be at most 256 MiB"

_Lines = Iterator[tuple[int, str | None]]


def open_commands(name: str) -> io.BufferedReader[Any]:
    """`read_batches` closes it. Standard input gets a reader of its own, which a thread may still be in at exit."""
    if name == "-" and sys.stdin is None:
        raise UsageError("cannot read the commands: standard input is closed")
    try:
        file = open(os.dup(sys.stdin.fileno()) if name == "-" else name, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    os.set_blocking(file.fileno(), True)  # event loops hand their children pipes that do not wait
    return file


def read_batches(
    file: io.BufferedReader[Any], prepare: Callable[[object], object] = lambda value: value
) -> Iterator[tuple[Sequence[int], list[object]]]:
    """Line numbers and what the lines hold, with an `Invalid` for a bad one. Blank lines are passed over.

    An array's commands have their places in it, from 1, as their numbers. A line's value goes through `prepare` on the
    thread that reads ahead.
    """
    lines = _command_lines(file)
    first = list(islice(lines, 1))
    if first and _OPENS_ARRAY.match(opening := first[0][1] or ""):
        commands = _parsed(opening)
        if not isinstance(commands, list):
            # It is read to its end, so that none of it is applied unless all of it can be.
            commands = read_document(map(_sound, chain(first, lines)))
        first = []
        for start in range(0, len(commands), MAX_BATCH):
            yield range(1, len(commands) + 1)[start : start + MAX_BATCH], commands[start : start + MAX_BATCH]
    for batch in _arrivals((number, prepare(_parsed(line)), len(line or "")) for number, line in chain(first, lines)):
        yield [number for number, _ in batch], [value for _, value in batch]


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read the commands: {error.strerror}") from None


def _command_lines(file: io.BufferedReader[Any]) -> _Lines:
    """To JSON a bare CR is also a space, so it ends a line only after the brace that may close a command."""
    begun, first = io.StringIO(), 0
    with file, _explaining_failure():
        for number, line in read_lines(file, MAX_LINE_BYTES):
            if line and first:
                begun.write(line)
            if line and line.endswith("\r") and line.rstrip()[-1:] != "}" and begun.tell() <= MAX_LINE_BYTES:
                if not (first or line.isspace()):
                    first = number
                    begun.write(line)
                continue
            if first:
                number, line, begun, first = first, line and begun.getvalue(), io.StringIO(), 0
            if line is None or line.strip():
                yield number, line
    if first:
        yield first, begun.getvalue()


def _sound(line: tuple[int, str | None]) -> Line:
    number, text = line
    if text is None or NOT_TEXT.search(text):
        raise fault(number, _TOO_LONG if text is None else "it is not UTF-8 text, or has a NUL. Save the file as UTF-8")
    return number, text


def _parsed(line: str | None) -> object:
    if line is None:
        return Invalid(_TOO_LONG)
    try:
        return parse_line(line.rstrip("\r\n").encode(errors="surrogatepass"))
    except Invalid as invalid:
        if NOT_TEXT.search(line):
            return Invalid(f"{invalid.message}. It is not UTF-8 text, or has a NUL: save the file as UTF-8")
        hint = ". A command must be whole on one line, or in an array" if line.strip() == "{" else ""
        return Invalid(invalid.message + hint, invalid.details)


def _arrivals(lines: Iterator[tuple[int, object, int]]) -> Iterator[list[tuple[int, object]]]:
    """All the lines that have arrived. A thread reads ahead, so the next batch gathers while this one commits."""
    changed = threading.Condition()
    batch: list[tuple[int, object]] = []
    characters = 0
    ending: list[Exception | None] = []

    def read() -> None:
        nonlocal characters
        error = None
        try:
            for number, value, length in lines:
                with changed:
                    while len(batch) >= MAX_BATCH or characters >= _BATCH_CHARACTERS:
                        changed.wait()
                    batch.append((number, value))
                    characters += length
                    if len(batch) == 1:
                        changed.notify()
        except Exception as raised:
            error = raised
        with changed:
            ending.append(error)
            changed.notify()

    threading.Thread(target=read, daemon=True).start()
    while True:
        with changed:
            while not (batch or ending):
                changed.wait()
            taken, batch, characters = batch, [], 0
            changed.notify()
        if taken:
            yield taken
        elif ending[0] is None:
            return
        else:
            raise ending[0]


def write_answers(lines: list[bytes]) -> None:
    """Past Python's buffer, which would try again at exit what could not be written now."""
    descriptor, unwritten = sys.stdout.fileno(), memoryview(b"\n".join([*lines, b""]))
    while unwritten:
        try:
            unwritten = unwritten[os.write(descriptor, unwritten) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
