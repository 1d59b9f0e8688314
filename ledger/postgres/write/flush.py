"""A flush: many cuts as columns, so that none of them needs a dict, a row in Python or any JSON on its way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from prefix_ledger.core.commands import Answer, Command


class Cuts(NamedTuple):
    """A column for each field of a `cut` that may differ from one to the next."""

    rollout: Sequence[str]
    call: Sequence[str]
    attempt: Sequence[int]
    digest: Sequence[str]
    weight_version: Sequence[int]
    offset: Sequence[int]
    tokens: Sequence[int]
    bytes: Sequence[int | None]


@dataclass(slots=True)
class Flush:
    """It stands for `cut` commands on different calls, whose keys and ids count up. They must be valid already.

    A pack's name has no `#` and nothing that JSON escapes, and `id_name` has no dot, so that the keys or ids of one
    flush never sort among another's. Among a journal's commands it has one answer, from which `answers` gives each
    cut's.
    """

    run: str
    launch: int
    incarnation: int | None
    pack: str
    first_member: int
    cuts: Cuts
    id_name: str | None = None
    first_id: int = 0

    def __len__(self) -> int:
        return len(self.cuts.rollout)

    def key(self, nth: int) -> str:
        return f"{self.pack}#{self.first_member + nth}"

    def id(self, nth: int) -> str | None:
        return None if self.id_name is None else f"{self.id_name}.{self.first_id + nth:08x}"

    def commands(self) -> list[Command]:
        same = {"op": "cut", "run": self.run, "launch": self.launch, "incarnation": self.incarnation}
        return [
            {**same, "id": self.id(nth), "key": self.key(nth), **dict(zip(Cuts._fields, fields, strict=True))}
            for nth, fields in enumerate(zip(*self.cuts, strict=True))
        ]

    def answers(self, answer: Answer) -> list[Answer]:
        """A refusal of the whole is each cut's. Otherwise `decided` has those that were decided singly, by place."""
        if not answer["ok"]:
            return [dict(answer) for _ in range(len(self))]
        answers = [{"ok": True, "tokens": end} for end in map(add, self.cuts.offset, self.cuts.tokens)]
        for nth, own in answer["decided"].items():
            answers[nth] = own
        return answers
