"""All that can be known of a model without its weights: its tokens, its chat template and its limits."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

from prefix_ledger.core.errors import UsageError

Messages = Sequence[Mapping[str, Any]]

_TEXT_PARTS = ("text", "input_text", "output_text")
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


@dataclass(frozen=True, repr=False)
class Chat:
    """What a chat template is given. Each message's `content` is text."""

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
    _first_release = False

    def encode(
        self,
        prompt: str | Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> list[int]:
        """The ids of a text, or of OpenAI chat messages followed by the opening of the assistant's turn.

        The rest goes to the chat template. One that prints the date is given `now`, by default the present.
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
            ids = self._encode_chat(chat)
            self._check_shown(chat, ids)
        self.check_fits(ids)
        return ids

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
            if message.get("tool_calls") and not self._first_release:
                checked[-1]["tool_calls"] = _tool_calls(message["tool_calls"], number)
        return checked

    def _check_shown(self, chat: Chat, ids: list[int]) -> None:
        """A template passes over what it does not know, and the model would be asked another question."""
        if self._first_release:
            return
        bare = [{name: value for name, value in each.items() if name != "tool_calls"} for each in chat.messages]
        has_calls = any(message.get("tool_calls") for message in chat.messages)
        for name, given, without in [
            ("tools", chat.tools, replace(chat, tools=[])),
            ("tool_calls", has_calls, replace(chat, messages=bare)),
        ]:
            try:
                hidden = given and self._encode_chat(without) == ids
            except UsageError:  # the template misses them, so it does use them
                hidden = False
            if hidden:
                raise UsageError(f"The model's chat template does not show `{name}`, so the model would not see them.")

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
    if content is None and message.get("tool_calls"):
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
