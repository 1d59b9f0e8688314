"""The candidate sets that vLLM drew each token from under `top_k` and `top_p`, kept as a per-token array.

TRL normalizes its own log-probabilities over the same sets.
"""

from __future__ import annotations

from typing import Any

import numpy as np

WIDTH = "candidates"  # among a call's settings, it tells the call from one that has no such array
_MOST_TOP_K = 64  # above it the array would be mostly padding, at kilobytes a token


def width_for(top_k: int) -> int | None:
    """Ties at the last place make a set larger than `top_k`. None if the sets are better kept with whole turns."""
    return 2 * top_k + 32 if 0 < top_k <= _MOST_TOP_K else None


def as_arrays(ids: list[int], sets: list[list[int]], width: int) -> dict[str, Any]:
    """A set with more ties than there is room for loses some of them, but never the token that was drawn."""
    rows = np.full((len(ids), width), -1, np.int32)
    for row, token, kept in zip(rows, ids, sets, strict=True):
        kept = kept if len(kept) <= width else sorted(kept, key=lambda each: each != token)[:width]
        row[: len(kept)] = kept
    return {WIDTH: rows}


def read(result: Any) -> list[list[int]]:
    return [row[row >= 0].tolist() for row in result.arrays.get(WIDTH, ())]
