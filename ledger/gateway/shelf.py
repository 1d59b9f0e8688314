"""The saved samples that no request has now, and which of them a request may be given."""

from __future__ import annotations

import bisect
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from prefix_ledger.engines.servers import witness
from prefix_ledger.gateway.records import numbers_in

# A sample without a key is named <identity>.<weight version>.<asking>, and one with a key key.<digest>.<use>.
# An asking is <launch>.<incarnation>.<count>, and so orders the samples of one identity.
KEYED = "key."
OWNED = "@"  # in key.<digest>@<owner>.<use>, where <owner> is the digest of the name of a rollout that needs the sample
# The marker `given-up.<asking>` names a later turn that ended in an error or a timeout. The command may have logged its
# conversation as it stood, so the earlier turns could be duplicates.
GIVEN_UP = "given-up."


def is_sample(name: str) -> bool:
    """The gateway's other rollouts are its own records."""
    return name.startswith(KEYED) or name.count(".") == 4


def group_of(name: str) -> str:
    """The part of a sample's name that a request for it can work out."""
    return name.rsplit(".", 1 if name.startswith(KEYED) else 3)[0]


def owner_of(name: str) -> str:
    """Empty for a sample that has none."""
    return group_of(name).partition(OWNED)[2] if name.startswith(KEYED) else ""


@dataclass(slots=True, repr=False)
class Saved:
    """`meta` is what its rollout was admitted with, which may be nothing. `Asking.meta` describes it.

    One that `is_withheld` could be a duplicate, so it goes only to a request that has the same answer each time.
    """

    name: str
    meta: Mapping[str, Any]
    attempt: int = 1
    was_delivered: bool = False
    is_withheld: bool = False
    is_unclaimed: bool = False  # it was found at the start, and no request has had it since
    idle_since: float = field(default_factory=time.time)
    cause: str | None = None  # why no request has had it, if that is known

    @property
    def is_keyed(self) -> bool:
        return self.name.startswith(KEYED)

    @property
    def launch(self) -> int:
        """In which it was first asked for."""
        return int(self.meta.get("asking", "0").split(".")[0]) if self.is_keyed else numbers_in(self.name)[1]

    @property
    def version(self) -> int:
        """Of the weights that it began on."""
        return int(self.meta.get("version", 0)) if self.is_keyed else numbers_in(self.name)[0]


class Shelf:
    def __init__(self) -> None:
        self._saved: dict[str, Saved] = {}
        self._groups: dict[tuple[str, bool], list[Saved]] = {}  # by group and `is_withheld`, oldest first

    def __iter__(self) -> Iterator[Saved]:
        return iter(list(self._saved.values()))

    def __len__(self) -> int:
        return len(self._saved)

    def put(self, saved: Saved) -> None:
        self.take(saved.name)
        self._saved[saved.name] = saved
        group = self._groups.setdefault((group_of(saved.name), saved.is_withheld), [])
        bisect.insort(group, saved, key=lambda each: [] if each.is_keyed else numbers_in(each.name))

    def take(self, name: str) -> None:
        if saved := self._saved.pop(name, None):
            key = group_of(name), saved.is_withheld
            group = self._groups[key]
            del group[next(place for place, each in enumerate(group) if each is saved)]
            if not group:
                del self._groups[key]

    def candidates(self, group: str, is_repeatable: bool = False) -> Iterator[Saved]:
        for is_withheld in (True, False) if is_repeatable else (False,):
            yield from self._groups.get((group, is_withheld), ())

    def find(self, group: str, is_repeatable: bool, model_witness: str) -> Saved | None:
        """The oldest that this model made. Another model's stay, in case it comes back."""
        fitting = (
            s for s in self.candidates(group, is_repeatable) if witness.agree(s.meta.get("model"), model_witness)
        )
        return next(fitting, None)


def earlier_turns(saved: Mapping[str, Saved], given_up: Collection[str]) -> set[str]:
    """The samples that lead up to one that was never delivered, unless the command had given that one up.

    A turn that a later launch has gone on from in another way may be part of a finished conversation, and is left out.
    """
    newest: dict[str, int] = {}
    for each in saved.values():
        if before := each.meta.get("after"):
            newest[before] = max(newest.get(before, 0), each.launch)
    found: set[str] = set()
    for each in (each for each in saved.values() if not each.was_delivered and each.name not in given_up):
        while (before := each.meta.get("after", "")) in saved and before not in found and newest[before] == each.launch:
            found.add(before)
            each = saved[before]
    return found
