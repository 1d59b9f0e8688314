"""The kinds of value that commands carry, each with its limit."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StringConstraints, TypeAdapter

MAX_NUMBER = 2**53
MAX_SHARDS = 4096
MAX_ITEMS = 1_000_000
MAX_BATCH = 16_384
MAX_LINE_BYTES = 256 * 2**20
MAX_META_BYTES = 64 * 1024
MAX_META_DEPTH = 32

_MAX_KEY_BYTES = 512
_TOO_MANY_DIGITS = 10**4000  # a little further, and Python could not read the event back
_COMPACT = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False)
_CONTROL = r"\x00-\x1f\x7f-\x9f"
_KEY_PART = rf"[^{_CONTROL}\\/.][^{_CONTROL}\\/]*"
_IDENTIFIER = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
_NAME = rf"^[^{_CONTROL}]+$"
_KEY = rf"^{_KEY_PART}(?:/{_KEY_PART})*$"
_TEXT = r"^[^\x00]*$"
_DIGEST = r"^[0-9a-f]{64}$"
_LOCAL_URL = re.compile(r"\s*file://(?:localhost)?/", re.I)
_OPTION = re.compile(r"[?&;#]([^=&]*)(=?)")
_SECRET_NAME = re.compile("key|secret|token|pass|pwd|sig|credential|auth", re.I)

# A pattern says nothing to a user, so each has its limit in words.
PATTERN_LIMITS = {
    _IDENTIFIER: "must be 1 to 128 of A-Z a-z 0-9 . _ -, the first a letter or digit",
    _NAME: "must be 1 to 256 bytes of text without control characters",
    _KEY: "must be 1 to 512 bytes without control characters or \\, whose /-separated parts are not empty "
    "and do not start with a dot",
    _TEXT: "must be text of up to 4 KiB without NUL",
    _DIGEST: "must be 64 lower-case hex digits",
}


def _at_most_bytes(limit: int) -> AfterValidator:
    def check(text: str) -> str:
        if len(text.encode()) > limit:
            raise ValueError(f"must be at most {limit:,} bytes")
        return text

    return AfterValidator(check)


def may_hold_credential(url: str) -> bool:
    """An `@` counts anywhere in a remote URL, and not only before the host, since a secret key may hold a slash."""
    if "@" in url and "://" in url and not _LOCAL_URL.match(url):
        return True
    return any(equals and _SECRET_NAME.search(name) for name, equals in _OPTION.findall(url))


def _without_credential(url: str) -> str:
    if may_hold_credential(url):
        raise ValueError("must not hold a credential: events are kept for ever")
    return url


def _few_enough_moves(moves: object) -> object:
    """Before their entries are checked, which would give an error for each."""
    if isinstance(moves, dict) and len(moves) > MAX_ITEMS:
        raise ValueError(f"must have at most {MAX_ITEMS:,} items")
    return moves


def no_repeats(items: list[Any]) -> list[Any]:
    if len(set(items)) != len(items):
        raise ValueError("must not list anything twice")
    return items


def _short_keys(keys: list[str]) -> list[str]:
    """For all at once, since a call into Python for each would be most of what a collector's command costs to check."""
    if keys and max(map(len, map(str.encode, keys))) > _MAX_KEY_BYTES:
        raise ValueError(f"must each be at most {_MAX_KEY_BYTES} bytes")
    return keys


def _text_or_token(value: object) -> str | int:
    if type(value) is int and 0 <= value <= MAX_NUMBER:
        return value
    if isinstance(value, str) and _is_storable(value) and len(value.encode()) <= 4096:
        return value
    raise ValueError("must be text of up to 4 KiB without NUL, or a token id from 0 to 2^53")


def _is_storable(text: str) -> bool:
    """PostgreSQL holds neither NUL nor a lone surrogate."""
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False


def _check_json_values(meta: dict[Any, Any]) -> None:
    level: list[Any] = [meta]
    seen = 0
    for _ in range(MAX_META_DEPTH):
        values: list[Any] = []
        for container in level:
            if (seen := seen + len(container)) > MAX_META_BYTES:
                raise ValueError("must be at most 64 KiB as compact JSON")
            values += container
            if isinstance(container, dict):
                if not all(isinstance(name, str) for name in container):
                    raise ValueError("must have only text as names")
                values += container.values()
        if not (level := _containers_among(values)):
            return
    raise ValueError(f"must be at most {MAX_META_DEPTH} levels deep")


def _containers_among(values: list[Any]) -> list[Any]:
    """Checks the others."""
    containers = []
    for value in values:
        if isinstance(value, str):
            if not _is_storable(value):
                raise ValueError("must have no NUL or lone surrogate")
        elif isinstance(value, (dict, list)):
            containers.append(value)
        elif isinstance(value, float):
            if not math.isfinite(value):
                raise ValueError("must have no NaN or infinity")
        elif isinstance(value, int):
            if abs(value) >= _TOO_MANY_DIGITS:
                raise ValueError("must have no integer of more than 4,000 digits")
        elif value is not None:
            raise ValueError(f"must hold only JSON values, not {type(value).__name__}")
    return containers


def _meta(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object")
    _check_json_values(value)
    compact = _COMPACT.encode(value)
    if len(compact.encode()) > MAX_META_BYTES:
        raise ValueError("must be at most 64 KiB as compact JSON")
    copy: dict[str, Any] = json.loads(compact)  # so that the caller's later changes cannot reach the event
    return copy


Identifier = Annotated[str, StringConstraints(pattern=_IDENTIFIER)]
Name = Annotated[str, StringConstraints(pattern=_NAME), _at_most_bytes(256)]
KeyName = Annotated[str, StringConstraints(pattern=_KEY), _at_most_bytes(_MAX_KEY_BYTES)]
Text = Annotated[str, StringConstraints(pattern=_TEXT), _at_most_bytes(4096)]
StoreUrl = Annotated[Text, AfterValidator(_without_credential)]
Digest = Annotated[str, StringConstraints(pattern=_DIGEST)]
Number = Annotated[int, Field(ge=0, le=MAX_NUMBER)]
Positive = Annotated[int, Field(ge=1, le=MAX_NUMBER)]
StopReason = Annotated[str | int, PlainValidator(_text_or_token)]
Meta = Annotated[dict[str, Any], PlainValidator(_meta)]

LONG_LIST = Field(max_length=MAX_ITEMS, fail_fast=True)
Shards = Annotated[
    list[Identifier], Field(min_length=1, max_length=MAX_SHARDS, fail_fast=True), AfterValidator(no_repeats)
]
Names = Annotated[list[Name], LONG_LIST, AfterValidator(no_repeats)]
Moves = Annotated[dict[Name, Identifier], BeforeValidator(_few_enough_moves)]
KeyNames = Annotated[
    list[Annotated[str, StringConstraints(pattern=_KEY)]],
    LONG_LIST,
    AfterValidator(_short_keys),
    AfterValidator(no_repeats),
]


def is_key(text: str) -> bool:
    return _key_check()(text)


@cache
def _key_check() -> Callable[[str], bool]:
    return TypeAdapter(KeyName).validator.isinstance_python
