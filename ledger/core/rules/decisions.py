"""From a sound command to its answer and its event, in the protocol's order of checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.digests import canonical_json
from prefix_ledger.core.effects import apply
from prefix_ledger.core.events import Event
from prefix_ledger.core.rules import calls, checkpoints, checks, collection, runs
from prefix_ledger.core.state import RunState

_RULES: dict[str, Callable[[RunState, Any], Answer]] = {
    "start": runs.start,
    "restore": runs.restore,
    "finish": runs.always,
    "join": runs.join,
    "reshard": runs.reshard,
    "admit": runs.admit,
    "supersede": runs.supersede,
    "complete": runs.complete,
    "retire": runs.retire,
    "withdraw": runs.withdraw,
    "end_redo": runs.end_redo,
    "begin": calls.begin,
    "cut": calls.cut,
    "consume": calls.consume,
    "seal": calls.seal,
    "prepare": checkpoints.prepare,
    "fragment": checkpoints.fragment,
    "commit": checkpoints.commit,
    "abort": checkpoints.abort,
    "pin": checkpoints.pin,
    "release": checkpoints.release,
    "condemn": collection.condemn,
    "deleted": collection.deleted,
    "hold": runs.always,
}


def decide(state: RunState, command: Command) -> Event:
    """The event that this command would append. The state is not changed."""
    launch = command.get("launch")
    try:
        if launch is not None:
            checks.current_launch(state, launch)
        answer = {"ok": True, **_RULES[command["op"]](state, command)}
    except errors.Refusal as refusal:
        answer = errors.answer_from(refusal)
    return Event(state.position + 1, answer.get("launch", state.launch) if launch is None else launch, command, answer)


def submit(state: RunState, command: Command, by_id: dict[str, Event]) -> tuple[Answer, Event | None]:
    """Answers a command. Unless it leaves no trace, also applies its event to the state and to `by_id`."""
    if not state.launch and command["op"] != "start":
        return errors.answer_from(unknown_run(command["run"])), None
    command_id = command.get("id")
    if command_id is not None and (first := by_id.get(command_id)) is not None:
        return _answer_again(first, command), None
    event = decide(state, command)
    apply(state, event)
    if command_id is not None:
        by_id[command_id] = event
    return event.answer, event


def unknown_run(run: str) -> errors.UnknownRun:
    return errors.UnknownRun(f"the ledger has no run {run!r}", {"run": run})


def _answer_again(first: Event, command: Command) -> Answer:
    # As JSON, because Python takes 1, 1.0 and True for equal.
    if canonical_json(first.command) == canonical_json(command):
        return first.answer
    conflict = errors.IdConflict(
        f"the id {command['id']!r} was used for another command, at position {first.position}",
        {"position": first.position},
    )
    return errors.answer_from(conflict)
