"""Trying again, for a bounded time, when the database or the store is away."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from prefix_ledger.core.errors import Unreachable, UsageError

T = TypeVar("T")

_log = logging.getLogger("prefix_ledger")
_jitter = random.SystemRandom()  # the global generator is the trainer's, and may be seeded


@dataclass(frozen=True)
class Retry:
    """Delays double from `first_delay` to `max_delay`, until `timeout` seconds after the first failure."""

    timeout: float = 120.0
    first_delay: float = 0.05
    max_delay: float = 2.0

    def __post_init__(self) -> None:
        if not (self.timeout >= 0 and 0 < self.first_delay <= self.max_delay):
            raise UsageError("Retry needs timeout >= 0 and 0 < first_delay <= max_delay")


def retrying(retry: Retry, action: Callable[[], T]) -> T:
    deadline: float | None = None
    delay = retry.first_delay
    while True:
        try:
            return action()
        except Unreachable as error:
            now = time.monotonic()
            if deadline is None and retry.timeout:
                _log.warning("%s; trying again for up to %g s", error, retry.timeout)
            deadline = deadline or now + retry.timeout
            if now >= deadline:
                raise
            time.sleep(min(delay * _jitter.uniform(0.5, 1), deadline - now))
            delay = min(delay * 2, retry.max_delay)
