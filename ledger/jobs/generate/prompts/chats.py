"""The ways that data sets write a chat, as OpenAI's messages and tools."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from prefix_ledger.errors import UsageError

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
OPENING = re.compile(r"""\[\s*\{\s*["'](role|content)["']""")  # of a chat, as JSON or as pandas prints a list
_OPENING_OF_TURNS = re.compile(rf"\[\s*{OPENING.pattern}")
MEDIA = ("image", "images", "image_url", "image_path", "audio", "audios", "video", "videos", "multi_modal_data")


def first_turn(value: Any, field: str, *, from_table: bool) -> tuple[Any, int]:
    """And how many there are. MT-Bench has texts, Arena-Hard objects, and BFCL lists of messages."""
    if from_table and (field == "turns" or _OPENING_OF_TURNS.match(value)):
        value = from_json_text(value, f"`{field}`")
    match value:
        case [list(), *_]:
            return value[0], len(value)
        case [str(), *_] if field == "turns":
            return value[0], len(value)
        case [{"content": str(text), **others}, *_] if field == "turns" and not others:
            return text, len(value)
    return value, 1


def messages_of(turns: Any, field: str) -> list[Message]:
    """From OpenAI's messages, ShareGPT's turns or the items of the Responses API."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UsageError(f"`{field}` must be a list of objects with `role` and `content`")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        message = _message(turn, number)
        if turn.get("type") == "function_call" and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = [*(messages[-1].get("tool_calls") or []), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def _message(turn: dict[str, Any], number: int) -> Message:
    if media := next((name for name in MEDIA if turn.get(name)), None):
        raise UsageError(f"message {number} has `{media}`, and only text can be sent")
    match turn:
        case {"type": "function_call", "name": name, "arguments": arguments}:
            return _calling({"id": turn.get("call_id")}, name, arguments)
        case {"type": "function_call_output", "output": output}:
            return {"role": "tool", "tool_call_id": turn.get("call_id"), "content": output}
        case {"from": "function_call", "value": value}:
            match from_json_text(value, f"message {number}"):
                case {"name": name, "arguments": arguments}:
                    return _calling({}, name, arguments)
            raise UsageError(f"message {number} is a function call without `name` and `arguments`")
        case {"from": role, "value": content} if "role" not in turn:
            return {"role": _role(role, number), "content": content}
    if respelled := [name for name in turn if name.strip().lower() in ("role", "content")]:
        turn = {name.strip().lower() if name in respelled else name: value for name, value in turn.items()}
    return {**turn, "role": _role(turn.get("role"), number)}


def _calling(ids: dict[str, Any], name: Any, arguments: Any) -> Message:
    return {"role": "assistant", "content": None, "tool_calls": [tool_call(ids, name, arguments)]}


def tool_call(ids: dict[str, Any], name: Any, arguments: Any) -> dict[str, Any]:
    return {**ids, "type": "function", "function": {"name": name, "arguments": arguments}}


def _role(given: Any, number: int) -> str:
    if not isinstance(given, str):
        raise UsageError(f"message {number} needs a `role` and a `content`")
    if (role := _ROLES.get(given.strip().lower())) is None:
        named = f"the role `{given}`" if re.fullmatch(r"[\w-]{1,32}", given) else "a role"
        raise UsageError(f"message {number} has {named}, which is none of system, developer, user, assistant and tool")
    return role


def tools_of(given: Any) -> list[dict[str, Any]]:
    """The Responses API and ShareGPT leave out the `function` around each."""
    tools = from_json_text(given, "`tools`")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UsageError("`tools` must be a list of objects")
    if any(tool.get("type", "function") != "function" for tool in tools):
        raise UsageError("`tools` has one that is not a function, and a chat template can show only those")
    return [
        tool if "function" in tool else {"type": "function", "function": {k: tool[k] for k in tool if k != "type"}}
        for tool in tools
    ]


def as_text(value: Any) -> str:
    """A whole number is written as one, although a data frame makes 7.0 of it in a column that has a gap."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_gap(value: Any) -> bool:
    """A data frame has NaN in an empty cell, and `json.dumps` writes that out."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_passage(value: Any) -> str:
    """As `as_text`, but a list of texts gives a line for each."""
    is_lines = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return "\n".join(value) if is_lines else as_text(value)


def from_json_text(value: Any, what: str) -> Any:
    """Tables, and some data sets, keep a list or an object as JSON in a text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UsageError(f"{what} must be JSON") from None
