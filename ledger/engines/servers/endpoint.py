"""HTTP and server-sent events to one inference server, for the engines, the gateway and the trainers alike.

What a server says of a failure may quote the prompt, so it is never in an error's text.
"""

from __future__ import annotations

import json
import math
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson
from yarl import URL

from prefix_ledger.core.errors import EngineFault, EngineUnreachable, Interrupted, UsageError
from prefix_ledger.engines.loop import persist
from prefix_ledger.engines.servers.events import data_of, is_error, split_events
from prefix_ledger.engines.source import Source
from prefix_ledger.runtime.retry import Retry

Json = dict[str, Any]
Ask = Callable[[str, Json | None], Awaitable[Any]]
"""Sends a body to a path, or None for a GET, and gives the reply's JSON."""
Began = Callable[[aiohttp.ClientResponse], None]
"""It sees a stream's headers before any event is read."""

KEY_VARIABLE = "PREFIX_LEDGER_ENGINE_API_KEY"
AWAY = (408, 499, 502, 503, 504)
UNEXPECTED = (LookupError, TypeError, ValueError, AttributeError)  # from picking apart a reply of another form
_CONNECT_SECONDS = 10.0
_FIRST_CONTACT_RETRIES = 3
_TOO_LONG = re.compile(rb"context (length|size)|maximum (allowed|model) length", re.IGNORECASE)
_HAS_ENDED = re.compile(rb'"message":"The saved answer has a (token|stop string) that ends it')  # from vLLM's plug-in
_VERSION_IN_PATH = re.compile(r"/v\d\w*(/|$)")


@dataclass(frozen=True, repr=False)
class Reply:
    """What a server answered, as it came."""

    status: int
    content: bytes
    headers: Iterable[tuple[bytes, bytes]] = ((b"content-type", b"application/json"),)


def base_url(text: str) -> str:
    wrong = UsageError("The endpoint must be a URL such as http://localhost:8000, with no query.")
    try:
        url = urlsplit(text)
        host, _ = url.hostname or "", url.port
    except ValueError:
        raise wrong from None
    if "@" in url.netloc:
        raise UsageError(f"The endpoint's URL must hold no credentials. Set {KEY_VARIABLE} instead.")
    if url.scheme not in ("http", "https") or url.query or url.fragment or not text.isprintable():
        raise wrong
    if not re.fullmatch(r"[\w.:-]+", host):
        raise wrong
    return url.geturl().rstrip("/").removesuffix("/v1")


def secret_from(variable: str) -> str:
    secret = os.environ.get(variable, "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise UsageError(f"{variable} has a character that an HTTP header cannot carry.")
    return secret


def _parse(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:  # Python's servers write NaN, and llama.cpp the bytes of half a character
        return json.loads(data.decode(errors="replace"))


class Endpoint:
    """It belongs to the event loop that first uses it. A stream that is silent for `timeout` seconds is broken."""

    def __init__(self, url: str, retry: Retry = Source.retry, timeout: float | None = None) -> None:
        self.url, self.retry = base_url(url), retry
        self.description = f"The engine at {self.url}"
        self.key = secret_from(KEY_VARIABLE)
        self.proxy = None if proxy_bypass(urlsplit(url).netloc) else getproxies().get(urlsplit(url).scheme)
        self.heard_at = -math.inf
        self._timeout = aiohttp.ClientTimeout(
            sock_connect=min(timeout or math.inf, _CONNECT_SECONDS), sock_read=timeout
        )
        self._is_closed = False
        self._open: set[aiohttp.ClientResponse] = set()
        # A URL may be the server's root, or the base URL that OpenAI's clients take. The first success tells which.
        self._bases = [f"{self.url}/v1", self.url]
        if url.rstrip("/").endswith("/v1"):
            del self._bases[1]
        elif _VERSION_IN_PATH.search(URL(self.url).path):
            self._bases.reverse()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        # Servers close a connection that has been idle for 5 s, and a request sent just then would look like a failure.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=self._timeout)

    async def close(self) -> None:
        self._is_closed = True
        for response in self._open:  # closing the session would leave their readers waiting
            response.close()
        await self._session.close()

    async def send(
        self, method: str, path: str, query: str, data: bytes | None, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        """Gives the response, whatever its status. A `path` under /v1 goes wherever this server has those routes."""
        if self._is_closed:
            raise EngineUnreachable(f"The connection to {self.url} was closed in the middle of a call.")
        headers = {**headers, "authorization": f"Bearer {self.key}"} if self.key else headers
        bases, rest = (self._bases, path[3:]) if path.startswith("/v1/") else ([self.url], path)
        responses = []
        for base in bases:
            url = URL(f"{URL(base)}".rstrip("/") + rest + f"?{query}" * bool(query), encoded=True)
            response = await self._session.request(
                method, url, data=data, headers=headers, proxy=self.proxy, allow_redirects=False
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
        self, path: str, body: Json | None, headers: Mapping[str, str] = {}, query: str = ""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Gives a response only if its status is 200."""
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body, option=orjson.OPT_NON_STR_KEYS))
        headers = headers if body is None else {**headers, "content-type": "application/json"}
        try:
            response = await self.send(method, path, query, data, headers)
            self._open.add(response)
            try:
                if response.status != 200:
                    raise self.failure(Reply(response.status, await response.read(), response.raw_headers))
                yield response
            finally:
                self._open.remove(response)
                response.release()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Interrupted(type(error).__name__) from None

    async def ask(self, path: str, body: Json | None = None, headers: Mapping[str, str] = {}, query: str = "") -> Any:
        async with self.exchange(path, body, headers, query) as response:
            return _parse(await response.read() or b"null")

    async def ask_patiently(self, path: str, body: Json | None = None) -> Any:
        ask = partial(self.ask, path, body)
        if self.heard_at == -math.inf:  # a server that has never answered is more likely mistyped than restarting
            retries = _FIRST_CONTACT_RETRIES if self.retry.retries is None else self.retry.retries
            briefly = replace(self.retry, timeout=math.inf, retries=min(retries, _FIRST_CONTACT_RETRIES))
            try:
                return await persist(ask, briefly, self.description)
            except EngineUnreachable:
                if self.heard_at == -math.inf:
                    raise
        return await persist(ask, self.retry, self.description)

    async def events(
        self, path: str, body: Json, headers: Mapping[str, str] = {}, query: str = "", *, began: Began | None = None
    ) -> AsyncGenerator[list[Json]]:
        """The JSON of a stream's events: each time, all that have arrived. An event that is an error is raised."""
        async with self.exchange(path, body, headers, query) as response:
            if began:
                began(response)
            rest = b""
            async for data in response.content.iter_any():
                self.heard_at = time.monotonic()
                whole, rest = split_events(rest + data)
                events = [_parse(each) for each in map(data_of, whole) if b"{" in each]
                failed = next((n for n, each in enumerate(events) if not each.get("choices") and is_error(each)), None)
                if sound := events[:failed]:
                    yield sound
                if failed is not None:
                    raise self.failure_in_stream(events[failed])
                for spent in (whole, events, sound):  # or thousands of waiting streams would each hold their last read
                    spent.clear()

    def failure_in_stream(self, event: Json, reply: Reply | None = None) -> Exception:
        """For an error that came as an event. Unless there is a `reply` for it, it counts as an HTTP error."""
        error = event.get("error")
        code = (error if isinstance(error, dict) else event).get("code")
        status = code if isinstance(code, int) and 400 <= code < 600 else 500
        return self.failure(reply or Reply(status, orjson.dumps(event)), status)

    def failure(self, reply: Reply, status: int | None = None) -> Exception:
        status = status or reply.status
        if status >= 500 or status in AWAY:
            return Interrupted(f"HTTP {status}", is_answer=status not in AWAY, reply=reply, status=status)
        return self.refusal(reply)

    def refusal(self, reply: Reply) -> Exception:
        """The error for a request that the server is there to answer, and will not."""
        if (status := reply.status) == 429:
            return Interrupted("HTTP 429")
        if status in (401, 403):
            advice = f"Set {KEY_VARIABLE} to its API key."
        elif status in (404, 405) or status < 400:
            advice = "Check the URL, the kind of server and the model's name."
        elif _TOO_LONG.search(reply.content):
            advice = "The prompt and the tokens asked for do not fit its context."
        else:
            advice = "Its log has the reason."
        details = {"status": status} | ({"has_ended": True} if _HAS_ENDED.search(reply.content) else {})
        return UsageError(f"{self.description} refused a request with HTTP {status}. {advice}", details)

    @contextmanager
    def understanding(self) -> Iterator[None]:
        """Around code that picks a reply apart."""
        try:
            yield
        except UsageError:
            raise
        except UNEXPECTED:
            raise EngineFault(
                f"The reply from {self.url} is not of the form expected. Check the URL and the kind of server."
            ) from None

    def check_prompt_length(self, sent: int, read: int) -> None:
        if read != sent:
            raise EngineFault(f"{self.description} read {read} prompt tokens of the {sent} sent.")
