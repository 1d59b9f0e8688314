"""Putting payloads together, and checking them against the ledger's count and digest.

Chunks chain into a prefix. Terminal rows chain too: each holds only the part of its prompt that its base, an earlier
call of the rollout, does not cover.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefix_ledger.core.errors import PayloadCorrupt, PayloadError, PayloadMissing
from prefix_ledger.stores.payload import Payload, PromptPart, TokenDigest, decode_payload

Stored = Mapping[str, bytes | PayloadError]


@dataclass(frozen=True, slots=True, repr=False)
class Pieces:
    """Token ids as the heads of other arrays, so that 64 turns' prompts take the memory of the last one."""

    parts: tuple[tuple[array[int], int], ...] = ()

    def __len__(self) -> int:
        return sum(length for _, length in self.parts)

    def plus(self, ids: array[int]) -> Pieces:
        return Pieces((*self.parts, (ids, len(ids))))

    def head(self, count: int) -> Pieces:
        parts = []
        for ids, length in self.parts:
            if count > 0:
                parts.append((ids, min(length, count)))
            count -= length
        return Pieces(tuple(parts))

    def joined(self) -> array[int]:
        whole = array("I")
        for ids, length in self.parts:
            whole.extend(ids if length == len(ids) else ids[:length])
        return whole

    def shared_with(self, ids: array[int]) -> int:
        """How many leading tokens the two have in common."""
        ours, theirs = self.joined().tobytes(), ids.tobytes()
        if theirs.startswith(ours):
            return len(ours) // 4
        counts = range(1, min(len(ours), len(theirs)) // 4 + 1)
        return bisect_left(counts, True, key=lambda count: not theirs.startswith(ours[: 4 * count]))


class Expected(NamedTuple):
    """What the ledger says of a prefix or a terminal row."""

    keys: Sequence[str]
    tokens: int
    digest: str


class TerminalRow(NamedTuple):
    prompt: Pieces
    payload: Payload


def decoded(key: str, stored: Stored) -> Payload:
    data = stored[key]
    if isinstance(data, PayloadError):
        raise type(data)(f"payload {key!r} cannot be read: {data.message}", {"key": key})
    try:
        return decode_payload(data)
    except PayloadCorrupt as error:
        raise PayloadCorrupt(f"payload {key!r} is damaged: {error.message}", {"key": key}) from None


def decoded_terminal(key: str, stored: Stored) -> tuple[Payload, PromptPart]:
    payload = decoded(key, stored)
    if payload.prompt is None:
        raise PayloadCorrupt(f"payload {key!r} is not a terminal row", {"key": key})
    return payload, payload.prompt


def verify(payloads: Iterable[Payload], prompt: TokenDigest, expected: Expected) -> TokenDigest:
    """Checks that these are, in order, the tokens that the ledger recorded. Returns the digest where they end."""
    digest, tokens = prompt.copy(), 0
    for key, payload in zip(expected.keys, payloads, strict=True):
        if payload.offset != tokens:
            raise _differs(key, "offset", tokens, payload.offset)
        digest.update(payload.ids)
        tokens += len(payload.ids)
    if tokens != expected.tokens:
        raise _differs(expected.keys[-1], "token count", expected.tokens, tokens)
    if digest.hexdigest() != expected.digest:
        raise _differs(expected.keys[-1], "digest", expected.digest, digest.hexdigest())
    return digest


def _differs(key: str, what: str, expected: object, actual: object) -> PayloadCorrupt:
    return PayloadCorrupt(
        f"payload {key!r} has the {what} {actual}, where the ledger has {expected}",
        {"key": key, "expected": expected, "actual": actual},
    )


def terminal_rows(expected: Mapping[str, Expected], stored: Stored) -> dict[str, TerminalRow | PayloadError]:
    """The verified terminal rows of one rollout, by call, each with its whole prompt.

    A row whose base is not among them gets a PayloadMissing with `base` in its details. In a complete rollout that is
    a fault. In one under way the base may have been restarted, and the client mends the row before it completes.
    """
    found: dict[str, TerminalRow | PayloadError] = {}
    waiting: dict[str | None, list[tuple[str, Payload, PromptPart]]] = {}
    for call, row in expected.items():
        try:
            payload, part = decoded_terminal(row.keys[0], stored)
            waiting.setdefault(part.base, []).append((call, payload, part))
        except PayloadError as error:
            found[call] = error
    bases: list[tuple[str | None, Pieces]] = [(None, Pieces())]
    while bases:
        base, context = bases.pop()
        for call, payload, part in waiting.pop(base, ()):
            prompt = context.head(part.shared).plus(part.ids)
            try:
                verify([payload], TokenDigest(prompt.joined()), expected[call])
            except PayloadError as error:
                found[call] = error
            else:
                found[call] = TerminalRow(prompt, payload)
                bases.append((call, prompt.plus(payload.ids)))
    for base, rows in waiting.items():
        for call, _, _ in rows:
            details = {"key": expected[call].keys[0], "base": base}
            found[call] = PayloadMissing(
                f"the prompt of call {call!r} needs call {base!r}, which is not there", details
            )
    return found
