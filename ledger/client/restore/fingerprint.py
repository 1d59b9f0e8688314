"""A launch's record of what it learns from, so that the next one goes forward only if that is the same."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from prefix_ledger.core.errors import UsageError

# In the `meta` of the `start` or `restore` that opened the launch.
_KEY = "prefix_ledger.fingerprint"
_MOST_PARTS = 200
_LONGEST_PATH = 60
_PARTS_NAMED = 10

Record = dict[str, Any]


def record(fingerprint: object) -> Record | None:
    """Enough to say later what differs. Text may be a prompt, so it is there as a digest only."""
    if fingerprint is None:
        return None
    try:
        plain = json.loads(json.dumps(fingerprint, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise UsageError("fingerprint must be made of JSON values") from None
    return {"digest": _digest(plain), "parts": dict(islice(_parts("", plain), _MOST_PARTS))}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and len(path) < _LONGEST_PATH:
        for name in sorted(value):
            yield from _parts(f"{path}.{name}" if path else name, value[name])
    else:
        is_number = isinstance(value, int | float) and abs(value) < 2**53 and math.isfinite(value)
        yield ascii(path)[1:-1][:_LONGEST_PATH], value if is_number else _digest(value)[:8]


def added_to(meta: Mapping[str, Any] | None, recorded: Record | None) -> Mapping[str, Any] | None:
    return meta if recorded is None else {**(meta or {}), _KEY: recorded}


def removed_from(meta: dict[str, Any] | None) -> dict[str, Any] | None:
    if meta is None or _KEY not in meta:
        return meta
    return {name: value for name, value in meta.items() if name != _KEY} or None


def change(earlier_meta: Mapping[str, Any] | None, now: Record | None) -> str | None:
    """In words, how this launch's fingerprint differs from the last one's."""
    earlier = (earlier_meta or {}).get(_KEY)
    if earlier is None or now is None:
        return None if earlier is now else f"{'the last' if now else 'this'} launch has no fingerprint to compare"
    if earlier["digest"] == now["digest"]:
        return None
    found = []
    for path in sorted(earlier["parts"].keys() | now["parts"].keys()):
        old, new = earlier["parts"].get(path), now["parts"].get(path)
        if path and old != new:
            shown = all(isinstance(value, int | float) for value in (old, new))
            found.append(f"{path} was {old} and is {new}" if shown else f"{path} differs")
    more = f", and {len(found) - _PARTS_NAMED} more" if len(found) > _PARTS_NAMED else ""
    return f"the fingerprint has changed{': ' if found else ''}{', '.join(found[:_PARTS_NAMED])}{more}"
