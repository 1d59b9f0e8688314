"""A call's generated tokens in memory: 12 bytes each, and only ever appended to."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from prefix_ledger.core.errors import UsageError
from prefix_ledger.stores.payload import Payload, Span

if TYPE_CHECKING:
    import numpy as np


class _Column(NamedTuple):
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    data: bytearray


class TokenBuffer:
    __slots__ = ("_columns", "_starts", "ids", "logprobs", "newest_version")

    def __init__(self) -> None:
        self.ids = array("I")
        self.logprobs = array("d")
        self.newest_version: int | None = None
        self._starts: list[tuple[int, int]] = []  # where each weight version starts
        self._columns: dict[str, _Column] = {}

    @classmethod
    def of(cls, payloads: Sequence[Payload]) -> TokenBuffer:
        buffer = cls()
        for payload in payloads:
            buffer._extend_columns(payload.arrays)
            for span in payload.spans:
                buffer._note_version(span.start, span.weight_version)
            buffer.ids.extend(payload.ids)
            buffer.logprobs.extend(payload.logprobs)
        return buffer

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def oldest_version(self) -> int | None:
        return self._starts[0][1] if self._starts else None

    def append(
        self, ids: array[int], logprobs: array[float], version: int, arrays: Mapping[str, np.ndarray[Any, Any]] | None
    ) -> None:
        """All of it, or nothing."""
        if arrays or self._columns:
            self._extend_columns(arrays or {})
        self._note_version(len(self.ids), version)
        self.ids.extend(ids)
        self.logprobs.extend(logprobs)

    def _note_version(self, start: int, version: int) -> None:
        if version != self.newest_version:
            self._starts.append((start, version))
            self.newest_version = version

    def _extend_columns(self, arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
        if not self.ids:
            self._columns = {name: _Column(rows.dtype, rows.shape[1:], bytearray()) for name, rows in arrays.items()}
        expected = {name: (column.dtype.name, column.row_shape) for name, column in self._columns.items()}
        given = {name: (rows.dtype.name, rows.shape[1:]) for name, rows in arrays.items()}
        if given != expected:
            raise UsageError(f"every token of a call needs the same arrays: so far {expected}, and now {given}")
        for name, rows in arrays.items():
            self._columns[name].data.extend(rows.astype(self._columns[name].dtype, copy=False).tobytes())

    def spans(self, start: int = 0) -> Iterator[Span]:
        """The stretches of one weight version each, from `start` on."""
        for index, (first, version) in enumerate(self._starts, 1):
            end = self._starts[index][0] if index < len(self._starts) else len(self.ids)
            if end > start:
                yield Span(max(first, start), end, version)

    def chunk(self, span: Span) -> Payload:
        start, end, _ = span
        return Payload(start, self.ids[start:end], self.logprobs[start:end], [span], self._rows(start, end))

    def whole(self) -> Payload:
        """It shares the buffer's ids, so nothing may be appended while it is in use."""
        return Payload(0, self.ids, self.logprobs, list(self.spans()), self._rows(0, len(self.ids)))

    def _rows(self, start: int, end: int) -> dict[str, np.ndarray[Any, Any]]:
        if not self._columns:
            return {}
        import numpy as np

        found = {}
        for name, (dtype, row_shape, data) in self._columns.items():
            size = len(data) // len(self.ids)
            found[name] = np.frombuffer(data[start * size : end * size], dtype).reshape(end - start, *row_shape)
        return found
