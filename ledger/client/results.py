"""What a job gets back. Reprs have counts and no tokens, because they end up in logs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from prefix_ledger.core.resume import Ending
from prefix_ledger.stores.chains import TerminalRow
from prefix_ledger.stores.payload import Span

if TYPE_CHECKING:
    import numpy as np


class CallResult:
    """A sealed call's whole output, across any crashes. Each list is made when it is asked for."""

    __slots__ = ("_ending", "_row", "name")

    def __init__(self, name: str, row: TerminalRow, ending: Ending) -> None:
        self.name = name
        self._row, self._ending = row, ending

    def __repr__(self) -> str:
        return f"CallResult({self.name!r}, tokens={self.tokens}, finish_reason={self.finish_reason!r})"

    @property
    def prompt_ids(self) -> list[int]:
        return self._row.prompt.joined().tolist()

    @property
    def prompt_tokens(self) -> int:
        return len(self._row.prompt)

    @property
    def ids(self) -> list[int]:
        """The generated ids, without the prompt."""
        return self._row.payload.ids.tolist()

    @property
    def tokens(self) -> int:
        return len(self._row.payload.ids)

    @property
    def logprobs(self) -> list[float]:
        return self._row.payload.logprobs.tolist()

    @property
    def spans(self) -> list[Span]:
        """Which weight version generated each stretch of `ids`."""
        return list(self._row.payload.spans)

    @property
    def versions(self) -> list[int]:
        """The weight version of each generated token."""
        return [version for start, end, version in self._row.payload.spans for _ in range(start, end)]

    @property
    def arrays(self) -> Mapping[str, np.ndarray[Any, Any]]:
        return self._row.payload.arrays

    @property
    def prompt_arrays(self) -> Mapping[str, np.ndarray[Any, Any]]:
        """What `set_prompt_arrays` was given. The rows are for the prompt's last tokens, or for all."""
        return self._row.payload.prompt_arrays or {}

    @property
    def finish_reason(self) -> str:
        return self._ending.finish_reason

    @property
    def stop_reason(self) -> str | int | None:
        return self._ending.stop_reason

    @property
    def reasoning_tokens(self) -> int | None:
        return self._ending.reasoning_tokens

    @property
    def meta(self) -> Mapping[str, Any] | None:
        return self._ending.meta


@dataclass(frozen=True)
class Trajectory:
    """A complete rollout, verified. `meta` is what `complete` was given, and `admit_meta` what `admit` was."""

    name: str
    shard: str
    attempt: int
    calls: list[CallResult]
    meta: Mapping[str, Any] | None = field(repr=False)
    admit_meta: Mapping[str, Any] | None = field(repr=False)
    results: Mapping[str, Any] = field(default_factory=dict, repr=False)  # what `once` stored, by name


@dataclass(frozen=True)
class Kept:
    """What a launch found already generated: the rollouts that have any tokens, and those tokens.

    `seconds` is for how long any of them was being generated, as an estimate of the time that keeping them saves.
    """

    rollouts: int = 0
    tokens: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Contribution:
    """A shard's fragment: how many running calls it holds up to their last token, and how many at an older prefix."""

    checkpoint: int
    cut: int
    fell_back: int
    hold_seconds: float  # how long new calls were held back


@dataclass(frozen=True)
class CheckpointStatus:
    state: str
    contributed: dict[str, Contribution]
    missing: list[str]

    @property
    def ready(self) -> bool:
        return self.state == "open" and not self.missing

    @property
    def cut(self) -> int:
        return sum(each.cut for each in self.contributed.values())

    @property
    def fell_back(self) -> int:
        return sum(each.fell_back for each in self.contributed.values())
