"""Trying again, for a bounded time, when the database, the store or an engine is away."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from prefix_ledger.core.errors import Unreachable, UsageError

T = TypeVar("T")

_log = logging.getLogger("prefix_ledger")
_jitter = random.SystemRandom()  # the global generator is the trainer's, and may be seeded
_failure_hook: ContextVar[Callable[[Unreachable], None] | None] = ContextVar("failure_hook", default=None)


def backoff(failures: int, first: float, longest: float) -> float:
    """The pause after so many failures in a row. It doubles, with jitter, so that callers do not return all at once."""
    return min(first * 2.0 ** min(failures - 1, 64), longest) * _jitter.uniform(0.5, 1)


@contextmanager
def on_each_failure(hook: Callable[[Unreachable], None]) -> Iterator[None]:
    """The hook hears of each failure in the block that is about to be retried. It ends the retries by raising."""
    token = _failure_hook.set(hook)
    try:
        yield
    finally:
        _failure_hook.reset(token)


def report_failure(error: Unreachable) -> None:
    if hook := _failure_hook.get():
        hook(error)


@dataclass(frozen=True)
class Retry:
    """Delays double from `first_delay` to `max_delay`, until `timeout` seconds after the first failure.

    With `retries`, it also gives up once so many further tries have failed.
    """

    timeout: float = 120.0
    first_delay: float = 0.05
    max_delay: float = 2.0
    retries: int | None = None

    def __post_init__(self) -> None:
        if not (self.timeout >= 0 and 0 < self.first_delay <= self.max_delay):
            raise UsageError("Retry needs timeout >= 0 and 0 < first_delay <= max_delay")

    def pauses(self, *, warns: bool = True) -> Callable[[Unreachable], float]:
        """Gives a function to call with each failure: it says how long to pause, or raises once time is up."""
        deadline: float | None = None
        failures = 0

        def pause_after(error: Unreachable) -> float:
            nonlocal deadline, failures
            report_failure(error)
            now, failures = time.monotonic(), failures + 1
            if deadline is None:
                # A server that says nothing has been away since it was asked, and not only since that try was given up.
                deadline = now - error.details.get("waited_seconds", 0) + self.timeout
                if warns and now < deadline and now >= vars(self).get("_quiet_until", now):
                    vars(self)["_quiet_until"] = deadline  # each of a client's threads meets the same outage
                    _log.warning("%s; trying again for up to %g s", error, self.timeout)
            if now >= deadline or (self.retries is not None and failures > self.retries):
                raise error
            return min(backoff(failures, self.first_delay, self.max_delay), deadline - now)

        return pause_after


def retrying(retry: Retry, action: Callable[[], T]) -> T:
    pause_after = retry.pauses()
    while True:
        try:
            return action()
        except Unreachable as error:
            time.sleep(pause_after(error))
