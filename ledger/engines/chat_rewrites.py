"""Other ways to write the same chat, for templates that do not take it as OpenAI writes it."""

from __future__ import annotations

import json
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

Message = dict[str, Any]


class Rewrite(NamedTuple):
    """It has a `remark` for the user if it moves a text, and none if it only changes a type."""

    apply: Callable[[list[Message]], list[Message]]
    remark: str = ""


def _developer_as_system(messages: list[Message]) -> list[Message]:
    return [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"].get("arguments") or {}, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    return [
        {**each, "tool_calls": [*map(converted, each["tool_calls"])]} if each.get("tool_calls") else each
        for each in messages
    ]


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(each["content"] for each in messages if each["content"])


def _one_system_message(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for role, group in groupby(messages, lambda each: each["role"]):
        same = list(group)
        result += [{**same[0], "content": _joined(same)}] if role == "system" else same
    return result


def _system_as_user(messages: list[Message]) -> list[Message]:
    """It joins the user's messages beside it, because many templates want the roles to alternate."""
    result: list[Message] = []
    for is_asking, group in groupby(messages, lambda each: each["role"] in ("system", "user")):
        same = list(group)
        has_system = is_asking and any(each["role"] == "system" for each in same)
        result += [{**same[-1], "role": "user", "content": _joined(same)}] if has_system else same
    return result


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    start = next((at for at, each in enumerate(messages) if each["role"] != "system"), len(messages))
    return messages[:start] + _system_as_user(messages[start:])


def _text_before_calls(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for each in messages:
        if each.get("tool_calls") and each["content"]:
            result += [{"role": each["role"], "content": each["content"]}, {**each, "content": ""}]
        else:
            result.append(each)
    return result


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each result goes after its own call, since such templates take it for the answer to the last one."""
    result: list[Message] = []
    at = 0
    while at < len(messages):
        message, calls = messages[at], messages[at].get("tool_calls") or []
        answers = messages[at + 1 : at + 1 + len(calls)]
        if len(calls) < 2 or [each["role"] for each in answers] != ["tool"] * len(calls):
            result.append(message)
            at += 1
            continue
        by_id = {str(each.get("tool_call_id")): each for each in answers}
        if len(by_id) == len(calls) and by_id.keys() == {str(call.get("id")) for call in calls}:
            answers = [by_id[str(call.get("id"))] for call in calls]
        for call, answer in zip(calls, answers, strict=True):
            result += [{**message, "tool_calls": [call]}, answer]
            message = {"role": message["role"], "content": ""}
        at += 1 + len(calls)
    return result


def _no_text_as_null(messages: list[Message]) -> list[Message]:
    return [{**each, "content": None} if each.get("tool_calls") and not each["content"] else each for each in messages]


def _text_as_parts(messages: list[Message]) -> list[Message]:
    """As the templates of models that also read images want it."""
    return [
        {**each, "content": [{"type": "text", "text": each["content"]}]} if each["content"] else each
        for each in messages
    ]


DEVELOPER_AS_SYSTEM = Rewrite(
    _developer_as_system, "the chat template is given a `developer` message as a system message"
)

# In the order in which they are tried, and applied.
REWRITES = (
    DEVELOPER_AS_SYSTEM,
    Rewrite(_arguments_as_text),
    Rewrite(_one_system_message, "the chat template is given system messages that follow one another as one"),
    Rewrite(_later_system_as_user, "the chat template is given a later system message as a part of the user's"),
    Rewrite(_system_as_user, "the chat template is given the system message as a part of the user's"),
    Rewrite(_text_before_calls, "the chat template is given the text beside `tool_calls` as a message of its own"),
    Rewrite(_one_call_at_a_time, "the chat template is given several `tool_calls` one at a time"),
    Rewrite(_no_text_as_null),
    Rewrite(_text_as_parts),
)
