"""Events as rows of the log."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from prefix_ledger.core.commands import Command
from prefix_ledger.core.events import EVENT_VERSION, Event, require_readable
from prefix_ledger.postgres.arrays import array_literal, json_text
from prefix_ledger.postgres.transaction import Statement

EVENT_COLUMNS = ("position", "version", "launch", "op", "rollout", "call", "id", "data", "answer")

_OWN_COLUMN = ("run", "op", "rollout", "call", "id")
_APPEND = """
INSERT INTO ledger_state.events (run, version, writer, position, launch, op, code, rollout, call, id, data, answer)
SELECT %(run)s, %(version)s, %(writer)s, unnest(%(position)s::bigint[]), unnest(%(launch)s::bigint[]),
    unnest(%(op)s::text[]), unnest(%(code)s::text[]), unnest(%(rollout)s::text[]), unnest(%(call)s::text[]),
    unnest(%(id)s::text[]), unnest(%(data)s::json[]), unnest(%(answer)s::json[])
"""


def data_of(command: Command) -> str:
    """The `data` column: the fields that have no column of their own."""
    data = command.copy()
    for name in _OWN_COLUMN:
        data.pop(name, None)
    return json_text(data)


def append(run: int, writer: int, events: Sequence[Event], data: Sequence[str]) -> Statement:
    columns: Mapping[str, Sequence[object]] = {
        "position": [event.position for event in events],
        "launch": [event.launch for event in events],
        "code": [event.answer.get("code") for event in events],
        "data": data,
        "answer": [json_text(event.answer) for event in events],
        **{name: [event.command.get(name) for event in events] for name in ("op", "rollout", "call", "id")},
    }
    arrays = {name: array_literal(values) for name, values in columns.items()}
    return _APPEND, {"run": run, "version": EVENT_VERSION, "writer": writer, **arrays}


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
