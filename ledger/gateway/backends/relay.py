"""How an answer that can be continued starts: on the client's own route, with its token ids switched on."""

from __future__ import annotations

from contextlib import aclosing
from typing import TYPE_CHECKING

from prefix_ledger.engines import Tokens
from prefix_ledger.engines.servers.vllm import ended_early, raise_if_aborted, tokens_of
from prefix_ledger.gateway.answers import head_of
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.requests import CHAT, COMPLETIONS, Json

if TYPE_CHECKING:
    from prefix_ledger.gateway.backends.server import Server

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


async def relay_tokens(server: Server, draft: Draft) -> Tokens:
    """Streams a draft from its start, with ids and log-probabilities whether wanted or not. Gives the last tokens."""
    request = draft.request
    asked: Json = {} if request.wants_logprobs else {"logprobs": True if request.route == CHAT else 0}
    body = request.body_with(**asked) | _STREAMED | {"return_token_ids": True}
    unwanted = ["index", "finish_reason", "stop_reason"]
    unwanted += ["logprobs"] * (not request.wants_logprobs) + ["token_ids"] * (not request.wants_ids)
    last = None
    async with aclosing(server.events_for(request.route, body, draft)) as stream:
        async for events in stream:
            for event in events:
                if draft.prompt is None and event["choices"]:
                    _begin(draft, event)
                for choice in event["choices"]:
                    tokens = tokens_of(choice)
                    tokens.check()
                    if tokens.finish_reason:
                        last = tokens
                    elif tokens.ids:
                        draft.add(tokens.ids, tokens.logprobs)
                    # An abort's text is not handed on: the server has let go of what it held back for a stop string.
                    raise_if_aborted(choice)
                    for name in unwanted:
                        choice.pop(name, None)
                    if last is None:
                        draft.say(choice)
                    else:
                        ending = choice
                if last is not None:
                    draft.head |= head_of(event)
    if last is None:
        raise ended_early()
    # Only now, since a stream that breaks before its usage is continued from before its last tokens.
    versions = ending.pop("weight_versions", None)
    draft.say(ending)
    if versions:
        draft.choice["weight_versions"] = versions
    return last


def _begin(draft: Draft, event: Json) -> None:
    holder = event["choices"][0] if draft.request.route == COMPLETIONS else event
    draft.begin(holder["prompt_token_ids"])
    if not draft.request.body.get("return_token_ids"):
        del holder["prompt_token_ids"]
    draft.head |= head_of(event)
    draft.head.pop("usage", None)
