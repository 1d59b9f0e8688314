"""Cutting running calls: their new tokens go into one pack, and then into the ledger."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from prefix_ledger.client.worker.interval import FlushInterval
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.state import CallState
from prefix_ledger.client.worker.token_buffer import TokenBuffer
from prefix_ledger.client.worker.uploads import Upload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.rules.checks import is_checkpoint_due
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from prefix_ledger.stores.payload import Span, TokenDigest, encode_payload

_log = logging.getLogger("prefix_ledger")


class Request(NamedTuple):
    interval: FlushInterval
    calls: list[CallState] | None = None  # by default all
    must_succeed: bool = False


class _Chunk(NamedTuple):
    call: CallState
    buffer: TokenBuffer
    span: Span
    prompt_arrays: Any  # if this chunk is the first to have them

    def encoded(self) -> bytes:
        return encode_payload(self.buffer.payload(self.span.start, self.span.end, self.prompt_arrays))


def cut(sender: Sender, requests: list[Request]) -> Task[None]:
    """Whatever fails or is refused, the tokens stay in their buffers for the next cut."""
    asked = any(request.must_succeed for request in requests)
    if asked and sender.poller.due is not None:
        sender.poller.poll()
    if of_all := any(request.calls is None for request in requests):
        wanted = sender.state.unflushed()
    else:
        wanted = {call: call.tokens for each in requests for call in each.calls or () if call in sender.state.running}
    due = sender.poller.due
    if chunks := _new_chunks(wanted, due.weight_version if due else None):
        upload = yield from sender.upload("chunk", map(_Chunk.encoded, chunks))
        with no_cycle_search(len(chunks)):
            seconds = _record(sender, chunks, upload)
        upload.raise_if_failed()
        if of_all:
            requests[0].interval.note_flush(seconds)
    behind = sum(call.durable < tokens and call in sender.state.running for call, tokens in wanted.items())
    if asked and behind:
        if (due := sender.poller.due or due) is None:
            raise errors.LedgerError(f"the ledger refused the cuts of {behind} calls; ledger.refusals says why")
        raise errors.CheckpointDue(
            f"{behind} calls have tokens from newer weights than checkpoint {due.checkpoint}",
            {"checkpoint": due.checkpoint},
        )


def _new_chunks(wanted: Mapping[CallState, int], awaiting: int | None) -> list[_Chunk]:
    """One for each weight version. Those newer than a checkpoint that awaits the shard wait for its fragment."""
    chunks = []
    for call, tokens in wanted.items():
        arrays = call.buffer.prompt_arrays
        for span in call.buffer.spans(call.durable, tokens):
            if not is_checkpoint_due(span.weight_version, awaiting):
                is_new = span.start == call.durable and arrays is not call.durable_prompt_arrays
                chunks.append(_Chunk(call, call.buffer, span, arrays if is_new else None))
    return chunks


def _record(sender: Sender, chunks: list[_Chunk], upload: Upload) -> float:
    """Gives the time that the ledger took."""
    cuts: list[tuple[_Chunk, TokenDigest]] = []
    commands: list[Command] = []
    for chunk, key, size in zip(chunks, upload.keys, upload.sizes, strict=False):
        call, (start, end, version) = chunk.call, chunk.span
        if call not in sender.state.running:  # it was sealed or dropped during the upload
            sender.discard(key)
            continue
        check_logprobs(sender, call, start, end)
        digest = (call.digest if start == call.durable else cuts[-1][1]).copy()
        digest.update(chunk.buffer.ids[start:end])
        cuts.append((chunk, digest))
        where = {"call": call.name, "key": key, "bytes": size, "offset": start, "tokens": end - start}
        commands.append(sender.command("cut", call.rollout, **where, digest=digest.hexdigest(), weight_version=version))

    def settle(answers: list[Answer]) -> None:
        for (chunk, digest), command, answer in zip(cuts, commands, answers, strict=True):
            call = chunk.call
            if answer["ok"]:
                call.durable, call.digest, call.durable_digest = answer["tokens"], digest, command["digest"]
                call.durable_prompt_arrays = chunk.prompt_arrays or call.durable_prompt_arrays
            else:
                refusal = sender.refused(answer, call.rollout, command["key"])
                expected = call.rollout.over or isinstance(refusal, errors.Fenced | errors.CheckpointDue)
                if not expected and command["offset"] == call.durable:
                    _log.warning("a cut was refused, and its tokens are kept: %s", refusal.message)

    started = time.monotonic()
    sender.send(commands, settle)
    return time.monotonic() - started


def check_logprobs(sender: Sender, call: CallState, start: int, end: int) -> None:
    """Here and not in `append`, which runs between two steps of the engine. Minus infinity is a probability of 0."""
    if not sum(call.buffer.logprobs[start:end]) < math.inf:
        sender.warn_once("logprobs", f"{call} has a log-probability that is NaN or +inf, which is stored as given")
