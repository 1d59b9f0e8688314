"""One turn of generation: a call for each of some rollouts, as a back end sees them."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol, Self

from prefix_ledger import AsyncCall, Call, Shard

# Every back end applies it to the prompt and the output alike, so a prefix read as a prompt changes nothing.
CONTINUES = ("repetition_penalty",)


@dataclass(frozen=True, repr=False)
class Row:
    call: Call | AsyncCall
    prompt_ids: list[int]
    seed: int


def finish_reason(call: Call | AsyncCall, eos_ids: Collection[int]) -> str:
    return "stop" if call.remaining or call.ids[-1] in eos_ids else "length"


class Backend(Protocol):
    """Something that generates into calls, each from the tokens that it has."""

    sampling: dict[str, Any]
    eos_ids: Collection[int]

    def budget(self, prompt_ids: list[int]) -> int:
        """The most tokens that may follow this prompt."""

    def generate(self, rows: list[Row], stock: Callable[[], object], sigterm: Sigterm) -> None:
        """Appends to each call until it ends. `stock` is TRL's own generation, for these rows' prompts."""


class Sigterm:
    """Holds SIGTERM back while tokens are only in memory. At any other time it has nothing to wait for."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._previous = signal.getsignal(signal.SIGTERM)
        self._can_wait = self._previous is not None and threading.current_thread() is threading.main_thread()
        self.pending = False

    def __enter__(self) -> Self:
        if self._can_wait:
            signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._can_wait:
            signal.signal(signal.SIGTERM, self._previous)
        if self.pending:
            self.pending = False
            try:
                self._shard.flush()
            finally:
                signal.raise_signal(signal.SIGTERM)

    def _note(self, *_: object) -> None:
        self.pending = True

    def let_through(self) -> None:
        """Call it with every token appended. It returns if there is no signal, or the program's own handler returns."""
        if self.pending:
            self.__exit__()
            self.__enter__()
