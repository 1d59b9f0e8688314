"""Reading a file of prompts as people save it: JSON Lines, a JSON array, or text with a prompt a line."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from prefix_ledger.errors import UsageError

MAX_CHARACTERS = 2**26  # of a line, and of a file that is one JSON document

_JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
_OTHER_SUFFIXES = frozenset({".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".rtf", ".docx"})
_OPENS_JSON = re.compile(r"""\s*(\[\s*)?(\{\s*["']|\{$)|\s*\[(\s*"|$)""")
_UNDECODABLE = re.compile("[\0\ud800-\udfff]")
_SPACE = re.compile(r"\s*")
_FIELDS = ("id", "prompt", "messages")

Lines = Iterator[tuple[int, str]]


class Prompt(NamedTuple):
    line: int
    id: str | int | float
    content: str | list[dict[str, Any]]


class _Fault(Exception):
    """A line's number and what is wrong there. It never quotes the line."""


def read_prompts(path: Path) -> Iterator[Prompt]:
    """A prompt without an id has its place among the prompts, counted from 0."""
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise UsageError(f"{path} is a {path.suffix} file. Save the prompts as JSON Lines, or as text with one a line")
    lines_by_id: dict[str, int] = {}
    try:
        with path.open("rb") as file:
            for line, record in _records(_lines(file), path.suffix.lower() in _JSON_SUFFIXES):
                prompt = _prompt(line, record, default_id=len(lines_by_id))
                if (earlier := lines_by_id.get(str(prompt.id))) is not None:
                    raise _Fault(line, f"its id is also that of line {earlier}. Give every prompt an id of its own")
                lines_by_id[str(prompt.id)] = line
                yield prompt
    except _Fault as fault:
        raise UsageError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None
    except OSError as error:
        raise UsageError(f"cannot read the prompts in {path}: {error.strerror}") from None
    if not lines_by_id:
        raise UsageError(f"{path} has no prompts")


def _lines(file: io.BufferedReader) -> Lines:
    """Those that are not blank, with their numbers and without the space at their end."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    text = io.TextIOWrapper(file, encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    number = 0
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise _Fault(number, f"it is longer than {MAX_CHARACTERS:,} characters")
            if _UNDECODABLE.search(line):
                raise _Fault(number, "it is not UTF-8 text, or has a NUL. Save the file as UTF-8")
            # Joined files have a byte order mark in the middle, and DOS tools end a file with Ctrl-Z.
            if kept := line.lstrip("\ufeff").rstrip().removesuffix("\x1a"):
                yield number, kept
    except UnicodeError:
        raise _Fault(number + 1, f"from here on it is not valid {encoding.upper()}. Save the file as UTF-8") from None


def _records(lines: Lines, named_json: bool) -> Iterator[tuple[int, Any]]:
    if (first := next(lines, None)) is None:
        return
    lines = chain([first], lines)
    opening = first[1].strip()
    if not (named_json or _OPENS_JSON.match(opening)):
        yield from _text_records(lines)
    elif opening.startswith("[") or opening == "{":
        yield from _Document(lines).records()
    else:
        for number, line in lines:
            record, end = _decoded(line, _after_space(line, 0), number)
            if line[end:].strip() not in ("", ","):
                raise _Fault(number, f"there is more after its JSON value, at column {end + 1}")
            yield number, record


def _text_records(lines: Lines) -> Lines:
    for number, line in lines:
        if re.match(r'\s*\{.*"(prompt|messages)"\s*:.*\}$', line[:1000] + line[1000:][-1:]):
            raise _Fault(number, "it is JSON, but the file begins as text. Remove what comes before the JSON")
        yield number, line


class _Document:
    """JSON that is spread over lines: an array, or indented objects one after another."""

    def __init__(self, lines: Lines) -> None:
        text, last = io.StringIO(), 1
        for number, line in lines:
            text.write("\n" * (number - last) + line)
            last = number
            if text.tell() > MAX_CHARACTERS:
                raise _Fault(number, f"one JSON document may have {MAX_CHARACTERS:,} characters. Use JSON Lines")
        self._text, self._at, self._line = text.getvalue(), 0, 1

    def _move_to(self, end: int) -> None:
        end = _after_space(self._text, end)
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _take(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            self._move_to(self._at + 1)
        return found

    def records(self) -> Iterator[tuple[int, Any]]:
        self._move_to(0)
        in_array = self._take("[")
        while self._at < len(self._text):
            if in_array and self._take("]"):
                if self._at < len(self._text):
                    raise _Fault(self._line, 'there is more after the array. A chat is written {"messages": [...]}')
                return
            record, end = _decoded(self._text, self._at, self._line)
            yield self._line, record
            self._move_to(end)
            self._take(",")
        if in_array:
            raise _Fault(self._line, "the array is not closed. Is the file cut short?")


def _after_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    return match.end() if match else start


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise KeyError
    return fields


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)


def _decoded(text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line += text.count("\n", start, error.pos)
        raise _Fault(line, f"it is not JSON ({error.msg.removesuffix(' at')}, column {error.colno})") from None
    except KeyError:
        raise _Fault(line, "an object has the same field twice") from None
    except (RecursionError, ValueError):
        raise _Fault(line, "its JSON is nested too deeply, or has a number that is too long") from None
    except MemoryError:
        raise _Fault(line, "it has more values than fit in memory") from None


def _prompt(line: int, record: Any, default_id: int) -> Prompt:
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise _Fault(line, "it must be an object with `prompt` or `messages`")
    respelled = {name.strip().lower(): value for name, value in record.items()}
    given_id, prompt, messages = (record.get(name, respelled.get(name)) for name in _FIELDS)
    if (prompt is None) == (messages is None):
        raise _Fault(line, "it needs `prompt` or `messages`" + ("" if prompt is None else ", and has both"))
    content = messages if prompt is None else prompt
    is_chat = isinstance(content, list) and all(isinstance(message, dict) for message in content)
    if not (is_chat or isinstance(prompt, str)):
        raise _Fault(line, "`prompt` must be text, and `messages` a list of objects with `role` and `content`")
    if not content:
        raise _Fault(line, "the prompt is empty")
    return Prompt(line, default_id if given_id is None else _id(line, given_id), content)


def _id(line: int, given: Any) -> str | int | float:
    if isinstance(given, float) and abs(given) <= 2**53:  # spreadsheets and data frames write 7 as 7.0
        return int(given) if given.is_integer() else given
    if isinstance(given, str | int) and not isinstance(given, bool):
        return given
    raise _Fault(line, "`id` must be text or an exact number")
