"""An engine that one thread steps, as a source for any number of asynchronous calls."""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator
from typing import Any

from prefix_ledger.core.errors import LedgerError, UsageError
from prefix_ledger.engines.interface import Engine, Output, Request
from prefix_ledger.engines.source import Rest, Source, Tokens

_SETTINGS = frozenset({"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "json_schema"})


class EngineSource(Source):
    """It takes the settings of a `Request`, with a temperature of 1 by default. Closing it closes the engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.continues = engine, engine.continues
        self._waiting: dict[str, Request] = {}
        self._outputs: dict[str, asyncio.Queue[Output | Exception]] = {}
        self._keys = itertools.count()
        self._stepping: asyncio.Task[None] | None = None

    async def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        settings: dict[str, Any] = {"temperature": 1.0}
        settings |= {name: value for name, value in rest.sampling.items() if name in _SETTINGS and value is not None}
        if unknown := rest.sampling.keys() - _SETTINGS - {"eos_token_id"}:
            raise UsageError(f"This engine has no setting `{min(unknown)}`.")
        key = str(next(self._keys))
        seed = secrets.randbits(63) if rest.seed is None else rest.seed
        self._waiting[key] = Request(key, rest.prompt, rest.prefix, rest.max_tokens, seed=seed, **settings)
        queue = self._outputs[key] = asyncio.Queue()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_needed())
        try:
            while not isinstance(output := await queue.get(), Exception):
                # As in vLLM, an end-of-sequence token is no `stop_reason`.
                stop = None if output.stop_reason in self.engine.tokenizer.eos_ids else output.stop_reason
                yield Tokens(output.ids, output.logprobs, output.finish_reason, stop)
            raise output
        finally:
            self._waiting.pop(key, None)
            del self._outputs[key]

    async def _step_while_needed(self) -> None:
        """Only this task touches the engine."""
        running: set[str] = set()
        while running or self._waiting:
            for key in running - self._outputs.keys():
                self.engine.cancel(key)
                running.remove(key)
            for key in list(itertools.islice(self._waiting, self.engine.free)):
                try:
                    self.engine.add(self._waiting.pop(key))
                    running.add(key)
                except Exception as error:
                    self._outputs[key].put_nowait(error)
            news: dict[str, Output | Exception]
            try:
                news = {output.key: output for output in await asyncio.to_thread(self.engine.step)}
            except Exception as error:
                culprit = error.details.get("request") if isinstance(error, LedgerError) else None
                news = dict.fromkeys([culprit] if culprit else running, error)
            for key in news.keys() & self._outputs.keys():
                self._outputs[key].put_nowait(news[key])

    async def close(self) -> None:
        if self._stepping:
            await self._stepping
        self.engine.close()
