"""Continuing an answer from its token ids.

The engine sees the saved tokens as part of a prompt, so its own text, stop strings and parsing would start in the
middle. All three are therefore worked out here, from the ids of the whole answer.
"""

from __future__ import annotations

from abc import abstractmethod
from contextlib import aclosing
from typing import Any

from prefix_ledger.engines import Progress, Source, Tokens
from prefix_ledger.engines.loop import ask_until_ended
from prefix_ledger.gateway import answers
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.requests import CHAT, COMPLETIONS, GENERATE, Json, Request


class TextSource(Source):
    """A source for one draft, which also makes text of tokens. Its `stream` has no regard for stop strings.

    A `state` starts as None, and may be used more than once.
    """

    def __init__(self, draft: Draft, stop: str | list[str] | None) -> None:
        self.draft, self.stops = draft, [stop] if isinstance(stop, str) else stop or []

    @abstractmethod
    async def decode(self, tokens: Tokens, state: Any) -> tuple[Json, Any]:
        """The `text` and `logprobs` of a completion's delta, and the state after these tokens."""

    async def parse(self, tokens: Tokens, state: Any) -> tuple[Json, Any]:
        """The delta of a chat message, and the state after these tokens."""
        decoded, after = await self.decode(tokens, state)
        return {"content": decoded["text"]} | ({"role": "assistant"} if state is None else {}), after


class _StopStrings:
    def __init__(self, source: TextSource) -> None:
        self._source, self._stops = source, [stop for stop in source.stops if stop]
        self._state: Any = None
        self._tail = ""  # the end of the text, if a stop string starts like that

    @property
    def may_have_begun(self) -> bool:
        return bool(self._tail)

    async def cut(self, tokens: Tokens) -> Tokens:
        """The tokens up to the one that completes a stop string, or else all of them."""
        if not self._stops or not tokens.ids:
            return tokens
        stop, text, state = await self._look(tokens, len(tokens.ids))
        if stop is None:
            starts = range(max(len(text) - max(map(len, self._stops)), 0), len(text))
            tails = (text[start:] for start in starts)
            self._tail = next((tail for tail in tails if any(each.startswith(tail) for each in self._stops)), "")
            self._state = state
            return tokens
        too_few, enough = 0, len(tokens.ids)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if found := (await self._look(tokens, middle))[0]:
                stop, enough = found, middle
            else:
                too_few = middle
        return Tokens(tokens.ids[:enough], tokens.logprobs[:enough], "stop", stop)

    async def _look(self, tokens: Tokens, count: int) -> tuple[str | None, str, Any]:
        decoded, state = await self._source.decode(Tokens(tokens.ids[:count], tokens.logprobs[:count]), self._state)
        text = self._tail + decoded["text"]
        return min((stop for stop in self._stops if stop in text), key=text.index, default=None), text, state


class Deltas:
    """Makes the route's deltas of an answer's tokens, from the first on."""

    def __init__(self, source: TextSource) -> None:
        self._source, self._request = source, source.draft.request
        self._decoded: Any = None
        self._parsed: Any = None

    async def of(self, tokens: Tokens) -> Json:
        request = self._request
        delta: Json = {"token_ids": tokens.ids} if request.wants_ids else {}
        if request.route == GENERATE:
            pairs = zip(tokens.ids, tokens.logprobs, strict=True)
            entries = [{"token_id": token, "logprob": logprob, "rank": None} for token, logprob in pairs]
            content = [entry | {"top_logprobs": [entry]} for entry in entries]
            return delta | {"logprobs": {"content": content} if request.wants_logprobs else None}
        shown = _without_stop_token(tokens, request.settings)
        if request.route == CHAT:
            delta["delta"], self._parsed = await self._source.parse(shown, self._parsed)
        if request.route != CHAT or request.wants_logprobs:
            decoded, self._decoded = await self._source.decode(shown, self._decoded)
            if shown is not tokens and request.wants_logprobs:
                stop_token, _ = await self._source.decode(Tokens(tokens.ids[-1:], tokens.logprobs[-1:]), self._decoded)
                answers.merge(decoded, {"logprobs": stop_token["logprobs"]})
            if request.route != CHAT:
                delta["text"] = decoded["text"]
            if request.wants_logprobs and (logprobs := decoded["logprobs"]):
                delta["logprobs"] = _shaped(logprobs, tokens, request)
        if isinstance(stop := tokens.stop_reason, str):
            _end_at(stop, delta.get("delta", delta), bool(request.settings.get("include_stop_str_in_output")))
        return delta


def _without_stop_token(tokens: Tokens, settings: Json) -> Tokens:
    """The token that ends an answer is no part of its text."""
    is_hidden = tokens.finish_reason == "stop" and not settings.get("include_stop_str_in_output")
    if is_hidden and tokens.ids and not isinstance(tokens.stop_reason, str):
        return Tokens(tokens.ids[:-1], tokens.logprobs[:-1], tokens.finish_reason, tokens.stop_reason)
    return tokens


def _shaped(logprobs: Json, tokens: Tokens, request: Request) -> Json:
    """A completion's log-probabilities, as the request wants them."""
    texts = names = logprobs["tokens"]
    if request.body.get("return_tokens_as_token_ids"):
        names = [f"token_id:{token}" for token in tokens.ids]
    entries = list(zip(names, texts, tokens.logprobs, strict=True))
    if request.route == COMPLETIONS:
        return logprobs | {"tokens": names, "top_logprobs": [{name: logprob} for name, _, logprob in entries]}
    return {
        "content": [
            {"token": name, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
            for name, text, logprob in entries
        ]
    }


def _end_at(stop: str, fields: Json, keeps_stop: bool) -> None:
    for name in ("text", "content", "reasoning"):
        if stop in (text := fields.get(name) or ""):
            fields[name] = text[: text.index(stop)] + stop * keeps_stop


async def continue_draft(source: TextSource, progress: Progress) -> None:
    """A client that is streaming gets what it has not had yet, with no gap and no repeat."""
    draft, stops, deltas = source.draft, _StopStrings(source), Deltas(source)
    draft.head.pop("usage", None)
    sent: Json = {}
    if draft.request.streamed:
        answers.merge(sent, draft.choice)
    else:
        draft.choice = {}
    first: Json = {}
    if draft.request.body.get("return_token_ids"):
        (first if draft.request.route == COMPLETIONS else draft.head)["prompt_token_ids"] = list(draft.prompt or ())
    unsaid = await stops.cut(Tokens(draft.ids.tolist(), draft.logprobs.tolist()))
    async with aclosing(ask_until_ended(source, progress)) as stream:
        async for arrived in stream:
            tokens = await stops.cut(arrived)
            unsaid.extend(tokens)
            if not tokens.finish_reason:
                draft.add(tokens.ids, tokens.logprobs)
            if tokens.finish_reason or (draft.request.streamed and not stops.may_have_begun):
                draft.say(answers.without_overlap(first | await deltas.of(unsaid), sent))
                first, unsaid = {}, Tokens()
            if tokens.finish_reason:
                draft.finish(tokens)
                return
