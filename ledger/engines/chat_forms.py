"""Finding a form of a chat in which a chat template shows all of it.

A template passes over what it does not know, and the model is then asked another question. So the template is first
given a stand-in for the chat, with a different number in place of each text, and its output is searched for those.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import combinations, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from prefix_ledger.core.errors import UsageError
from prefix_ledger.engines.chat_rewrites import (
    DEVELOPER_AS_SYSTEM,
    REWRITES,
    Rewrite,
)

if TYPE_CHECKING:
    from prefix_ledger.engines.tokenizer import Chat

# Digits, because the output is read back from its tokens, and every tokenizer has those.
_MARK = re.compile(r"90417\d{7}3")
# A template that expects a call's arguments as text prints an object as Python does, which is not JSON.
_PYTHON_ARGUMENTS = re.compile(rf"\{{'a': '{_MARK.pattern}'")
_UNKNOWN = "8062519"
_STRUCTURE = ("role", "content", "tool_calls", "tool_call_id")
_SHAPES_REMEMBERED = 256
_ROLES_NAMED = 12


class _Shape(NamedTuple):
    """All that a form depends on, so that the many chats of one shape need one search.

    A turn has its role, whether it has text, the number of each of its calls, and that of the call that it answers.
    """

    turns: tuple[tuple[str, bool, tuple[int, ...], int | None], ...]
    other_fields: tuple[tuple[int, str], ...]
    tools: int
    arguments: str


class _Part(NamedTuple):
    """A whole message, call or tool is needed. How much a template tells of one is its author's choice."""

    name: str
    is_needed: bool = True


_TOOL = _Part("`tools`")


def _weight(missing: list[_Part]) -> tuple[int, int]:
    return sum(part.is_needed for part in missing), len(missing)


class _Form(NamedTuple):
    rewrites: Sequence[Rewrite]
    remarks: list[str]


class ChatForms:
    def __init__(self, render: Callable[[Chat], str], blank: Chat) -> None:
        self._render, self._blank = render, blank
        self._form = lru_cache(_SHAPES_REMEMBERED)(self._search)
        self._left_out = lru_cache(_SHAPES_REMEMBERED)(self._left_out_as_given)

    def fit(self, chat: Chat) -> tuple[Chat, list[str]]:
        """The chat as the template takes it, and what a user should know of that. Raises if no form will do."""
        form = self._form(_shape_of(chat))
        return _rewritten(chat, form.rewrites), form.remarks

    def left_out(self, chat: Chat) -> list[str]:
        """The parts that the template does not show of the chat as it is."""
        return self._left_out(_shape_of(chat))

    def _left_out_as_given(self, shape: _Shape) -> list[str]:
        with suppress(UsageError):  # the chat itself will show whether the template takes it
            return [part.name for part in self._missing(*self._stand_in(shape))]
        return []

    def _search(self, shape: _Shape) -> _Form:
        chat, parts = self._stand_in(shape)
        refusal: UsageError | None = None
        best: tuple[Sequence[Rewrite], list[_Part]] | None = None
        for rewrites in self._candidates(chat):
            try:
                missing = self._missing(_rewritten(chat, rewrites), parts)
            except UsageError as error:
                refusal = refusal or error
                continue
            if best is None or _weight(missing) < _weight(best[1]):
                best = rewrites, missing
            if not missing:
                break
        if best is None:
            assert refusal is not None
            raise self._explained(refusal, chat)
        rewrites, missing = best
        if needed := next((part.name for part in missing if part.is_needed), None):
            message = f"The model's chat template does not show {needed}, so the model would not see that."
            raise UsageError(message, {"left_out": needed})
        moved = [each.remark for each in rewrites if each.remark]
        lacking = [f"the chat template does not show {part.name}" for part in dict.fromkeys(missing)]
        return _Form(rewrites, [*moved, *lacking, *self._unused(chat, shape, rewrites)])

    def _explained(self, refusal: UsageError, chat: Chat) -> UsageError:
        """What a template says of its refusal may quote the prompt, so the cause is found by leaving parts out."""
        asked = replace(chat, messages=[{"role": "user", "content": "?"}])
        for smaller, cause in [
            (replace(asked, tools=[], arguments={}), None),
            (replace(asked, tools=[]), "the template's arguments"),
            (asked, "`tools`"),
        ]:
            if self._attempt(smaller) is None:
                return UsageError(f"{refusal.message} The cause is in {cause}.") if cause else refusal
        roles = (_named(each["role"]) + " with `tool_calls`" * ("tool_calls" in each) for each in chat.messages)
        return UsageError(f"{refusal.message} Check their roles and order: {', '.join(islice(roles, _ROLES_NAMED))}.")

    def _candidates(self, chat: Chat) -> Iterator[Sequence[Rewrite]]:
        """Those that change least come first."""
        has_developer = any(each["role"] == "developer" for each in chat.messages)
        first = [DEVELOPER_AS_SYSTEM] if has_developer and not self._knows_developer(chat) else []
        yield first
        forms = [chat.messages, DEVELOPER_AS_SYSTEM.apply(chat.messages)]
        useful = [each for each in REWRITES if each not in first and any(each.apply(form) != form for form in forms)]
        for size in range(1, len(useful) + 1):
            yield from ([*first, *chosen] for chosen in combinations(useful, size))

    def _knows_developer(self, chat: Chat) -> bool:
        """Some templates print any role's name, and some take any unknown role for the assistant."""
        renamed = [{**each, "role": _UNKNOWN} if each["role"] == "developer" else each for each in chat.messages]
        known, unknown = self._attempt(chat), self._attempt(replace(chat, messages=renamed))
        if known is None or unknown is None:
            return True  # the search will tell
        return known.lower() != unknown.replace(_UNKNOWN, "developer").lower()

    def _unused(self, chat: Chat, shape: _Shape, rewrites: Sequence[Rewrite]) -> Iterator[str]:
        """Templates leave these out by design, as they do the reasoning of earlier turns, so they stop no job."""
        if not (shape.other_fields or chat.arguments):
            return
        shown = self._attempt(_rewritten(chat, rewrites))
        for name in dict.fromkeys(name for _, name in shape.other_fields):
            places = {at for at, each in shape.other_fields if each == name}
            messages = [{**each, name: _UNKNOWN} if at in places else each for at, each in enumerate(chat.messages)]
            if self._attempt(_rewritten(replace(chat, messages=messages), rewrites)) == shown:
                yield f"the chat template does not show a message's {_named(name)}"
        for name, value in chat.arguments.items():
            without = {other: each for other, each in chat.arguments.items() if other != name}
            changed = {**without, name: not value if isinstance(value, bool) else _UNKNOWN}
            others = (_rewritten(replace(chat, arguments=each), rewrites) for each in (without, changed))
            if all(self._attempt(other) == shown for other in others):
                yield f"the chat template's argument {_named(name)} changes nothing"

    def _attempt(self, chat: Chat) -> str | None:
        try:
            return self._render(chat)
        except UsageError:
            return None

    def _missing(self, chat: Chat, parts: dict[str, _Part]) -> list[_Part]:
        text = self._render(chat)
        shown = set(_MARK.findall(text.replace(" ", "")))
        missing = [part for mark, part in parts.items() if mark not in shown]
        if _PYTHON_ARGUMENTS.search(text):
            missing.append(_Part("the `arguments` of `tool_calls` as JSON"))
        # A model that was trained on fixed tools may have a template that only says that they are there.
        if chat.tools and missing.count(_TOOL) == len(chat.tools) and self._attempt(replace(chat, tools=[])) != text:
            return [_Part("the `name` of `tools`", is_needed=False) if part == _TOOL else part for part in missing]
        return missing

    def _stand_in(self, shape: _Shape) -> tuple[Chat, dict[str, _Part]]:
        """A chat of this shape, and the part that each of its marks stands for."""
        parts: dict[str, _Part] = {}

        def mark(name: str, *, is_needed: bool = True) -> str:
            parts[text := f"90417{len(parts):07}3"] = _Part(name, is_needed)
            return text

        tools = []
        for _ in range(shape.tools):
            name, field = f"f{mark(_TOOL.name)}", f"a{mark('the `parameters` of `tools`', is_needed=False)}"
            schema = {"type": "object", "properties": {field: {"type": "string", "description": "a"}}, "required": []}
            function = {
                "name": name,
                "description": mark("the `description` of `tools`", is_needed=False),
                "parameters": schema,
            }
            tools.append({"type": "function", "function": function})
        messages = []
        for number, (role, has_text, calls, answered) in enumerate(shape.turns, 1):
            text = mark(f"the text of message {number}, whose role is {_named(role)}") if has_text else ""
            message: dict[str, Any] = {"role": role, "content": text}
            for call in calls:
                part = f"`tool_calls` of message {number}"
                function = {
                    "name": f"f{mark(part)}",
                    "arguments": {"a": mark("the `arguments` of `tool_calls`", is_needed=False)},
                }
                message.setdefault("tool_calls", []).append(
                    {"id": f"{call:09}", "type": "function", "function": function}
                )
            if role == "tool":
                message |= {"name": "f"} | ({} if answered is None else {"tool_call_id": f"{answered:09}"})
            messages.append(message)
        return replace(self._blank, messages=messages, tools=tools, arguments=json.loads(shape.arguments)), parts


def _shape_of(chat: Chat) -> _Shape:
    numbers: dict[str, int] = {}

    def number(call_id: object) -> int:
        return numbers.setdefault(str(call_id), len(numbers))

    turns = []
    other_fields: list[tuple[int, str]] = []
    for at, message in enumerate(chat.messages):
        role, answered = message["role"], message.get("tool_call_id")
        calls = tuple(number(call.get("id")) for call in message.get("tool_calls") or ())
        turns.append((role, bool(message["content"]), calls, None if answered is None else number(answered)))
        names = (name for name, value in message.items() if value and name not in _STRUCTURE)
        other_fields += [(at, name) for name in names if (role, name) != ("tool", "name")]
    return _Shape(tuple(turns), tuple(other_fields), len(chat.tools), json.dumps(chat.arguments, default=str))


def _rewritten(chat: Chat, rewrites: Sequence[Rewrite]) -> Chat:
    if not rewrites:
        return chat
    return replace(chat, messages=reduce(lambda messages, each: each.apply(messages), rewrites, chat.messages))


def _named(name: str) -> str:
    """What does not look like a name may be a part of the prompt, which no message quotes."""
    return f"`{name}`" if re.fullmatch(r"[\w-]{1,40}", name) else "(not a name)"
