"""One or more inference servers with the same models: choosing among them, and outlasting their failures."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from prefix_ledger import Retry, errors
from prefix_ledger.engines.loop import persist
from prefix_ledger.engines.servers import witness
from prefix_ledger.engines.servers.endpoint import AWAY, UNEXPECTED, base_url
from prefix_ledger.errors import Interrupted
from prefix_ledger.gateway.backends import verbatim, vllm
from prefix_ledger.gateway.backends.base import Backend, Model
from prefix_ledger.gateway.backends.plugin import PluginAnswer
from prefix_ledger.gateway.backends.server import Server
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.headers import KEY_HEADERS, for_client
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.requests import EngineReply, HttpError, Json, OtherModel, Request

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_MOST_ERRORS = 3  # in a row from a server that is up
_CHANGES_WEIGHTS = re.compile(r"lora|weight|load|rpc|wake|resume")


class Servers(Backend):
    """`wait` is for how many seconds a request waits while no server takes it further."""

    def __init__(self, urls: Sequence[str], wait: float, metrics: Metrics) -> None:
        self._retry, self._metrics = Retry(wait, _FIRST_PAUSE, _LONGEST_PAUSE), metrics
        self._servers = [Server(url, [base_url(each) for each in urls]) for url in urls]

    def headers_for(self, headers: dict[str, str]) -> dict[str, str]:
        if not (key := self._servers[0].key):
            return headers
        return headers | {name: key for name in KEY_HEADERS if name in headers} | {"authorization": f"Bearer {key}"}

    async def model_for(self, request: Request, *, for_saved_work: bool = False) -> Model:
        return await self._persist(
            request, lambda server: server.model_for(request, for_saved_work=for_saved_work), lambda: 0
        )

    async def ask(self, path: str, body: Json, request: Request) -> Any:
        return await self._persist(request, lambda server: server.ask_for(path, body, request), lambda: 0)

    def doubt_models(self) -> None:
        for server in self._servers:
            server.doubt_models()

    def can_continue(self, request: Request, model: Model) -> bool:
        return vllm.plugin_continues(request, model) or vllm.can_continue(request, model)

    async def generate(self, draft: Draft, model: Model) -> None:
        was_sent, with_plugin, saved = False, PluginAnswer(draft), len(draft.ids)

        async def attempt(server: Server) -> None:
            nonlocal was_sent
            request = draft.request
            found = await server.model_for(request, for_saved_work=bool(draft.ids) and len(self._servers) > 1)
            has_its_weights = draft.observer.weights_were_updated() or witness.agree(model.witness, found.witness)
            if found.identity != model.identity or not has_its_weights:
                raise OtherModel
            server.generating += 1
            try:
                if draft.continuable and vllm.plugin_continues(request, found) and await with_plugin.generate(server):
                    return
                if draft.continuable and (draft.tape or not vllm.can_continue(request, found)):
                    draft.restart()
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

        try:
            await self._persist(draft.request, attempt, lambda: len(draft.ids), before_retrying)
        except EngineReply as reply:
            # An earlier request left these tokens, and a server that is well cannot get past them. No later one would.
            if reply.status == 500 and 0 < saved == len(draft.ids) and not draft.is_spoiled:
                draft.is_spoiled = all([await server.is_up(draft.request) for server in self._servers])
            raise

    async def _persist(
        self,
        request: Request,
        attempt: Callable[[Server], Awaitable[T]],
        progress: Callable[[], int],
        before_retrying: Callable[[], None] = lambda: None,
    ) -> T:
        """Each try goes to the best server of the moment."""
        failures = answers = 0
        servers = list(self._servers)

        async def try_one() -> T:
            nonlocal failures, answers
            server, before = min(servers, key=lambda each: each.preference), progress()
            try:
                async with server.watch(request):
                    return await attempt(server)
            except OtherModel:
                servers.remove(server)
                if not servers:
                    raise
            except Interrupted as cause:
                reply = cause.reply and server.refusal(cause.reply)
                has_another = cause.status in AWAY and failures + 1 < len(servers)
                if reply and cause.status and not (progress() or has_another):
                    await _raise_if_meant(reply, server, request)
                self._metrics.engine_failures.inc()
                server.note_failure(cause)
                before_retrying()
                if progress() > before:
                    failures = answers = 0
                failures, answers = failures + 1, (answers + 1) * cause.is_answer
                if answers >= _MOST_ERRORS:
                    message = f"The engine failed {answers} times in a row: {cause}."
                    raise reply or HttpError(502, "engine_fault", message) from None
                raise
            return await try_one()

        try:
            return await persist(try_one, self._retry, "The engine", progress)
        except errors.EngineUnreachable as error:
            reply = getattr(cause := error.__cause__, "reply", None)
            said = f" It said: {reply.content[:2000].decode(errors='replace')}" if reply else ""
            raise HttpError(503, error.code, f"No engine for {self._retry.timeout:g} s: {cause}.", said) from None
        except errors.EngineFault as error:
            raise HttpError(502, error.code, str(error)) from None
        except UNEXPECTED:
            raise HttpError(502, "engine_fault", "The engine's reply is not of the form expected.") from None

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


async def _raise_if_meant(reply: HttpError, server: Server, request: Request) -> None:
    """An error from a server that is up is its answer to this request. One that is going down gives errors too."""
    if any(name == b"retry-after" for name, _ in reply.headers):
        raise reply
    with suppress(Interrupted):
        async with server.watch(request):
            if await server.is_up(request):
                raise reply
