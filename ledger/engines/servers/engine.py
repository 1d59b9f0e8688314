"""An inference server as an engine that one thread steps. The calls themselves run on the server's event loop."""

from __future__ import annotations

import queue
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from prefix_ledger.core.errors import LedgerError, UsageError
from prefix_ledger.engines.interface import Engine, Output, Running
from prefix_ledger.engines.loop import finish
from prefix_ledger.engines.servers.base import Card, InferenceServer, Vllm
from prefix_ledger.engines.servers.connection import Connection
from prefix_ledger.engines.servers.llamacpp import LlamaCpp
from prefix_ledger.engines.servers.sglang import Sglang
from prefix_ledger.engines.source import Tokens
from prefix_ledger.runtime.threads import all_waiting

# Each server gives its kind as the `owned_by` of its models.
_KINDS: dict[str, Callable[[Connection, str, Sequence[Card]], InferenceServer]] = {
    each.kind: each for each in (Vllm, Sglang, LlamaCpp)
}
_LONGEST_STEP = 0.1
_REFUSALS_OF_ONE_REQUEST = (400, 413, 422)


def connect(model: str, url: str, kind: str | None, **patience: Any) -> InferenceServer:
    choices = ", ".join(_KINDS)
    if kind is not None and kind not in _KINDS:
        raise UsageError(f"The kind of server must be one of {choices}, not {kind!r}.")
    connection = Connection(url, **patience)
    try:
        with connection.endpoint.understanding():
            cards = connection.ask("/v1/models")["data"]
            kind = kind or cards[0].get("owned_by")
            if kind not in _KINDS:
                where = connection.endpoint.url
                raise UsageError(f"Cannot tell what kind of server is at {where}. Name one of {choices}.")
            server = _KINDS[kind](connection, model, cards)
            server.take_witness()
            return server
    except BaseException:
        connection.close()
        raise


class ServedEngine(Engine):
    """A step gives what has arrived, and waits a moment if nothing has."""

    _takes_schema = True

    def __init__(self, server: InferenceServer, capacity: int) -> None:
        super().__init__(server, capacity)
        self._server = server
        server.find_what_continues()
        self.continues = server.continues | {"stop"}  # stop strings are matched here
        self._tasks: dict[Running, Future[None]] = {}
        self._news: queue.SimpleQueue[tuple[Running, Tokens | Exception]] = queue.SimpleQueue()

    def _start(self, progress: Running) -> None:
        self._tasks[progress] = self._server.connection.submit(self._work(progress))

    def _stop(self, progress: Running) -> None:
        self._tasks.pop(progress).cancel()

    def _generate(self) -> list[Output]:
        arrived: defaultdict[Running, Tokens] = defaultdict(Tokens)
        for progress, news in all_waiting(self._news, _LONGEST_STEP):
            if progress not in self._tasks:  # it was cancelled meanwhile
                continue
            if isinstance(news, Exception):
                details = news.details if isinstance(news, LedgerError) else {}
                if details.get("nan") or details.get("status") in _REFUSALS_OF_ONE_REQUEST:
                    details["request"] = progress.key
                self._fail(progress, news)
            elif news.ids or news.finish_reason:
                arrived[progress].extend(news)
        return [progress.output(tokens) for progress, tokens in arrived.items()]

    async def _work(self, progress: Running) -> None:
        progress.keep, progress.sampling = lambda tokens: self._news.put((progress, tokens)), self._sampling(progress)
        progress.find_stop_blocks = bool(progress.request.stop) and self._server.decodes_remotely
        try:
            await finish(self._server, progress)
        except Exception as error:
            self._news.put((progress, error))

    def _sampling(self, progress: Running) -> dict[str, Any]:
        """Under vLLM's names. Whatever a request leaves out, a server takes from the model's generation_config.json."""
        request = progress.request
        sampling: dict[str, Any] = {
            **{name: float(getattr(request, name)) for name in ("temperature", "top_p", "min_p", "repetition_penalty")},
            "top_k": int(request.top_k) or -1,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": sorted(self.tokenizer.eos_ids),
        }
        if request.json_schema is not None:
            sampling["structured_outputs"] = {"json": request.json_schema}
        return sampling
