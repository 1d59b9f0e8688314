"""The sampling settings that a row may bring, under the names that OpenAI, vLLM and transformers give them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts.chats import from_json_text
from prefix_ledger.jobs.generate.settings import check_sampling

_WHOLE = {
    **dict.fromkeys(("max_tokens", "max_new_tokens", "max_output_tokens", "max_completion_tokens"), "max_tokens"),
    "top_k": "top_k",
    "seed": "seed",
}
_REAL = ("temperature", "top_p", "min_p", "repetition_penalty")
_OBJECTS = ("json_schema", "guided_json", "response_format", "chat_template_kwargs")
APPLIED = frozenset({*_WHOLE, *_REAL, *_OBJECTS, "stop", "reasoning_effort"})

# With the values that change nothing.
NOT_APPLIED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_tokens"), (0, "0")),
    **dict.fromkeys(("n", "best_of"), (1, "1")),
    **dict.fromkeys(("ignore_eos", "continue_final_message", "echo"), (False,)),
    **dict.fromkeys(("logit_bias", "stop_token_ids", "bad_words", "structured_outputs", "functions", "suffix"), ()),
    **dict.fromkeys(("thinking_budget", "tool_config", "cached_content", "mcp_servers"), ()),
    "response_mime_type": ("text/plain",),
    "tool_choice": ("auto",),
}


def settings_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """By the names of `Job`'s fields."""
    settings: dict[str, Any] = {}
    for name in sorted(APPLIED & fields.keys()):
        value = from_json_text(fields[name], f"`{name}`") if name in _OBJECTS else fields[name]
        if name in _OBJECTS and not isinstance(value, dict):
            raise UsageError(f"`{name}` must be an object")
        if name in _REAL:
            settings[name] = _number(name, value)
        elif name in _WHOLE:
            if not (number := _number(name, value)).is_integer():
                raise UsageError(f"`{name}` must be a whole number")
            settings[_WHOLE[name]] = value if isinstance(value, int) else int(number)
        elif name == "stop":
            is_list = isinstance(value, list) or str(value).startswith('["')
            settings[name] = from_json_text(value, "`stop`") if is_list else [value]
        elif name in ("chat_template_kwargs", "reasoning_effort"):
            given = value if name in _OBJECTS else {name: value}
            settings["template_arguments"] = {**settings.get("template_arguments", {}), **given}
        else:
            settings["json_schema"] = _schema(value) if name == "response_format" else value
    if settings:
        check_sampling(settings, lambda name: f"`{name}`")
    return settings


def _number(name: str, value: Any) -> float:
    # A comma before three digits could be either a decimal comma or a thousands separator.
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?(\d+|\d*\.\d+|\d+,\d\d?)([eE][-+]?\d\d?)?\s*", value):
        if name in _REAL or not re.search(r"\.\d{3}\s*$", value):
            return float(value.replace(",", "."))
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**64:
        return float(value)
    raise UsageError(f"`{name}` must be a plain number. If it is not a setting, give --ignore-field {name}")


def _schema(response_format: dict[str, Any]) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
            return schema
    raise UsageError("`response_format` must be of the type text, json_object or json_schema, with its `schema`")
