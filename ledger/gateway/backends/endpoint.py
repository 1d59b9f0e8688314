"""HTTP to one inference server. What it says of a failure goes to the client alone, since it may quote the prompt."""

from __future__ import annotations

import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import orjson
from yarl import URL

from prefix_ledger.engines.servers.address import base_url
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.headers import for_client, for_side_request
from prefix_ledger.gateway.readers import is_error
from prefix_ledger.gateway.requests import JSON_TYPE, EngineReply, Json, Request

# A busy server can be silent for any length of time, so reading has no limit. `Server.watch` notices a dead one.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
AWAY = (408, 499, 502, 503, 504)
UNEXPECTED = (LookupError, TypeError, ValueError, AttributeError)  # from picking apart a reply of another form
_VERSION_IN_PATH = re.compile(r"/v\d\w*(/|$)")


class Interrupted(Exception):
    """A failure that another try may cure. `is_answer` if the server is there, so that the request may be at fault.

    `reply` is what the client would have had from the server, and `status` the server's code for the failure.
    """

    def __init__(
        self, cause: str, *, is_answer: bool = False, reply: EngineReply | None = None, status: int | None = None
    ) -> None:
        super().__init__(cause)
        self.is_answer, self.reply, self.status = is_answer, reply, status


def _failure(status: int, reply: EngineReply) -> Exception:
    if status >= 500 or status in AWAY:
        return Interrupted(f"HTTP {status}", is_answer=status not in AWAY, reply=reply, status=status)
    return reply


def failure_in_stream(event: Json, reply: EngineReply | None = None) -> Exception:
    """For an error that came as an event. Unless there is a `reply` for it, it becomes an HTTP error."""
    error = event.get("error")
    code = (error if isinstance(error, dict) else event).get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else 500
    return _failure(status, reply or EngineReply(status, orjson.dumps(event), [JSON_TYPE]))


class Endpoint:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url, self._session = base_url(url), session
        self.heard_at = time.monotonic()
        # A URL may be the server's root, or the base URL that OpenAI's clients take. The first success tells which.
        self._bases = [f"{self.url}/v1", self.url]
        if url.rstrip("/").endswith("/v1"):
            del self._bases[1]
        elif _VERSION_IN_PATH.search(URL(self.url).path):
            self._bases.reverse()

    async def send(
        self, method: str, path: str, query: str, data: bytes | None, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        """`path` is as the gateway would be asked for it."""
        bases, rest = (self._bases, path[3:]) if path.startswith("/v1/") else ([self.url], path)
        responses = []
        for base in bases:
            url = URL(f"{URL(base)}".rstrip("/") + rest + f"?{query}" * bool(query), encoded=True)
            response = await self._session.request(
                method, url, data=data, headers=headers, timeout=_TIMEOUT, allow_redirects=False
            )
            self.heard_at = time.monotonic()
            # A site may answer any unknown path with a page.
            if len(bases) > 1 and response.status == 200 and response.content_type != "text/html":
                self._bases = [base]
            if response.status != 404 or len(bases) == 1:
                return response
            await response.read()
            responses.append(response)
        return responses[0]

    @asynccontextmanager
    async def exchange(
        self, path: str, body: Json | None, headers: dict[str, str], query: str
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Gives a response only if its status is 200."""
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        headers = headers if body is None else headers | {"content-type": "application/json"}
        try:
            response = await self.send(method, path, query, data, headers)
            try:
                if response.status != 200:
                    reply = EngineReply(response.status, await response.read(), for_client(response.raw_headers))
                    raise _failure(response.status, reply)
                yield response
            finally:
                response.release()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Interrupted(type(error).__name__) from None

    async def ask(self, path: str, body: Json | None, request: Request) -> Any:
        """On the gateway's own account, with the credentials of the client's `request`."""
        async with self.exchange(path, body, for_side_request(request.headers), request.query) as response:
            return orjson.loads(await response.read() or b"null")

    async def events(self, path: str, body: Json, draft: Draft) -> AsyncGenerator[list[Json]]:
        """The JSON of vLLM's server-sent events: each time, all that have arrived."""
        async with self.exchange(path, body, draft.request.headers, draft.request.query) as response:
            draft.headers, rest = for_client(response.raw_headers), b""
            async for data in response.content.iter_any():
                self.heard_at = time.monotonic()
                *lines, rest = (rest + data).split(b"\n")
                events = [orjson.loads(line[5:]) for line in lines if line[:5] == b"data:" and b"{" in line]
                failed = next(
                    (n for n, event in enumerate(events) if not event.get("choices") and is_error(event)), None
                )
                if sound := events[:failed]:
                    yield sound
                if failed is not None:
                    raise failure_in_stream(events[failed])
                for spent in (lines, events, sound):  # or thousands of waiting streams would each hold their last read
                    spent.clear()
