"""A chat's result as the message of an OpenAI response."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefix_ledger.engines.answers import AnswerParser, Written


def message_of(parser: AnswerParser, written: Written, stops: Sequence[str], name: str) -> dict[str, Any]:
    """Its calls get their ids from the result's `name`, because every launch has to write the same line."""
    answer = parser.parse(written)
    # A server that is given the ids has the stop string too.
    content, reasoning = (text and before_any(stops, text) for text in (answer.content, answer.reasoning))
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning is not None:
        message[parser.reasoning_field] = reasoning
    if answer.calls:
        message["tool_calls"] = [
            {"id": f"call_{name}_{number}", "type": "function", "function": {"name": function, "arguments": arguments}}
            for number, (function, arguments) in enumerate(answer.calls)
        ]
    return message


def before_any(stops: Sequence[str], text: str) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
