"""The routes, and the guards in front of them."""

from __future__ import annotations

import hmac
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from prefix_ledger import errors
from prefix_ledger.gateway import requests
from prefix_ledger.gateway.reply import Reply, as_http_error
from prefix_ledger.gateway.requests import CHAT, COMPLETIONS, GENERATE, Caller, HttpError, Json, Request, invalid
from prefix_ledger.gateway.service import Service

MAX_BODY_BYTES = 64 * 2**20
_MAX_HELD_BYTES = 32 * MAX_BODY_BYTES
_TOKEN_HEADER = "X-Prefix-Ledger-Token"
_PASSED_HEADERS = (
    "Authorization",
    "OpenAI-Organization",
    "OpenAI-Project",
    "X-Request-Id",
    "X-Session-ID",
    "traceparent",
)

_log = logging.getLogger("prefix_ledger")


def _busy(what: str) -> HttpError:
    return HttpError(429, "too_many_requests", f"The gateway is at its limit of {what}. Ask again later.")


class App:
    """An ASGI application. With a `token`, every route but /health needs it."""

    def __init__(self, service: Service, token: str) -> None:
        self._service, self._token = service, token
        self._running = self._held_bytes = 0
        self._has_passed_through = False
        self._controls: dict[str, Callable[[int, Json], Awaitable[Json]]] = {
            "/ledger/weights": self._weights,
            "/ledger/saved": self._saved,
            "/ledger/restart": self._restart,
        }
        service.metrics.running.set_function(lambda: self._running)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive, send)
        try:
            await self._route(http, send)
        except (HttpError, errors.LedgerError) as cause:
            error = as_http_error(cause)
            self._service.metrics.responses.labels(error.status).inc()
            headers = {"Retry-After": "1"} if error.status == 429 else None
            await JSONResponse(error.body, error.status, headers)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _route(self, http: HttpRequest, send: Send) -> None:
        path = http.scope["path"]
        response: Response | None = None
        if path == "/health":
            response = JSONResponse({"status": "ok"})
        else:
            self._check_access(http)
        if path == "/metrics":
            response = Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
        elif path.startswith("/ledger/"):
            response = JSONResponse(await self._control(http))
        if response:
            await response(http.scope, http.receive, send)
            return
        with self._counted(1), self._holding() as hold:
            body = await _body(http, hold)
            if not (http.method == "POST" and path in (CHAT, COMPLETIONS, GENERATE)):
                await self._pass_through(http, body, send)
                return
            whole = Request(path, requests.parse(body), self._headers_for_engine(http))
            if whole.body.get("use_beam_search"):  # its choices cannot be asked for one by one
                await self._pass_through(http, body, send)
                return
            choices = requests.split(whole)
            caller = Caller(http.headers.get("Authorization", ""), http.headers.get("Idempotency-Key") or None)
            with self._counted(len(choices) * len(choices[0]) - 1):
                status = await Reply(self._service, whole, choices, caller).send(http.receive, send)
            self._service.metrics.responses.labels(status).inc()

    def _is_token(self, given: str) -> bool:
        return bool(self._token) and hmac.compare_digest(given.encode(), self._token.encode())

    def _check_access(self, http: HttpRequest) -> None:
        bearer = http.headers.get("Authorization", "").removeprefix("Bearer ")
        if self._token and not (self._is_token(bearer) or self._is_token(http.headers.get(_TOKEN_HEADER, ""))):
            raise HttpError(401, "invalid_api_key", f"Give the gateway's token as the API key, or in {_TOKEN_HEADER}.")
        # A page in a browser can reach loopback too.
        if not self._token and "Origin" in http.headers:
            raise HttpError(403, "origin_refused", "A gateway without a token refuses requests from web pages.")

    def _headers_for_engine(self, http: HttpRequest) -> dict[str, str]:
        headers = {name: http.headers[name] for name in _PASSED_HEADERS if name in http.headers}
        if self._is_token(headers.get("Authorization", "").removeprefix("Bearer ")):
            del headers["Authorization"]
        return self._service.backend.headers_for(headers)

    @contextmanager
    def _counted(self, count: int) -> Iterator[None]:
        if self._running + count > (most := self._service.settings.max_requests):
            raise _busy(f"{most:,} choices at once")
        self._running += count
        try:
            yield
        finally:
            self._running -= count

    @contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        held = 0

        def hold(count: int) -> None:
            nonlocal held
            if self._held_bytes + count > _MAX_HELD_BYTES:
                raise _busy(f"{_MAX_HELD_BYTES >> 30} GiB of bodies at once")
            held, self._held_bytes = held + count, self._held_bytes + count

        try:
            yield hold
        finally:
            self._held_bytes -= held

    async def _pass_through(self, http: HttpRequest, body: bytes, send: Send) -> None:
        response = await self._service.backend.pass_through(http, body, self._headers_for_engine(http))
        if http.method != "GET" and not self._has_passed_through:
            self._has_passed_through = True
            _log.warning(
                "A request was passed to the engine as it is, and is not durable. Only %s, %s and %s are.",
                CHAT,
                COMPLETIONS,
                GENERATE,
            )
        await response(http.scope, http.receive, send)

    async def _control(self, http: HttpRequest) -> Json:
        control = self._controls.get(http.scope["path"])
        if control is None or http.method != "POST":
            raise HttpError(404, "not_found", f"The control routes take POST: {', '.join(self._controls)}.")
        with self._holding() as hold:
            body = requests.parse(await _body(http, hold))
        allowed = {"weight_version", "forward"} if control == self._restart else {"weight_version"}
        version = requests.integer(body, "weight_version", 0)
        if version is None or body.keys() - allowed or not isinstance(body.get("forward", False), bool):
            raise invalid("The body has `weight_version`, an integer. /ledger/restart also takes `forward`, a boolean.")
        await self._service.current()
        async with self._service.changing:
            return {"weight_version": version, **await control(version, body)}

    async def _weights(self, version: int, _: Json) -> Json:
        await self._service.launch.set_weights(version)
        return {}

    async def _saved(self, version: int, _: Json) -> Json:
        await self._service.launch.set_weights(version)
        return {"checkpoint": await self._service.launch.save(version)}

    async def _restart(self, version: int, body: Json) -> Json:
        run = await self._service.restart(version, body.get("forward", False))
        return {"launch": run.launch, "forward": run.went_forward}


async def _body(http: HttpRequest, hold: Callable[[int], None]) -> bytes:
    too_large = HttpError(413, "body_too_large", f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    if int(http.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for data in http.stream():
        body += data
        if len(body) > MAX_BODY_BYTES:
            raise too_large
        hold(len(data))
    return bytes(body)
