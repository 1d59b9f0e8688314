"""Calls on an inference server: a thread streams each, and continues it from its prefix whenever the stream ends."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from prefix_ledger.core.errors import UsageError
from prefix_ledger.engines.interface import Engine, Output, Progress
from prefix_ledger.engines.servers.base import Card, InferenceServer
from prefix_ledger.engines.servers.endpoint import Endpoint, Patience, StreamInterrupted
from prefix_ledger.engines.servers.llamacpp import LlamaCpp
from prefix_ledger.engines.servers.sglang import Sglang
from prefix_ledger.engines.servers.vllm import Vllm

# Each server gives its kind as the `owned_by` of its models.
_KINDS: dict[str, Callable[[Endpoint, str, Sequence[Card]], InferenceServer]] = {
    Vllm.kind: Vllm,
    Sglang.kind: Sglang,
    LlamaCpp.kind: LlamaCpp,
}
_LONGEST_STEP = 0.1
_REFUSALS_OF_ONE_REQUEST = (400, 413, 422)


def connect(model: str, url: str, kind: str | None, patience: Patience | None = None) -> InferenceServer:
    choices = ", ".join(_KINDS)
    if kind is not None and kind not in _KINDS:
        raise UsageError(f"The kind of server must be one of {choices}, not {kind!r}.")
    endpoint = Endpoint(url, patience or Patience())
    try:
        with endpoint.understanding():
            cards = endpoint.ask_patiently("/v1/models")["data"]
            kind = kind or cards[0].get("owned_by")
            if kind not in _KINDS:
                raise UsageError(f"Cannot tell what kind of server is at {endpoint.url}. Name one of {choices}.")
            server = _KINDS[kind](endpoint, model, cards)
            server.take_witness()
            return server
    except BaseException:
        endpoint.close()
        raise


class _Call:
    """What a call's thread has for the next step."""

    def __init__(self) -> None:
        self.outputs: list[Output] = []
        self.error: Exception | None = None
        self.cancelled = threading.Event()

    def take(self) -> Output:
        outputs, self.outputs = self.outputs, []
        ids = [token for output in outputs for token in output.ids]
        return replace(outputs[-1], ids=ids, logprobs=[logprob for output in outputs for logprob in output.logprobs])


class ServedEngine(Engine):
    """A step gives what has arrived, and waits a moment if nothing has."""

    _takes_schema = True

    def __init__(self, server: InferenceServer, capacity: int) -> None:
        super().__init__(server, capacity)
        self._server = server
        with server.endpoint.understanding():
            self.continues = server.find_what_continues()
        self._calls: dict[Progress, _Call] = {}
        self._news = threading.Condition()
        # A cancelled call keeps its stream until the next event, and counts against the server until then.
        self._streams = threading.Semaphore(capacity)

    def _start(self, progress: Progress) -> None:
        call = self._calls[progress] = _Call()
        threading.Thread(target=self._work, args=(progress, call), name="prefix-ledger-stream", daemon=True).start()

    def _stop(self, progress: Progress) -> None:
        self._calls.pop(progress).cancelled.set()

    def _generate(self) -> list[Output]:
        with self._news:
            self._news.wait_for(lambda: any(c.outputs or c.error for c in self._calls.values()), _LONGEST_STEP)
            # A call's error waits until its tokens have been handed over, so that the caller can save them.
            for progress, call in self._calls.items():
                if call.error and not call.outputs:
                    self.cancel(progress.key)
                    raise call.error
            return [call.take() for call in self._calls.values() if call.outputs]

    def _work(self, progress: Progress, call: _Call) -> None:
        try:
            with self._streams, self._server.endpoint.understanding():
                self._persist(progress, call)
        except Exception as error:
            if isinstance(error, UsageError) and error.details.get("status") in _REFUSALS_OF_ONE_REQUEST:
                error.details["request"] = progress.key
            with self._news:
                call.error = error
                self._news.notify()

    def _persist(self, progress: Progress, call: _Call) -> None:
        failures, since = 0, 0.0
        while not call.cancelled.is_set():
            start = progress.position
            try:
                self._server.check_if_doubted()
                if self._stream(progress, call):
                    return
                if progress.position == start:
                    raise StreamInterrupted("its stream ended with no token")
                failures = 0
            except StreamInterrupted as cause:
                self._server.doubt()
                failures = failures + 1 if progress.position == start else 1
                since = since if failures > 1 else time.monotonic()
                call.cancelled.wait(self._server.endpoint.pause_after(failures, since, cause))

    def _stream(self, progress: Progress, call: _Call) -> bool:
        """Whether the call is over. A server's own `length` does not end it: it may cap each request."""
        # A call whose grammar or penalty would start over in a continuation is handed over whole, or asked again.
        forgets = progress.request.repetition_penalty != 1 and "repetition_penalty" not in self.continues
        whole_only = forgets or progress.request.json_schema is not None
        held: list[Output] = []
        try:
            with closing(self._server.stream(progress)) as pieces:
                for piece in pieces:
                    output = progress.advance(piece.tokens)
                    if piece.stopped and output.finish_reason != "stop" and len(output.ids) == len(piece.tokens):
                        output = replace(output, finish_reason="stop", stop_reason=piece.stop_reason)
                    held.append(output)
                    if output.finish_reason or (output.ids and not whole_only):
                        with self._news:
                            call.outputs += held
                            self._news.notify()
                        held = []
                    if output.finish_reason or call.cancelled.is_set():
                        return True
        finally:
            if whole_only:
                progress.rewind()
        return False
