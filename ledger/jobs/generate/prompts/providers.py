"""Requests for other APIs, and BFCL's tools, as the OpenAI chat requests that ask the same.

A field that has no counterpart keeps its name, so that the reader of rows reports it.
"""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import count
from typing import Any

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts.chats import Message, as_text, from_json_text, tool_call

Fields = dict[str, Any]

# BFCL writes the types of a tool's parameters in the language of its test, and Gemini in capitals.
_SCHEMA_TYPES = {
    **{name: name for name in ("object", "array", "string", "number", "integer", "boolean", "null")},
    **dict.fromkeys(("dict", "hashmap", "hashtable"), "object"),
    **dict.fromkeys(("list", "tuple", "arraylist", "queue", "stack"), "array"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("long", "short", "byte", "bigint"), "integer"),
    **dict.fromkeys(("any", "char", ""), "string"),
    "bool": "boolean",
}


def from_responses(request: Fields) -> Fields:
    """The settings of OpenAI's Responses API, by the names that its chats have for them."""
    request = dict(request)
    if "instructions" in request:
        request["system"] = request.pop("instructions")
    if isinstance(request.get("text"), dict) and (response_format := request.pop("text").get("format")):
        request["response_format"] = response_format
    if isinstance(request.get("reasoning"), dict) and (effort := request.pop("reasoning").get("effort")):
        request["reasoning_effort"] = effort
    return request


def from_anthropic(request: Fields) -> Fields:
    request = dict(request)
    if isinstance(request.get("system"), list):
        request["system"] = _text_of_blocks(request["system"], "`system`")
    if "stop_sequences" in request:
        request["stop"] = request.pop("stop_sequences")
    if request.get("tool_choice") == {"type": "auto"}:
        del request["tool_choice"]
    if isinstance(request.get("tools"), list):
        request["tools"] = [*map(_anthropic_tool, request["tools"])]
    match request.get("thinking"):
        case {"type": kind}:
            _set_thinking(request, kind != "disabled", request.pop("thinking").get("budget_tokens"))
    if isinstance(request.get("output_config"), dict):
        names = {"format": "response_format", "effort": "reasoning_effort"}
        request |= {names.get(name, name): value for name, value in request.pop("output_config").items() if value}
    if "output_format" in request:
        request["response_format"] = request.pop("output_format")
    if isinstance(turns := request.get("messages"), list):
        request["messages"] = [each for number, turn in enumerate(turns, 1) for each in _anthropic_turn(turn, number)]
    return _not_begun(request)


def _anthropic_tool(tool: Any) -> Any:
    match tool:
        case {"name": name, "input_schema": schema}:
            described = {"description": tool["description"]} if "description" in tool else {}
            return {"name": name, **described, "parameters": schema}
    return tool


def _anthropic_turn(turn: Any, number: int) -> list[Any]:
    if not isinstance(turn, dict) or not isinstance(turn.get("content"), list):
        return [turn]
    texts, thoughts, calls, results = [], [], [], []
    for block in turn["content"]:
        match block:
            case {"type": "tool_use", "name": name, "input": arguments}:
                calls.append(tool_call({"id": block.get("id")}, name, arguments))
            case {"type": "tool_result"}:
                text = _text_of_blocks(block.get("content") or "", f"message {number}")
                failed = {"is_error": True} if block.get("is_error") else {}
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text, **failed})
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case _:
                texts.append(_text_of_blocks([block], f"message {number}"))
    return results + _message({name: turn[name] for name in turn if name != "content"}, texts, thoughts, calls)


def _text_of_blocks(blocks: Any, where: str) -> str:
    if isinstance(blocks, str):
        return blocks
    if not isinstance(blocks, list) or not all(isinstance(b, dict) and isinstance(b.get("text"), str) for b in blocks):
        raise UsageError(f"{where} has a part that is not text, and only text can be sent")
    return "\n".join(block["text"] for block in blocks)


def _message(fields: Fields, texts: list[str], thoughts: list[str], calls: list[Fields]) -> list[Message]:
    if not (texts or thoughts or calls):
        return []
    more = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
    content = "\n".join(texts) if texts or not calls else None
    return [{**fields, "content": content, **{name: value for name, value in more.items() if value}}]


def _set_thinking(request: Fields, is_on: bool, budget: Any) -> None:
    request["chat_template_kwargs"] = {"enable_thinking": is_on}
    if isinstance(budget, int) and budget > 0:
        request["thinking_budget"] = budget


def _not_begun(request: Fields) -> Fields:
    """These services go on from a last message of the assistant's, where a data set has the expected answer."""
    match request.get("messages"):
        case [*_, {"role": "assistant"}]:
            raise UsageError("it ends with the beginning of the assistant's answer, which cannot be continued")
    return request


def is_geminis(contents: Any) -> bool:
    return any(isinstance(each, dict) and "parts" in each for each in _listed(contents))


def from_gemini(request: Fields) -> Fields:
    request = _snake_case(request)
    for group in ("config", "generation_config"):  # the first is the name in Google's Python package
        request |= _snake_case(request.pop(group, {}))
    for theirs, ours in {"stop_sequences": "stop", "candidate_count": "n"}.items():
        if theirs in request:
            request[ours] = request.pop(theirs)
    if instruction := request.pop("system_instruction", None):
        request["system"] = _text_of_blocks(_parts(instruction), "`system_instruction`")
    if schema := request.pop("response_json_schema", None) or request.pop("response_schema", None):
        request["json_schema"] = _json_schema(schema)
    if request.get("response_mime_type") == "application/json":
        del request["response_mime_type"]
        request.setdefault("json_schema", {"type": ["object", "array"]})
    thinking = _snake_case(request.pop("thinking_config", {}))
    if "thinking_budget" in thinking:
        _set_thinking(request, thinking["thinking_budget"] != 0, thinking["thinking_budget"])
    if "thinking_level" in thinking:
        request["reasoning_effort"] = str(thinking["thinking_level"]).lower()
    if _snake_case(_snake_case(request.get("tool_config", {})).get("function_calling_config", {})) == {"mode": "AUTO"}:
        del request["tool_config"]
    if "tools" in request:
        request["tools"] = [each for tool in _listed(request["tools"]) for each in _gemini_tools(tool)]
    request["messages"] = _gemini_messages(_listed(request.pop("contents")))
    return _not_begun(request)


def _snake_case(fields: Any) -> Fields:
    """Gemini takes both `maxOutputTokens` and `max_output_tokens`."""
    if not isinstance(fields, dict):
        raise UsageError("its request has something else where Gemini's format has an object")
    return {re.sub("([a-z])([A-Z])", r"\1_\2", name).lower(): each for name, each in fields.items() if each is not None}


def _listed(value: Any) -> list[Any]:
    """Gemini takes one item in place of a list of one."""
    return value if isinstance(value, list) else [value]


def _parts(content: Any) -> list[Fields]:
    parts = _listed(content.get("parts", content) if isinstance(content, dict) else content)
    return [{"text": part} if isinstance(part, str) else _snake_case(part) for part in parts]


def _gemini_tools(tool: Any) -> list[Fields]:
    if (tool := _snake_case(tool)).keys() != {"function_declarations"}:
        raise UsageError("`tools` has one that is not a function, and a chat template can show only those")
    functions = [*map(_snake_case, _listed(tool["function_declarations"]))]
    for function in functions:
        if schema := function.pop("parameters_json_schema", None) or function.get("parameters"):
            function["parameters"] = _json_schema(schema)
    return functions


def _gemini_messages(contents: list[Any]) -> list[Message]:
    """Gemini pairs a result with its call by their order, and templates by an id. Mistral's wants nine characters."""
    messages: list[Message] = []
    called, answered = (map("call{:05}".format, count()) for _ in range(2))
    for number, content in enumerate(contents, 1):
        texts: list[str] = []
        thoughts: list[str] = []
        calls = []
        for part in _parts(content):
            match part:
                case {"function_call": {"name": name} as call}:
                    calls.append(tool_call({"id": call.get("id") or next(called)}, name, call.get("args", {})))
                case {"function_response": {"name": name, "response": response} as result} if not result.get("parts"):
                    ids = {"tool_call_id": result.get("id") or next(answered), "name": name}
                    messages.append({"role": "tool", **ids, "content": as_text(response)})
                case _:
                    (thoughts if part.get("thought") else texts).append(_text_of_blocks([part], f"message {number}"))
        role = (content.get("role") if isinstance(content, dict) else None) or "user"
        messages += _message({"role": "assistant" if role == "model" else role}, texts, thoughts, calls)
    return messages


def bfcl_tools(given: Any) -> list[Fields] | None:
    """None for a `function` that is something else, as it is in data sets of code."""
    with suppress(UsageError):
        functions = _listed(from_json_text(given, "`function`"))
        if all(isinstance(each, dict) and each.keys() >= {"name", "parameters"} for each in functions):
            return [{**each, "parameters": _json_schema(each["parameters"])} for each in functions]
    return None


def _json_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return [*map(_json_schema, schema)]
    if not isinstance(schema, dict):
        return schema
    result = {name: _json_schema(each) if name in ("items", "anyOf") else each for name, each in schema.items()}
    if isinstance(kind := schema.get("type"), str):
        result["type"] = _SCHEMA_TYPES.get(kind.lower(), kind)
        if result.pop("nullable", False):
            result["type"] = [result["type"], "null"]
    if isinstance(properties := schema.get("properties"), dict):
        result["properties"] = {name: _json_schema(each) for name, each in properties.items()}
    return result
