"""How long a shard waits between timed flushes."""

from __future__ import annotations

import zlib
from collections import deque
from typing import Literal

FlushSeconds = float | Literal["auto"]

_SHORTEST_SECONDS = 1.0
_LONGEST_SECONDS = 120.0
_USUAL_SECONDS = 0.005  # for a small flush
_FLUSHES_REMEMBERED = 8
_SHARE_OF_THE_LOCK = 0.2  # a little under a quarter, since the next flush may cost more than the last
# The log keeps every cut for ever. These are a little over what a cut and a flush take there, with their collection.
_BYTES_A_CUT, _BYTES_A_FLUSH = 250, 1500
_LOG_BYTES_A_SECOND = 10**9 / 86_400
_MOST_LOSS_TO_SAVE_SPACE = 15.0  # what a crash may cost, in seconds, so that the log grows more slowly
_LONGEST_QUEUE_SECONDS = 6.0


class FlushInterval:
    """With "auto", cuts may take a share of the run's lock and a gigabyte of its log a day.

    Each shard keeps to an equal part of both, so none need confer.
    """

    def __init__(self, setting: FlushSeconds, shard: str = "") -> None:
        # Shards that start together should not flush together, or they would queue for the lock each time.
        first_guess = _USUAL_SECONDS * (1 - zlib.crc32(shard.encode()) / 2**32)
        self._fixed = None if setting == "auto" else setting
        self._lock_seconds = deque([first_guess], maxlen=_FLUSHES_REMEMBERED)
        self._log_bytes = 0

    @property
    def is_auto(self) -> bool:
        return self._fixed is None

    def note_flush(self, cuts: int, lock_seconds: float) -> None:
        self._lock_seconds.append(lock_seconds)
        self._log_bytes = _BYTES_A_FLUSH + cuts * _BYTES_A_CUT

    def seconds(self, shards: int) -> float:
        if self._fixed is not None:
            return self._fixed
        # A stalled disk or a busy core only ever adds time, so only several slow flushes in a row count.
        for_the_lock = min(self._lock_seconds) * shards / _SHARE_OF_THE_LOCK
        # A token waits for the next flush to start, and then for that flush, which may queue behind other shards'.
        longest = _MOST_LOSS_TO_SAVE_SPACE - min(2 * for_the_lock, _LONGEST_QUEUE_SECONDS)
        for_the_log = min(self._log_bytes * shards / _LOG_BYTES_A_SECOND, longest)
        return min(max(for_the_lock, for_the_log, _SHORTEST_SECONDS), _LONGEST_SECONDS)
