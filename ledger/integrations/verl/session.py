"""One run of an agent loop, which verl calls a session, and the rollout that stands for it in the ledger."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from prefix_ledger import AsyncRollout
from prefix_ledger.errors import LedgerError

_ANSWERS = "answers"


class Departed(Exception):
    """The rollout was complete, and its agent loop has not gone the same way again."""


def _encoded(value: object) -> bytes:
    """As bytes, because a reward may be NaN, and may come with NumPy's numbers."""
    return json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each)).encode()


@dataclass
class Session:
    """`origin` is a digest of what its calls must share with stored ones, besides their prompts and settings."""

    rollout: AsyncRollout
    origin: str
    weight_version: int
    _asked: Counter[str] = field(default_factory=Counter)
    _answers: dict[str, Any] = field(default_factory=dict)  # of the tools that have a state
    _skipped_a_tool: bool = False
    _failure: Exception | None = None

    def next_name(self, kind: str) -> str:
        self._asked[kind] += 1
        return f"{kind}-{self._asked[kind] - 1}"

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An agent loop may swallow an exception, and verl would then train on whatever it made of that."""
        if self._failure is not None:
            raise self._failure
        try:
            yield
            if self._skipped_a_tool and not self.rollout.done:
                raise Departed  # a call has restarted, and the tool lacks the state to go on from
        except (LedgerError, Departed) as error:
            self._failure = error
            raise

    async def once(self, name: str, function: Callable[[], Awaitable[object]]) -> Any:
        async def encoded() -> bytes:
            return _encoded(await function())

        with self.guarded():
            return json.loads(await self.rollout.once(name, encoded))

    async def until_complete(self, name: str, function: Callable[[], Awaitable[object]]) -> Any:
        """For a tool with a state, which must see every call again if the rollout is to go on."""
        with self.guarded():
            if not self.rollout.done:
                return self._answers.setdefault(name, json.loads(_encoded(await function())))
            self._skipped_a_tool = True
            stored = json.loads((await self.rollout.results()).get(_ANSWERS, b"{}"))
            if name not in stored:
                raise Departed
            return stored[name]

    async def complete(self) -> None:
        with self.guarded():
            if self._answers:
                await self.rollout.once(_ANSWERS, lambda: _encoded(self._answers))
            await self.rollout.complete()


# None while verl validates, which is not stored.
current: ContextVar[Session | None] = ContextVar("prefix_ledger_session", default=None)
