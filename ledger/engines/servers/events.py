"""The form of server-sent events, for a stream as it arrives and for one that the gateway has recorded."""

from __future__ import annotations

import re
from typing import Any

import orjson

EVENTS = "text/event-stream"
_END_OF_EVENT = re.compile(rb"\n\r?\n")


def split_events(data: bytes) -> tuple[list[bytes], bytes]:
    """The whole events, each with its blank line, and the start of the next."""
    events, start = [], 0
    for found in _END_OF_EVENT.finditer(data):
        events.append(data[start : (start := found.end())])
    return events, data[start:]


def data_of(event: bytes) -> bytes:
    return b"\n".join([line[5:] for line in event.split(b"\n") if line[:5] == b"data:"])


def json_of(event: bytes) -> dict[str, Any] | None:
    """None for a comment, for `[DONE]`, and for whatever else is not an object in strict JSON."""
    try:
        content = orjson.loads(data_of(event))
    except orjson.JSONDecodeError:
        return None
    return content if isinstance(content, dict) else None


def json_of_each(data: bytes) -> list[dict[str, Any]]:
    """The last event may lack its blank line."""
    return list(filter(None, map(json_of, _END_OF_EVENT.split(data))))


def is_error(content: dict[str, Any]) -> bool:
    return bool(content.get("error")) or "error" in (content.get("object"), content.get("type"))
