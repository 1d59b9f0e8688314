"""From lists, NumPy arrays and tensors to what is stored. No error here repeats a value."""

from __future__ import annotations

import hashlib
import math
import operator
from array import array
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from datetime import timedelta
from numbers import Real
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal

from prefix_ledger.core.durations import seconds_in
from prefix_ledger.core.errors import Invalid, UsageError
from prefix_ledger.core.fields import MAX_META_DEPTH, MAX_NUMBER
from prefix_ledger.core.validation import validate

if TYPE_CHECKING:
    import numpy as np


# Commands that pass validation, to try one field in.
_ADDRESS = {"run": "r", "launch": 1, "rollout": "r", "attempt": 1}
_SOUND_COMPLETE: dict[str, Any] = {"op": "complete", **_ADDRESS}
_SOUND_SEAL: dict[str, Any] = {
    "op": "seal",
    **_ADDRESS,
    "call": "c",
    "key": "k",
    "tokens": MAX_NUMBER,
    "digest": "0" * 64,
    "weight_version": 0,
    "prefix_tokens": 0,
    "prefix_digest": None,
    "finish_reason": "stop",
}
_LONGEST_KEEP_FOR = 36525 * 86400
# Each of these can be iterated, and would give numbers that were not meant: bytes, a mapping's keys, or any order.
_NOT_A_SEQUENCE = (str, bytes, bytearray, Mapping, Set)


def _flat(typecode: str, values: Any, rule: str) -> array[Any]:
    try:
        if type(values) is not list:  # first, since `append` comes here for each token
            if isinstance(values, array):
                return array(typecode, values)
            if hasattr(values, "tolist"):
                values = values.tolist()  # works on any device and for any dtype, bfloat16 too
            if type(values) is not list:
                if isinstance(values, _NOT_A_SEQUENCE):
                    raise TypeError
                values = list(values)
        if not values or type(values[0]) is not bool:  # a mask
            return array(typecode, values)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(rule)


def token_ids(values: Any) -> array[int]:
    return _flat("I", values, "token ids must be a flat list, array or tensor of integers from 0 to 2^32 - 1")


def log_probabilities(values: Any) -> array[float]:
    return _flat("d", values, "log-probabilities must be a flat list, array or tensor of numbers")


def per_token_arrays(name: str, arrays: Any, tokens: int | None) -> dict[str, np.ndarray[Any, Any]]:
    require(name, arrays, Mapping, "a mapping from name to array")
    return {name: _per_token_array(name, rows, tokens) for name, rows in arrays.items()}


def _per_token_array(name: object, values: Any, tokens: int | None) -> np.ndarray[Any, Any]:
    import numpy as np

    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 256:
        raise UsageError("the name of a per-token array must be 1 to 256 printable characters")
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
        values = values.numpy()
    try:
        rows = np.asarray(values)
    except (TypeError, ValueError):
        raise UsageError(f"the rows of the array {name!r} differ in shape") from None
    if rows.dtype.kind not in "biuf" or rows.dtype.itemsize > 8:
        raise UsageError(f"the array {name!r} must hold booleans, integers or floats of up to 64 bits")
    if not 1 <= rows.ndim <= 8:
        raise UsageError(f"the array {name!r} must have a row for each token, and at most 8 axes")
    if tokens is not None and len(rows) != tokens:
        raise UsageError(f"the array {name!r} must have a row for each of the {tokens} tokens, and has {len(rows)}")
    return rows


def media_digest(media: Any) -> str | None:
    """One digest of all the items, in order. Each is bytes, or text that stands for them, such as a hash."""
    items = media if isinstance(media, list | tuple) else [] if media is None else [media]
    digest = hashlib.sha256()
    for item in items:
        require("media", item, str | bytes | bytearray | memoryview, "bytes or text, or a list of those")
        digest.update(
            hashlib.sha256(item.encode(errors="surrogatepass") if isinstance(item, str) else bytes(item)).digest()
        )
    return digest.hexdigest() if items else None


def number(name: str, value: Any, least: int = 0) -> int:
    try:
        if not isinstance(value, bool) and least <= (whole := operator.index(value)) <= MAX_NUMBER:
            return whole
    except TypeError:
        pass
    raise UsageError(f"{name} must be an integer from {least} to 2^53")


def require(name: str, value: object, kind: type | UnionType, described: str) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be {described}, not {type(value).__name__}")


def _real(value: Any) -> float:
    """NaN for whatever is not a number."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def timeout(value: Any) -> float:
    if math.isnan(seconds := _real(value)):
        raise UsageError("timeout must be a number of seconds, which may be math.inf")
    return seconds


def interval(name: str, value: Any) -> float:
    if not (seconds := _real(value)) > 0:
        raise UsageError(f"{name} must be a number of seconds above 0")
    return seconds


def keep_for(value: Any) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    seconds = 0.0 if value is None else seconds_in("keep_for", value) if isinstance(value, str) else _real(value)
    if not 0 <= seconds <= _LONGEST_KEEP_FOR:
        raise UsageError('keep_for must be seconds, a timedelta or a time such as "12h", from 0 to 100 years')
    return seconds


def drift_limit(value: Any) -> float:
    if not (limit := _real(value)) >= 0:
        raise UsageError("max_drift must be a number from 0 up")
    return limit


def flush_seconds(value: Any) -> float | Literal["auto"]:
    if isinstance(value, str) and value == "auto":
        return "auto"
    return interval('flush_seconds, unless it is "auto",', value)


def as_json(value: Any, depth: int = 0) -> Any:
    """With tuples, NumPy values and tensors made plain. What is left that is not JSON, validation refuses."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > MAX_META_DEPTH:
        raise UsageError(f"meta and settings must be at most {MAX_META_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {name: as_json(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((as_json(item, depth + 1) for item in value), key=repr)
    return value.tolist() if hasattr(value, "tolist") else value


def shown(name: object) -> str:
    """A name for a message, before it is known to be one."""
    return repr(name[:256]) if isinstance(name, str) else "?"


@contextmanager
def naming(item: object) -> Iterator[None]:
    """Says which of a bulk's items an argument was wrong for."""
    try:
        yield
    except UsageError as error:
        raise type(error)(f"{item}: {error.message}", error.details) from None


def field(name: str, value: Any) -> Any:
    """A command's field, checked as the ledger would check it, so that a bulk can fail before any of it is sent."""
    if value is None:
        return None
    sound = _SOUND_COMPLETE if name == "calls" else _SOUND_SEAL
    try:
        return validate({**sound, name: as_json(value)})[name]
    except Invalid as error:
        raise Invalid(error.message.removeprefix(f"{sound['op']}: "), error.details) from None


def names(given: str | Iterable[str]) -> list[str]:
    """One name is not a list of its letters."""
    require("names", given, Iterable, "text, or a list of text")
    listed = [given] if isinstance(given, str) else list(given)
    for name in listed:
        require("each name", name, str, "text")
        if not _fits_a_query(name):
            raise UsageError("a name must be text without control characters")
    return listed


def _fits_a_query(name: str) -> bool:
    return name.isprintable() or not any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name)
