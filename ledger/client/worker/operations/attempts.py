"""A shard ending its own attempt at a rollout. The ledger lets only a later attempt replace a call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from prefix_ledger.client.sync_async import Steps, outlasting_the_store, wait
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import CallState, RolloutState
from prefix_ledger.client.worker.writer import ShardWriter, raise_first
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer


def start_next(
    sender: Sender, rollouts: Iterable[RolloutState], reason: str, restarting: Iterable[CallState] = ()
) -> None:
    """Supersedes each with carry, which also reopens a complete one. Running calls go on, unless `restarting`."""
    state, listed, given_up = sender.state, list(dict.fromkeys(rollouts)), set(restarting)

    def settle(answers: list[Answer]) -> None:
        going_on = []
        for rollout, answer in zip(listed, answers, strict=True):
            if not answer["ok"]:
                state.end(rollout, sender.refused(answer))
                rollout.completed = False
                continue
            rollout.attempt = answer["attempt"]
            if rollout.completed:
                rollout.completed, rollout.over = False, None
                rollout.left = dict.fromkeys(rollout.terminal_rows or (), True)
                state.rollouts[rollout.name] = rollout
            for call in rollout.calls.values():
                if call in given_up:
                    give_up(sender, call)
                elif call in state.running:
                    going_on.append(call)
        # Only now: had someone else superseded the attempt, these would take calls that nobody then runs.
        take_again(sender, going_on)

    sender.send([sender.command("supersede", rollout, carry=True, reason=reason) for rollout in listed], settle)


def give_up(sender: Sender, call: CallState) -> None:
    """The attempt no longer has the call. What the ledger has of it is then as if left by an earlier one."""
    rollout, sealed = call.rollout, call.stage == "sealed" or bool(call.stored and call.stored.ending)
    if call.durable or sealed:
        rollout.left[call.name] = sealed
    else:
        rollout.left.pop(call.name, None)
    sender.state.drop(call)
    if call.stage == "sealed":
        # Later turns may rest on it. As after a crash, they count again once they are asked for.
        names = list(rollout.calls)
        later = [name for name in names[names.index(call.name) :] if rollout.calls[name].stage == "sealed"]
        rollout.left.update(dict.fromkeys(later, True))
        rollout.calls = {name: each for name, each in rollout.calls.items() if name not in later}
        rollout.last_sealed = None


def take_again(sender: Sender, calls: list[CallState]) -> None:
    def settle(answers: list[Answer]) -> None:
        for call, answer in zip(calls, answers, strict=True):
            if not answer["ok"]:
                sender.refused(answer, call.rollout)
                sender.state.drop(call)

    commands = [
        sender.consume(call, call.newest_version) if call.durable else sender.begin(call, None) for call in calls
    ]
    sender.send_next(commands, settle)


@dataclass(slots=True)
class _Suspension:
    rollout: RolloutState
    error: errors.LedgerError | None = None


def suspend(writer: ShardWriter, rollout: RolloutState) -> Steps[None]:
    if rollout.over is None:
        yield from outlasting_the_store(writer.retry, lambda: wait(writer.submit_flush()))
        yield from writer.do(_suspend, suspensions := [_Suspension(rollout)])
        raise_first(suspensions)


def _suspend(sender: Sender, suspensions: list[_Suspension]) -> None:
    for each in suspensions:
        if any(call.stage == "sealing" or call.tokens > call.durable for call in each.rollout.calls.values()):
            each.error = errors.UsageError(f"rollout {each.rollout.name!r} is still generating, so it is not suspended")
    rollouts = list({each.rollout: None for each in suspensions if not (each.error or each.rollout.over)})

    def settle(answers: list[Answer]) -> None:
        for rollout, answer in zip(rollouts, answers, strict=True):
            why = errors.StaleAttempt(f"{rollout.name!r} is suspended, and `shard.rollout` gives its next attempt")
            sender.state.end(rollout, why if answer["ok"] else sender.refused(answer))

    sender.send([sender.command("supersede", rollout, carry=True, reason="suspended") for rollout in rollouts], settle)
