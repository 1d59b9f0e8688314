"""The one reader of text files, for the commands of `apply` and the prompts of `generate`."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from prefix_ledger.errors import UsageError

LONGEST_DOCUMENT = 2**26
"""In characters. JSON that is spread over lines has to be in memory whole."""

NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MARKS = "\ufeff\x1a"  # files that were joined have a byte order mark in the middle, and `copy` ends them with Ctrl-Z

Line = tuple[int, str]


def read_lines(
    file: io.BufferedReader[Any], longest: int, encoding: str | None = None
) -> Iterator[tuple[int, str | None]]:
    """Each line with its number and its ending, as soon as it has arrived. None stands for one that is too long.

    A byte that is not UTF-8 becomes a lone surrogate, so it spoils only its own line.
    """
    text = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), "surrogateescape", newline="")
    number = 1
    try:
        while line := text.readline(longest + len("\r\n")):
            if len(line) <= longest or line[longest] in "\r\n":
                yield number, line.strip(_MARKS)
            else:
                yield number, None  # now, since its end may never come
                while line and line[-1] not in "\r\n":
                    line = text.readline(2**20)
            number += 1
    except UnicodeError:
        raise fault(number, f"from here on it is not valid {text.encoding.upper()}. Save the file as UTF-8") from None


def fault(line: int, cause: str) -> UsageError:
    """The cause never quotes the line."""
    return UsageError(f"line {line}: {cause}", {"line": line})


def read_document(lines: Iterable[Line]) -> Any:
    """The one JSON value that these lines hold. Blank lines may be missing from them."""
    text, last = io.StringIO(), 1
    for number, line in lines:
        text.write("\n" * (number - last) + line.rstrip("\r\n"))
        last = number
        if text.tell() > LONGEST_DOCUMENT:
            raise fault(number, f"one JSON document may have {LONGEST_DOCUMENT:,} characters. Use JSON Lines")
    return read_value(1, text.getvalue())


def read_value(number: int, text: str) -> Any:
    """The JSON value of a text that begins on the line with this number."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg.removesuffix(' at')}, column {error.colno})"
        raise fault(number + error.lineno - 1, cause + _hint(error)) from None
    except KeyError:
        raise fault(number, "an object in its JSON has the same field twice") from None
    except (RecursionError, ValueError):
        raise fault(number, "its JSON is nested too deeply, or has a number that is too long") from None
    except MemoryError:
        raise fault(number, "it has more values than fit in memory") from None


def _hint(error: json.JSONDecodeError) -> str:
    if error.msg == "Extra data":
        return ". Put the values in one array, or each on one line with no comma after it"
    if error.pos == len(error.doc):
        return ". Is the file cut short?"
    return ". Is there a comma too many before it?" if error.doc[error.pos] in "]}" else ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise KeyError
    return fields


# It is `json.loads`, which would build a decoder for each line. Without `strict`, a text may have a plain tab in it.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
