"""What vLLM can continue, and its routes for that: render, generate and derender."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from prefix_ledger.engines import Progress, Rest, Tokens, loop
from prefix_ledger.engines.servers.vllm import (
    ended_early,
    find_plugin,
    find_what_continues,
    raise_if_aborted,
    tokens_of,
)
from prefix_ledger.gateway import answers
from prefix_ledger.gateway.backends.base import Model
from prefix_ledger.gateway.backends.continuation import Deltas, TextSource, continue_draft
from prefix_ledger.gateway.backends.relay import relay_tokens
from prefix_ledger.gateway.draft import Draft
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

if TYPE_CHECKING:
    from prefix_ledger.gateway.backends.server import Server

# Each of these changes the prompt in a way that its ids do not show, or puts in the answer what the ledger has no
# place for.
_NOT_KEPT = (
    *("top_logprobs", "logprob_token_ids", "echo", "truncate_prompt_tokens", "return_prompt_text"),
    *("return_token_offsets", "prompt_embeds", "features", "content_parts", "kv_transfer_params", "ec_transfer_params"),
)
_PROMPT = ("messages", "prompt", "tools", "token_ids", "sampling_params")
_OWN_LOGPROBS = {COMPLETIONS: (None, 0), GENERATE: (None, 0, 1)}
_TEXT_PARTS = ("text", "refusal", "thinking")
_LEAST_PAUSE = 0.02


async def probe(server: Server, name: str, model: Model, request: Request) -> Model:
    """Finds out with a few short requests what this server can continue."""
    ask, plugin = partial(server.ask_for, request=request), None
    with suppress(HttpError):
        plugin = await find_plugin(ask)
    model = replace(model, is_vllm=True, plugin=plugin)
    try:
        first = await server.ask_for(
            GENERATE, {"model": name, "token_ids": [0], "sampling_params": {"max_tokens": 1}}, request
        )
    except HttpError as error:
        if error.status not in (400, 403, 404, 405):
            raise
        return model
    # Without the context's length, a continuation's budget is unknown.
    if not model.context_length or any(first["choices"][0].get(name) for name in ("routed_experts", "sampling_mask")):
        return model
    continues = frozenset({"repetition_penalty"})
    with suppress(HttpError):
        continues = await find_what_continues(ask, name)
    return replace(model, continues=continues | {"stop"})  # stop strings are matched here


def plugin_continues(request: Request, model: Model) -> bool:
    """Only a restart gives a seeded request its own draws, unless the server resumes a seed."""
    seed = {name: request.settings.get(name) for name in ("seed", "temperature")}
    if model.plugin is None or not _can_be_kept(request):
        return False
    return seed["seed"] == -1 or loop.can_continue(seed, model.plugin)


def _can_be_kept(request: Request) -> bool:
    if not has_plain_counts(request) or request.choices > 1 or request.max_tokens == 0:
        return False
    if (
        request.route in (COMPLETIONS, GENERATE)
        and request.settings.get("logprobs") not in _OWN_LOGPROBS[request.route]
    ):
        return False
    return request.settings.get("prompt_logprobs") is None and not any(map(request.body.get, _NOT_KEPT))


def can_continue(request: Request, model: Model) -> bool:
    """Without the plug-in, and by the request as it came. What the server makes of it is checked before continuing."""
    body, settings = request.body, request.settings
    if model.continues is None or request.route not in WITH_CHOICES or not _can_be_kept(request):
        return False
    if settings.get("stop") and settings.get("min_tokens"):
        return False
    sampling = {
        name: value for name, value in settings.items() if name not in _PROMPT and (name, value) != ("seed", -1)
    }
    # Only `generate` has its settings apart from the request's other fields, most of which no table knows.
    if not loop.can_continue(sampling, model.continues, strict=request.route == GENERATE):
        return False
    if request.route == GENERATE:
        return body.get("output_mode") != "text"
    return body.get("include_reasoning") is not False and _is_all_text(body)


def _is_all_text(body: Json) -> bool:
    messages = body.get("messages")
    contents = (
        [each.get("content") for each in messages if isinstance(each, dict)] if isinstance(messages, list) else []
    )
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return all(not isinstance(part, dict) or part.get("type") in _TEXT_PARTS for part in parts)


async def generate(server: Server, draft: Draft, model: Model) -> None:
    """Takes a continuable draft to its end, or finds that it is not continuable and restarts it."""
    request = draft.request
    if draft.prompt is None:
        last = await relay_tokens(server, draft)
        message = draft.choice.get("delta", {})
        is_parsed = request.body.get("tools") or message.get("reasoning")
        if request.route == CHAT and not request.streamed and is_parsed and not isinstance(last.stop_reason, str):
            # A server's parser for whole answers is not the one for streams, and this client asked for the former.
            whole = Tokens(draft.ids.tolist(), draft.logprobs.tolist())
            whole.extend(last)
            draft.choice["delta"] = (await Deltas(_Source(server, draft, {})).of(whole))["delta"]
        draft.finish(last)
        return
    rendered: Any = request.body
    if request.route != GENERATE:
        rendered = await server.ask_for(f"{request.route}/render", request.body, request)
    if request.route == COMPLETIONS:
        (rendered,) = rendered
    source = _Source(server, draft, rendered)
    # `render` leaves out a setting that has its default, and `generate` has another default.
    room, settings = model.context_length - len(draft.prompt), rendered["sampling_params"]
    budget = min(settings.get("max_tokens") or (room if request.route == GENERATE else DEFAULT_COMPLETION_TOKENS), room)
    if loop.can_continue(settings, source.continues) and not rendered.get("features"):
        sampling = loop.after_prefix(settings, len(draft.ids))
        await continue_draft(source, Progress(draft.prompt, draft.ids, budget - len(draft.ids), sampling))
    else:
        draft.restart()


class _Source(TextSource):
    continues = frozenset({"repetition_penalty", "stop", "seed"})  # `can_continue` has ruled out a seed that would not

    def __init__(self, server: Server, draft: Draft, rendered: Json) -> None:
        self._server, self._rendered = server, rendered
        self._settings: Json = rendered.get("sampling_params", {})
        super().__init__(draft, self._settings.get("stop"))

    async def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        least = min(rest.sampling.get("min_tokens") or 0, rest.max_tokens)
        settings: Json = rest.sampling | {"max_tokens": rest.max_tokens, "min_tokens": least, "logprobs": 0, "stop": []}
        body = self._rendered | {"token_ids": rest.ids, "sampling_params": settings}
        body |= {"stream": True, "stream_options": None, "return_token_ids": False}
        async with aclosing(self._server.events_for(GENERATE, body, self.draft)) as stream:
            async for events in stream:
                arrived, started = Tokens(), time.monotonic()
                choices = [choice for event in events for choice in event["choices"]]
                for choice in choices:
                    arrived.extend(tokens_of(choice))
                yield arrived
                for choice in choices:
                    raise_if_aborted(choice)
                if self.draft.request.route != GENERATE or self.stops:
                    # The server parses the whole answer again for each chunk, so chunks grow with that work.
                    await asyncio.sleep(min(max(4 * (time.monotonic() - started), _LEAST_PAUSE), 2))
        raise ended_early()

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
        reply = await self._server.ask_for(f"{CHAT}/derender", body, request)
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
        return await self._server.ask_for(f"{route}/derender", body, request)


def _without_empty(value: Any) -> Any:
    """derender spells out every field, and clients take a null for a new value."""
    if isinstance(value, dict):
        return {name: _without_empty(item) for name, item in value.items() if item not in (None, [])}
    return [_without_empty(item) for item in value] if isinstance(value, list) else value
