"""What a client asks for, one choice at a time, and how it is refused."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
MAX_CHOICES = 256
DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI

Json = dict[str, Any]

# These change how an answer is delivered or accounted for, and nothing in it.
_DELIVERY = frozenset(
    {"stream", "stream_options", "user", "safety_identifier", "metadata", "request_id", "session_id", "priority"}
    | {"prompt_cache_key", "cache_salt"}
)


class HttpError(Exception):
    """An error for the client. `body` is for an engine's own, which may quote the prompt and so is never logged."""

    def __init__(self, status: int, code: str, message: str, body: Json | None = None) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = body or {"error": {"message": message, "type": kind, "param": None, "code": code}}


def invalid(message: str) -> HttpError:
    return HttpError(400, "invalid_request", message)


class Caller(NamedTuple):
    api_key: str
    idempotency_key: str | None

    def __repr__(self) -> str:
        return "Caller()"


@dataclass(frozen=True, repr=False)
class Request:
    """One choice of an HTTP request. `body` asks for that choice alone, and `headers` go to the engine."""

    route: str
    body: Json
    headers: dict[str, str]

    @property
    def settings(self) -> Json:
        settings: Json = self.body["sampling_params"] if self.route == GENERATE else self.body
        return settings

    def body_with(self, **settings: Any) -> Json:
        if self.route == GENERATE:
            return {**self.body, "sampling_params": self.settings | settings}
        return self.body | settings

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def wants_ids(self) -> bool:
        return self.route == GENERATE or bool(self.body.get("return_token_ids"))

    @property
    def wants_logprobs(self) -> bool:
        given = self.settings.get("logprobs")
        return bool(given) if self.route == CHAT else given is not None

    @property
    def max_tokens(self) -> int | None:
        return self.settings.get("max_completion_tokens") or self.settings.get("max_tokens")

    @property
    def prompt_ids(self) -> list[int] | None:
        """The prompt, if it was given as token ids."""
        given = self.body.get("token_ids" if self.route == GENERATE else "prompt")
        return given if self.route != CHAT and isinstance(given, list) else None


def parse(data: bytes) -> Json:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise invalid(f"The body is not valid JSON: {error.msg}, at character {error.pos}.") from None
    if not isinstance(body, dict):
        raise invalid("The body must be a JSON object.")
    return body


def integer(body: Json, name: str, least: int) -> int | None:
    value = body.get(name)
    if value is not None and not (type(value) is int and least <= value <= max(2**53, -least)):
        raise invalid(f"`{name}` must be an integer, and at least {least}.")
    return value


def split(whole: Request) -> list[list[Request]]:
    """For each prompt, a request for each of its `n` choices. As in vLLM, choice i has the seed plus i."""
    for name, kind in {"model": str, "stream": bool, "stream_options": dict, "sampling_params": dict}.items():
        if not isinstance(whole.body.get(name), kind | None):
            raise invalid(f"`{name}` has the wrong type.")
    if whole.route == GENERATE and whole.body.get("sampling_params") is None:
        raise invalid("`sampling_params` is missing.")
    for name in ("max_tokens", "max_completion_tokens"):
        integer(whole.settings, name, 0)
    count, seed = integer(whole.settings, "n", 1) or 1, integer(whole.settings, "seed", -(2**63))
    given = whole.body.get("prompt") if whole.route == COMPLETIONS else None
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[Json] = [{"prompt": prompt} for prompt in given or ()] if several else [{}]
    if count * len(prompts) > MAX_CHOICES:
        raise invalid(f"A request may have at most {MAX_CHOICES} choices: `n` times the number of prompts.")
    choices: list[Json] = [{}]
    if count > 1:
        choices = [{"n": 1} if seed in (None, -1) else {"n": 1, "seed": seed + index} for index in range(count)]
    return [
        [Request(whole.route, whole.body_with(**choice) | prompt, whole.headers) for choice in choices]
        for prompt in prompts
    ]


def identity(whole: Request) -> list[Any]:
    """What makes two requests the same. Below the top level the order of keys counts, as it does in a prompt."""
    fields = sorted(item for item in whole.body.items() if item[0] not in _DELIVERY and item[1] is not None)
    return [whole.route, fields]


def digest(salt: str, *parts: Any) -> str:
    try:
        return hashlib.blake2b(orjson.dumps(parts), key=salt.encode(), digest_size=16).hexdigest()
    except orjson.JSONEncodeError:
        raise invalid("The body is nested too deeply.") from None
