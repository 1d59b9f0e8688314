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
from prefix_ledger.gateway import capture, headers, requests
from prefix_ledger.gateway.headers import KEY_HEADERS, Caller
from prefix_ledger.gateway.outlet import Outlet, as_http_error
from prefix_ledger.gateway.reply import Reply
from prefix_ledger.gateway.requests import DURABLE, MAX_BODY_BYTES, HttpError, Json, Request, invalid
from prefix_ledger.gateway.service import Service

_MAX_HELD_BYTES = 32 * MAX_BODY_BYTES
# Beam search has no separate choices, and the other two leave their answer with the server.
_NOT_DURABLE = ("use_beam_search", "background", "conversation")

_log = logging.getLogger("prefix_ledger")


class _Limit:
    """On how much of something all requests may have at once."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what, self.used = most, what, 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes so many more, until the block ends."""
        own = 0

        def take(count: int) -> None:
            nonlocal own
            if self.used + count > self._most:
                message = f"The gateway is at its limit of {self._what} at once. Ask again later."
                error = HttpError(429, "too_many_requests", message)
                error.headers.append((b"retry-after", b"1"))
                raise error
            own, self.used = own + count, self.used + count

        try:
            yield take
        finally:
            self.used -= own


class App:
    """An ASGI application. With a `token`, every route but /health needs it."""

    def __init__(self, service: Service, token: str) -> None:
        self._service, self._token = service, token
        self.capture = capture.Capture(service)
        self._choices = _Limit(service.settings.max_requests, f"{service.settings.max_requests:,} choices")
        self._bodies = _Limit(_MAX_HELD_BYTES, f"{_MAX_HELD_BYTES >> 30} GiB of bodies")
        self._has_passed_through = False
        self._controls: dict[str, Callable[[int, Json], Awaitable[Json]]] = {
            "/ledger/weights": self._weights,
            "/ledger/saved": self._saved,
            "/ledger/restart": self._restart,
        }
        service.metrics.running.set_function(lambda: self._choices.used)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive, send)
        try:
            await self._route(http, send)
        except (HttpError, errors.LedgerError) as cause:
            error = as_http_error(cause)
            self._service.metrics.responses.labels(error.status).inc()
            self._service.has_sent_errors |= scope["path"] in DURABLE
            await Outlet(send).fail(error)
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
        with self._choices.share() as count, self._bodies.share() as hold:
            count(1)
            body = await _body(http, hold)
            given = headers.received(http.scope["headers"])
            whole = self._durable_request(http, body, given)
            if whole is None:
                await self._pass_through(http, body, given, send)
                return
            self._service.requests += 1
            if (copies := len(body) * whole.choices) <= MAX_BODY_BYTES:  # or else it is not split
                hold(copies - len(body))
            caller, size = Caller.of(given), len(body)
            del body
            count(whole.choices - 1)
            if whole.body.get(capture.FIELD) is None:
                status = await Reply(self._service, whole, caller, size, Outlet(send)).send(http.receive)
            else:
                status = await self.capture.answer(whole, caller, size, http.receive, send)
            self._service.metrics.responses.labels(status).inc()

    def _durable_request(self, http: HttpRequest, body: bytes, given: dict[str, str]) -> Request | None:
        if http.method != "POST" or http.scope["path"] not in DURABLE or "content-encoding" in given:
            return None
        try:
            parsed = requests.parse(body)
        except HttpError:
            if requests.is_loose_json(body):
                return None
            raise
        query = http.scope["query_string"].decode("latin-1")
        whole = Request(http.scope["path"], parsed, self._headers_for_engine(given), query)
        requests.check(whole)
        # A client of vLLM's plug-in keeps its tokens itself.
        return None if any(map(parsed.get, _NOT_DURABLE)) or "prefix_ledger" in parsed else whole

    def _is_token(self, given: str) -> bool:
        given = given.removeprefix("Bearer ")
        return bool(self._token) and hmac.compare_digest(given.encode(), self._token.encode())

    def _check_access(self, http: HttpRequest) -> None:
        if self._token and not any(self._is_token(http.headers.get(n, "")) for n in (*KEY_HEADERS, headers.TOKEN)):
            raise HttpError(401, "invalid_api_key", f"Give the gateway's token as the API key, or in {headers.TOKEN}.")
        # A page in a browser can reach loopback too.
        if not self._token and "Origin" in http.headers:
            raise HttpError(403, "origin_refused", "A gateway without a token refuses requests from web pages.")

    def _headers_for_engine(self, given: dict[str, str]) -> dict[str, str]:
        passed = {name: value for name, value in headers.for_engine(given).items() if not self._is_token(value)}
        return self._service.backend.headers_for(passed)

    async def _pass_through(self, http: HttpRequest, body: bytes, given: dict[str, str], send: Send) -> None:
        response = await self._service.backend.pass_through(http, body, self._headers_for_engine(given))
        if http.method != "GET" and not self._has_passed_through:
            self._has_passed_through = True
            _log.warning(
                "A request was passed to the engine as it is, and is not durable. Only plain JSON requests to %s are.",
                ", ".join(DURABLE),
            )
        await response(http.scope, http.receive, send)

    async def _control(self, http: HttpRequest) -> Json:
        control = self._controls.get(http.scope["path"])
        if control is None or http.method != "POST":
            raise HttpError(404, "not_found", f"The control routes take POST: {', '.join(self._controls)}.")
        with self._bodies.share() as hold:
            body = requests.parse(await _body(http, hold))
        allowed = {"weight_version", "forward"} if control == self._restart else {"weight_version"}
        version = requests.integer(body, "weight_version", 0)
        if version is None or body.keys() - allowed or not isinstance(body.get("forward", False), bool):
            raise invalid("The body has `weight_version`, an integer. /ledger/restart also takes `forward`, a boolean.")
        await self._service.current()
        async with self._service.changing:
            return {"weight_version": version, **await control(version, body)}

    async def _weights(self, version: int, _: Json) -> Json:
        await self._service.dispatcher.set_weights(version)
        return {}

    async def _saved(self, version: int, _: Json) -> Json:
        await self._service.dispatcher.set_weights(version)
        return {"checkpoint": await self._service.dispatcher.save(version)}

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
