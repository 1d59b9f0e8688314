"""What vLLM can continue, and its routes for that: render, generate and derender."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from prefix_ledger.engines.servers import seed_probe
from prefix_ledger.gateway import answers
from prefix_ledger.gateway.backends.base import Model
from prefix_ledger.gateway.backends.continuation import Deltas, TokenSource, continue_draft
from prefix_ledger.gateway.backends.endpoint import Endpoint, Interrupted
from prefix_ledger.gateway.backends.relay import relay_tokens, tokens_of
from prefix_ledger.gateway.draft import Draft, Tokens
from prefix_ledger.gateway.requests import (
    CHAT,
    COMPLETIONS,
    DEFAULT_COMPLETION_TOKENS,
    GENERATE,
    WITH_CHOICES,
    HttpError,
    Json,
    Request,
    has_plain_counts,
)

# A request with the saved tokens in its prompt draws from the same distribution under these settings, and no others.
_CONTINUED_SETTINGS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias", "allowed_token_ids", "seed", "n"}
    | {"max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "logprobs"}
    | {"skip_special_tokens", "spaces_between_special_tokens", "detokenize", "stream_interval"}
    | {"output_kind", "skip_clone", "output_text_buffer_length", "skip_reading_prefix_cache", "flat_logprobs"}
)
# Each of these keeps a state as it generates, or puts in the answer what the ledger has no place for.
_WHOLE_ONLY = (
    *("presence_penalty", "frequency_penalty", "structured_outputs", "bad_words", "thinking_token_budget"),
    *("repetition_detection", "vllm_xargs", "watermarking", "top_logprobs", "logprob_token_ids", "echo"),
    *("truncate_prompt_tokens", "return_prompt_text", "return_token_offsets"),
    *("prompt_embeds", "features", "content_parts", "kv_transfer_params", "ec_transfer_params"),
)
_TEXT_PARTS = ("text", "refusal", "thinking")
_LEAST_PAUSE = 0.02


async def probe(endpoint: Endpoint, name: str, model: Model, request: Request) -> Model:
    """Finds out with a few short requests what this server can continue."""
    model = replace(model, is_vllm=True)
    try:
        first = await endpoint.ask(
            GENERATE, {"model": name, "token_ids": [0], "sampling_params": {"max_tokens": 1}}, request
        )
    except HttpError as error:
        if error.status not in (400, 403, 404, 405):
            raise
        return model
    # Without the context's length, a continuation's budget is unknown.
    if not model.context_length or any(first["choices"][0].get(name) for name in ("routed_experts", "sampling_mask")):
        return model
    is_exact = False
    with suppress(HttpError):
        drawn = await endpoint.ask(COMPLETIONS, seed_probe.first_request(name), request)
        again = await endpoint.ask(COMPLETIONS, seed_probe.second_request(name, drawn), request)
        is_exact = seed_probe.resumed_exactly(drawn, again)
    return replace(model, continues=True, continues_seed=is_exact)


def can_continue(request: Request, model: Model) -> bool:
    """By the request as it came. What the server makes of it is checked again before continuing."""
    body, settings = request.body, request.settings
    if request.route not in WITH_CHOICES or not has_plain_counts(request) or request.choices > 1:
        return False
    if not model.continues or any(body.get(name) for name in _WHOLE_ONLY) or not _can_resume(settings, model):
        return False
    if settings.get("prompt_logprobs") is not None or request.max_tokens == 0:
        return False
    if request.route == GENERATE:
        return (
            body.get("output_mode") != "text" and settings.get("logprobs") in (None, 0, 1) and _has_no_state(settings)
        )
    if request.route == COMPLETIONS and settings.get("logprobs"):
        return False
    is_free_text = body.get("response_format") in (None, {"type": "text"})
    is_unforced = body.get("tool_choice") in (None, "none", "auto")
    return is_free_text and is_unforced and body.get("include_reasoning") is not False and _is_all_text(body)


def _can_resume(settings: Json, model: Model) -> bool:
    draws_by_seed = settings.get("seed") not in (None, -1) and settings.get("temperature") != 0
    return not (settings.get("stop") and settings.get("min_tokens")) and (model.continues_seed or not draws_by_seed)


def _has_no_state(settings: Json) -> bool:
    return all(name in _CONTINUED_SETTINGS or not value for name, value in settings.items())


def _is_all_text(body: Json) -> bool:
    messages = body.get("messages")
    contents = (
        [each.get("content") for each in messages if isinstance(each, dict)] if isinstance(messages, list) else []
    )
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return all(not isinstance(part, dict) or part.get("type") in _TEXT_PARTS for part in parts)


async def generate(endpoint: Endpoint, draft: Draft, model: Model) -> None:
    """Takes a continuable draft to its end, or finds that it is not continuable and restarts it."""
    request = draft.request
    if draft.prompt is None:
        last = await relay_tokens(endpoint, draft)
        message = draft.choice.get("delta", {})
        is_parsed = request.body.get("tools") or message.get("reasoning")
        if request.route == CHAT and not request.streamed and is_parsed and not isinstance(last.stop_reason, str):
            # A server's parser for whole answers is not the one for streams, and this client asked for the former.
            whole = Tokens(draft.ids.tolist(), draft.logprobs.tolist())
            whole.extend(last)
            draft.choice["delta"] = (await Deltas(_Source(endpoint, draft, {}, model)).of(whole))["delta"]
        draft.finish(last)
        return
    rendered: Any = request.body
    if request.route != GENERATE:
        rendered = await endpoint.ask(f"{request.route}/render", request.body, request)
    if request.route == COMPLETIONS:
        (rendered,) = rendered
    if _has_no_state(rendered["sampling_params"]) and not rendered.get("features"):
        await continue_draft(_Source(endpoint, draft, rendered, model))
    else:
        draft.restart()


class _Source(TokenSource):
    def __init__(self, endpoint: Endpoint, draft: Draft, rendered: Json, model: Model) -> None:
        self._endpoint, self._rendered, self._model = endpoint, rendered, model
        self._settings: Json = rendered.get("sampling_params", {})
        stop = self._settings.get("stop") or []
        super().__init__(draft, [stop] if isinstance(stop, str) else stop)

    def _remaining(self) -> int:
        draft, room = self.draft, self._model.context_length - len(self.draft.prompt or ())
        # `render` leaves out a setting that has its default, and `generate` has another default.
        default = room if draft.request.route == GENERATE else DEFAULT_COMPLETION_TOKENS
        return min(self._settings.get("max_tokens") or default, room) - len(draft.ids)

    async def tokens(self) -> AsyncGenerator[Tokens]:
        draft, remaining = self.draft, self._remaining()
        if remaining <= 0:
            yield Tokens(finish_reason="length")
            return
        least = min(max((self._settings.get("min_tokens") or 0) - len(draft.ids), 0), remaining)
        settings: Json = self._settings | {"max_tokens": remaining, "min_tokens": least, "logprobs": 0, "stop": []}
        body = self._rendered | {"token_ids": [*(draft.prompt or ()), *draft.ids], "sampling_params": settings}
        body |= {"stream": True, "stream_options": None, "return_token_ids": False}
        async with aclosing(self._endpoint.events(GENERATE, body, draft)) as stream:
            async for events in stream:
                arrived, started = Tokens(), time.monotonic()
                choices = [choice for event in events for choice in event["choices"]]
                for choice in choices:
                    arrived.extend(tokens_of(choice))
                yield arrived
                if any(choice.get("finish_reason") for choice in choices):
                    raise Interrupted("it aborted the request")
                if draft.request.route != GENERATE or self.stops:
                    # The server parses the whole answer again for each chunk, so chunks grow with that work.
                    await asyncio.sleep(min(max(4 * (time.monotonic() - started), _LEAST_PAUSE), 2))
        raise Interrupted("its stream ended early", is_answer=True)

    async def decode(self, tokens: Tokens, state: Any) -> tuple[Json, Any]:
        choice: Json = {"index": 0, "token_ids": tokens.ids}
        if self.draft.request.wants_logprobs:
            pairs = zip(tokens.ids, tokens.logprobs, strict=True)
            choice["logprobs"] = {"content": [{"token_id": token, "logprob": logprob} for token, logprob in pairs]}
        shown = {
            name: self._settings.get(name, True) for name in ("skip_special_tokens", "spaces_between_special_tokens")
        }
        reply = await self._derender(COMPLETIONS, choice, state, completion_request={"prompt": [0], **shown})
        return reply["chunk"]["choices"][0], reply["stream_state"]

    async def parse(self, tokens: Tokens, state: Any) -> tuple[Json, Any]:
        request = self.draft.request
        choice = {"index": 0, "token_ids": tokens.ids, "finish_reason": tokens.finish_reason}
        if request.streamed or not tokens.ids:
            # Stop strings have been matched here already, and from 0.33 vLLM refuses them on this route.
            asked = {name: value for name, value in request.body.items() if name != "stop"}
            reply = await self._derender(CHAT, choice, state, chat_request=asked)
            return _without_empty(reply["chunk"]["choices"][0]["delta"]), reply["stream_state"]
        whole = {"choices": [choice], "prompt_token_ids": list(self.draft.prompt or ())}
        body = {"model": request.body.get("model"), "generate_response": whole, "chat_request": request.body}
        reply = await self._endpoint.ask(f"{CHAT}/derender", body, request)
        message = answers.as_streamed(reply["choices"][0])["delta"]
        if request.body.get("parallel_tool_calls") is False:
            del message.setdefault("tool_calls", [])[1:]
        return message, None

    async def _derender(self, route: str, choice: Json, state: Any, **asked: Json) -> Any:
        request = self.draft.request
        body = {"model": request.body.get("model"), "stream": True, "stream_state": state, **asked}
        body["generate_chunk"] = {"choices": [choice]}
        if state is None or route == CHAT:
            body["prompt_token_ids"] = list(self.draft.prompt or ())
        return await self._endpoint.ask(f"{route}/derender", body, request)


def _without_empty(value: Any) -> Any:
    """derender spells out every field, and clients take a null for a new value."""
    if isinstance(value, dict):
        return {name: _without_empty(item) for name, item in value.items() if item not in (None, [])}
    return [_without_empty(item) for item in value] if isinstance(value, list) else value
