"""An engine's reply, byte for byte: how an answer that cannot be continued is kept."""

from __future__ import annotations

import bisect
import zlib
from collections.abc import Iterator
from typing import Any

import orjson

from prefix_ledger.engines.servers.events import json_of_each
from prefix_ledger.gateway.requests import Json

_BLOCK_BYTES = 2**16


class Tape:
    """Events repeat most of their text, so all but the newest are held compressed.

    `ending` is what tells the client that the answer is whole. It stays apart, to be sent once the answer is durable.
    `summary` has what a `Reader` found in it.
    """

    def __init__(self, manner: str, content_type: str, is_events: bool) -> None:
        self.manner, self.content_type, self.is_events = manner, content_type, is_events
        self.ending = b""
        self.summary: Json = {}
        self._blocks: list[bytes] = []
        self._starts = [0]  # of each block, and of the tail
        self._tail = bytearray()

    @property
    def size(self) -> int:
        """Without the ending."""
        return self._starts[-1] + len(self._tail)

    def add(self, events: bytes) -> None:
        if len(self._tail) >= _BLOCK_BYTES:
            self._blocks.append(zlib.compress(self._tail, 1))
            self._starts.append(self.size)
            self._tail = bytearray()
        self._tail += events

    def read(self, position: int) -> bytes:
        """From there to the end of its block, which is the end of an event."""
        index = bisect.bisect_right(self._starts, position) - 1
        block = zlib.decompress(self._blocks[index]) if index < len(self._blocks) else self._tail
        return bytes(block[position - self._starts[index] :])

    def contents(self) -> Iterator[Any]:
        """The JSON of each event, or of the whole reply."""
        if not self.is_events:
            yield orjson.loads(self.ending)
            return
        for block in (*map(self.read, self._starts), self.ending):
            yield from json_of_each(block)

    def final_response(self) -> Json:
        """Of a reply that was not streamed, or of the Responses API, whose last event repeats the whole response."""
        return dict(json_of_each(self.ending)[0]["response"] if self.is_events else orjson.loads(self.ending))

    def to_bytes(self, more: Json) -> bytes:
        """`more` is stored as part of the summary."""
        parts = [*self._blocks, zlib.compress(self._tail, 1), zlib.compress(self.ending, 1)]
        summary = self.summary | more
        header = [self.manner, self.content_type, self.is_events, summary, self._starts, list(map(len, parts))]
        return b"".join([orjson.dumps(header), b"\n", *parts])

    @classmethod
    def from_bytes(cls, data: bytes) -> Tape:
        at = data.index(b"\n") + 1
        manner, content_type, is_events, summary, starts, sizes = orjson.loads(data[:at])
        tape, parts = cls(manner, content_type, is_events), []
        for size in sizes:
            parts.append(data[at : (at := at + size)])
        *tape._blocks, tail, ending = parts
        tape.summary, tape._starts = summary, starts
        tape._tail, tape.ending = bytearray(zlib.decompress(tail)), zlib.decompress(ending)
        return tape
