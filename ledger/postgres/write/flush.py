"""A flush: many cuts as columns, so that none of them needs a dict, a row in Python or any JSON on its way."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, itemgetter
from typing import NamedTuple

from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.key_sets import MEMBER_NUMBER

MOST_CUTS = 8192
_LAST_MEMBER, _LAST_ID = 10**9 - 1, 16**8 - 1
# No pack has a `#` and no id's name a dot, so the keys or ids of one flush never sort among another's.
_KEY = re.compile(rf"([A-Za-z0-9._/-]+)#({MEMBER_NUMBER.pattern})")
_ID = re.compile(r"([^.]+)\.([0-9a-f]{8})")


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


_required_fields = itemgetter(*Cuts._fields[:-1])


@dataclass(slots=True)
class Flush:
    """It stands for `cut` commands on different calls, whose keys and ids count up. They must be valid already.

    Among a journal's commands it has one answer, from which `answers` gives each cut's.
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

    def part(self, start: int, size: int) -> Flush:
        cuts = Cuts._make(column[start : start + size] for column in self.cuts)
        sender = (self.run, self.launch, self.incarnation)
        return Flush(*sender, self.pack, self.first_member + start, cuts, self.id_name, self.first_id + start)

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


def flush_at(commands: Sequence[Command], start: int) -> Flush | None:
    """The longest that the valid commands of one run form from here on, if it has several."""
    first = commands[start]
    if first["op"] != "cut" or start + 1 == len(commands) or not (key := _KEY.fullmatch(first["key"])):
        return None
    pack, member, launch, incarnation = key[1], int(key[2]), first["launch"], first.get("incarnation")
    name, number = None, 0
    if "id" in first:
        if not (parts := _ID.fullmatch(first["id"])):
            return None
        name, number = parts[1], int(parts[2], 16)
    calls: set[str] = set()
    for nth in range(min(len(commands) - start, MOST_CUTS, _LAST_MEMBER - member + 1, _LAST_ID - number + 1)):
        cut = commands[start + nth]
        if not (
            cut["op"] == "cut"
            and cut["key"] == f"{pack}#{member + nth}"
            and cut.get("id") == (name and f"{name}.{number + nth:08x}")
            and cut["launch"] == launch
            and cut.get("incarnation") == incarnation
            and (call := f"{cut['rollout']}\n{cut['call']}") not in calls
        ):
            break
        calls.add(call)
    if len(cuts := commands[start : start + len(calls)]) < 2:
        return None
    columns = Cuts._make([*zip(*map(_required_fields, cuts), strict=True), [cut.get("bytes") for cut in cuts]])
    return Flush(first["run"], launch, incarnation, pack, member, columns, name, number)
