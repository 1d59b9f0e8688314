"""How a result of `rollout.once` is stored: as a sealed call that generated nothing.

The value takes the place of the prompt in the call's terminal row, so the ledger's digest covers it and every rule
about keeping and collecting a call applies to it unchanged. docs/reference/stores.md specifies the bytes.
"""

from __future__ import annotations

import hashlib
import json
from array import array
from collections.abc import Reversible, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from prefix_ledger.core.errors import PayloadCorrupt, UsageError

RESULT_SUFFIX = "#once-[0-9a-f]{16}$"  # for SQL, which tells a result from a model call by this alone
MAX_NAME_BYTES = 200
MAX_VALUE_BYTES = 64 * 2**20


class StoredResult(NamedTuple):
    """It is bound to the calls that were sealed before its function ran, and to those that the function made.

    The former are stored as their number, since a list in each of a rollout's results would grow with the square of
    its turns. `calls_digest` shows which they were.
    """

    calls: list[str]  # all of them. Empty in a result that has just been read, except in one of format 2
    calls_digest: str
    is_bytes: bool
    data: bytes
    earlier: int | None = None  # None in format 2
    inner: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"StoredResult({len(self.data)} bytes)"

    @classmethod
    def of(cls, value: object, earlier: list[str], inner: list[str], calls_digest: str) -> StoredResult:
        if isinstance(value, bytes | bytearray | memoryview):
            data, is_bytes = bytes(value), True
        else:
            try:
                data, is_bytes = json.dumps(value, default=lambda x: x.tolist()).encode(), False
            except (AttributeError, TypeError, ValueError, RecursionError):
                raise UsageError(f"a result must be JSON or bytes, and this {type(value).__name__} is not") from None
        if len(data) > MAX_VALUE_BYTES:
            raise UsageError(f"a result must be at most {MAX_VALUE_BYTES // 2**20} MiB")
        return cls([*earlier, *inner], calls_digest, is_bytes, data, len(earlier), inner)

    @property
    def value(self) -> Any:
        """Decoded each time, so that the first run sees exactly what a later one will."""
        return self.data if self.is_bytes else json.loads(self.data)

    def to_words(self) -> array[int]:
        calls = {"earlier": self.earlier, "inner": self.inner}
        header = json.dumps([calls, self.calls_digest, self.is_bytes, len(self.data)]).encode()
        whole = b"\n".join((header, self.data))
        return array("I", whole + bytes(-len(whole) % 4))

    @classmethod
    def from_words(cls, words: array[int]) -> StoredResult:
        header, _, rest = words.tobytes().partition(b"\n")
        try:
            calls, calls_digest, is_bytes, size = json.loads(header)
            if isinstance(calls, list):
                return cls(calls, calls_digest, is_bytes, rest[:size])
            return cls([], calls_digest, is_bytes, rest[:size], calls["earlier"], calls["inner"])
        except (KeyError, TypeError, ValueError):
            raise PayloadCorrupt("the payload is not a stored result") from None


def call_name(result: str) -> str:
    """The suffix is a checksum, so no name that a program chose for a call is taken for a result's."""
    return f"{result}#once-{hashlib.sha256(result.encode()).hexdigest()[:16]}"


def result_name(call: str | None) -> str | None:
    """The name that `once` was given, or None if this is a model call."""
    name, found, _ = (call or "").rpartition("#once-")
    return name if found and call_name(name) == call else None


def last_results(calls: Reversible[str]) -> set[str]:
    """Of a rollout's calls in the order of their payloads, the results on which no later model call can be built."""
    return set(takewhile(result_name, reversed(calls)))
