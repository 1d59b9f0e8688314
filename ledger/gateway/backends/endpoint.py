"""HTTP to one inference server. What it says of a failure goes to the client alone, since it may quote the prompt."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import orjson

from prefix_ledger.gateway.requests import HttpError, Json

# A paused engine is silent, and so is a host that has gone. Asking again costs only the prefill.
_STREAM_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=300)
NO_READ_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_AWAY = (408, 499, 502, 503, 504)


class Interrupted(Exception):
    """A failure that another try may cure. `is_answer` if the server is there, so that the request may be at fault."""

    def __init__(self, cause: str, *, is_answer: bool = False) -> None:
        super().__init__(cause)
        self.is_answer = is_answer


def _failure(status: object, body: Any) -> Exception:
    """The error for an HTTP status, whether it came as one or inside a stream."""
    if not isinstance(status, int) or status in _AWAY:
        return Interrupted(f"HTTP {status}" if status in _AWAY else "an error", is_answer=status not in _AWAY)
    if status >= 500:
        return Interrupted(f"HTTP {status}", is_answer=True)
    has_shape = isinstance(body, dict) and isinstance(body.get("error"), dict)
    message = f"The engine refused the request with HTTP {status}."
    return HttpError(status if status >= 400 else 502, "engine_refused", message, body if has_shape else None)


class Endpoint:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url, self.session = url, session

    async def ask(self, path: str, body: Json | None, headers: dict[str, str]) -> Any:
        async with self._exchange(path, body, headers, NO_READ_TIMEOUT) as response:
            return orjson.loads(await response.read())

    async def events(self, path: str, body: Json, headers: dict[str, str]) -> AsyncGenerator[list[Json]]:
        """The JSON of server-sent events: each time, all that have arrived."""
        async with self._exchange(path, body, headers, _STREAM_TIMEOUT) as response:
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                events = [orjson.loads(line[5:]) for line in lines if line[:5] == b"data:" and b"{" in line]
                failed = next((place for place, event in enumerate(events) if event.get("error")), None)
                if sound := events[:failed]:
                    yield sound
                if failed is not None:
                    error = events[failed]["error"]
                    raise _failure(error.get("code") if isinstance(error, dict) else None, events[failed])
                for spent in (lines, events, sound):  # or thousands of waiting streams would each hold their last read
                    spent.clear()

    @asynccontextmanager
    async def _exchange(
        self, path: str, body: Json | None, headers: dict[str, str], timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        headers = {**headers, "Content-Type": "application/json"}
        try:
            async with self.session.request(
                method, self.url + path, data=data, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    is_json = response.content_type == "application/json"
                    raise _failure(response.status, orjson.loads(await response.read()) if is_json else None)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Interrupted(type(error).__name__) from None
