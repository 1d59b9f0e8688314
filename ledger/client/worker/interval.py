"""How long a shard waits between timed flushes."""

from __future__ import annotations

import zlib
from collections import deque
from statistics import median_low
from typing import Literal

FlushSeconds = float | Literal["auto"]

_SHORTEST_SECONDS = 1.0
_LONGEST_SECONDS = 120.0
_USUAL_SECONDS = 0.005  # for a small flush
_SHARE_OF_THE_LOCK = 0.2  # a little under a quarter, since the next flush may cost more than the last


class FlushInterval:
    """With "auto", each of a run's shards keeps its own cuts to an equal part of the share, so none need confer."""

    def __init__(self, setting: FlushSeconds, shard: str = "") -> None:
        # Shards that start together must not flush together, or each would take its wait for the others for its cost.
        self._first_guess = _USUAL_SECONDS * (1 - zlib.crc32(shard.encode()) / 2**32)
        self._fixed = None if setting == "auto" else setting
        self._recent: deque[float] = deque(maxlen=3)

    @property
    def is_auto(self) -> bool:
        return self._fixed is None

    def note_flush(self, seconds: float) -> None:
        """The time from sending a flush's cuts to their answer. It includes waiting for the lock, and so errs long."""
        self._recent.append(seconds)

    def seconds(self, shards: int) -> float:
        if self._fixed is not None:
            return self._fixed
        # One flush that waited out an outage says nothing of the next.
        cost = median_low(self._recent or [self._first_guess])
        return min(max(cost * shards / _SHARE_OF_THE_LOCK, _SHORTEST_SECONDS), _LONGEST_SECONDS)
