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

    def pauses(self) -> Callable[[Unreachable], float]:
        """Gives a function to call with each failure: it says how long to pause, or raises once time is up."""
        deadline: float | None = None
        delay = self.first_delay

        def pause_after(error: Unreachable) -> float:
            nonlocal deadline, delay
            now = time.monotonic()
            if deadline is None and self.timeout:
                _log.warning("%s; trying again for up to %g s", error, self.timeout)
            deadline = deadline or now + self.timeout
            if now >= deadline:
                raise error
            pause, delay = min(delay * _jitter.uniform(0.5, 1), deadline - now), min(delay * 2, self.max_delay)
            return pause

        return pause_after


def retrying(retry: Retry, action: Callable[[], T]) -> T:
    pause_after = retry.pauses()
    while True:
        try:
            return action()
        except Unreachable as error:
            time.sleep(pause_after(error))
