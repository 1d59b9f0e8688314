"""Replaces the random ids and the times in a reply, so that they are the same in every try of one call."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

_IDS = ("id", "item_id", "call_id", "signature")
_TIMES = ("created", "created_at")
# Only vLLM writes these parts. Others, such as a tool's input or the request's metadata, may have an `id` of their own.
_PARTS = ("choices", "delta", "message", "tool_calls", "response", "output", "item", "content", "content_block")
# vLLM's ids end in 16 or 32 hexadecimal digits, and Mistral's are 9 characters. An id such as Kimi's is not random.
_RANDOM = re.compile(r"(?:[0-9a-f]{16}){1,2}$|^[A-Za-z0-9]{9}$")


class Names:
    def __init__(self, name: str | None, created: int | None) -> None:
        self._name, self._created = name, created
        self._kept: tuple[str, ...] = ()
        self.replaced: dict[str, str] = {}

    def name_request(self, body: dict[str, Any], from_header: str | None, prefix: str) -> None:
        """Where it can, vLLM itself uses the response's id, so that its log and its store have that one too."""
        if self._name is not None:
            body.setdefault("request_id", prefix + self._digest("request")[:16])
        self._kept = tuple(each for each in (body.get("request_id"), from_header) if each and isinstance(each, str))

    def in_events(self, data: bytes) -> bytes:
        """vLLM writes whole events."""
        lines = data.split(b"\n")
        return b"\n".join(b"data: " + self.in_json(line[6:]) if line[:7] == b"data: {" else line for line in lines)

    def in_json(self, data: bytes) -> bytes:
        if self._name is None and self._created is None:
            return data
        self._replace(content := json.loads(data))
        return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()

    def _replace(self, part: Any) -> None:
        if isinstance(part, list):
            for each in part:
                self._replace(each)
        elif isinstance(part, dict):
            for key, value in part.items():
                if key in _PARTS:
                    self._replace(value)
                elif key in _IDS and isinstance(value, str) and self._name is not None:
                    part[key] = self._stable(value)
                elif key in _TIMES and self._created is not None:
                    part[key] = self._created

    def _stable(self, drawn: str) -> str:
        """Ids are numbered in the order in which they first appear."""
        if drawn not in self.replaced:
            digest = self._digest(str(len(self.replaced)))
            is_kept = not self.replaced and drawn.endswith(self._kept)  # the response's own id comes first
            self.replaced[drawn] = drawn if is_kept else _RANDOM.sub(lambda found: digest[: len(found[0])], drawn)
        return self.replaced[drawn]

    def _digest(self, what: str) -> str:
        return hashlib.sha256(json.dumps([self._name, what]).encode()).hexdigest()
