"""Sealing calls: their terminal rows go into one pack, and then into the ledger."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

from prefix_ledger.client import arguments
from prefix_ledger.client.sync_async import Steps, outlasting_the_store, sleep
from prefix_ledger.client.worker import complete
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import HeldCall
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, FinishReason
from prefix_ledger.core.resume import Ending
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from prefix_ledger.stores.payload import Payload

_FINISH_REASONS = get_args(FinishReason)
_FRAGMENT_POLL_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class _Sealing:
    call: HeldCall
    ending: Ending
    completion: complete.Completion | None = None
    error: errors.LedgerError | None = None


def seal(shard_writer: ShardWriter, endings: Iterable[tuple[HeldCall, Ending]]) -> Steps[None]:
    """Returns once all are durable. A call that is sealed already stays as it is."""
    yield from _seal(shard_writer, [_Sealing(call, _checked(end)) for call, end in endings if call.stage != "sealed"])


def seal_and_complete(
    shard_writer: ShardWriter, call: HeldCall, ending: Ending, completion: complete.Completion
) -> Steps[None]:
    """One transaction, unless an earlier call has to be stored again first."""
    if call.stage != "sealed":
        yield from complete.prepare(shard_writer, [completion], call)
        yield from _seal(shard_writer, [_Sealing(call, _checked(ending), None if completion.uprooted else completion)])
    yield from complete.complete(shard_writer, [completion])


def _seal(shard_writer: ShardWriter, waiting: list[_Sealing]) -> Steps[None]:
    failures: list[errors.LedgerError] = []
    retry, gated = shard_writer.sender.run.link.retry, any(each.completion for each in waiting)
    while waiting:
        yield from outlasting_the_store(retry, lambda: shard_writer.do(_write, waiting, gated=gated))
        worth_waiting = shard_writer.contributes_unasked
        early = [each for each in waiting if isinstance(each.error, errors.CheckpointDue) and worth_waiting]
        put_off = set(early)
        failures += [each.error for each in waiting if each.error is not None and each not in put_off]
        due = shard_writer.sender.due
        while early and due and shard_writer.sender.due == due and shard_writer.contributes_unasked:
            shard_writer.worker_state.require_usable()
            yield from sleep(_FRAGMENT_POLL_SECONDS)
        waiting[:] = [_Sealing(each.call, each.ending, each.completion) for each in early]
    if failures:
        raise failures[0]


def _checked(ending: Ending) -> Ending:
    if ending.finish_reason not in _FINISH_REASONS:
        raise errors.Invalid(
            f"finish_reason must be one of {', '.join(_FINISH_REASONS)}. An aborted call is continued, not sealed",
            {"field": "finish_reason"},
        )
    return Ending(*map(arguments.as_json, ending))


def _write(sender: Sender, sealings: list[_Sealing]) -> None:
    with no_cycle_search(len(sealings)):
        _write_together(sender, sealings)


def _write_together(sender: Sender, sealings: list[_Sealing]) -> None:
    worker_state = sender.worker_state
    first: dict[HeldCall, _Sealing] = {}
    with worker_state.lock:
        for each in sealings:
            each.error = each.call.rollout.over if each.call.stage != "sealed" else None
            if each.error is None and each.call.stage == "running":
                each.call.stage, first[each.call] = "sealing", each
    try:
        rows = [call.terminal_row() for call in first]
        keys, sizes = sender.store_payloads("terminal", rows)
    except BaseException:
        for call in first:
            call.stage = "running"
        raise
    commands = [
        sender.command("seal", call.rollout, key=key, bytes=size, **_proof(call, row), **each.ending._asdict())
        for (call, each), row, key, size in zip(first.items(), rows, keys, sizes, strict=True)
    ]

    completions = [each.completion for each in first.values() if each.completion]

    def settle(answers: list[Answer]) -> None:
        answers, completed = answers[: len(first)], answers[len(first) :]
        for (call, each), row, command, answer in zip(first.items(), rows, commands, answers, strict=True):
            if answer["ok"]:
                worker_state.note_sealed(call, row, command["digest"], each.ending)
            else:
                call.stage, each.error = "running", sender.refused(answer, call.rollout, command["key"])
        for completion, answer in zip(completions, completed, strict=True):
            if answer["ok"]:  # else the caller's own `complete` follows, and says why not
                worker_state.note_complete(completion.rollout, completion.meta)
        for each in sealings:
            each.error = first.get(each.call, each).error

    sender.send([*commands, *(complete.complete_command(sender, each) for each in completions)], settle)
    sender.condemn_refused()


def _proof(call: HeldCall, row: Payload) -> dict[str, Any]:
    """The buffer only grows, so the digest of its durable part is that of the terminal row's own first tokens."""
    digest = call.digest.copy()
    prefix_digest = digest.hexdigest() if call.durable else None
    digest.update(row.ids[call.durable :])
    return {
        "call": call.name,
        "tokens": len(row.ids),
        "digest": digest.hexdigest(),
        "prefix_tokens": call.durable,
        "prefix_digest": prefix_digest,
        "weight_version": call.newest_version,
    }
