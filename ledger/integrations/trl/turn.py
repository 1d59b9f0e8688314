"""One turn of generation: a call for each of some rollouts, as a back end sees them."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, Self

from prefix_ledger import Call, Ending, Shard
from prefix_ledger.engines import Progress
from prefix_ledger.errors import EngineFault
from prefix_ledger.runtime.threads import hears_signals

GRACE_SECONDS = 5.0


class Row:
    """A call, and how far it has come in this turn. Only what `progress` is given can end it."""

    def __init__(self, call: Call, prompt_ids: list[int], seed: int) -> None:
        self.call, self.progress = call, Progress.of(call, prompt_ids, seed=seed)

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
        self._held = ExitStack()
        self.pending = False

    def __enter__(self) -> Self:
        if self._previous is not None and hears_signals():
            if self._previous is signal.SIG_DFL:
                self._held.enter_context(_ending_even_if_stuck(self._shard))
            signal.signal(signal.SIGTERM, self._note)
            self._held.callback(signal.signal, signal.SIGTERM, self._previous)
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()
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


@contextmanager
def _ending_even_if_stuck(shard: Shard) -> Iterator[None]:
    """Python runs no handler while the main thread is in a collective, which may wait for ever for a dead process.

    Without a handler SIGTERM would end that wait. So a thread hears the signal too, and ends the process after a while.
    """
    left, (heard, wakeup) = threading.Event(), os.pipe()
    os.set_blocking(wakeup, False)
    earlier = signal.set_wakeup_fd(wakeup)

    def watch() -> None:
        with open(heard, "rb", buffering=0) as pipe:
            while number := pipe.read(1):
                if earlier != -1:  # an event loop of the program's waits for its own signals there
                    os.write(earlier, number)
                if number[0] == signal.SIGTERM and not left.wait(GRACE_SECONDS):
                    try:
                        shard.flush()
                    finally:
                        os._exit(128 + signal.SIGTERM)

    threading.Thread(target=watch, name="prefix-ledger-sigterm", daemon=True).start()
    try:
        yield
    finally:
        left.set()
        signal.set_wakeup_fd(earlier)
        os.close(wakeup)
