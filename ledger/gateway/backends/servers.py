"""One or more inference servers with the same models: choosing among them, and outlasting their failures."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import aiohttp
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from yarl import URL

from prefix_ledger.engines.servers.address import authorization, base_url
from prefix_ledger.gateway.backends import vllm
from prefix_ledger.gateway.backends.base import Backend, Model
from prefix_ledger.gateway.backends.endpoint import NO_READ_TIMEOUT, Endpoint, Interrupted
from prefix_ledger.gateway.backends.relay import relay_whole
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.requests import HttpError, Json, Request
from prefix_ledger.runtime.retry import backoff

T = TypeVar("T")

_log = logging.getLogger("prefix_ledger")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_MOST_ERRORS = 6  # in a row from a server that is up. A dying one gives a few before it goes.
_AVOID_SECONDS = 5.0
_QUIET_SECONDS = 60.0  # without a failure, after which the next is a new outage
_PASSED_HEADERS = ("content-type", "content-disposition", "location", "retry-after", "x-request-id")


class _Server(Endpoint):
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        super().__init__(url, session)
        self.load = 0
        self.failed_at: float | None = None
        self._models: dict[str | None, Model] = {}
        self._asking = asyncio.Lock()
        self._has_warned = False

    @property
    def preference(self) -> tuple[float, int]:
        is_avoided = self.failed_at is not None and time.monotonic() - self.failed_at < _AVOID_SECONDS
        return (self.failed_at or 0) * is_avoided, self.load

    def note_failure(self, cause: Interrupted) -> None:
        if self.failed_at is None or time.monotonic() - self.failed_at > _QUIET_SECONDS:
            _log.warning("The engine at %s failed (%s). Its requests wait, or move to another.", self.url, cause)
        self.failed_at = time.monotonic()
        self._models.clear()  # it may come back with another

    async def model_for(self, request: Request) -> Model:
        name = request.body.get("model")
        if name in self._models:
            return self._models[name]
        async with self._asking:
            if name in self._models:
                return self._models[name]
            cards = await self._cards(request)
            card = next((card for card in cards if name in (None, card["id"])), None)
            if card is None:
                # The server may take any name. Whether it does is for it to say.
                return Model(" ".join([str(name), *map(_identity, cards if len(cards) == 1 else ())]))
            if card.get("owned_by") == "sglang":  # whose `root` is only the served name
                with suppress(HttpError):
                    card["root"] = (await self.ask("/model_info", None, request.headers))["model_path"]
            model = Model(_identity(card))
            if card.get("owned_by") == "vllm":
                model = await vllm.probe(self, card, model.identity, request.headers)
            if not (model.continues or self._has_warned):
                self._has_warned = True
                advice = " Start vLLM with --enable-scale-out, and no per-token extras, for that." * model.is_vllm
                _log.warning(
                    "%s cannot continue an unfinished answer, so only whole ones are kept.%s", self.url, advice
                )
            self._models[name] = model
            return model

    async def _cards(self, request: Request) -> list[Json]:
        try:
            return list((await self.ask("/v1/models", None, request.headers))["data"])
        except HttpError as error:
            if error.status in (404, 405):
                return []
            raise


def _identity(card: Json) -> str:
    return f"{card.get('owned_by')}:{card.get('root') or card['id']}"


class Servers(Backend):
    """`wait` is for how many seconds a request waits while no server takes it further."""

    def __init__(self, urls: Sequence[str], wait: float, metrics: Metrics) -> None:
        checked, self._own_key = [base_url(url) for url in urls], authorization()
        self._wait, self._metrics = wait, metrics
        # Servers close a connection that has been idle for 5 s, and a request sent just then would look like a failure.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        self._servers = [_Server(url, self._session) for url in checked]

    def headers_for(self, headers: dict[str, str]) -> dict[str, str]:
        return headers | self._own_key

    async def model_for(self, request: Request) -> Model:
        return await self._persist(lambda server: server.model_for(request), lambda: 0)

    def can_continue(self, request: Request, model: Model) -> bool:
        return vllm.can_continue(request, model)

    async def generate(self, draft: Draft, model: Model) -> None:
        async def attempt(server: _Server) -> None:
            found = await server.model_for(draft.request)
            if found.identity != model.identity:
                raise Interrupted("it now has another model", is_answer=True)
            if draft.continuable and not vllm.can_continue(draft.request, found):
                draft.restart()
            if draft.continuable:
                await vllm.generate(server, draft, found)
            if not draft.continuable:
                try:
                    await relay_whole(server, draft, seeded=found.is_vllm)
                except Interrupted:
                    draft.restart()
                    raise

        await self._persist(attempt, lambda: len(draft.ids))

    async def _persist(self, attempt: Callable[[_Server], Awaitable[T]], progress: Callable[[], int]) -> T:
        failures = errors = 0
        since = time.monotonic()
        while True:
            server, before = min(self._servers, key=lambda each: each.preference), progress()
            server.load += 1
            try:
                result = await attempt(server)
            except Interrupted as cause:
                self._metrics.engine_failures.inc()
                server.note_failure(cause)
                if not failures or progress() > before:
                    failures, errors, since = 0, 0, time.monotonic()
                failures, errors = failures + 1, (errors + 1) * cause.is_answer
                if errors >= _MOST_ERRORS:
                    raise HttpError(
                        502, "engine_fault", f"The engine failed {errors} times in a row: {cause}."
                    ) from None
                if time.monotonic() - since >= self._wait:
                    raise HttpError(503, "engine_unreachable", f"No engine for {self._wait:g} s: {cause}.") from None
            except (LookupError, TypeError, ValueError, AttributeError):
                raise HttpError(502, "engine_fault", "The engine's reply is not of the form expected.") from None
            else:
                return result
            finally:
                server.load -= 1
            if failures >= len(self._servers):
                await asyncio.sleep(backoff(failures, _FIRST_PAUSE, _LONGEST_PAUSE))

    async def pass_through(self, request: HttpRequest, body: bytes, headers: dict[str, str]) -> Response:
        server, query = min(self._servers, key=lambda each: each.preference), request.scope["query_string"]
        target = (request.scope["raw_path"] + (b"?" + query) * bool(query)).decode("latin-1")
        headers = headers | {
            name: request.headers[name] for name in ("content-type", "accept") if name in request.headers
        }
        url = URL(server.url + target, encoded=True)
        try:
            reply = await self._session.request(
                request.method, url, data=body or None, headers=headers, timeout=NO_READ_TIMEOUT, allow_redirects=False
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            server.note_failure(Interrupted(type(error).__name__))
            raise HttpError(502, "engine_unreachable", f"The engine failed: {type(error).__name__}.") from None

        async def content() -> AsyncIterator[bytes]:
            async with reply:
                async for data in reply.content.iter_any():
                    yield data

        passed = {name: reply.headers[name] for name in _PASSED_HEADERS if name in reply.headers}
        return StreamingResponse(content(), reply.status, passed)

    async def close(self) -> None:
        await self._session.close()
