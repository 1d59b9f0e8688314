"""One request that asked for the plug-in: what it brought, and the records that answer it."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from vllm.exceptions import VLLMValidationError

PROTOCOL = 1
FIELD = "prefix_ledger"
_LEAST_LOGPROB = -9999.0  # as vLLM's own routes write minus infinity


class Refused(VLLMValidationError):  # type: ignore[misc]
    """The client should do as it would without the plug-in. The message never quotes a token."""

    def __init__(self, message: str) -> None:
        super().__init__(message, parameter=FIELD)


class Saved(BaseModel):
    """The request's field `prefix_ledger`."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    ids: list[int] = []
    logprobs: list[float] = []
    prompt: Annotated[list[int], Field(min_length=1)] | None = None
    name: str | None = None
    created: int | None = None
    repeat: bool = True

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.ids) != len(self.logprobs):
            raise ValueError("there must be one log-probability for each id")
        return self


class Call:
    """The middleware adds the route's `text`, and `outputs` adds the tokens that the route has just been given.

    A record carries both, so a client never has a token without its text, or text without its token.
    """

    def __init__(self, saved: Saved, send: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
        self.saved, self._send = saved, send
        self.prompt: list[int] = []
        self.text = bytearray()
        self.ending: dict[str, Any] | None = None
        self.error: Exception | None = None
        self.has_sent = self._has_started = False
        self._ids: list[int] = []
        self._logprobs: list[float | None] = []

    def start(self, params: Any) -> None:
        """Refuses an answer that needs more than its own ids and log-probabilities to be given again."""
        extras = params.extra_args or {}
        obstacles = {
            "several choices or prompts": self._has_started or params.n != 1,
            "other tokens' log-probabilities": params.num_logprobs or params.logprob_token_ids,
            "the prompt's log-probabilities": params.prompt_logprobs is not None
            or params.prompt_logprob_token_ids is not None,
            "a transfer of its cache": extras.get("kv_transfer_params") or extras.get("ec_transfer_params"),
        }
        self._has_started = True
        for obstacle, is_there in obstacles.items():
            if is_there:
                self.error = Refused(f"A request with {obstacle} cannot be continued.")
                raise self.error

    def add(self, token: int, logprob: float) -> None:
        self._ids.append(token)
        self._logprobs.append(None if math.isnan(logprob) else max(logprob, _LEAST_LOGPROB))

    async def flush(self, **ending: Any) -> None:
        if not self._ids and not ending:
            return
        record = {"ids": self._ids, "logprobs": self._logprobs, "text": self.text.decode(), **ending}
        if not self.has_sent:
            record["prompt"] = self.prompt
        self._ids, self._logprobs, self.text = [], [], bytearray()
        await self._send(record)
        self.has_sent = True


CURRENT: ContextVar[Call | None] = ContextVar("prefix_ledger_call", default=None)
