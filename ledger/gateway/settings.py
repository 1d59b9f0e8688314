"""The options of `prefix-ledger serve`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Replay = Literal["unfinished", "all", "undelivered"]
_WEEK = 7 * 86400.0


@dataclass(frozen=True)
class Settings:
    run: str
    endpoints: list[str]
    model: str | None
    command: list[str]
    url: str | None
    store: str | None
    shard: str
    host: str
    port: int
    replay: Replay
    fresh: bool
    reopen: bool
    keep_for: float | None
    server_wait: float
    max_requests: int
    required: bool
    home: Path  # PREFIX_LEDGER_HOME

    @property
    def trainers_replay(self) -> Replay:
        """A trainer that goes forward has said that it starts over."""
        return "all" if self.replay == "unfinished" else self.replay

    @property
    def kept_seconds(self) -> float:
        return self.keep_for or _WEEK

    @property
    def expires_while_serving(self) -> bool:
        """A command that is still running may need any of its answers again, unless its user says otherwise."""
        return not self.command or self.keep_for is not None
