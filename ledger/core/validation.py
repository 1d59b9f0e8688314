"""From what a user sent to a sound command, or to `Invalid` with the field and its limit but never its value."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, from_json

from prefix_ledger.core.commands import DEFAULT_KEEP, SHAPES, Command
from prefix_ledger.core.errors import Invalid
from prefix_ledger.core.fields import MAX_ITEMS, MAX_LINE_BYTES, PATTERN_LIMITS
from prefix_ledger.core.text import printable

_NULL_HAS_A_MEANING = frozenset({"keep", "prefix_digest"})
# The largest command is a fragment, each of whose entries has 8 strings and 6 of the marks `{[,`.
_MOST_VALUES = 9 * MAX_ITEMS
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_LIMITS = {
    "missing": "is missing",
    "extra_forbidden": "is not a field of this command",
    "int_type": "must be a JSON integer",
    "string_type": "must be text",
    "string_unicode": "must have no lone surrogate",
    "bool_type": "must be true or false",
    "list_type": "must be a list",
    "dict_type": "must be a JSON object",
    "greater_than_equal": "must be from {ge} to 2^53",
    "less_than_equal": "must be at most 2^53",
    "too_short": "must have at least {min_length:,} item",
    "too_long": "must have at most {max_length:,} items",
    "literal_error": "must be {expected}",
    "value_error": "{error}",
}


@cache
def _validator(op: str) -> Callable[[object], Command]:
    return TypeAdapter(SHAPES[op]).validator.validate_python


def validate(sent: object) -> Command:
    """A checked copy of the command, without the optional fields that are null."""
    if not isinstance(sent, dict):
        raise Invalid("a command must be a JSON object")
    op = sent.get("op")
    if not isinstance(op, str) or op not in SHAPES:
        raise Invalid(f"op must be one of {', '.join(SHAPES)}", {"field": "op"})
    try:
        command = _validator(op)(sent)
    except ValidationError as error:
        raise _explain(op, error.errors(include_input=False, include_url=False)[0]) from None
    if None in command.values():
        command = {name: value for name, value in command.items() if value is not None or name in _NULL_HAS_A_MEANING}
    if op == "seal" and command.get("reasoning_tokens", 0) > command["tokens"]:
        raise Invalid("seal: reasoning_tokens must be at most tokens", {"field": "reasoning_tokens"})
    if op == "start":
        command.setdefault("keep", DEFAULT_KEEP)
        _drop_if_false(command, "redo")
    if op == "restore":
        _drop_if_false(command, "from_scratch", "forward")
        _check_one_target(command)
    return command


def has_shape(command: Command) -> bool:
    """Whether a recorded command has its op's fields and types. Limits on text may have changed since it was sent."""
    try:
        _validator(command["op"])(command)
    except ValidationError as error:
        return all(each["type"] in ("value_error", "string_pattern_mismatch") for each in error.errors())
    return True


def _drop_if_false(command: Command, *flags: str) -> None:
    """So that a retry which spells the default out is still the same command."""
    for flag in flags:
        if not command.get(flag):
            command.pop(flag, None)


def _check_one_target(restore: Command) -> None:
    if "forward" in restore and "from_scratch" in restore:
        raise Invalid("restore: forward cannot go with from_scratch", {"field": "forward"})
    if len(restore.keys() & {"checkpoint", "label", "from_scratch"}) > 1:
        raise Invalid("restore: give at most one of checkpoint, label and from_scratch", {"field": "checkpoint"})


def _explain(op: str, error: ErrorDetails) -> Invalid:
    field = ".".join(printable(str(part)[:64]) for part in error["loc"]) or "the name of a field"
    context = error.get("ctx", {})
    if error["type"] == "string_pattern_mismatch":
        limit = PATTERN_LIMITS[context["pattern"]]
    elif error["type"] in _LIMITS:
        limit = _LIMITS[error["type"]].format(**context)
    else:
        limit = f"is not valid ({error['type']})"
    return Invalid(f"{op}: {field} {limit}", {"field": field})


def parse_line(line: bytes) -> object:
    """One line of JSON Lines, ready for `validate`."""
    if len(line) > MAX_LINE_BYTES:
        raise Invalid("a line must be at most 256 MiB")
    if has_too_many_values(line):
        raise Invalid(f"a line must have no list of more than {MAX_ITEMS:,} items")
    try:
        sent = from_json(line, cache_strings="keys")
    except ValueError as error:
        # The parser's message has a cause and a column, and none of the input.
        raise Invalid(f"not valid JSON: {str(error).replace('at line 1 column', 'at column')}") from None
    if isinstance(sent, dict) and sent.get("moves"):
        json.loads(line, object_pairs_hook=_refuse_repeated_names, parse_int=str)
    return sent


def has_too_many_values(line: bytes) -> bool:
    """Without parsing, since a line of `[],[],[],…` would take twenty times its size in memory."""
    if len(line) <= _MOST_VALUES:
        return False

    def marks(text: bytes) -> int:
        return sum(map(text.count, (b"{", b"[", b",")))

    return marks(line) > _MOST_VALUES and marks(_STRING.sub(b"", line, count=_MOST_VALUES)) > _MOST_VALUES


def _refuse_repeated_names(pairs: list[tuple[str, Any]]) -> None:
    if len({name for name, _ in pairs}) != len(pairs):
        raise Invalid("moves must not name a rollout twice", {"field": "moves"})
