"""The client's end of one request: writing a whole reply, a stream, or an error in whichever has begun."""

from __future__ import annotations

import orjson
from starlette.types import Send

from prefix_ledger import errors
from prefix_ledger.engines.servers.events import EVENTS
from prefix_ledger.gateway.requests import WITH_CHOICES, HttpError, Json, RawHeaders

DONE = b"data: [DONE]\n\n"


def as_http_error(error: HttpError | errors.LedgerError) -> HttpError:
    if isinstance(error, HttpError):
        return error
    is_passing = isinstance(error, errors.Unreachable | errors.Fenced | errors.RolloutRetired | errors.MissingFragments)
    return HttpError(503 if is_passing else 409 if isinstance(error, errors.Refusal) else 500, error.code, str(error))


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


class Outlet:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = False

    async def _begin(self, status: int, headers: RawHeaders, own: dict[bytes, bytes]) -> None:
        self.has_begun = True
        passed = [(name, value) for name, value in headers if name not in own]
        await self._send({"type": "http.response.start", "status": status, "headers": [*passed, *own.items()]})

    async def whole(self, status: int, content: bytes, headers: RawHeaders, content_type: str | None = None) -> None:
        own = {b"content-type": content_type.encode()} if content_type else {}
        await self._begin(status, headers, own | {b"content-length": b"%d" % len(content)})
        await self._send({"type": "http.response.body", "body": content})

    async def stream(self, data: bytes, headers: RawHeaders, content_type: str = EVENTS, *, ends: bool = False) -> None:
        """The headers count only with the first data."""
        if not self.has_begun:
            await self._begin(
                200, headers or [(b"cache-control", b"no-cache")], {b"content-type": content_type.encode()}
            )
        await self._send({"type": "http.response.body", "body": data, "more_body": not ends})

    async def fail(self, error: HttpError, route: str = "") -> None:
        if not self.has_begun:
            await self.whole(error.status, error.content, error.headers)
        elif error.status == 200:  # the engine's own end of a stream that is not a whole answer
            await self.stream(error.content, [], ends=True)
        elif route in WITH_CHOICES:
            await self.stream(event({"error": _details(error)}) + DONE, [], ends=True)
        else:  # OpenAI's clients look for `error`, Anthropic's for the event's name, and others for `message`
            details = _details(error)
            await self.stream(b"event: error\n" + event(details | {"type": "error", "error": details}), [], ends=True)


def _details(error: HttpError) -> Json:
    try:
        said = orjson.loads(error.content)
    except orjson.JSONDecodeError:
        said = None
    if not isinstance(said, dict):
        return {"message": error.content.decode(errors="replace"), "code": error.status}
    return said["error"] if isinstance(said.get("error"), dict) else {"message": said.get("error"), **said}
