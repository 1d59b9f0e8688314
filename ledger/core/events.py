"""An event: a command, its answer, and its place in the run's log."""

from __future__ import annotations

from dataclasses import dataclass

from prefix_ledger.core.commands import SHAPES, Answer, Command
from prefix_ledger.core.errors import SchemaMismatch

EVENT_VERSION = 1


@dataclass(slots=True)
class Event:
    """The answer holds every choice that was made, so applying an event never has to decide again."""

    position: int
    launch: int  # the one that the command names, else the run's once the event is applied
    command: Command
    answer: Answer

    @property
    def type(self) -> str:
        return str(self.command["op"]) if self.answer["ok"] else "refused"


def require_readable(position: int, op: str, version: int) -> None:
    if version != EVENT_VERSION or op not in SHAPES:
        raise SchemaMismatch(
            f"event {position} is of type {op!r}, version {version}, which this prefix-ledger cannot read. "
            "Upgrade the package.",
            {"position": position, "op": op, "version": version},
        )
