"""Ending the redo in a job's own shard, whose handles go on with the attempts that follow."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from prefix_ledger.client.sync_async import Steps
from prefix_ledger.client.worker.operations import attempts, find
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import CallState, RolloutState
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.errors import refusal_from


@dataclass(slots=True)
class _Ending:
    commands: list[Command]
    answers: list[Answer] = field(default_factory=list)


def send(writer: ShardWriter, commands: list[Command]) -> Steps[list[Answer]]:
    """On the shard's thread, so that no cut is refused between the event and the handles' hearing of it."""
    yield from writer.do(_send, [ending := _Ending(commands)], gated=True)
    for answer in ending.answers:
        if not answer["ok"]:
            raise refusal_from(answer)
    return ending.answers


def _send(sender: Sender, endings: list[_Ending]) -> None:
    for ending in endings:
        known = [*sender.state.complete, *sender.state.rollouts.values()]
        before = find.read(sender, {rollout.name for rollout in known})
        current = [each for each in known if each.name in before and before[each.name][1].attempt == each.attempt]
        sender.send(ending.commands, ending.answers.extend)
        _adopt_next_attempts(sender, current)


def _adopt_next_attempts(sender: Sender, rollouts: Collection[RolloutState]) -> None:
    found = find.read(sender, {rollout.name for rollout in rollouts})
    going_on = []
    for rollout in rollouts:
        if rollout.name in found and (fresh := found[rollout.name][1]).attempt == rollout.attempt + 1:
            going_on += _adopt(sender, rollout, fresh)
    attempts.take_again(sender, going_on)
    sender.resend()


def _adopt(sender: Sender, rollout: RolloutState, fresh: RolloutState) -> list[CallState]:
    """Gives the calls that go on running."""
    state = sender.state
    if not rollout.completed and rollout.over is not None:
        return []
    rollout.attempt, rollout.left, rollout.completed, rollout.over = fresh.attempt, fresh.left, False, None
    rollout.results, rollout.terminal_rows = {}, None  # `once` checks them again, as it does an earlier attempt's
    state.rollouts[rollout.name] = rollout
    for name, call in list(rollout.calls.items()):
        if call.durable and name not in fresh.left:
            state.drop(call)
            rollout.calls = {other: each for other, each in rollout.calls.items() if other != name}
            rollout.last_sealed = None
    return [call for call in rollout.calls.values() if call in state.running]


def withdraw_emptied(sender: Sender, _: list[None]) -> None:
    """Those that lost their tokens, and that the job has not asked for since, would be in every later checkpoint."""
    rows = sender.run.redo_queries.emptied(but=sender.state.rollouts)
    sender.send(
        [sender.run.command("withdraw", rollout=row.rollout, attempt=row.attempt) for row in rows], lambda _: None
    )
