"""An event's columns in the log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefix_ledger.core.commands import Command
from prefix_ledger.core.events import Event, require_readable
from prefix_ledger.postgres.arrays import json_text

EVENT_COLUMNS = ("position", "version", "launch", "op", "rollout", "call", "id", "data", "answer")

_OWN_COLUMN = ("run", "op", "rollout", "call", "id")


def data_of(command: Command) -> str:
    """The `data` column: the fields that have no column of their own."""
    data = command.copy()
    for name in _OWN_COLUMN:
        data.pop(name, None)
    return json_text(data)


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
