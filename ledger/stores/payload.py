"""The payload format: generated tokens and what goes with them, as bytes. docs/reference/stores.md specifies it."""

from __future__ import annotations

import hashlib
import math
import struct
import sys
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

from prefix_ledger.core.errors import PayloadCorrupt, UsageError

if TYPE_CHECKING:
    import numpy as np

if sys.byteorder != "little":  # Arrays go to and from bytes as they lie in memory.
    raise ImportError("prefix-ledger's payloads need a little-endian machine")

_MAGIC = b"PLTK"
_VERSION = 1
_HEADER = struct.Struct("<4sBBHQII")  # magic, version, flags, arrays, offset, tokens, spans
_U32 = struct.Struct("<I")
_SPAN = struct.Struct("<QQQ")
_PROMPT = struct.Struct("<QIH")  # shared, ids, bytes of the base's name
_ARRAY = struct.Struct("<H2sB")  # bytes of the name, element type, axes after the first
_PROMPT_ARRAYS = struct.Struct("<HI")  # arrays, rows
_HAS_PROMPT, _HAS_BASE, _HAS_BASE_DIGEST, _HAS_PROMPT_ARRAYS = 1, 2, 4, 8
_DTYPES = frozenset(b"b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())
_MAX_EXTRA_AXES = 7
# The CRC-32 of any bytes followed by their own CRC-32. It lets a reader check without slicing.
_CRC_RESIDUE = 0x2144DF1C


class Span(NamedTuple):
    """The generated tokens from `start` up to `end`, counted from the call's first, came from these weights."""

    start: int
    end: int
    weight_version: int


@dataclass(slots=True)
class PromptPart:
    """A prompt: the first `shared` tokens of the call `base` (its prompt, then its output), followed by `ids`."""

    base: str | None
    base_digest: str | None
    shared: int
    ids: array[int] = field(repr=False)


@dataclass(slots=True)
class Payload:
    """A chunk or a terminal row. Its repr leaves the tokens out, because reprs end up in logs."""

    offset: int
    ids: array[int] = field(repr=False)
    logprobs: array[float] = field(repr=False)
    spans: Sequence[Span]
    arrays: Mapping[str, np.ndarray[Any, Any]] = field(repr=False)
    prompt: PromptPart | None = None
    # All have the same number of rows, which are for that many of the prompt's last tokens.
    prompt_arrays: Mapping[str, np.ndarray[Any, Any]] | None = field(default=None, repr=False)


class TokenDigest:
    """The running digest of a call's prompt and generated ids. Where the cuts fall makes no difference to it."""

    __slots__ = ("_hash",)

    def __init__(self, prompt: array[int]) -> None:
        self._hash = hashlib.sha256(len(prompt).to_bytes(8, "little"))
        self.update(prompt)

    def update(self, ids: array[int] | memoryview) -> None:
        if ids.itemsize != 4 and not (isinstance(ids, memoryview) and ids.itemsize == 1):
            raise UsageError("Token ids are digested as 32-bit integers")
        self._hash.update(ids)

    def copy(self) -> TokenDigest:
        twin = TokenDigest.__new__(TokenDigest)
        twin._hash = self._hash.copy()
        return twin

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def encode_payload(payload: Payload) -> bytes:
    """The payload's bytes. What could not be read back as it was given is a UsageError."""
    ids, logprobs, prompt = payload.ids, payload.logprobs, payload.prompt
    tokens = len(ids)
    if ids.typecode != "I" or logprobs.typecode != "d":
        raise UsageError("A payload takes ids as array('I') and log-probabilities as array('d')")
    if len(logprobs) != tokens:
        raise UsageError(f"A payload has {tokens} ids but {len(logprobs)} log-probabilities")
    if not _spans_fit(payload.spans, payload.offset, tokens):
        raise UsageError("A payload's spans must be in order, and within its own tokens")
    try:
        flags = (0 if prompt is None else _prompt_flags(prompt)) | _HAS_PROMPT_ARRAYS * bool(payload.prompt_arrays)
        header = _HEADER.pack(_MAGIC, _VERSION, flags, len(payload.arrays), payload.offset, tokens, len(payload.spans))
        parts: list[Any] = [header, logprobs, ids]
        for span in payload.spans:
            parts.append(_SPAN.pack(*span))
        if prompt is not None:
            parts += _encode_prompt(prompt)
        for name in sorted(payload.arrays):
            parts += _encode_array(name, payload.arrays[name], tokens)
        if payload.prompt_arrays:
            parts += _encode_prompt_arrays(payload.prompt_arrays)
    except (struct.error, UnicodeError):
        raise UsageError("A payload has a count, version or name that its format cannot hold") from None
    body = b"".join(parts)
    return body + _U32.pack(crc32(body))


def encode_tokens(offset: int, ids: array[int], logprobs: array[float], weight_version: int) -> bytes:
    """As `encode_payload`, for the usual chunk: one span, and no arrays."""
    tokens = len(ids)
    header = _HEADER.pack(_MAGIC, _VERSION, 0, 0, offset, tokens, 1)
    body = b"".join((header, logprobs, ids, _SPAN.pack(offset, offset + tokens, weight_version)))
    return body + _U32.pack(crc32(body))


def _spans_fit(spans: Sequence[Span], offset: int, tokens: int) -> bool:
    reached = offset
    for start, end, _ in spans:
        if not reached <= start <= end:
            return False
        reached = end
    return reached <= offset + tokens


def _prompt_flags(prompt: PromptPart) -> int:
    return _HAS_PROMPT | _HAS_BASE * (prompt.base is not None) | _HAS_BASE_DIGEST * (prompt.base_digest is not None)


def _encode_prompt(prompt: PromptPart) -> list[Any]:
    if prompt.ids.typecode != "I":
        raise UsageError("A payload takes prompt ids as array('I')")
    base = (prompt.base or "").encode()
    digest = prompt.base_digest
    if digest is not None and (len(digest) != 64 or digest.strip("0123456789abcdef")):
        raise UsageError("A prompt's base digest must be 64 lower-case hex digits")
    return [_PROMPT.pack(prompt.shared, len(prompt.ids), len(base)), base, bytes.fromhex(digest or ""), prompt.ids]


def _encode_prompt_arrays(arrays: Mapping[str, np.ndarray[Any, Any]]) -> list[bytes]:
    rows = max(map(len, arrays.values()))
    parts = [_PROMPT_ARRAYS.pack(len(arrays), rows)]
    for name in sorted(arrays):
        parts += _encode_array(name, arrays[name], rows)
    return parts


def _encode_array(name: str, values: np.ndarray[Any, Any], tokens: int) -> list[bytes]:
    dtype = f"{values.dtype.kind}{values.dtype.itemsize}".encode()
    if dtype not in _DTYPES:
        raise UsageError(f"The array {name!r} must hold booleans, integers or floats of up to 64 bits")
    if not 1 <= values.ndim <= 1 + _MAX_EXTRA_AXES or len(values) != tokens:
        raise UsageError(f"The array {name!r} must have a row for each of {tokens} tokens, and at most 8 axes")
    label = name.encode()
    axes = values.shape[1:]
    data = values.astype("<" + dtype.decode(), copy=False).tobytes()
    return [_ARRAY.pack(len(label), dtype, len(axes)), label, struct.pack(f"<{len(axes)}I", *axes), data]


def decode_payload(data: bytes | bytearray | memoryview) -> Payload:
    """The payload in `data`, or PayloadCorrupt. No size that it claims is believed before the bytes are seen."""
    view = memoryview(data)
    if len(view) < _HEADER.size + _U32.size:
        raise PayloadCorrupt(f"A payload of {len(view)} bytes is too short to be one")
    magic, version, flags, arrays, offset, tokens, spans = _HEADER.unpack_from(view)
    if magic != _MAGIC:
        raise PayloadCorrupt("These bytes are not a payload")
    if crc32(view) != _CRC_RESIDUE:
        raise PayloadCorrupt("A payload fails its checksum")
    if version != _VERSION:
        raise PayloadCorrupt(f"A payload has format {version}, and this release reads {_VERSION}: upgrade it")
    if flags > 15 or (flags & (_HAS_BASE | _HAS_BASE_DIGEST) and not flags & _HAS_PROMPT):
        raise PayloadCorrupt("A payload has flags that its format does not define")
    payload, position = _decode_tokens(view, offset, tokens, spans)
    if flags or arrays:
        cursor = _Cursor(view, position)
        payload.prompt = _decode_prompt(cursor, flags) if flags & _HAS_PROMPT else None
        payload.arrays = _decode_arrays(cursor, arrays, tokens) if arrays else {}
        if flags & _HAS_PROMPT_ARRAYS:
            payload.prompt_arrays = _decode_arrays(cursor, *_PROMPT_ARRAYS.unpack(cursor.take(_PROMPT_ARRAYS.size)))
            if not payload.prompt_arrays:
                raise _wrong_size()
        position = cursor.position
    if position != len(view) - _U32.size:
        raise _wrong_size()
    return payload


def _wrong_size() -> PayloadCorrupt:
    return PayloadCorrupt("A payload's size is not what its header says")


def _decode_tokens(view: memoryview, offset: int, tokens: int, span_count: int) -> tuple[Payload, int]:
    """The part that every payload has, and where it ends. It does without _Cursor because a restore repeats it most."""
    ids_at = _HEADER.size + 8 * tokens
    spans_at = ids_at + 4 * tokens
    end = spans_at + _SPAN.size * span_count
    if end > len(view):
        raise _wrong_size()
    spans = list(map(Span._make, _SPAN.iter_unpack(view[spans_at:end])))
    if not _spans_fit(spans, offset, tokens):
        raise PayloadCorrupt("A payload's spans are out of order, or beyond its tokens")
    ids, logprobs = array("I"), array("d")
    logprobs.frombytes(view[_HEADER.size : ids_at])
    ids.frombytes(view[ids_at:spans_at])
    return Payload(offset, ids, logprobs, spans, {}), end


class _Cursor:
    """Reads forward, and never past the end."""

    def __init__(self, view: memoryview, position: int) -> None:
        self._view = view
        self.position = position

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self._view):
            raise _wrong_size()
        return self._view[start : self.position]

    def text(self, size: int) -> str:
        try:
            return str(self.take(size), "utf-8")
        except UnicodeError:
            raise PayloadCorrupt("A name in a payload is not UTF-8") from None


def _decode_prompt(cursor: _Cursor, flags: int) -> PromptPart:
    shared, count, base_size = _PROMPT.unpack(cursor.take(_PROMPT.size))
    if base_size and not flags & _HAS_BASE:
        raise _wrong_size()
    base = cursor.text(base_size) if flags & _HAS_BASE else None
    digest = cursor.take(32).hex() if flags & _HAS_BASE_DIGEST else None
    ids = array("I")
    ids.frombytes(cursor.take(4 * count))
    return PromptPart(base, digest, shared, ids)


def _decode_arrays(cursor: _Cursor, count: int, tokens: int) -> dict[str, np.ndarray[Any, Any]]:
    import numpy as np

    arrays: dict[str, np.ndarray[Any, Any]] = {}
    for _ in range(count):
        name_size, dtype, axes = _ARRAY.unpack(cursor.take(_ARRAY.size))
        name = cursor.text(name_size)
        if dtype not in _DTYPES or axes > _MAX_EXTRA_AXES or name in arrays:
            raise PayloadCorrupt("An array in a payload has an unknown type, too many axes or a repeated name")
        shape = (tokens, *struct.unpack(f"<{axes}I", cursor.take(4 * axes)))
        data = cursor.take(math.prod(shape) * int(dtype[1:]))
        try:
            arrays[name] = np.frombuffer(data, "<" + dtype.decode()).reshape(shape).copy()
        except ValueError:  # With one axis of length 0, the others can claim any length at no cost in bytes.
            raise PayloadCorrupt("An array in a payload has an impossible shape") from None
    return arrays
