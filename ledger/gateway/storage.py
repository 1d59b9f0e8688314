"""Storing a value of any size as a rollout's result, which by itself takes at most 64 MiB."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from prefix_ledger import AsyncRollout

_PART_BYTES = 32 * 2**20


async def put(rollout: AsyncRollout, name: str, data: bytes) -> None:
    """A large value goes in parts, and its result lists them. That comes last, so a crash leaves no half value."""
    value: bytes | list[str] = data
    if len(data) > _PART_BYTES:
        # Named by their contents, since an earlier attempt may have left parts of another value.
        digest = hashlib.sha256(data).hexdigest()[:16]
        parts = {f"{name}.{digest}.{at}": at for at in range(0, len(data), _PART_BYTES)}
        for part, at in parts.items():
            await rollout.once(part, data[at : at + _PART_BYTES].__bytes__)
        value = list(parts)
    await rollout.once(name, lambda: value)


def get(results: Mapping[str, Any], name: str) -> bytes | None:
    """None if it is not there, or a part of it is damaged."""
    value = results.get(name)
    if isinstance(value, list):
        return b"".join(results[part] for part in value) if results.keys() >= set(value) else None
    return value
