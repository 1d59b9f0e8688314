"""Completing rollouts, so that every call of a trajectory can be read from the trajectory's own terminal rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prefix_ledger.client.once_format import call_name
from prefix_ledger.client.sync_async import Steps, outlasting_the_store
from prefix_ledger.client.worker.find import load_terminal_rows
from prefix_ledger.client.worker.once import load_results
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import HeldCall, HeldRollout
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.resume import Ending
from prefix_ledger.stores import chains
from prefix_ledger.stores.payload import PromptPart

_WHY_MENDED = "a terminal row needs its whole prompt"


@dataclass(slots=True)
class Completion:
    rollout: HeldRollout
    meta: Mapping[str, Any] | None
    calls: list[str]
    uprooted: list[HeldCall] = field(default_factory=list)
    error: errors.LedgerError | None = None


def prepare(shard_writer: ShardWriter, waiting: Sequence[Completion], sealing: HeldCall | None = None) -> Steps[None]:
    """Works out what each `complete` needs. `sealing` is a call whose seal will go just ahead of it."""
    for each in waiting:
        shard_writer.worker_state.require_usable(each.rollout)
    bases = yield from _bases_of_skipped_calls(shard_writer, waiting)
    yield from load_results(shard_writer, [each.rollout for each in waiting])
    for each in waiting:
        each.uprooted = _uprooted(each, bases.get(each.rollout.name, {}), sealing)


def complete_command(sender: Sender, completion: Completion) -> Command:
    calls = [*completion.calls, *map(call_name, list(completion.rollout.results))]
    return sender.command("complete", completion.rollout, calls=calls, meta=completion.meta)


def complete(shard_writer: ShardWriter, completions: Sequence[Completion]) -> Steps[None]:
    waiting = [each for each in completions if not each.rollout.completed]
    yield from prepare(shard_writer, waiting)
    if waiting:
        retry = shard_writer.sender.run.link.retry
        yield from outlasting_the_store(retry, lambda: shard_writer.do(_send, waiting, gated=True))
    for each in waiting:
        if each.error is not None:
            raise each.error


_Link = tuple[str | None, PromptPart]  # a terminal row's digest, and where it gets its prompt


def _bases_of_skipped_calls(
    shard_writer: ShardWriter, completions: Sequence[Completion]
) -> Steps[dict[str, dict[str, _Link]]]:
    """For the calls that are in a trajectory although this attempt never asked for them."""
    run = shard_writer.sender.run
    skipped = {each.rollout.name: set(each.calls) - each.rollout.calls.keys() for each in completions}
    rollouts = [each.rollout for each in completions if skipped[each.rollout.name]]
    yield from load_terminal_rows(shard_writer, rollouts)
    rows = [row for each in rollouts for row in (each.terminal_rows or {}).values() if row.call in skipped[each.name]]
    stored = yield from run.read([row.key for row in rows])
    found: dict[str, dict[str, _Link]] = {}
    for row in rows:
        found.setdefault(row.rollout, {})[row.call] = (row.digest, chains.decoded_terminal(row.key, stored)[1])
    return found


def _uprooted(completion: Completion, skipped: Mapping[str, _Link], sealing: HeldCall | None) -> list[HeldCall]:
    """The calls whose base is left out of the trajectory, or was restarted since. They need their whole prompt."""
    held, uprooted = completion.rollout.calls, []
    links = {
        **skipped,
        **{name: (c.durable_digest, c.prompt_part) for name, c in held.items() if c.result or c is sealing},
    }
    if not links.keys() >= set(completion.calls):
        return []  # the ledger will refuse, and say which are not sealed
    before: dict[str, str | None] = {}
    for name in completion.calls:
        digest, part = links[name]
        if part.base is not None and before.get(part.base) != part.base_digest:
            if name not in held:
                raise errors.UsageError(
                    f"call {name!r} keeps part of its prompt in call {part.base!r}, which does not come before it in "
                    "the trajectory as it was. Ask for the call again before completing, so that its prompt is known"
                )
            uprooted.append(held[name])
        before[name] = digest
    return uprooted


def _send(sender: Sender, completions: list[Completion]) -> None:
    sent = list({each.rollout: each for each in completions if each.rollout.over is None}.values())
    mending = _mending(sender, [each for each in sent if each.uprooted])
    steps = [
        (each, command)
        for each in sent
        if each.error is None
        for command in (
            *mending.get(each.rollout, ()),
            complete_command(sender, each),
        )
    ]

    def settle(answers: list[Answer]) -> None:
        for (each, command), answer in zip(steps, answers, strict=True):
            if not answer["ok"]:
                refusal = sender.refused(answer, each.rollout, command.get("key"))
                each.error = each.error or refusal
            elif command["op"] == "complete":
                sender.worker_state.note_complete(each.rollout, each.meta)

    sender.send([command for _, command in steps], settle)
    sender.condemn_refused()
    errors_by_rollout = {each.rollout: each.error for each in sent}
    for each in completions:
        each.error = None if each.rollout.completed else errors_by_rollout.get(each.rollout) or each.rollout.over


def _mending(sender: Sender, completions: list[Completion]) -> dict[HeldRollout, list[Command]]:
    """Stores the uprooted rows again with their whole prompts, and gives the commands that swap them in.

    Only a later attempt may replace a terminal row, so this first supersedes each rollout with carry.
    """
    calls = [call for each in completions for call in each.uprooted]
    whole = (replace(call.terminal_row(), prompt=PromptPart(None, None, 0, call.prompt.joined())) for call in calls)
    keys, sizes = sender.store_payloads("terminal", whole)

    def settle(answers: list[Answer]) -> None:
        for each, answer in zip(completions, answers, strict=True):
            if answer["ok"]:
                sender.worker_state.carry_over(each.rollout, answer["attempt"])
            else:
                each.error = sender.refused(answer, each.rollout)

    sender.send([sender.command("supersede", c.rollout, carry=True, reason=_WHY_MENDED) for c in completions], settle)
    commands: dict[HeldRollout, list[Command]] = {}
    for call, key, size in zip(calls, keys, sizes, strict=True):
        result = call.result
        row = {"tokens": call.durable, "digest": call.durable_digest, "weight_version": call.newest_version}
        commands.setdefault(call.rollout, []).extend(
            [
                sender.begin(call, restart=_WHY_MENDED),
                sender.command(
                    "seal",
                    call.rollout,
                    call=call.name,
                    key=key,
                    bytes=size,
                    prefix_tokens=0,
                    prefix_digest=None,
                    **row,
                    **{name: getattr(result, name) for name in Ending._fields},
                ),
            ]
        )
    return commands
