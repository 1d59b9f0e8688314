"""An endpoint with an event loop on a thread of its own, for callers that have no event loop."""

from __future__ import annotations

import asyncio
import math
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from prefix_ledger.core.errors import UsageError
from prefix_ledger.engines.servers.endpoint import Endpoint, Json
from prefix_ledger.runtime.retry import Retry, on_each_failure

T = TypeVar("T")

_LONGEST_PAUSE = 15.0


class Connection:
    """The options are those of `open_engine`. Closing it, or dropping it, cancels whatever it is running."""

    def __init__(
        self,
        url: str,
        retries: int = 12,
        backoff: float = 0.25,
        timeout: float = 300.0,
        wait: float | None = None,
        on_wait: Callable[[str], None] | None = None,
    ) -> None:
        if not (retries >= 0 and 0 <= backoff < math.inf and 0 < timeout < math.inf):
            raise UsageError("`retries` and `backoff` must be 0 or more, and `timeout` above 0.")
        if wait is not None and not wait >= 0:
            raise UsageError(f"`wait` must be 0 or more seconds, not {wait}.")
        delays = min(backoff or 1e-9, _LONGEST_PAUSE), _LONGEST_PAUSE
        retry = Retry(math.inf, *delays, retries) if wait is None else Retry(wait, *delays)
        self.endpoint, self._on_wait = Endpoint(url, retry, timeout), on_wait or (lambda _: None)
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = runner.get_loop()
        thread = threading.Thread(target=_serve, args=(runner, self.endpoint), name="prefix-ledger-http", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, self._loop, thread)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        on_wait = self._on_wait
        with on_each_failure(lambda cause: on_wait(str(cause))):  # the task gets a copy of this context
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # for Ctrl-C

    def ask(self, path: str, body: Json | None = None) -> Any:
        return self.run(self.endpoint.ask_patiently(path, body))


def _serve(runner: asyncio.Runner, endpoint: Endpoint) -> None:
    with runner:
        runner.get_loop().run_forever()
        runner.run(endpoint.close())


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    if thread.is_alive():  # in a forked child it is not
        loop.call_soon_threadsafe(loop.stop)
        if threading.current_thread() is not thread:  # a finalizer may run on any thread
            thread.join()
