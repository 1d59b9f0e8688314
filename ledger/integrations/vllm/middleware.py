"""The plug-in's HTTP side. A request without its header passes untouched."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response

from prefix_ledger.integrations.vllm import admission, logger
from prefix_ledger.integrations.vllm.call import CURRENT, FIELD, PROTOCOL, Call, Refused, Saved
from prefix_ledger.integrations.vllm.engine_core import HANDSHAKE
from prefix_ledger.integrations.vllm.names import Names
from prefix_ledger.integrations.vllm.outputs import INTERRUPTIONS

_HEADER = "x-prefix-ledger-protocol"
_ABOUT = "/v1/prefix-ledger"
_RESPONSES = "/v1/responses"
_ROUTES = ("/v1/chat/completions", "/v1/completions", _RESPONSES, "/v1/messages", "/inference/v1/generate")
_EVENTS = "text/event-stream"


class Middleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._is_on: asyncio.Task[bool] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        CURRENT.set(None)  # a request can inherit the context of the one before it on its connection
        if scope["type"] == "http":
            route, state = scope["path"].removeprefix(scope.get("root_path", "")), scope["app"].state
            if scope["method"] == "POST" and route in _ROUTES and _HEADER in Headers(scope=scope):
                return await self._answer(route, Request(scope, receive), send)
            if scope["method"] == "GET" and route == _ABOUT and await self._can_serve(state):
                about = {"protocol": PROTOCOL, "seed": admission.resumes_seed(state.engine_client.vllm_config)}
                return await JSONResponse(about)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _can_serve(self, state: Any) -> bool:
        self._is_on = self._is_on or asyncio.create_task(_check_engines(getattr(state, "engine_client", None)))
        return await asyncio.shield(self._is_on)

    async def _answer(self, route: str, request: Request, send: Send) -> None:
        try:
            if request.headers[_HEADER] != str(PROTOCOL) or not await self._can_serve(request.app.state):
                raise Refused("This server cannot continue answers by that protocol.")
            body, saved = _parse(await request.body())
            _check_body(route, body, request.app.state)
        except Refused as error:
            return await _error_response(error)(request.scope, request.receive, send)
        except ClientDisconnect:
            return None
        return await _Exchange(route, request, body, saved, send).run(self._app)


async def _check_engines(client: Any) -> bool:
    """Engines can be on other machines, where our package may be missing."""
    if client is None or not admission.can_serve(client.vllm_config):
        logger.warning("The prefix-ledger plug-in is off, because this server's answers cannot be continued.")
        return False
    try:
        protocols = await client.engine_core.call_utility_all_async(HANDSHAKE)
    except Exception:  # vLLM raises nothing narrower for a method that an engine lacks
        protocols = []
    if not (is_everywhere := set(protocols) == {PROTOCOL}):
        logger.warning("The prefix-ledger plug-in is off, because one of the engines does not have it.")
    return is_everywhere


def _parse(data: bytes) -> tuple[dict[str, Any], Saved]:
    try:
        body = json.loads(data)
        return body, Saved.model_validate(body.pop(FIELD))
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"`{'.'.join(map(str, (FIELD, *first['loc'])))}`: {first['msg']}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refused(f"The body must be a JSON object with the field `{FIELD}`.") from None


def _check_body(route: str, body: dict[str, Any], state: Any) -> None:
    """The obstacles that do not show in the sampling settings. `Call.start` finds the others."""
    for name in ("echo", "use_beam_search", "background"):
        if body.get(name):
            raise Refused(f"A request with `{name}` cannot be continued.")
    has_tool_server = route == _RESPONSES and getattr(state.openai_serving_responses, "tool_server", None) is not None
    tools = body.get("tools") if has_tool_server else None
    if isinstance(tools, list) and any(isinstance(tool, dict) and tool.get("type") != "function" for tool in tools):
        raise Refused("A request with tools that the server runs cannot be continued.")


def _error_response(error: Exception) -> Response:
    content = create_error_response(error)
    return JSONResponse(content.model_dump(), content.error.code)


class _Exchange:
    """Runs vLLM's own route, and sends its reply inside records.

    Nothing is sent before the first new token, so until then any failure can still be an HTTP error.
    """

    def __init__(self, route: str, request: Request, body: dict[str, Any], saved: Saved, send: Send) -> None:
        self._request, self._send = request, send
        self._call, self._names = Call(saved, self._send_record), Names(saved.name, saved.created)
        self._names.name_request(body, request.headers.get("x-request-id"), "resp_" * (route == _RESPONSES))
        self._unread: bytes | None = json.dumps(body).encode()
        self._stored_as = body.get("request_id") if route == _RESPONSES and saved.name is not None else None
        self._status, self._headers, self._is_whole = 200, Headers(), False

    async def run(self, app: ASGIApp) -> None:
        call, scope = self._call, self._request.scope
        MutableHeaders(scope=scope)["content-length"] = str(len(self._unread or b""))
        CURRENT.set(call)
        try:
            await app(scope, self._receive, self._take)
        except Exception:
            if call.error is None:
                raise
        finally:
            CURRENT.set(None)
        if call.ending and call.ending["finish_reason"] in INTERRUPTIONS:
            call.text.clear()
            await call.flush(**call.ending)
        elif call.ending and self._is_whole:
            self._rename_stored()
            await call.flush(**call.ending, status=self._status, content_type=self._headers.get("content-type"))
        if call.has_sent:
            await self._send({"type": "http.response.body"})
        elif isinstance(call.error, Refused) or self._status == 200:
            error = call.error or RuntimeError("The answer ended before its first token.")
            await _error_response(error)(scope, self._request.receive, self._send)
        else:
            await Response(bytes(call.text), self._status, self._headers)(scope, self._request.receive, self._send)

    async def _receive(self) -> Message:
        body, self._unread = self._unread, None
        return await self._request.receive() if body is None else {"type": "http.request", "body": body}

    async def _take(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, self._headers = message["status"], Headers(raw=message["headers"])
            return
        data, self._is_whole = message.get("body", b""), not message.get("more_body")
        if data.startswith(b":"):  # a comment that keeps a connection alive, and is no part of the answer
            return
        if self._status == 200 and data:
            is_events = self._headers.get("content-type", "").startswith(_EVENTS)
            data = self._names.in_events(data) if is_events else self._names.in_json(data)
        self._call.text += data

    async def _send_record(self, record: dict[str, Any]) -> None:
        if not self._call.has_sent:
            headers = Headers({"content-type": _EVENTS, _HEADER: str(PROTOCOL)})
            await self._send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        data = f"data: {json.dumps(record, separators=(',', ':'))}\n\n".encode()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    def _rename_stored(self) -> None:
        """A later request may name a tool call of this response by the id that the client saw."""
        if isinstance(self._stored_as, str):
            stored = self._request.app.state.openai_serving_responses.response_store.get(self._stored_as)
            for item in stored.output if stored else ():
                for field in ("id", "call_id"):
                    if renamed := self._names.replaced.get(getattr(item, field, "")):
                        setattr(item, field, renamed)
