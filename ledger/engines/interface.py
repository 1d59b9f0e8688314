"""What every engine offers: requests that a single-threaded loop advances step by step."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from prefix_ledger.core.errors import UsageError
from prefix_ledger.engines.loop import Progress
from prefix_ledger.engines.source import Tokens
from prefix_ledger.engines.tokenizer import Closing, Tokenizer, stop_at_end

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, repr=False)
class Request:
    """Generate up to `remaining` tokens after `prompt` and the `prefix` that was generated earlier."""

    key: str
    prompt: Sequence[int]
    prefix: Sequence[int]
    remaining: int
    temperature: float = 0.0
    seed: int = 0
    _: KW_ONLY
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: Sequence[str] = ()
    json_schema: Mapping[str, Any] | None = None


def check_settings(request: Request) -> None:
    """Raises `UsageError` for a setting that is out of range."""
    for name, is_sound, wanted in [
        ("temperature", 0 <= request.temperature < math.inf, "0 or more, and finite"),
        ("remaining", request.remaining >= 0, "0 or more"),
        ("top_p", 0 < request.top_p <= 1, "above 0, and at most 1"),
        ("top_k", request.top_k >= -1, "1 or more, or 0 for no limit"),
        ("min_p", 0 <= request.min_p <= 1, "from 0 to 1"),
        ("repetition_penalty", 0 < request.repetition_penalty < math.inf, "above 0, and finite"),
    ]:
        if not is_sound:
            raise UsageError(f"`{name}` must be {wanted}, not {getattr(request, name)}.", {"setting": name})
    if isinstance(request.stop, str) or not all(isinstance(stop, str) and _is_text(stop) for stop in request.stop):
        raise UsageError("`stop` must be a list of Unicode texts, none of them empty.", {"setting": "stop"})


def _is_text(text: str) -> bool:
    return bool(text) and text.encode(errors="replace").decode() == text


@dataclass(frozen=True, repr=False)
class Output:
    """A request's new tokens. One with a `finish_reason` is its last, and may have none."""

    key: str
    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


class Running(Progress):
    """One request in an engine. Every engine finds its stop tokens and strings here, so a cut cannot change its end."""

    seed: int

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        def find_stop(context: list[int], generated: int) -> int | str | None:
            if generated and context[-1] in tokenizer.eos_ids:
                return context[-1]
            return stop_at_end(tokenizer, context, generated, request.stop)

        room = tokenizer.context_length - len(request.prompt) - len(request.prefix)
        remaining, seed = min(request.remaining, room), request.seed % 2**64
        super().__init__(request.prompt, request.prefix, remaining, {}, seed, find_stop=find_stop)
        self.request, self.key, self.temperature = request, request.key, float(request.temperature)

    def advance(self, token: int, logprob: float) -> Output:
        """Takes one step's token. A step is a request for one token, so it always runs out."""
        return self.output(self.take(Tokens([token], [logprob], "length")))

    def output(self, tokens: Tokens) -> Output:
        reason: FinishReason | None = "length" if tokens.finish_reason == "length" else "stop"
        return Output(
            self.key, tokens.ids, tokens.logprobs, reason if tokens.finish_reason else None, tokens.stop_reason
        )


class Engine(Closing, ABC):
    """Continuous batching for one thread: `add` while there is room, then `step`, and again."""

    continues: frozenset[str] = frozenset()
    """The sampling settings that this engine continues faithfully from a prefix, although a plain request cannot."""
    _takes_schema: ClassVar[bool] = False

    def __init__(self, tokenizer: Tokenizer, capacity: int) -> None:
        self.tokenizer = tokenizer
        self.capacity = capacity
        self._running: dict[str, Running] = {}
        self._already_over: dict[str, Output] = {}
        self._failed: dict[str, Exception] = {}

    @property
    def identity(self) -> str:
        return self.tokenizer.identity

    @property
    def active(self) -> int:
        """How many requests have yet to report their finish."""
        return len(self._running) + len(self._already_over) + len(self._failed)

    @property
    def free(self) -> int:
        return self.capacity - self.active

    def add(self, request: Request) -> None:
        """Start a request. One whose prefix is terminal or exhausted ends at the next step, without the model."""
        if request.key in self._running or request.key in self._already_over or request.key in self._failed:
            raise UsageError("A request with this key is already running.")
        if self.free <= 0:
            raise UsageError(f"The engine is full: its capacity is {self.capacity}.")
        check_settings(request)
        if request.json_schema is not None and request.prefix and "json_schema" not in self.continues:
            raise UsageError("On this engine, a request with a JSON schema cannot continue from a prefix.")
        if request.json_schema is not None and not self._takes_schema:
            raise UsageError("A JSON schema needs a vLLM, SGLang or llama.cpp server.")
        self.tokenizer.check_fits(request.prompt)
        progress = Running(request, self.tokenizer)
        if over := progress.end_if_over():
            self._already_over[request.key] = progress.output(over)
        else:
            self._start(progress)
            self._running[request.key] = progress

    def step(self) -> list[Output]:
        """What is new since the last step, at most one output for each request. It may be nothing.

        An error with `details["request"]` concerns the request of that key alone. It is gone, and the others go on.
        """
        if self._failed:
            raise self._failed.pop(next(iter(self._failed)))
        outputs = self._generate() if self._running else []
        outputs += self._already_over.values()
        for output in outputs:
            if output.finish_reason:
                self.cancel(output.key)
        return outputs

    def cancel(self, key: str) -> None:
        """Forget a request, if it is here. No later step reports on it."""
        self._already_over.pop(key, None)
        self._failed.pop(key, None)
        if progress := self._running.pop(key, None):
            self._stop(progress)

    def close(self) -> None:
        for key in [*self._running, *self._already_over, *self._failed]:
            self.cancel(key)
        self.tokenizer.close()

    def _fail(self, progress: Running, error: Exception) -> None:
        """Ends one request. Its error waits for the next step, so that all tokens so far are handed over."""
        self.cancel(progress.key)
        self._failed[progress.key] = error

    @abstractmethod
    def _start(self, progress: Running) -> None: ...

    @abstractmethod
    def _generate(self) -> list[Output]: ...

    @abstractmethod
    def _stop(self, progress: Running) -> None: ...
