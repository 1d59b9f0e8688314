"""Completing rollouts, so that every call of a trajectory can be read from the trajectory's own terminal rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prefix_ledger.client.results import CallResult
from prefix_ledger.client.sync_async import Steps, sleep
from prefix_ledger.client.worker.operations import attempts
from prefix_ledger.client.worker.operations.find import load_terminal_rows
from prefix_ledger.client.worker.operations.once import load_results
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.state import CallState, RolloutState
from prefix_ledger.client.worker.writer import ShardWriter, raise_first
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.once_format import call_name
from prefix_ledger.core.resume import Ending
from prefix_ledger.core.rules.checks import is_checkpoint_due
from prefix_ledger.stores import chains
from prefix_ledger.stores.payload import PromptPart, encode_payload

_WHY_REWRITTEN = "a terminal row needs its whole prompt"
_PAUSE_SECONDS = 0.02


@dataclass(slots=True)
class Completion:
    rollout: RolloutState
    meta: Mapping[str, Any] | None
    calls: list[str]
    without_base: list[CallState] = field(default_factory=list)
    error: errors.LedgerError | None = None


def prepare(writer: ShardWriter, waiting: Sequence[Completion], sealing: CallState | None = None) -> Steps[None]:
    """Works out what each `complete` needs. `sealing` is a call whose seal will go just ahead of it."""
    for each in waiting:
        writer.require_usable(each.rollout)
    bases = yield from _bases_of_skipped_calls(writer, waiting)
    yield from load_results(writer, [each.rollout for each in waiting])
    for each in waiting:
        each.without_base = _without_base(each, bases.get(each.rollout.name, {}), sealing)


def complete_command(sender: Sender, completion: Completion) -> Command:
    calls = [*completion.calls, *map(call_name, completion.rollout.results)]
    return sender.command("complete", completion.rollout, calls=calls, meta=completion.meta)


def complete(writer: ShardWriter, completions: Sequence[Completion]) -> Steps[None]:
    if waiting := [each for each in completions if not each.rollout.completed]:
        yield from prepare(writer, waiting)
        yield from _after_an_older_checkpoint(writer, [call for each in waiting for call in each.without_base])
        yield from writer.do_with_the_store(_send, waiting, gated=True)
        raise_first(waiting)
    for each in completions:
        if each.meta is not None and each.meta != each.rollout.completion_meta:
            what = (
                f"rollout {each.rollout.name!r} was complete already, and keeps its first meta: the second is dropped"
            )
            writer.warn_once("complete", what)


def _after_an_older_checkpoint(writer: ShardWriter, rewritten: list[CallState]) -> Steps[None]:
    """In a redo, a sealed call can be newer than the open checkpoint.

    The ledger would then let its row be given up, and refuse the `seal` of the row that is to replace it.
    """
    if not (rewritten and writer.went_forward):
        return
    yield from writer.poll()
    newest = max(call.newest_version for call in rewritten)
    while (due := writer.poller.due) and is_checkpoint_due(newest, due.weight_version):
        if not writer.contributes_unasked:
            raise errors.CheckpointDue(
                f"a call has tokens from newer weights than checkpoint {due.checkpoint}", {"checkpoint": due.checkpoint}
            )
        writer.require_usable()
        yield from sleep(_PAUSE_SECONDS)


_Link = tuple[str | None, PromptPart]  # a terminal row's digest, and where it gets its prompt


def _bases_of_skipped_calls(
    writer: ShardWriter, completions: Sequence[Completion]
) -> Steps[dict[str, dict[str, _Link]]]:
    """For the calls that are in a trajectory although this attempt never asked for them."""
    skipped = {each.rollout.name: set(each.calls) - each.rollout.calls.copy().keys() for each in completions}
    rollouts = [each.rollout for each in completions if skipped[each.rollout.name]]
    yield from load_terminal_rows(writer, rollouts)
    rows = [row for each in rollouts for row in (each.terminal_rows or {}).values() if row.call in skipped[each.name]]
    stored = yield from writer.run.read([row.key for row in rows])
    found: dict[str, dict[str, _Link]] = {}
    for row in rows:
        found.setdefault(row.rollout, {})[row.call] = (row.digest, chains.decoded_terminal(row.key, stored)[1])
    return found


def _without_base(completion: Completion, skipped: Mapping[str, _Link], sealing: CallState | None) -> list[CallState]:
    """The calls whose base is left out of the trajectory, or was restarted since. They need their whole prompt."""
    calls, found = completion.rollout.calls.copy(), []
    links = {
        **skipped,
        **{name: (c.durable_digest, c.prompt_part) for name, c in calls.items() if c.result or c is sealing},
    }
    if not links.keys() >= set(completion.calls):
        return []  # the ledger will refuse, and say which are not sealed
    before: dict[str, str | None] = {}
    for name in completion.calls:
        digest, part = links[name]
        if part.base is not None and before.get(part.base) != part.base_digest:
            if name not in calls:
                raise errors.UsageError(
                    f"call {name!r} of {completion.rollout.name!r} keeps part of its prompt in call {part.base!r}, "
                    "which does not come before it in the trajectory as it was. Ask for the call again before "
                    "completing, so that its prompt is known"
                )
            found.append(calls[name])
        before[name] = digest
    return found


def _send(sender: Sender, completions: list[Completion]) -> Task[None]:
    first: dict[RolloutState, Completion] = {}
    for each in completions:
        if each.rollout.over is None:
            first.setdefault(each.rollout, each)
    rewrites = yield from _rewrite(sender, [call for each in first.values() for call in each.without_base])
    steps = [
        (each, command)
        for each in first.values()
        if each.rollout.over is None
        for command in (*rewrites.get(each.rollout, ()), complete_command(sender, each))
    ]

    def settle(answers: list[Answer]) -> None:
        for (each, command), answer in zip(steps, answers, strict=True):
            if not answer["ok"]:
                refusal = sender.refused(answer, each.rollout, command.get("key"))
                each.error = each.error or refusal
            elif command["op"] == "complete":
                sender.state.note_complete(each.rollout, each.meta)

    sender.send([command for _, command in steps], settle)
    for each in completions:
        each.error = None if each.rollout.completed else first.get(each.rollout, each).error or each.rollout.over


def _rewrite(sender: Sender, calls: list[CallState]) -> Task[dict[RolloutState, list[Command]]]:
    """Stores these calls' rows again with their whole prompts, and gives the commands that swap them in."""
    sealed = [(call, call.result) for call in calls if call.result]
    if not sealed:
        return {}
    upload = yield from sender.upload("terminal", (_with_whole_prompt(result) for _, result in sealed))
    try:
        upload.raise_if_failed()
        attempts.start_next(sender, (call.rollout for call in calls if call.rollout.over is None), _WHY_REWRITTEN)
    except Exception:
        sender.discard(*upload.keys)
        raise
    commands: dict[RolloutState, list[Command]] = {}
    for (call, result), key, size in zip(sealed, upload.keys, upload.sizes, strict=True):
        if call.rollout.over is not None:
            sender.discard(key)
            continue
        row = {"key": key, "bytes": size, "tokens": call.durable, "digest": call.durable_digest}
        no_prefix = {"prefix_tokens": 0, "prefix_digest": None, "weight_version": call.newest_version}
        ending = {name: getattr(result, name) for name in Ending._fields}
        seal = sender.command("seal", call.rollout, call=call.name, **row, **no_prefix, **ending)
        commands.setdefault(call.rollout, []).extend([sender.begin(call, restart=_WHY_REWRITTEN), seal])
    return commands


def _with_whole_prompt(result: CallResult) -> bytes:
    prompt, payload = result._row
    return encode_payload(replace(payload, prompt=PromptPart(None, None, 0, prompt.joined())))
