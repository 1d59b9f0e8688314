"""One turn of generation: a call for each of some rollouts, as a back end sees them."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Collection
from typing import Any, Protocol, Self

from prefix_ledger import Call, Ending, Shard
from prefix_ledger.engines import Progress
from prefix_ledger.errors import EngineFault


class Row:
    """A call, and how far it has come in this turn. Only what `progress` is given can end it."""

    def __init__(self, call: Call, prompt_ids: list[int], seed: int) -> None:
        self.call, self.seed = call, seed
        self.progress = Progress.of(call, prompt_ids, seed=seed)

    @property
    def ending(self) -> Ending:
        if self.progress.ending is None:
            raise EngineFault("Generation returned without saying why a call had ended.")
        return self.progress.ending


class Backend(Protocol):
    """Something that generates into calls, each from the tokens that it has."""

    sampling: dict[str, Any]
    continues: Collection[str]

    def budget(self, prompt_ids: list[int]) -> int:
        """The most tokens that may follow this prompt."""

    def generate(self, rows: list[Row], stock: Callable[[], object], sigterm: Sigterm) -> None:
        """Takes each row that is not done to its end. `stock` is TRL's own generation, for these rows' prompts."""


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
