"""Events as rows of the log. The cuts of a flush take a compact form, which the view `whole_events` undoes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import count, repeat
from operator import itemgetter
from typing import NamedTuple

from prefix_ledger.core.events import EVENT_VERSION, Event
from prefix_ledger.core.key_sets import MEMBER_NUMBER
from prefix_ledger.postgres.arrays import json_text
from prefix_ledger.postgres.log import data_of
from prefix_ledger.postgres.write.inserts import insert
from prefix_ledger.postgres.write.transaction import Statement

_FEWEST_CUTS = 2
_MOST_CUTS = 2**15  # `cut_nth` is a smallint
_TOO_LARGE = 2**31  # for the other columns of a cut
_MOST_MEMBER, _MOST_ID = 10**9 - 1, 16**8 - 1
# No pack has a `#` and no id's name a dot, so the keys or ids of one flush never sort among another's.
_KEY = re.compile(rf"([A-Za-z0-9._/-]+)#({MEMBER_NUMBER.pattern})")
_ID = re.compile(r"([^.]+)\.([0-9a-f]{8})")
_CUT_COLUMNS = {
    "rollout": ("rollout", "text"),
    "call": ("call", "text"),
    "digest": ("cut_digest", "hex"),
    "attempt": ("cut_attempt", "integer"),
    "offset": ("cut_offset", "integer"),
    "tokens": ("cut_tokens", "integer"),
    "weight_version": ("cut_weights", "integer"),
}
_cut_fields = itemgetter(*_CUT_COLUMNS)
_INSERT_FLUSH = """
INSERT INTO ledger_state.flushes (run, cuts, position, incarnation, first_member, pack, first_id, last_id)
VALUES (%(run)s, %(cuts)s, %(position)s, %(incarnation)s, %(member)s, %(pack)s, %(first_id)s, %(last_id)s)
"""


class _Flush(NamedTuple):
    pack: str
    first_member: int
    cuts: int


def append(run: int, writer: int, events: Sequence[Event], data: Sequence[str]) -> Iterator[Statement]:
    """In the order of their positions, which is then that of their times too. An event's `data` may be left empty."""
    same = {"run": run, "version": EVENT_VERSION, "writer": writer}
    written = start = 0
    while start <= len(events) - _FEWEST_CUTS:
        if (flush := _flush_at(events, start)) is None:
            start += 1
            continue
        if written < start:
            yield _in_full(same, events[written:start], data[written:start])
        written = start + flush.cuts
        yield from _compact(same, flush, events[start:written])
        start = written
    if written < len(events):
        yield _in_full(same, events[written:], data[written:])


def _flush_at(events: Sequence[Event], start: int) -> _Flush | None:
    """The accepted cuts from here on that one process sent, and whose keys and ids count up."""
    first = events[start].command
    if first["op"] != "cut" or not (key := _KEY.fullmatch(first["key"])):
        return None
    pack, member, incarnation = key[1], int(key[2]), first.get("incarnation")
    most = min(len(events) - start, _MOST_CUTS, _MOST_MEMBER - member + 1)
    ids: Iterator[str | None] = repeat(None)
    if "id" in first:
        if not (named := _ID.fullmatch(first["id"])):
            return None
        name, number = named[1], int(named[2], 16)
        ids, most = (f"{name}.{each:08x}" for each in count(number)), min(most, _MOST_ID - number + 1)
    cuts = 0
    for command_id in ids:
        if cuts == most:
            break
        event = events[start + cuts]
        cut, answer = event.command, event.answer
        if not (
            cut["op"] == "cut"
            and answer["ok"]
            and cut["key"] == f"{pack}#{member + cuts}"
            and cut.get("id") == command_id
            and cut.get("incarnation") == incarnation
            and answer["tokens"] | cut["attempt"] | cut["weight_version"] | cut.get("bytes", 0) < _TOO_LARGE
        ):
            break
        cuts += 1
    return _Flush(pack, member, cuts) if cuts >= _FEWEST_CUTS else None


def _compact(same: dict[str, int], flush: _Flush, events: Sequence[Event]) -> Iterator[Statement]:
    cuts, position = [event.command for event in events], events[0].position
    ids = {"first_id": cuts[0].get("id"), "last_id": cuts[-1].get("id"), "incarnation": cuts[0].get("incarnation")}
    shared = {"run": same["run"], "cuts": flush.cuts, "position": position, "pack": flush.pack}
    yield _INSERT_FLUSH, {**shared, "member": flush.first_member, **ids}
    fields = zip(_CUT_COLUMNS.values(), zip(*map(_cut_fields, cuts), strict=True), strict=True)
    columns: list[tuple[str, str, Sequence[object]]] = [
        ("position", "bigint", list(range(position, position + flush.cuts))),
        ("cut_nth", "smallint", list(range(flush.cuts))),
        ("cut_bytes", "integer", [cut.get("bytes") for cut in cuts]),
        *((name, kind, values) for (name, kind), values in fields),
    ]
    yield insert("ledger_state.events", {**same, "launch": events[0].launch, "op": "cut"}, columns)


def _in_full(same: dict[str, int], events: Sequence[Event], data: Sequence[str]) -> Statement:
    commands, answers = [event.command for event in events], [event.answer for event in events]
    columns: list[tuple[str, str, Sequence[object]]] = [
        ("position", "bigint", [event.position for event in events]),
        ("launch", "bigint", [event.launch for event in events]),
        ("code", "text", [answer.get("code") for answer in answers]),
        ("data", "json", [text or data_of(command) for text, command in zip(data, commands, strict=True)]),
        ("answer", "json", list(map(json_text, answers))),
        *((name, "text", [command.get(name) for command in commands]) for name in ("op", "rollout", "call", "id")),
    ]
    return insert("ledger_state.events", same, columns)
