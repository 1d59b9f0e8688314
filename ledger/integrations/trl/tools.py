"""The tools of one batch, made to answer as they did before a crash.

A plain tool's answer is stored as soon as it is given. A method of an environment also changes the environment, so it
runs again until its rollout is complete. If it then answers differently, the next turn does not match, and restarts.
"""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from prefix_ledger.errors import LedgerError
from prefix_ledger.integrations.trl.batch import Batch, encode
from prefix_ledger.integrations.trl.randomness import own_randomness

_ANSWERS = "environment"
_MOST_THREADS = 4096  # each running async tool has one, started on demand


class _Failed(Exception):
    """What a tool raised, now or before a crash. TRL shows its text to the model."""


def _outcome(function: Callable[[], object]) -> bytes:
    """TRL passes on a list as it is, and anything else as text."""
    try:
        answer = function()
    except Exception as error:
        return encode({"error": str(error)}, "a tool's error")
    return encode({"answer": answer if isinstance(answer, list) else str(answer)}, "a tool's answer")


class Tools:
    def __init__(self, trainer: Any, batch: Batch) -> None:
        self._trainer, self._batch = trainer, batch
        self._asked: Counter[int] = Counter()
        self._answers: list[dict[str, Any]] = [
            json.loads(rollout.results().get(_ANSWERS, b"{}")) if rollout.done else {} for rollout in batch.rollouts
        ]
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "prefix-ledger-tool")
        self._failure: LedgerError | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """TRL makes these tables anew for each batch."""
        trainer, rows = self._trainer, range(len(self._answers))
        for row in rows:
            for table, ask in (trainer._sync_tool_dicts[row], self._ask), (trainer._async_tool_dicts[row], self._await):
                table.update({name: partial(ask, row, tool) for name, tool in table.items()})
        with self._threads:
            yield
        self.raise_failure()
        if trainer.environments:
            self._batch.once(_ANSWERS, rows, lambda row: json.dumps(self._answers[row]).encode())

    def raise_failure(self) -> None:
        """TRL takes any exception for the tool's own, and would train on the ledger's."""
        if self._failure is not None:
            raise self._failure

    def _next_name(self, row: int) -> str:
        self._asked[row] += 1
        return f"tool-{self._asked[row]}"

    def _ask(self, row: int, tool: Callable[..., object], /, **arguments: object) -> object:
        name = self._next_name(row)

        def run() -> object:
            with own_randomness(self._batch.seed(name, row), self._trainer.args.device):
                return tool(**arguments)

        return self._answer(row, name, tool, run)

    def _await(self, row: int, tool: Callable[..., Any], /, **arguments: object) -> Awaitable[object]:
        name, loop = self._next_name(row), self._trainer.async_loop

        def run() -> object:
            return asyncio.run_coroutine_threadsafe(tool(**arguments), loop).result()

        async def answer() -> object:
            return await loop.run_in_executor(self._threads, self._answer, row, name, tool, run)

        return answer()

    def _answer(self, row: int, name: str, tool: Callable[..., object], run: Callable[[], object]) -> object:
        self.raise_failure()
        try:
            if tool in self._trainer._standalone_tools:
                outcome = json.loads(self._batch.rollouts[row].once(name, lambda: _outcome(run)))
            elif self._batch.replayed:
                outcome = self._answers[row][name]
            else:
                outcome = self._answers[row].setdefault(name, json.loads(_outcome(run)))
        except LedgerError as error:
            self._failure = error
            raise
        if "error" in outcome:
            raise _Failed(outcome["error"])
        return outcome["answer"]
