"""Digests of what a trainer learns from. They go into the ledger's log in place of the user's text."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

import datasets

_SAMPLED_ROWS = 1024


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=_plain).encode()).hexdigest()[:16]


def _plain(value: Any) -> object:
    """For what a row of data may hold besides JSON, such as an array, an image or a date."""
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def data_digest(dataset: Any) -> str:
    """A sample will do, since each row is compared in full when it is drawn."""
    if not isinstance(dataset, datasets.Dataset):
        return "stream"
    rows = range(0, len(dataset), len(dataset) // _SAMPLED_ROWS + 1)
    return digest(len(dataset), dataset.with_format("arrow")[list(rows)].to_pylist())
