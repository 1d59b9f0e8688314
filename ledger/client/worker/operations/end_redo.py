"""A shard ending the redo, because a rollout that came back from the redo log is about to change."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from prefix_ledger.client.restore import redo
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.client.worker.operations import attempts
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import RolloutState
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core.commands import Answer

_NO_ADMISSION = "0" * 64


@dataclass(slots=True)
class _Ending:
    restarting: Mapping[RolloutState, Collection[str]]
    weight_version: int
    reason: str


def before_restarting(
    writer: ShardWriter, restarting: Mapping[RolloutState, Collection[str]], weight_version: int | None
) -> Steps[None]:
    """Given the calls of each rollout that will restart, and the caller's weights if it has said which they are."""
    if not writer.may_be_redoing:
        return
    if came_back := (yield from offload(writer.run.queries.came_back, [rollout.name for rollout in restarting])):
        if weight_version is None:
            weight_version = yield from offload(redo.rebuilt_version, writer.run)
        ending = _Ending(restarting, weight_version, f"a call of {min(came_back)!r} starts afresh")
        yield from writer.do(_end, [ending], gated=True)
        writer.may_be_redoing = False


def _end(sender: Sender, endings: list[_Ending]) -> None:
    """This shard's handles stay usable, since their holder is in the middle of asking for calls."""
    first, state = min(endings, key=lambda each: each.weight_version), sender.state
    restarting = {(rollout, call) for each in endings for rollout, calls in each.restarting.items() for call in calls}
    known = (*state.complete, *state.rollouts.values(), *(rollout for each in endings for rollout in each.restarting))
    handles = {(each.name, each.attempt): each for each in known}
    in_use: dict[RolloutState, set[str]] = {rollout: set() for each in endings for rollout in each.restarting}
    superseded: set[str] = set()
    while True:  # again for any whose attempt another shard has changed meanwhile
        unused: dict[str, int] = {}
        for row in sender.run.queries.newer_calls_that_came_forward(first.weight_version):
            rollout = handles.get((row.rollout, row.attempt))
            if rollout and (rollout in in_use or rollout.calls or rollout.results or rollout.terminal_rows):
                in_use.setdefault(rollout, set()).add(row.call)
            else:
                unused[row.rollout] = row.attempt
        if not unused:
            break
        _start_afresh(sender, unused, handles, first.reason)
        superseded.update(unused)
    newer = {each: [call for call in sorted(calls) if (each, call) not in restarting] for each, calls in in_use.items()}
    _forget_calls(sender, {rollout: calls for rollout, calls in newer.items() if calls}, first.reason)
    redo.log_end(sender.run, first.weight_version, first.reason, len(superseded) + sum(map(bool, in_use.values())))


def _start_afresh(
    sender: Sender, unused: Mapping[str, int], handles: Mapping[tuple[str, int], RolloutState], reason: str
) -> None:
    def settle(answers: list[Answer]) -> None:
        for named, answer in zip(unused.items(), answers, strict=True):
            if not answer["ok"]:
                sender.refused(answer, handles.get(named))
            elif rollout := handles.get(named):
                rollout.attempt, rollout.left, rollout.completed, rollout.over = answer["attempt"], {}, False, None
                sender.state.rollouts[rollout.name] = rollout

    sender.send(redo.superseding(sender.run, unused, reason), settle)


def _forget_calls(sender: Sender, newer: Mapping[RolloutState, list[str]], reason: str) -> None:
    """The caller has had some of these rollouts' other calls or results, which must therefore stay.

    An attempt can decline a call by beginning it again, and the next attempt forgets a call that has no tokens.
    """
    why, empty = redo.on_the_record(reason), {"admission": _NO_ADMISSION, "prompt_tokens": 0, "max_tokens": 1}
    attempts.start_next(sender, (rollout for rollout in newer if rollout.completed), why)
    calls = [(rollout, call) for rollout in newer if rollout.over is None for call in newer[rollout]]

    def settle(answers: list[Answer]) -> None:
        for (rollout, call), answer in zip(calls, answers, strict=True):
            if answer["ok"]:
                rollout.left.pop(call, None)
                rollout.terminal_rows = None
            else:
                sender.refused(answer, rollout)
        attempts.start_next(sender, (rollout for rollout in newer if rollout.over is None), why)

    sender.send([sender.command("begin", each, call=call, restart=why, **empty) for each, call in calls], settle)
