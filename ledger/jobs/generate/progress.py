"""How far a launch has come, and how fast it goes."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass

_RATE_SECONDS = 30.0


@dataclass(frozen=True)
class Status:
    """`tokens_reused` is what this launch found generated and not yet in OUT. A rate is None until it is known."""

    done: int
    total: int
    tokens_per_second: float | None
    seconds_left: float | None
    tokens_reused: int
    waiting_for_server: bool

    @property
    def detail(self) -> str:
        parts = []
        if self.waiting_for_server:
            parts.append("waiting for the server")
        elif self.tokens_per_second is not None:
            parts.append(f"{self.tokens_per_second:,.0f} tokens/s")
            if self.seconds_left is not None:
                minutes, seconds = divmod(round(self.seconds_left), 60)
                parts.append(f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left")
        if self.tokens_reused:
            parts.append(f"{self.tokens_reused:,} tokens reused")
        return ", ".join(parts)


class Speedometer:
    """Tokens a second over the last half minute, and results a second since the launch's first token."""

    def __init__(self, total: int, tokens_reused: int) -> None:
        self._total, self._reused = total, tokens_reused
        self._first: tuple[float, int] | None = None
        self._recent: deque[tuple[float, int]] = deque()

    def status(self, done: int, tokens: int, waiting_for_server: bool) -> Status:
        now, rate, left = time.monotonic(), None, None
        if tokens:
            self._first = self._first or (now, done)
            if not self._recent or now - self._recent[-1][0] >= 1:
                self._recent.append((now, tokens))
            while len(self._recent) > 2 and now - self._recent[0][0] > _RATE_SECONDS:
                self._recent.popleft()
            if now > self._recent[0][0]:
                rate = (tokens - self._recent[0][1]) / (now - self._recent[0][0])
            if done > self._first[1]:
                left = (self._total - done) * (now - self._first[0]) / (done - self._first[1])
        return Status(done, self._total, rate, left, self._reused, waiting_for_server)
