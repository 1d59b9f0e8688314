"""A call's generated tokens in memory: 12 bytes each, and only ever appended to."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from prefix_ledger.core.errors import UsageError
from prefix_ledger.stores.payload import Payload, Span, encode_payload, encode_tokens

if TYPE_CHECKING:
    import numpy as np

    Arrays = Mapping[str, np.ndarray[Any, Any]]


class _Column(NamedTuple):
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    data: bytearray

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)


class TokenBuffer:
    """One thread appends at a time, and others read without a lock.

    A token exists once its id is there, and that is written last. Whatever an interrupted `append` left beyond the ids
    is never read, and the next one overwrites it.
    """

    __slots__ = ("_columns", "_starts", "ids", "logprobs", "prompt_arrays")

    def __init__(self) -> None:
        self.ids = array("I")
        self.logprobs = array("d")
        self.prompt_arrays: Arrays | None = None
        self._starts: list[tuple[int, int]] = []  # where each weight version starts
        self._columns: dict[str, _Column] = {}

    @classmethod
    def of(cls, payloads: Sequence[Payload]) -> TokenBuffer:
        buffer = cls()
        for payload in payloads:
            buffer._write_columns(payload.arrays)
            for span in payload.spans:
                buffer._note_version(span.start, span.weight_version)
            buffer.logprobs.extend(payload.logprobs)
            buffer.ids.extend(payload.ids)
            buffer.prompt_arrays = payload.prompt_arrays or buffer.prompt_arrays
        return buffer

    @classmethod
    def sharing(cls, row: Payload) -> TokenBuffer:
        """A view of a sealed call's output, which takes no memory of its own."""
        buffer = cls()
        buffer.ids, buffer.logprobs, buffer.prompt_arrays = row.ids, row.logprobs, row.prompt_arrays
        buffer._starts = [(span.start, span.weight_version) for span in row.spans]
        return buffer

    def up_to(self, version: int) -> TokenBuffer:
        """A copy of the tokens that this weight version and older ones made."""
        end = next((start for start, its_version in self._starts if its_version > version), len(self))
        return self.of([self.payload(0, end, self.prompt_arrays)])

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def token_bytes(self) -> int:
        return 12 + sum(column.row_bytes for column in self._columns.values())

    @property
    def oldest_version(self) -> int | None:
        return self._starts[0][1] if self.ids else None

    def newest_version(self, tokens: int) -> int | None:
        """Among the first so many tokens."""
        for start, version in reversed(self._starts):
            if start < tokens:
                return version
        return None

    def append(self, ids: array[int], logprobs: array[float], version: int, arrays: Arrays | None) -> None:
        """All of it, or nothing."""
        tokens = len(self.ids)
        if arrays or self._columns:
            self._write_columns(arrays or {})
        if not self._starts or version != self._starts[-1][1]:
            self._note_version(tokens, version)
        self.logprobs[tokens:] = logprobs
        self.ids.extend(ids)

    def _note_version(self, start: int, version: int) -> None:
        starts = self._starts
        if starts and starts[-1][0] == start:
            starts.pop()
        if not starts or version != starts[-1][1]:
            starts.append((start, version))

    def _write_columns(self, arrays: Arrays) -> None:
        if not self.ids:
            self._columns = {name: _Column(rows.dtype, rows.shape[1:], bytearray()) for name, rows in arrays.items()}
        expected = {name: (column.dtype.name, column.row_shape) for name, column in self._columns.items()}
        given = {name: (rows.dtype.name, rows.shape[1:]) for name, rows in arrays.items()}
        if given != expected:
            raise UsageError(f"every token of a call needs the same arrays: so far {expected}, and now {given}")
        for name, column in self._columns.items():
            column.data[len(self.ids) * column.row_bytes :] = arrays[name].astype(column.dtype, copy=False).tobytes()

    def spans(self, start: int, end: int) -> list[Span]:
        """The runs of tokens that have one weight version each."""
        starts = self._starts.copy()
        ends = [*(first for first, _ in starts[1:]), end]
        spans = (
            Span(max(first, start), min(last, end), version)
            for (first, version), last in zip(starts, ends, strict=False)
        )
        return [span for span in spans if span.start < span.end]

    def first_span(self, start: int, end: int) -> tuple[int, int]:
        """Where the first of `spans` ends, and its version."""
        for first, version in reversed(self._starts.copy()):
            if first <= start:
                return end, version
            end = min(end, first)
        return start, 0

    def payload(self, start: int, end: int, prompt_arrays: Arrays | None) -> Payload:
        """A copy."""
        ids, logprobs = self.ids[start:end], self.logprobs[start:end]
        return Payload(start, ids, logprobs, self.spans(start, end), self._rows(start, end), None, prompt_arrays)

    def encode_chunk(self, start: int, end: int, version: int, prompt_arrays: Arrays | None) -> bytes:
        """Of tokens that all have this version."""
        if self._columns or prompt_arrays:
            return encode_payload(self.payload(start, end, prompt_arrays))
        return encode_tokens(start, self.ids[start:end], self.logprobs[start:end], version)

    def has_bad_logprob(self, start: int, end: int) -> bool:
        """NaN or plus infinity. Minus infinity is a probability of 0. A glance at the exponents nearly always tells."""
        logprobs = self.logprobs[start:end]
        exponents = logprobs.tobytes()[7::8]
        return (0x7F in exponents or 0xFF in exponents) and not sum(logprobs) < math.inf

    def _rows(self, start: int, end: int) -> Arrays:
        if not (self._columns and end):
            return {}
        import numpy as np

        found = {}
        for name, column in self._columns.items():
            data = column.data[start * column.row_bytes : end * column.row_bytes]
            found[name] = np.frombuffer(data, column.dtype).reshape(end - start, *column.row_shape)
        return found
