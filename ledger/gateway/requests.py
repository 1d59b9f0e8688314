"""What a client asks for, one choice at a time, and how it is refused."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any

import orjson

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
WITH_CHOICES = (CHAT, COMPLETIONS, GENERATE)
DURABLE = (*WITH_CHOICES, RESPONSES, MESSAGES)
MAX_CHOICES = 256
MAX_BODY_BYTES = 64 * 2**20
DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI

Json = dict[str, Any]
RawHeaders = list[tuple[bytes, bytes]]
JSON_TYPE = (b"content-type", b"application/json")

# These change how an answer is delivered or accounted for, and nothing in it.
_DELIVERY = frozenset(
    {"stream", "stream_options", "user", "safety_identifier", "metadata", "request_id", "session_id", "priority"}
    | {"prompt_cache_key", "cache_salt"}
)
_COUNTS = ("n", "seed", "max_tokens", "max_completion_tokens")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,20}(\.0)?")


class HttpError(Exception):
    """A reply that is not a saved answer. `private` is the end of its message, which only the client may see."""

    def __init__(self, status: int, code: str, message: str, private: str = "") -> None:
        super().__init__(message)
        message += private
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.headers = status, [JSON_TYPE]
        self.content = orjson.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})


class EngineReply(HttpError):
    """The engine's own reply, for the client alone. It may quote the prompt, so it is never logged."""

    def __init__(self, status: int, content: bytes, headers: RawHeaders) -> None:
        super().__init__(status, "engine_refused", f"The engine answered with HTTP {status}.")
        self.content, self.headers = content, headers


class OtherModel(HttpError):
    def __init__(self) -> None:
        super().__init__(502, "model_changed", "The engine now has another model than this answer began on. Ask again.")


def stream_broken() -> HttpError:
    message = "The engine failed in the middle of an answer that cannot be continued. Ask again."
    return HttpError(502, "stream_broken", message)


def invalid(message: str) -> HttpError:
    return HttpError(400, "invalid_request", message)


@dataclass(frozen=True, repr=False)
class Request:
    """An HTTP request, or one choice of it. `headers` and `query` go to the engine.

    If its answer can be continued, `prompt` takes the place of the tokens that the engine would make of its body.
    """

    route: str
    body: Json
    headers: dict[str, str]
    query: str = ""
    prompt: list[int] | None = None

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
    def manner(self) -> str:
        """How the answer is to be sent. A recorded reply suits only a request of the same manner."""
        return "whole" if not self.streamed else "stream with usage" if self.wants_usage else "stream"

    @property
    def wants_usage(self) -> bool:
        return bool((self.body.get("stream_options") or {}).get("include_usage"))

    @property
    def is_repeatable(self) -> bool:
        """Whether the engine itself would give it the same answer each time."""
        settings = self.settings
        return settings.get("temperature") == 0 or settings.get("top_k") == 1 or settings.get("seed") not in (None, -1)

    @property
    def prompts(self) -> list[Json]:
        """What sets each of its prompts apart."""
        given = self.body.get("prompt") if self.route == COMPLETIONS else None
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        return [{"prompt": prompt} for prompt in given or ()] if several else [{}]

    @property
    def choices(self) -> int:
        count = self.settings.get("n")
        return len(self.prompts) * (1 if count is None else int(float(count))) if self.route in WITH_CHOICES else 1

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


def is_loose_json(data: bytes) -> bool:
    """Python's servers take NaN and half a surrogate pair, which `parse` refuses."""
    try:
        return isinstance(json.loads(data), dict)
    except (ValueError, RecursionError):
        return False


def integer(body: Json, name: str, least: int) -> int | None:
    value = body.get(name)
    if value is not None and not (type(value) is int and least <= value <= max(2**53, -least)):
        raise invalid(f"`{name}` must be an integer, and at least {least}.")
    return value


def check(whole: Request) -> None:
    """Refuses what no engine takes, among the fields that the gateway reads."""
    for name, kind in {"model": str, "stream": bool, "stream_options": dict, "sampling_params": dict}.items():
        if not isinstance(whole.body.get(name), kind | None):
            raise invalid(f"`{name}` has the wrong type.")
    if whole.route == GENERATE and whole.body.get("sampling_params") is None:
        raise invalid("`sampling_params` is missing.")
    for name in _COUNTS:
        # Engines take 8.0 and "8" for 8.
        if (value := whole.settings.get(name)) is not None and not _WHOLE_NUMBER.fullmatch(str(value)):
            raise invalid(f"`{name}` must be an integer.")
    if whole.settings.get("n") is not None and not 1 <= whole.choices <= MAX_CHOICES:
        raise invalid(f"A request may have from 1 to {MAX_CHOICES} choices: `n` times the number of prompts.")
    if len(whole.prompts) > MAX_CHOICES:
        raise invalid(f"A request may have at most {MAX_CHOICES} prompts.")


def has_plain_counts(request: Request) -> bool:
    """Whether the gateway can reckon with them. What a negative budget means, only the engine knows."""
    counts = {name: value for name in _COUNTS if (value := request.settings.get(name)) is not None}
    return all(type(value) is int and (value >= 0 or name == "seed") for name, value in counts.items())


def split(whole: Request) -> list[Request]:
    """For each prompt in turn, a request for each of its `n` choices. As in vLLM, choice i has the seed plus i."""
    if whole.choices == 1 and whole.prompts == [{}]:
        return [whole]
    count, seed = whole.settings.get("n") or 1, whole.settings.get("seed")
    choices: list[Json] = [{}]
    if count > 1:
        choices = [{"n": 1} if seed in (None, -1) else {"n": 1, "seed": seed + index} for index in range(count)]
    return [replace(whole, body=whole.body_with(**choice) | prompt) for prompt in whole.prompts for choice in choices]


def identity(whole: Request) -> list[Any]:
    """What makes two requests the same. Below the top level the order of keys counts, as it does in a prompt."""
    fields = sorted(item for item in whole.body.items() if item[0] not in _DELIVERY and item[1] is not None)
    # The events of the other routes cannot be made from a whole answer.
    more = [whole.streamed] * (whole.route not in WITH_CHOICES) + [whole.query] * bool(whole.query)
    return [whole.route, fields, *more]


def digest(salt: str, *parts: Any) -> str:
    try:
        return hashlib.blake2b(orjson.dumps(parts), key=salt.encode(), digest_size=16).hexdigest()
    except orjson.JSONEncodeError:
        raise invalid("The body is nested too deeply.") from None
