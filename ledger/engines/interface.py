"""What every engine offers: a tokenizer, and calls that a single-threaded loop advances step by step."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from prefix_ledger.core.errors import EngineFault, UsageError

Messages = Sequence[Mapping[str, Any]]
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


@dataclass(frozen=True, repr=False)
class Output:
    """A request's new tokens. One with a `finish_reason` is its last, and may have none."""

    key: str
    ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


class Closing:
    def close(self) -> None:
        """Free what is held."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Tokenizer(Closing, ABC):
    """All that can be known of a model without its weights."""

    identity: str
    eos_ids: frozenset[int]
    context_length: int

    def encode(self, prompt: str | Messages) -> list[int]:
        """The ids of a text, or of chat messages followed by the opening of the assistant's turn."""
        if not prompt:
            raise UsageError("The prompt is empty.")
        ids = self._encode_text(_unicode(prompt)) if isinstance(prompt, str) else self._encode_chat(_checked(prompt))
        self.check_fits(ids)
        return ids

    def check_fits(self, prompt: Sequence[int]) -> None:
        if len(prompt) == 0:
            raise UsageError("The prompt has no tokens.")
        if len(prompt) >= self.context_length:
            raise UsageError(
                f"The prompt has {len(prompt)} tokens, which leaves no room in a context of {self.context_length}."
            )

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a whole output, without its end-of-sequence token."""
        return self._decode([int(token) for token in ids if token not in self.eos_ids])

    @abstractmethod
    def _encode_text(self, text: str) -> list[int]: ...

    @abstractmethod
    def _encode_chat(self, messages: list[dict[str, Any]]) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("The prompt has a lone surrogate, so it is not valid Unicode.") from None
    return text


def _checked(messages: Messages) -> list[dict[str, Any]]:
    if not isinstance(messages, Sequence):
        raise UsageError("A prompt is a text or a list of messages.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(f), str) for f in ("role", "content")):
            raise UsageError(f"Message {number} needs a `role` and a `content`, both text.")
        _unicode(message["role"] + message["content"])
    return [dict(message) for message in messages]


class Progress:
    """How far one request has come. Every engine ends its calls by this one rule, so a cut cannot change the end."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.key = request.key
        self.temperature = float(request.temperature)
        self.seed = request.seed % 2**64
        self.context = [*map(int, request.prompt), *map(int, request.prefix)]
        self.position = len(request.prefix)
        self.remaining = min(request.remaining, tokenizer.context_length - len(self.context))
        self._eos_ids = tokenizer.eos_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.position and self.context[-1] in self._eos_ids:
            return "stop"
        return "length" if self.remaining <= 0 else None

    def advance(self, tokens: Iterable[tuple[int, float]]) -> Output:
        """Take (id, log-probability) pairs up to the call's end."""
        ids, logprobs = [], []
        for token, logprob in tokens:
            if self.finish_reason:
                break
            if not math.isfinite(logprob):
                raise EngineFault("The model gave a log-probability that is not a finite number.")
            ids.append(token)
            logprobs.append(logprob)
            self.context.append(token)
            self.position += 1
            self.remaining -= 1
        reason = self.finish_reason
        return Output(self.key, ids, logprobs, reason, self.context[-1] if reason == "stop" else None)


class Engine(Closing, ABC):
    """Continuous batching for one thread: `add` while there is room, then `step`, and again."""

    continues: ClassVar[frozenset[str]] = frozenset()
    """The sampling settings that this engine continues faithfully from a prefix, although a plain request cannot."""

    def __init__(self, tokenizer: Tokenizer, capacity: int) -> None:
        self.tokenizer = tokenizer
        self.capacity = capacity
        self._running: dict[str, Progress] = {}
        self._already_over: dict[str, Output] = {}

    @property
    def identity(self) -> str:
        return self.tokenizer.identity

    @property
    def active(self) -> int:
        """How many requests have yet to report their finish."""
        return len(self._running) + len(self._already_over)

    @property
    def free(self) -> int:
        return self.capacity - self.active

    def add(self, request: Request) -> None:
        """Start a request. One whose prefix is terminal or exhausted ends at the next step, without the model."""
        if request.key in self._running or request.key in self._already_over:
            raise UsageError("A request with this key is already running.")
        if self.free <= 0:
            raise UsageError(f"The engine is full: its capacity is {self.capacity}.")
        if not 0 <= request.temperature < math.inf:
            raise UsageError(f"The temperature must be 0 or more, and finite, not {request.temperature}.")
        if request.remaining < 0:
            raise UsageError(f"The remaining tokens must be 0 or more, not {request.remaining}.")
        self.tokenizer.check_fits(request.prompt)
        progress = Progress(request, self.tokenizer)
        if progress.finish_reason:
            self._already_over[request.key] = progress.advance([])
        else:
            self._start(progress)
            self._running[request.key] = progress

    def step(self) -> list[Output]:
        """What is new since the last step, at most one output for each request. It may be nothing."""
        outputs = self._generate() if self._running else []
        outputs += self._already_over.values()
        for output in outputs:
            if output.finish_reason:
                self.cancel(output.key)
        return outputs

    def cancel(self, key: str) -> None:
        """Forget a request, if it is here. No later step reports on it."""
        self._already_over.pop(key, None)
        if progress := self._running.pop(key, None):
            self._stop(progress)

    def close(self) -> None:
        for key in [*self._running, *self._already_over]:
            self.cancel(key)
        self.tokenizer.close()

    @abstractmethod
    def _start(self, progress: Progress) -> None: ...

    @abstractmethod
    def _generate(self) -> list[Output]: ...

    @abstractmethod
    def _stop(self, progress: Progress) -> None: ...
