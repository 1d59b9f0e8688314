"""Sealing calls: their terminal rows go into one pack, and then into the ledger."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

from prefix_ledger.client import arguments
from prefix_ledger.client.sync_async import Steps, sleep
from prefix_ledger.client.worker.operations import complete
from prefix_ledger.client.worker.operations.flush import check_logprobs
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.state import CallState
from prefix_ledger.client.worker.uploads import Upload
from prefix_ledger.client.worker.writer import ShardWriter, raise_first
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, FinishReason
from prefix_ledger.core.resume import Ending
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from prefix_ledger.stores.payload import Payload, encode_payload

_FINISH_REASONS = get_args(FinishReason)
_PAUSE_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class _Sealing:
    call: CallState
    ending: Ending
    completion: complete.Completion | None = None
    error: errors.LedgerError | None = None
    tokens: int = 0
    prompt_arrays: Any = None

    def row(self) -> Payload:
        return self.call.terminal_row(self.tokens, self.prompt_arrays)


def seal(writer: ShardWriter, endings: Iterable[tuple[CallState, Ending]]) -> Steps[None]:
    """Returns once all are durable. A call that is sealed already stays as it is."""
    yield from _seal(writer, [_Sealing(call, _checked(call, ending)) for call, ending in endings])


def seal_and_complete(
    writer: ShardWriter, call: CallState, ending: Ending, completion: complete.Completion
) -> Steps[None]:
    """One transaction, unless an earlier call has to be stored again first."""
    sealing = _Sealing(call, _checked(call, ending))
    if call.stage != "sealed":
        yield from complete.prepare(writer, [completion], call)
        sealing.completion = None if completion.without_base else completion
    yield from _seal(writer, [sealing])
    yield from complete.complete(writer, [completion])


def _seal(writer: ShardWriter, sealings: list[_Sealing]) -> Steps[None]:
    gated = any(each.completion for each in sealings)
    waiting = [each for each in sealings if each.call.stage != "sealed"]
    while waiting:
        yield from writer.do_with_the_store(_write, waiting, gated=gated)
        due, worth_waiting = writer.poller.due, writer.contributes_unasked
        early = {each for each in waiting if worth_waiting and isinstance(each.error, errors.CheckpointDue)}
        # With no error and no seal, another caller's seal of the call is under way.
        waiting = [each for each in waiting if each in early or (each.error is None and each.call.stage != "sealed")]
        if waiting and not early:
            yield from sleep(_PAUSE_SECONDS)
        while early and due and writer.poller.due == due and writer.contributes_unasked:
            writer.require_usable()
            yield from sleep(_PAUSE_SECONDS)
    raise_first(sealings)
    for each in sealings:
        result, ending = each.call.result, each.ending
        if result and (result.finish_reason != ending.finish_reason or ending.meta not in (None, result.meta)):
            writer.warn_once("seal", f"{each.call} was sealed already, so the other finish reason or meta is dropped")


def _checked(call: CallState, ending: Ending) -> Ending:
    """All of a bulk's before any is sent."""
    if not isinstance(ending.finish_reason, str) or ending.finish_reason not in _FINISH_REASONS:
        raise errors.Invalid(
            f"{call}: finish_reason must be one of {', '.join(_FINISH_REASONS)}. "
            "An aborted call is continued, not sealed",
            {"field": "finish_reason"},
        )
    with arguments.naming(call):
        given = {
            name: arguments.field(name, value) for name, value in ending._asdict().items() if name != "finish_reason"
        }
        if (given["reasoning_tokens"] or 0) > call.tokens:
            raise errors.Invalid("reasoning_tokens must be at most tokens", {"field": "reasoning_tokens"})
    return Ending(str(ending.finish_reason), **given)


def _write(sender: Sender, sealings: list[_Sealing]) -> Task[None]:
    started = []
    for each in sealings:
        call = each.call
        each.error = call.why_not_running()
        if call.stage == "running":
            call.stage = "sealing"  # before the count, so an `append` that the count misses is sure to see this
            each.tokens = call.final_tokens = len(call.buffer)
            each.prompt_arrays = call.buffer.prompt_arrays
            started.append(each)
    if not started:
        return
    upload = Upload()
    try:
        upload = yield from sender.upload("terminal", (encode_payload(each.row()) for each in started))
    finally:
        for each in started[len(upload.keys) :]:
            _reopen(each.call)
    with no_cycle_search(len(started)):
        _record(sender, started, upload)
    upload.raise_if_failed()


def _reopen(call: CallState) -> None:
    if call.stage == "sealing":
        call.stage = "running"


def _record(sender: Sender, sealings: list[_Sealing], upload: Upload) -> None:
    sent, commands = [], []
    for each, key, size in zip(sealings, upload.keys, upload.sizes, strict=False):
        call = each.call
        if call.stage == "dropped":
            sender.discard(key)
            each.error = call.why_dropped()
            continue
        check_logprobs(sender, call, call.durable, each.tokens)
        sent.append(each)
        commands.append(
            sender.command("seal", call.rollout, key=key, bytes=size, **_proof(call), **each.ending._asdict())
        )
    completions = [each.completion for each in sent if each.completion]

    def settle(answers: list[Answer]) -> None:
        for each, command, answer in zip(sent, commands, answers, strict=False):
            if answer["ok"]:
                sender.state.note_sealed(each.call, each.row(), command["digest"], each.ending)
            else:
                _reopen(each.call)
                each.error = sender.refused(answer, each.call.rollout, command["key"])
        for completion, answer in zip(completions, answers[len(sent) :], strict=True):
            if answer["ok"]:  # else the caller's own `complete` follows, and says why not
                sender.state.note_complete(completion.rollout, completion.meta)

    sender.send([*commands, *(complete.complete_command(sender, each) for each in completions)], settle)


def _proof(call: CallState) -> dict[str, Any]:
    """The buffer only grows, so the digest of its durable part is that of the terminal row's own first tokens."""
    digest = call.digest.copy()
    prefix_digest = digest.hexdigest() if call.durable else None
    digest.update(call.buffer.ids[call.durable : call.tokens])
    return {
        "call": call.name,
        "tokens": call.tokens,
        "digest": digest.hexdigest(),
        "prefix_tokens": call.durable,
        "prefix_digest": prefix_digest,
        "weight_version": call.newest_version,
    }
