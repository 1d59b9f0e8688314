"""Telling from a request which earlier answer it follows. Clients send no such link, only the conversation so far."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

import orjson

from prefix_ledger.gateway.requests import RESPONSES, Json, Request

_THOUGHTS = ("reasoning", "thinking", "redacted_thinking")
_MOST_REMEMBERED = 200_000


def messages_of(request: Request) -> list[Json]:
    given = request.body.get("input" if request.route == RESPONSES else "messages")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


def _is_the_models(message: Json) -> bool:
    """Among the items of the Responses API, calls and reasoning have no role, and neither have tools' outputs."""
    role = message.get("role")
    return role == "assistant" if role else not str(message.get("type")).endswith("_output")


def turn_of(messages: list[Json]) -> int:
    """Which turn of the model's they ask for, from 1."""
    return 1 + sum(is_the_models for is_the_models, _ in groupby(messages, _is_the_models))


def _words(value: Any) -> str:
    """The text alone. Clients reshape messages when they send them again, and often leave out the reasoning."""
    if isinstance(value, list):
        return "".join(map(_words, value))
    if isinstance(value, dict) and value.get("type") not in _THOUGHTS:
        return _words(value.get("text") or value.get("content") or value.get("output"))
    return value if isinstance(value, str) else ""


def _tool_calls(value: Any) -> Iterator[list[Any]]:
    for each in value if isinstance(value, list) else ():
        if not isinstance(each, dict):
            continue
        call = each["function"] if isinstance(each.get("function"), dict) else each
        if call.get("arguments") is not None or "input" in call:
            arguments: Any = call.get("arguments") or call.get("input") or {}
            with suppress(orjson.JSONDecodeError):
                arguments = orjson.loads(arguments)
            yield [each.get("call_id") or each.get("id"), arguments]
        yield from _tool_calls(each.get("tool_calls") or each.get("content"))


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS), digest_size=12).hexdigest()


def _thoughts(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_thoughts, value))
    if not isinstance(value, dict):
        return ""
    own = value.get("reasoning") or value.get("reasoning_content") or value.get("thinking")
    if value.get("type") == "reasoning":
        own = value.get("content") or value.get("summary") or value.get("encrypted_content")
    return _words(own) + _thoughts(value.get("content"))


def mark(said: list[Json]) -> list[str]:
    """Digests of an answer, as it was given or as a client sends it back: of what it shows, and of its reasoning."""
    thought, _, text = _words(said).rpartition("</think>")
    shown = _digest("".join(text.split()), list(_tool_calls(said)))
    return [shown, _digest("".join((_thoughts(said) + thought.replace("<think>", "")).split()))] if said else []


def _prompting(messages: list[Json]) -> str:
    return _digest([_words(each) for each in messages if not _is_the_models(each)])


class Turns:
    """The answers that this launch has delivered, by what a request that follows each would have in it."""

    def __init__(self) -> None:
        self._names: OrderedDict[tuple[str, ...], dict[str, list[str]]] = OrderedDict()  # and then by the reasoning

    def note(self, name: str, who: str, request: Request, summary: Json) -> None:
        if response_id := summary.get("id"):
            self._add((who, str(response_id)), "", name)
        if summary.get("said"):
            shown, thought = summary["said"]
            self._add((who, _prompting(messages_of(request)), shown), thought, name)

    def _add(self, key: tuple[str, ...], thought: str, name: str) -> None:
        self._names.setdefault(key, {}).setdefault(thought, []).append(name)
        self._names.move_to_end(key)
        if len(self._names) > _MOST_REMEMBERED:
            self._names.popitem(last=False)

    def before(self, who: str, request: Request) -> str | None:
        """The sample that this request follows. Conversations that began alike each get one of their own."""
        runs = [(is_the_models, list(run)) for is_the_models, run in groupby(messages_of(request), _is_the_models)]
        last = max((index for index, (is_the_models, _) in enumerate(runs) if is_the_models), default=None)
        if last is None:
            alike, thought = self._names.get((who, str(request.body.get("previous_response_id"))), {}), ""
        else:
            shown, thought = mark(runs[last][1])
            alike = self._names.get((who, _prompting([each for _, run in runs[:last] for each in run]), shown), {})
        # Without its reasoning, an answer cannot be told from one that differs only in that, and may have been logged.
        names = alike.get(thought) or (next(iter(alike.values())) if len(alike) == 1 else None)
        return None if not names else names.pop() if len(names) > 1 else names[0]
