"""HTTP to an inference server. Nothing that a server says of a failure is repeated: it may quote the prompt."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from prefix_ledger.core.errors import EngineFault, EngineUnreachable, UsageError
from prefix_ledger.engines.servers.address import KEY_VARIABLE, authorization, base_url
from prefix_ledger.runtime.retry import backoff

_LONGEST_PAUSE = 15.0
_CONNECT_TIMEOUT = 10.0
_FIRST_CONTACT_RETRIES = 3
_TOO_LONG = re.compile(r"context (length|size)|maximum (allowed|model) length", re.IGNORECASE)


class StreamInterrupted(Exception):
    """A failure that another try may cure."""


@dataclass(frozen=True)
class Patience:
    retries: int = 12
    backoff: float = 0.25
    timeout: float = 300.0
    wait: float | None = None
    """Seconds to keep trying a server that has answered before. It takes the place of `retries`."""
    on_wait: Callable[[str], None] | None = None

    def __post_init__(self) -> None:
        if not (self.retries >= 0 and 0 <= self.backoff < math.inf and 0 < self.timeout < math.inf):
            raise UsageError("`retries` and `backoff` must be 0 or more, and `timeout` above 0.")
        if self.wait is not None and not self.wait >= 0:
            raise UsageError(f"`wait` must be 0 or more seconds, not {self.wait}.")


class Endpoint:
    def __init__(self, url: str, patience: Patience) -> None:
        self.url = base_url(url)
        self._patience = patience
        self._has_answered = False
        self._client = httpx.Client(
            base_url=self.url,
            headers=authorization(),
            timeout=httpx.Timeout(patience.timeout, connect=min(patience.timeout, _CONNECT_TIMEOUT)),
            limits=httpx.Limits(max_connections=None),
        )

    def close(self) -> None:
        self._client.close()

    def pause_after(self, failures: int, since: float, cause: StreamInterrupted) -> float:
        """How long to wait after so many failures in a row, the first at `since`. Raises when patience has run out."""
        # A server that has never answered is more likely mistyped than restarting.
        retries = self._patience.retries if self._has_answered else min(self._patience.retries, _FIRST_CONTACT_RETRIES)
        wait = self._patience.wait if self._has_answered else None
        if failures > retries if wait is None else time.monotonic() - since >= wait:
            raise EngineUnreachable(f"The engine at {self.url} failed {failures} times in a row: {cause}.") from None
        if self._patience.on_wait:
            self._patience.on_wait(str(cause))
        return backoff(failures, self._patience.backoff, _LONGEST_PAUSE)

    def ask_patiently(self, path: str, body: dict[str, Any] | None = None) -> Any:
        failures, since = 0, 0.0
        while True:
            try:
                return self.ask(path, body)
            except StreamInterrupted as cause:
                failures, since = failures + 1, since if failures else time.monotonic()
                time.sleep(self.pause_after(failures, since, cause))

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self._exchange(path, body) as response:
            return _parse(response.read())

    def events(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """The JSON of each server-sent event, up to the end of the stream."""
        with self._exchange(path, body) as response:
            for line in _whole_lines(response.iter_bytes()):
                field, _, data = line.partition(b":")
                if field != b"data":
                    continue
                if data.strip() == b"[DONE]":
                    return
                event = _parse(data)
                if error := event.get("error"):
                    raise self.failure(error.get("code") if isinstance(error, dict) else None, str(error))
                yield event

    def failure(self, status: object, said: str) -> Exception:
        """The error for an HTTP status, whether it came as one or inside a stream."""
        if not isinstance(status, int):
            return StreamInterrupted("it gave the request up")
        if status >= 500 or status in (408, 429, 499):
            return StreamInterrupted(f"HTTP {status}")
        if status in (401, 403):
            advice = f"Set {KEY_VARIABLE} to its API key."
        elif status in (404, 405) or status < 400:
            advice = "Check the URL, the kind of server and the model's name."
        elif _TOO_LONG.search(said):
            advice = "The prompt and the tokens asked for do not fit its context."
        else:
            advice = "Its log has the reason."
        return UsageError(
            f"The engine at {self.url} refused a request with HTTP {status}. {advice}", {"status": status}
        )

    @contextmanager
    def understanding(self) -> Iterator[None]:
        """Around code that picks a reply apart."""
        try:
            yield
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError):
            raise EngineFault(
                f"The reply from {self.url} is not of the form expected. Check the URL and the kind of server."
            ) from None

    @contextmanager
    def _exchange(self, path: str, body: dict[str, Any] | None) -> Iterator[httpx.Response]:
        try:
            with self._client.stream("GET" if body is None else "POST", path, json=body) as response:
                self._has_answered = True
                if not response.is_success:
                    raise self.failure(response.status_code, response.read().decode(errors="replace"))
                yield response
        except httpx.RequestError as error:
            raise StreamInterrupted(type(error).__name__) from None


def _parse(data: bytes) -> Any:
    return json.loads(data.decode(errors="replace"))


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """httpx's own splitter also breaks at U+2028 and the like, which JSON allows, and yields a torn last line."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
