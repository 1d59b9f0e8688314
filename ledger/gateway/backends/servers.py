"""One or more inference servers with the same models: choosing among them, and outlasting their failures."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import aiohttp
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from prefix_ledger.engines.servers import witness
from prefix_ledger.engines.servers.address import KEY_VARIABLE, base_url, secret_from
from prefix_ledger.gateway.backends import verbatim, vllm
from prefix_ledger.gateway.backends.base import Backend, Model
from prefix_ledger.gateway.backends.endpoint import AWAY, UNEXPECTED, Interrupted
from prefix_ledger.gateway.backends.server import Server
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.headers import KEY_HEADERS, for_client
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.requests import HttpError, OtherModel, Request
from prefix_ledger.runtime.retry import backoff

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_MOST_ERRORS = 3  # in a row from a server that is up
_CHANGES_WEIGHTS = re.compile(r"lora|weight|load|rpc|wake|resume")


class Servers(Backend):
    """`wait` is for how many seconds a request waits while no server takes it further."""

    def __init__(self, urls: Sequence[str], wait: float, metrics: Metrics) -> None:
        for url in urls:
            base_url(url)  # a wrong one is refused before there is a session to close
        self._own_key, self._wait, self._metrics = secret_from(KEY_VARIABLE), wait, metrics
        # Servers close a connection that has been idle for 5 s, and a request sent just then would look like a failure.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        self._servers = [Server(url, self._session, [base_url(each) for each in urls]) for url in urls]

    def headers_for(self, headers: dict[str, str]) -> dict[str, str]:
        if not self._own_key:
            return headers
        own = {name: self._own_key for name in KEY_HEADERS if name in headers}
        return headers | own | {"authorization": f"Bearer {self._own_key}"}

    async def model_for(self, request: Request, *, for_saved_work: bool = False) -> Model:
        return await self._persist(
            request, lambda server: server.model_for(request, for_saved_work=for_saved_work), lambda: 0
        )

    def doubt_models(self) -> None:
        for server in self._servers:
            server.doubt_models()

    def can_continue(self, request: Request, model: Model) -> bool:
        return vllm.can_continue(request, model)

    async def generate(self, draft: Draft, model: Model) -> None:
        was_sent = False

        async def attempt(server: Server) -> None:
            nonlocal was_sent
            found = await server.model_for(draft.request, for_saved_work=bool(draft.ids) and len(self._servers) > 1)
            has_its_weights = draft.observer.weights_were_updated() or witness.agree(model.witness, found.witness)
            if found.identity != model.identity or not has_its_weights:
                raise OtherModel
            if draft.continuable and not vllm.can_continue(draft.request, found):
                draft.restart()
            server.generating += 1
            try:
                if draft.continuable:
                    await vllm.generate(server, draft, found)
                if not draft.continuable:
                    was_sent = True
                    await verbatim.record(server, draft, found)
            finally:
                server.generating -= 1

        def before_retrying() -> None:
            nonlocal was_sent
            if was_sent:
                was_sent = False
                draft.restart()

        await self._persist(draft.request, attempt, lambda: len(draft.ids), before_retrying)

    async def _persist(
        self,
        request: Request,
        attempt: Callable[[Server], Awaitable[T]],
        progress: Callable[[], int],
        before_retrying: Callable[[], None] = lambda: None,
    ) -> T:
        failures = errors = 0
        since, servers = time.monotonic(), list(self._servers)
        while True:
            server, before = min(servers, key=lambda each: each.preference), progress()
            try:
                async with server.watch(request):
                    return await attempt(server)
            except OtherModel:
                servers.remove(server)
                if not servers:
                    raise
                continue
            except Interrupted as cause:
                has_another = cause.status in AWAY and failures + 1 < len(servers)
                if cause.reply and cause.status and not (progress() or has_another):
                    await _raise_if_meant(cause.reply, server, request)
                self._metrics.engine_failures.inc()
                server.note_failure(cause)
                before_retrying()
                if not failures or progress() > before:
                    failures, errors, since = 0, 0, time.monotonic()
                failures, errors = failures + 1, (errors + 1) * cause.is_answer
                if errors >= _MOST_ERRORS:
                    message = f"The engine failed {errors} times in a row: {cause}."
                    raise cause.reply or HttpError(502, "engine_fault", message) from None
                if time.monotonic() - since >= self._wait:
                    raise _unreachable(self._wait, cause) from None
            except UNEXPECTED:
                raise HttpError(502, "engine_fault", "The engine's reply is not of the form expected.") from None
            if failures >= len(servers):
                await asyncio.sleep(backoff(failures, _FIRST_PAUSE, _LONGEST_PAUSE))

    async def pass_through(self, request: HttpRequest, body: bytes, headers: dict[str, str]) -> Response:
        server = min(self._servers, key=lambda each: each.preference)
        path, query = (request.scope[name].decode("latin-1") for name in ("raw_path", "query_string"))
        try:
            reply = await server.send(request.method, path, query, body or None, headers)
        except (aiohttp.ClientError, TimeoutError) as error:
            server.note_failure(Interrupted(type(error).__name__))
            raise HttpError(502, "engine_unreachable", f"The engine failed: {type(error).__name__}.") from None
        if request.method != "GET" and _CHANGES_WEIGHTS.search(path):
            server.doubt_models()

        async def content() -> AsyncIterator[bytes]:
            if reply.content.at_eof():  # it is empty, or has been read already
                yield await reply.read()
            async with reply:
                async for data in reply.content.iter_any():
                    yield data

        response = StreamingResponse(content(), reply.status)
        response.raw_headers = for_client(reply.raw_headers)
        return response

    async def close(self) -> None:
        for server in self._servers:
            await server.close()
        await self._session.close()


async def _raise_if_meant(reply: HttpError, server: Server, request: Request) -> None:
    """An error from a server that is up is its answer to this request. One that is going down gives errors too."""
    if any(name == b"retry-after" for name, _ in reply.headers):
        raise reply
    with suppress(Interrupted):
        async with server.watch(request):
            if await server.is_up(request):
                raise reply


def _unreachable(wait: float, cause: Interrupted) -> HttpError:
    said = f" It said: {cause.reply.content[:2000].decode(errors='replace')}" if cause.reply else ""
    return HttpError(503, "engine_unreachable", f"No engine for {wait:g} s: {cause}.", said)
