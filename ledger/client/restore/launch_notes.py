"""What the client notes in the `meta` of the `start` or `restore` that opens a launch, beside the caller's own."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from prefix_ledger.client.restore.fingerprint import Record

_PREFIX = "prefix_ledger."


class Rollback(NamedTuple):
    """Why a launch does not go forward. `words` may name a fingerprint's keys, and so never reach the ledger."""

    kind: str
    words: str
    modules: Sequence[str] = ()  # of the program, that were edited

    def record(self) -> dict[str, Any]:
        return {"kind": self.kind, "modules": list(self.modules)} if self.modules else {"kind": self.kind}


class Notes(NamedTuple):
    fingerprint: Record | None = None
    weights: str | None = None  # a sketch of those that the launch had loaded
    unlike: list[list[int]] | None = None  # the first and last of each stretch of launches with another fingerprint
    rollback: dict[str, Any] | None = None  # the record of a `Rollback`
    keep_for: float | None = None  # in seconds. Collectors read it, through `postgres.queries.keep_for`

    @classmethod
    def of(cls, meta: Mapping[str, Any] | None) -> Notes:
        return cls(*((meta or {}).get(_PREFIX + name) for name in cls._fields))

    @property
    def is_of_the_code(self) -> bool:
        """Whether the fingerprint is the default one."""
        return "modules" in (self.fingerprint or {})

    def added_to(self, meta: Mapping[str, Any] | None = None) -> Mapping[str, Any] | None:
        own = {_PREFIX + name: value for name, value in self._asdict().items() if value}
        return {**(meta or {}), **own} if own else meta


def removed_from(meta: dict[str, Any] | None) -> dict[str, Any] | None:
    own = {_PREFIX + name for name in Notes._fields}
    if meta is None or own.isdisjoint(meta):
        return meta
    return {name: value for name, value in meta.items() if name not in own} or None


def stretches(launches: Iterable[int]) -> list[list[int]]:
    found: list[list[int]] = []
    for launch in launches:
        if found and found[-1][1] == launch - 1:
            found[-1][1] = launch
        else:
            found.append([launch, launch])
    return found


class Outdated:
    """The positions in the log that were written under another fingerprint than one launch's."""

    def __init__(self, notes: Notes, launches: Sequence[Any]) -> None:
        opened = {row.launch: row.position for row in launches}
        # The code cannot say which of its parts decide a tool's answers, as a fingerprint that was given can.
        self.spares_tools = not notes.is_of_the_code
        self._bounds = [opened[each] for first, last in notes.unlike or () for each in (first, last + 1)]

    def stretches(self) -> list[tuple[int, int]]:
        return list(zip(self._bounds[::2], self._bounds[1::2], strict=True))

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def __contains__(self, position: int) -> bool:
        return bisect_right(self._bounds, position) % 2 == 1
