"""A source of tokens: the little that an engine must offer, so that `continue_call` can do the rest."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from prefix_ledger.core.errors import EngineFault
from prefix_ledger.runtime.retry import Retry


@dataclass(frozen=True, repr=False)
class Rest:
    """One request, for what is left of a call or a slice of that. `min_tokens` in `sampling` is less the prefix."""

    prompt: list[int]
    prefix: list[int]
    max_tokens: int
    sampling: dict[str, Any]
    seed: int | None

    @property
    def ids(self) -> list[int]:
        """What the engine has to read before it generates."""
        return self.prompt + self.prefix


@dataclass(slots=True, repr=False)
class Tokens:
    """Some of a request's new tokens. Its last ones come with a `finish_reason`, and may be none.

    `arrays` have a row for each token, and `prompt_arrays` for each of the prompt's. `counts` are numbers to add up
    over the call, such as those of speculative decoding.
    """

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    _: KW_ONLY
    weight_version: int | None = None
    arrays: Mapping[str, Any] | None = None
    prompt_arrays: Mapping[str, Any] | None = None
    counts: Mapping[str, int] | None = None

    def extend(self, more: Tokens) -> None:
        """Adds the ids, log-probabilities and ending of those that follow."""
        self.ids += more.ids
        self.logprobs += more.logprobs
        self.finish_reason, self.stop_reason = more.finish_reason, more.stop_reason

    def check(self, *, allows_nan: bool = False) -> None:
        if len(self.ids) != len(self.logprobs):
            raise EngineFault(
                "The engine did not give an id and a log-probability for every token. "
                "It may be too old, or behind a proxy that drops them."
            )
        if not (allows_nan or math.isfinite(sum(self.logprobs))):
            raise EngineFault("The model gave a log-probability that is NaN, or not a finite number.", {"nan": True})


class Source(ABC):
    """Makes single requests to one engine. Any number of calls may use it at once."""

    continues: frozenset[str] = frozenset()
    """The settings that it continues faithfully from a prefix, beyond those that every engine does."""
    slice_tokens: int | None = None
    """The most tokens to ask for at once, for an engine that gives none until a request has ended."""
    longest_input: int | None = None
    """For an engine that generates further into its context than it lets a request begin."""
    allows_nan = False
    """For a trainer that masks a log-probability that is NaN. For anyone else, one is an `EngineFault`."""
    retry = Retry(math.inf, 0.25, 15.0, retries=12)
    """It starts afresh at each new token."""
    description = "The engine"

    @abstractmethod
    def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        """Gives the request's tokens as they come, with none skipped, and then says why it ended."""
