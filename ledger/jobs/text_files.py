"""The one reader of text files, for the commands of `apply` and the prompts of `generate`."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefix_ledger.errors import UsageError

LONGEST_DOCUMENT = 2**26
"""In characters. JSON that is spread over lines has to be in memory whole."""

_PIECE = 2**20
_SEPARATOR = re.compile(r"\s*,?\s*")

Line = tuple[int, str]


def read_lines(
    file: io.BufferedReader[Any], longest: int, encoding: str | None = None
) -> Iterator[tuple[int, str | None]]:
    """Each line with its number and its ending, as soon as it has arrived. None stands for one that is too long.

    A byte that is not UTF-8 becomes a lone surrogate, so it spoils only its own line.
    """
    text = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), "surrogateescape", newline="")
    number, length = 1, 0
    pieces: list[str] = []
    try:
        while piece := text.readline(_PIECE):
            fitted, length = length <= longest, length + len(piece.rstrip("\r\n"))
            if length <= longest:
                pieces.append(piece)
            elif fitted:  # now, since its end may never come
                pieces.clear()
                yield number, None
            if piece.endswith(("\r", "\n")):
                if pieces:
                    yield number, _joined(pieces)
                number, length = number + 1, 0
    except UnicodeError:
        raise fault(number, f"from here on it is not valid {text.encoding.upper()}. Save the file as UTF-8") from None
    if pieces:
        yield number, _joined(pieces)


def _joined(pieces: list[str]) -> str:
    """Files that were put together have a byte order mark in the middle, and DOS tools end a file with Ctrl-Z."""
    line = "".join(pieces).lstrip("\ufeff")
    pieces.clear()
    body = line.rstrip()
    return body[:-1] + line[len(body) :] if body.endswith("\x1a") else line


def fault(line: int, cause: str) -> UsageError:
    """The cause never quotes the line."""
    return UsageError(f"line {line}: {cause}", {"line": line})


def read_document(lines: Iterable[Line]) -> list[Any]:
    """The items of a JSON array that is spread over lines, or JSON values that follow one another."""
    pieces, last, length = [], 1, 0
    for number, line in lines:
        pieces.append("\n" * (number - last) + line.rstrip())
        last, length = number, length + len(pieces[-1])
        if length > LONGEST_DOCUMENT:
            raise fault(number, f"one JSON document may have {LONGEST_DOCUMENT:,} characters. Use JSON Lines")
    text = "".join(pieces)
    pieces.clear()
    if not text.lstrip().startswith("["):
        return _values(text)
    with _explained(1):
        try:
            return list(json.loads(text, strict=False, object_pairs_hook=_without_repeats))
        except json.JSONDecodeError:
            with suppress(UsageError):  # an array that was edited by hand often has a comma too many or too few
                if text.endswith("]"):
                    return _values(text.lstrip()[1:-1])
            raise


def read_value(number: int, line: str) -> Any:
    """The JSON value that is one line. A comma may follow it."""
    with _explained(number):
        return _DECODER.decode(line.rstrip().removesuffix(","))


def _values(text: str) -> list[Any]:
    values, at = [], len(text) - len(text.lstrip())
    with _explained(1):
        while at < len(text):
            value, at = _DECODER.raw_decode(text, at)
            values.append(value)
            at = separator.end() if (separator := _SEPARATOR.match(text, at)) else at
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise KeyError
    return fields


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)


@contextmanager
def _explained(line: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
        hint = ". Is the file cut short?" if error.pos == len(error.doc) else ""
        raise fault(line + error.lineno - 1, cause + hint) from None
    except KeyError:
        raise fault(line, "an object in its JSON has the same field twice") from None
    except (RecursionError, ValueError):
        raise fault(line, "its JSON is nested too deeply, or has a number that is too long") from None
    except MemoryError:
        raise fault(line, "it has more values than fit in memory") from None
