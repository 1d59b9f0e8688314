"""An engine in the gateway's own process."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from prefix_ledger import engines, errors
from prefix_ledger.engines import Rest, Tokens
from prefix_ledger.gateway.backends.base import Backend, Model
from prefix_ledger.gateway.backends.continuation import TextSource, continue_draft
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.requests import (
    CHAT,
    COMPLETIONS,
    DEFAULT_COMPLETION_TOKENS,
    MAX_BODY_BYTES,
    WITH_CHOICES,
    HttpError,
    Json,
    Request,
    has_plain_counts,
    invalid,
)

# The engines have none of these. Each may be given only with the value that switches it off.
_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("min_tokens", "presence_penalty", "frequency_penalty", "top_logprobs", "echo"), (0,)),
    **dict.fromkeys(("tools", "functions", "stop_token_ids", "bad_words", "logit_bias", "suffix"), ([], {}, "")),
    **dict.fromkeys(("structured_outputs", "prompt_logprobs", "chat_template"), ()),
    "best_of": (1,),
    "ignore_eos": (False,),
    "response_format": ({"type": "text"},),
}
_SAMPLING: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), int | float),
    **dict.fromkeys(("top_k", "seed"), int),
}
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class LocalEngine(Backend):
    def __init__(self, name: str) -> None:
        self._name, self._engine = name, engines.open_engine(name)
        self._source = engines.EngineSource(self._engine)

    async def model_for(self, request: Request, *, for_saved_work: bool = False) -> Model:
        settings = request.settings
        if request.route not in WITH_CHOICES:
            message = f"{request.route} needs an inference server. Give `serve` an --endpoint instead of a --model."
            raise HttpError(404, "not_found", message)
        if not has_plain_counts(request):
            raise invalid("`n`, `seed` and `max_tokens` must be integers, and `max_tokens` at least 1.")
        for name, off in _OFF.items():
            if settings.get(name) not in (None, *off):
                raise invalid(f"`{name}` needs an inference server. Give `serve` an --endpoint instead of a --model.")
        if request.route != CHAT and settings.get("logprobs"):
            raise invalid("`logprobs` must be 0 here: this engine gives only the chosen token's.")
        if request.max_tokens == 0:
            raise invalid("`max_tokens` must be at least 1.")
        return Model(self._engine.identity)

    def can_continue(self, request: Request, model: Model) -> bool:
        return True

    async def generate(self, draft: Draft, model: Model) -> None:
        tokenizer, request = self._engine.tokenizer, draft.request
        if request.choices > 1:  # it was too large to be split
            raise invalid(f"The body's size times the number of choices must be at most {MAX_BODY_BYTES >> 20} MiB.")
        try:
            if draft.prompt is None:
                draft.begin(await asyncio.to_thread(_encode, tokenizer, request))
            draft.head["model"] = draft.head["model"] or self._name
            await continue_draft(_Source(draft, self._source), self._progress(draft))
        except errors.UsageError as error:
            raise invalid(str(error)) from None

    def _progress(self, draft: Draft) -> engines.Progress:
        request = draft.request
        default = DEFAULT_COMPLETION_TOKENS if request.route == COMPLETIONS else self._engine.tokenizer.context_length
        remaining = (request.max_tokens or default) - len(draft.ids)
        sampling: Json = {"seed": draft.seed}
        for name, kind in _SAMPLING.items():
            if (value := request.settings.get(name)) is not None:
                if not isinstance(value, kind):
                    raise invalid(f"`{name}` must be {'an integer' if kind is int else 'a number'}.")
                sampling[name] = value
        seed = sampling.pop("seed")
        return engines.Progress(draft.prompt or (), draft.ids, remaining, sampling, seed)

    async def pass_through(self, request: HttpRequest, body: bytes, headers: dict[str, str]) -> Response:
        if request.url.path != "/v1/models":
            raise HttpError(404, "not_found", "There is no such route.")
        card = {"id": self._name, "object": "model", "created": 0, "owned_by": "prefix-ledger"}
        return JSONResponse({"object": "list", "data": [card]})

    async def close(self) -> None:
        await self._source.close()


def _encode(tokenizer: engines.Tokenizer, request: Request) -> list[int]:
    if (ids := request.prompt_ids) is not None:
        if not all(type(token) is int and token >= 0 for token in ids) or not _is_token(tokenizer, max(ids, default=0)):
            raise invalid("The prompt has something that is not one of this model's token ids.")
        return ids
    field, kind = {CHAT: ("messages", list), COMPLETIONS: ("prompt", str)}.get(request.route, ("token_ids", list))
    if not isinstance(request.body.get(field), kind):
        raise invalid(f"`{field}` is missing, or has the wrong type.")
    arguments = request.body.get("chat_template_kwargs")
    if not isinstance(arguments, dict | None):
        raise invalid("`chat_template_kwargs` must be an object.")
    return tokenizer.encode(request.body[field], template_arguments=arguments)


def _is_token(tokenizer: engines.Tokenizer, token: int) -> bool:
    """An id past the vocabulary would fail the step, and with it every request in the batch."""
    try:
        return bool(tokenizer.decode([token, token, token]))
    except (IndexError, OverflowError):
        return False


class _Source(TextSource):
    def __init__(self, draft: Draft, source: engines.EngineSource) -> None:
        super().__init__(draft, draft.request.settings.get("stop"))
        if not (isinstance(self.stops, list) and all(isinstance(each, str) for each in self.stops)):
            raise invalid("`stop` must be text, or a list of text.")
        self._source, self._tokenizer, self.continues = source, source.engine.tokenizer, source.continues

    def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        return self._source.stream(rest)

    async def decode(self, tokens: Tokens, state: Any) -> tuple[Json, Any]:
        """The state has the last few ids whose text was given, those that end inside a character, and an offset."""
        given, held, offset = state or (list(self.draft.prompt or ())[-_LONGEST_CHARACTER:], [], 0)
        pieces, offsets = [], []
        for token in tokens.ids:
            held = [*held, token]
            piece = self._tokenizer.decode(held, after=given)
            if piece.endswith("\ufffd") and len(held) < _LONGEST_CHARACTER:
                piece = ""
            else:
                given, held = (given + held)[-_LONGEST_CHARACTER:], []
            pieces.append(piece)
            offsets.append(offset)
            offset += len(piece)
        logprobs: Json = {"tokens": pieces, "token_logprobs": list(tokens.logprobs), "text_offset": offsets}
        return {"text": "".join(pieces), "logprobs": logprobs}, (given, held, offset)
