"""All that can be known of a model without its weights: its tokens, its chat template and its limits."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from prefix_ledger.core.errors import UsageError
from prefix_ledger.engines.chat_forms import ChatForms

Messages = Sequence[Mapping[str, Any]]

_TEXT_PARTS = ("text", "input_text", "output_text")
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
# It has what tokenizers treat differently: case, runs of space, digits, accents in two forms, and other scripts.
_SAMPLE = " It's  ONE\ttext,\r\n\n1234567 + 0.5: caf\u00e9 cafe\u0301 \ufb01 \u6d77 \u043c\u0438 \U0001f600 f(x_y) "


@dataclass(frozen=True, repr=False)
class Chat:
    """What a chat template is given. Each message's `content` is text, unless the template wants another form."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    now: datetime | None = None


class Closing:
    def close(self) -> None:
        """Free what is held."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Tokenizer(Closing, ABC):
    identity: str
    eos_ids: frozenset[int]
    context_length: int
    _template = ""
    _witness = ""  # of a server's weights, which its identity does not show
    _first_release = False
    _chats_as_given = False

    def encode(
        self,
        prompt: str | Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        now: datetime | None = None,
        note: Callable[[str], None] | None = None,
    ) -> list[int]:
        """The ids of a text, or of OpenAI chat messages followed by the opening of the assistant's turn.

        The rest goes to the chat template. One that prints the date is given `now`, by default the present.
        `note` is told if the template needs a text in another place, or has no use for a field.
        """
        if not prompt:
            raise UsageError("The prompt is empty.")
        if isinstance(prompt, str):
            if tools:
                raise UsageError("Tools need chat messages, and this prompt is plain text.")
            ids = self._with_one_bos(self._encode_text(_unicode(prompt)))
        else:
            chat = Chat(self._messages(prompt), [*map(dict, tools or ())], dict(template_arguments or {}), now)
            _unicode(json.dumps([chat.messages, chat.tools, chat.arguments], ensure_ascii=False, default=str))
            chat, remarks = self._fitted(chat)
            ids = self._encode_chat(chat)
            if note:
                for remark in remarks:
                    note(remark)
        self.check_fits(ids)
        return ids

    def digests(self) -> dict[str, str]:
        """Of the `tokenizer` and of the `chat template`, which can change while `identity` stays the same."""
        sample = self._encode_text(_SAMPLE)
        tokens = [self._vocabulary(), sorted(self.eos_ids), sample, self._decode(sample)]
        parts = {"tokenizer": json.dumps(tokens), "chat template": self._template}
        return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in parts.items()}

    def _vocabulary(self) -> object:
        """What shows a change in any token, where the tokens can be listed."""
        return None

    def check_fits(self, prompt: Sequence[int]) -> None:
        if len(prompt) == 0:
            raise UsageError("The prompt has no tokens.")
        if len(prompt) >= self.context_length:
            raise UsageError(
                f"The prompt has {len(prompt)} tokens, which leaves no room in a context of {self.context_length}.",
                {"prompt_tokens": len(prompt)},
            )

    def decode(self, ids: Sequence[int], *, after: Sequence[int] = ()) -> str:
        """The text of an output, without its closing end-of-sequence token.

        Some tokenizers drop the space at the start of a text. Give the prompt as `after`, and it is kept.
        """
        tokens = [int(token) for token in ids]
        if self._first_release:
            return self._decode([token for token in tokens if token not in self.eos_ids])
        if tokens and tokens[-1] in self.eos_ids:
            tokens.pop()
        # Enough of what came before to begin with a whole character.
        for length in range(1, min(len(after), _LONGEST_CHARACTER) + 1):
            before = [int(token) for token in after[len(after) - length :]]
            opening = self._decode(before)
            if "\ufffd" not in opening and (text := self._decode(before + tokens)).startswith(opening):
                return text[len(opening) :]
        return self._decode(tokens)

    def _follow_first_release(self) -> None:
        """Encode, decode and end calls as 0.1.0 did, so that a job which it began ends as it would have."""
        self._first_release = True

    def _follow_second_release(self) -> None:
        """Give chats to the template as 0.2.0 did, so that a job which it began has one kind of prompt."""
        self._chats_as_given = True

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        """A text that has been through a chat template already begins with the token that tokenizers add."""
        doubled = len(ids) > 1 and ids[0] == ids[1] and self._encode_text("")[:1] == ids[:1]
        return ids[1:] if doubled and not self._first_release else ids

    def _messages(self, messages: Messages) -> list[dict[str, Any]]:
        if not isinstance(messages, Sequence):
            raise UsageError("A prompt is a text or a list of messages.")
        checked = []
        for number, message in enumerate(messages, 1):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise UsageError(f"Message {number} needs a `role` and a `content`.")
            checked.append({**message, "content": _text_of(message, number)})
            if not (self._first_release or self._chats_as_given):
                checked[-1] = _with_usual_calls(checked[-1])
            if checked[-1].get("tool_calls") and not self._first_release:
                checked[-1]["tool_calls"] = _tool_calls(checked[-1]["tool_calls"], number)
        return checked

    @cached_property
    def _forms(self) -> ChatForms:
        # A fixed date, so that two renderings differ only by their chats.
        return ChatForms(lambda chat: self._decode(self._encode_chat(chat)), Chat([], now=datetime(2000, 1, 1)))

    def _fitted(self, chat: Chat) -> tuple[Chat, list[str]]:
        if self._first_release:
            return chat, []
        if self._chats_as_given:
            advice = "A job that 0.2.0 began keeps its prompts, and a new job would not leave that out"
            return chat, [
                f"the chat template does not show {part}. {advice}" for part in self._forms.left_out(chat)[:1]
            ]
        return self._forms.fit(chat)

    @abstractmethod
    def _encode_text(self, text: str) -> list[int]: ...

    @abstractmethod
    def _encode_chat(self, chat: Chat) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("The prompt has a lone surrogate, so it is not valid Unicode.") from None
    return text


def _text_of(message: Mapping[str, Any], number: int) -> str:
    content = message.get("content")
    if content is None and (message.get("tool_calls") or message.get("function_call")):
        return ""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise UsageError(f"Message {number} needs a `role` and a `content`, which is text or a list of text parts.")
    texts = []
    for part in content:
        match part:
            case str(text):
                texts.append(text)
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                texts.append(text)
            case _:
                raise UsageError(f"Message {number} has a part that is not text. Images and sound are not supported.")
    return "\n".join(texts)  # as vLLM joins them


def _with_usual_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Data sets also write a call without the `function` around it, or as OpenAI's older `function_call`."""
    calls, single = message.pop("tool_calls", None), message.pop("function_call", None)
    if not (calls := calls or (single and [single])):
        return message
    if isinstance(calls, list):
        calls = [_in_function(call) if isinstance(call, Mapping) and "function" not in call else call for call in calls]
    return {**message, "tool_calls": calls}


def _in_function(call: Mapping[str, Any]) -> dict[str, Any]:
    function = {name: value for name, value in call.items() if name not in ("id", "type")}
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": function}


def _tool_calls(calls: Any, number: int) -> list[dict[str, Any]]:
    """OpenAI's `arguments` are JSON in a string, and chat templates want the object."""
    try:
        return [
            {**call, "function": {**call["function"], "arguments": json.loads(arguments or "{}")}}
            if isinstance(arguments := call.get("function", {}).get("arguments"), str)
            else dict(call)
            for call in calls
        ]
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise UsageError(f"Message {number} has `tool_calls` that are not objects with JSON `arguments`.") from None


def stop_at_end(tokenizer: Tokenizer, context: Sequence[int], generated: int, stops: Sequence[str]) -> str | None:
    """The first of these strings in the newest of the `generated` tokens with which `context` ends."""
    if not (stops and generated):
        return None
    reach = max(len(stop.encode()) for stop in stops)
    text = ""
    for count in range(reach, reach + _LONGEST_CHARACTER):  # until the text begins with a whole character
        start = len(context) - min(count, generated)
        text = tokenizer.decode(context[start:], after=context[max(start - _LONGEST_CHARACTER, 0) : start])
        if not text.startswith("\ufffd"):
            break
    return min((stop for stop in stops if stop in text), key=text.index, default=None)
