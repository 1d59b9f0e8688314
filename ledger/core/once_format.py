"""How a result of `rollout.once` is stored: as a sealed call that generated nothing.

The value takes the place of the prompt in the call's terminal row, so the ledger's digest covers it and every rule
about keeping and collecting a call applies to it unchanged. docs/reference/stores.md specifies the bytes.
"""

from __future__ import annotations

import hashlib
import json
from array import array
from typing import Any, NamedTuple

from prefix_ledger.core.errors import PayloadCorrupt, UsageError

MAX_NAME_BYTES = 200
MAX_VALUE_BYTES = 64 * 2**20


class StoredResult(NamedTuple):
    calls: list[str]  # those that it is bound to
    calls_digest: str
    is_bytes: bool
    data: bytes

    def __repr__(self) -> str:
        return f"StoredResult({len(self.data)} bytes)"

    @classmethod
    def of(cls, value: object, calls: list[str], calls_digest: str) -> StoredResult:
        if isinstance(value, bytes | bytearray | memoryview):
            result = cls(calls, calls_digest, True, bytes(value))
        else:
            try:
                result = cls(calls, calls_digest, False, json.dumps(value, default=lambda x: x.tolist()).encode())
            except (AttributeError, TypeError, ValueError, RecursionError):
                raise UsageError(f"a result must be JSON or bytes, and this {type(value).__name__} is not") from None
        if len(result.data) > MAX_VALUE_BYTES:
            raise UsageError(f"a result must be at most {MAX_VALUE_BYTES // 2**20} MiB")
        return result

    @property
    def value(self) -> Any:
        """Decoded each time, so that the first run sees exactly what a later one will."""
        return self.data if self.is_bytes else json.loads(self.data)

    def to_words(self) -> array[int]:
        header = json.dumps([self.calls, self.calls_digest, self.is_bytes, len(self.data)]).encode()
        whole = b"\n".join((header, self.data))
        return array("I", whole + bytes(-len(whole) % 4))

    @classmethod
    def from_words(cls, words: array[int]) -> StoredResult:
        header, _, rest = words.tobytes().partition(b"\n")
        try:
            calls, calls_digest, is_bytes, size = json.loads(header)
            return cls(calls, calls_digest, is_bytes, rest[:size])
        except (TypeError, ValueError):
            raise PayloadCorrupt("the payload is not a stored result") from None


def call_name(result: str) -> str:
    """The suffix is a checksum, so no name that a program chose for a call is taken for a result's."""
    return f"{result}#once-{hashlib.sha256(result.encode()).hexdigest()[:16]}"


def result_name(call: str) -> str | None:
    """None for a model call."""
    name, found, _ = call.rpartition("#once-")
    return name if found and call_name(name) == call else None
