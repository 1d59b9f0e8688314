"""Events as rows of the log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefix_ledger.core.commands import Command
from prefix_ledger.core.events import EVENT_VERSION, Event, require_readable
from prefix_ledger.postgres.arrays import json_text
from prefix_ledger.postgres.write.inserts import insert
from prefix_ledger.postgres.write.messages import Statement

EVENT_COLUMNS = ("position", "version", "launch", "op", "rollout", "call", "id", "data", "answer")

_OWN_COLUMN = ("run", "op", "rollout", "call", "id")


def data_of(command: Command) -> str:
    """The `data` column: the fields that have no column of their own."""
    data = command.copy()
    for name in _OWN_COLUMN:
        data.pop(name, None)
    return json_text(data)


def append(run: int, writer: int, events: Sequence[Event], data: Sequence[str]) -> Statement:
    commands, answers = [event.command for event in events], [event.answer for event in events]
    columns: list[tuple[str, str, Sequence[object]]] = [
        ("position", "bigint", [event.position for event in events]),
        ("launch", "bigint", [event.launch for event in events]),
        ("code", "text", [answer.get("code") for answer in answers]),
        ("data", "json", data),
        ("answer", "json", list(map(json_text, answers))),
        *((name, "text", [command.get(name) for command in commands]) for name in ("op", "rollout", "call", "id")),
    ]
    return insert("ledger_state.events", {"run": run, "version": EVENT_VERSION, "writer": writer}, columns)


def event_from(run: str, row: Sequence[Any]) -> Event:
    """From a row that begins with EVENT_COLUMNS."""
    position, version, launch, op, rollout, call, command_id, data, answer, *_ = row
    require_readable(position, op, version)
    return Event(position, launch, command_from(dict(data), run, op, rollout, call, command_id), answer)


def command_from(
    data: dict[str, Any], run: str, op: str, rollout: str | None, call: str | None, command_id: str | None
) -> Command:
    """Undoes `data_of`, in place."""
    data["op"], data["run"] = op, run
    if rollout is not None:
        data["rollout"] = rollout
    if call is not None:
        data["call"] = call
    if command_id is not None:
        data["id"] = command_id
    return data
