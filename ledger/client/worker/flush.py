"""Cutting running calls: their new tokens go into one pack, and then into the ledger."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable

from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import HeldCall
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from prefix_ledger.stores.payload import Payload, TokenDigest

_log = logging.getLogger("prefix_ledger")
_CALLS_PER_LOCKING = 256  # so that `append` never waits long


def cut(sender: Sender, calls: Collection[HeldCall]) -> None:
    """Whatever fails or is refused, the tokens stay on their buffer for the next cut."""
    with no_cycle_search(len(calls)):
        _cut(sender, calls)


def _cut(sender: Sender, calls: Iterable[HeldCall]) -> None:
    chunks = _new_chunks(sender, calls)
    if not chunks:
        return
    keys, sizes = sender.store_payloads("chunk", (payload for _, payload, _ in chunks))
    commands = [
        sender.command(
            "cut",
            call.rollout,
            call=call.name,
            key=key,
            offset=payload.offset,
            tokens=len(payload.ids),
            digest=digest.hexdigest(),
            weight_version=payload.spans[0].weight_version,
            bytes=size,
        )
        for (call, payload, digest), key, size in zip(chunks, keys, sizes, strict=True)
    ]
    cuts = [(call, digest) for call, _, digest in chunks]
    chunks.clear()  # copies of the tokens, which must not wait out an outage beside the buffer

    def settle(answers: list[Answer]) -> None:
        for (call, digest), command, answer in zip(cuts, commands, answers, strict=True):
            if answer["ok"]:
                call.durable, call.digest, call.durable_digest = answer["tokens"], digest, command["digest"]
                if len(call.buffer) == call.durable:
                    sender.worker_state.unflushed.pop(call, None)
                    sender.worker_state.urgent.pop(call, None)
            else:
                refusal = sender.refused(answer, call.rollout, command["key"])
                expected = call.rollout.over or isinstance(refusal, errors.Fenced | errors.CheckpointDue)
                if not expected and command["offset"] == call.durable:
                    _log.warning("a cut was refused, and its tokens are kept: %s", refusal.message)

    sender.send(commands, settle)


def _new_chunks(sender: Sender, calls: Iterable[HeldCall]) -> list[tuple[HeldCall, Payload, TokenDigest]]:
    """One for each weight version. Those newer than a checkpoint that awaits the shard wait for its fragment."""
    worker_state, due = sender.worker_state, sender.due
    with worker_state.lock:
        chosen = list(calls)
        worker_state.urgent.clear()
    chunks: list[tuple[HeldCall, Payload, TokenDigest]] = []
    for start in range(0, len(chosen), _CALLS_PER_LOCKING):
        with worker_state.lock:
            payloads = [
                (call, call.buffer.chunk(span))
                for call in chosen[start : start + _CALLS_PER_LOCKING]
                if call in worker_state.running
                for span in call.buffer.spans(call.durable)
                if due is None or span.weight_version <= due.weight_version
            ]
        for call, payload in payloads:
            digest = (call.digest if payload.offset == call.durable else chunks[-1][2]).copy()
            digest.update(payload.ids)
            chunks.append((call, payload, digest))
    return chunks


def flush(sender: Sender, _: list[None]) -> None:
    """A cut that was asked for, and so says when it could not be made."""
    if sender.due is not None:
        sender.look()
    with sender.worker_state.lock:
        wanted = {call: len(call.buffer) for call in sender.worker_state.unflushed}
    cut(sender, wanted)
    sender.condemn_refused()
    if behind := sum(call.durable < tokens and not call.rollout.over for call, tokens in wanted.items()):
        if sender.due is None:
            raise errors.LedgerError(f"the ledger refused the cuts of {behind} calls; ledger.refusals says why")
        raise errors.CheckpointDue(
            f"{behind} calls have tokens from newer weights than checkpoint {sender.due.checkpoint}",
            {"checkpoint": sender.due.checkpoint},
        )
