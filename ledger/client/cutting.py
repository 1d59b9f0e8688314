"""Cutting running calls: their new tokens go into one pack, and then into the ledger."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable

from prefix_ledger.client.courier import Courier
from prefix_ledger.client.held import HeldCall
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.postgres.cycles import no_cycle_search
from prefix_ledger.stores.payload import Payload, TokenDigest

_log = logging.getLogger("prefix_ledger")
_CALLS_PER_LOCKING = 256  # so that `append` never waits long


def cut(courier: Courier, calls: Collection[HeldCall]) -> None:
    """Whatever fails or is refused, the tokens stay on their tape for the next cut."""
    with no_cycle_search(len(calls)):
        _cut(courier, calls)


def _cut(courier: Courier, calls: Iterable[HeldCall]) -> None:
    chunks = _new_chunks(courier, calls)
    if not chunks:
        return
    keys, sizes = courier.store_payloads("chunk", (payload for _, payload, _ in chunks))
    commands = [
        courier.command(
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
    chunks.clear()  # copies of the tokens, which must not wait out an outage beside the tape

    def settle(answers: list[Answer]) -> None:
        for (call, digest), command, answer in zip(cuts, commands, answers, strict=True):
            if answer["ok"]:
                call.durable, call.digest, call.durable_digest = answer["tokens"], digest, command["digest"]
                if len(call.tape) == call.durable:
                    courier.holdings.unflushed.pop(call, None)
                    courier.holdings.urgent.pop(call, None)
            else:
                refusal = courier.refused(answer, call.rollout, command["key"])
                expected = call.rollout.over or isinstance(refusal, errors.Fenced | errors.CheckpointDue)
                if not expected and command["offset"] == call.durable:
                    _log.warning("a cut was refused, and its tokens are kept: %s", refusal.message)

    courier.send(commands, settle)


def _new_chunks(courier: Courier, calls: Iterable[HeldCall]) -> list[tuple[HeldCall, Payload, TokenDigest]]:
    """One for each weight version. Those newer than a checkpoint that awaits the shard wait for its fragment."""
    holdings, due = courier.holdings, courier.due
    with holdings.lock:
        chosen = list(calls)
        holdings.urgent.clear()
    chunks: list[tuple[HeldCall, Payload, TokenDigest]] = []
    for start in range(0, len(chosen), _CALLS_PER_LOCKING):
        with holdings.lock:
            payloads = [
                (call, call.tape.chunk(span))
                for call in chosen[start : start + _CALLS_PER_LOCKING]
                if call in holdings.running
                for span in call.tape.spans(call.durable)
                if due is None or span.weight_version <= due.weight_version
            ]
        for call, payload in payloads:
            digest = (call.digest if payload.offset == call.durable else chunks[-1][2]).copy()
            digest.update(payload.ids)
            chunks.append((call, payload, digest))
    return chunks


def flush(courier: Courier, _: list[None]) -> None:
    """A cut that was asked for, and so says when it could not be made."""
    if courier.due is not None:
        courier.look()
    with courier.holdings.lock:
        wanted = {call: len(call.tape) for call in courier.holdings.unflushed}
    cut(courier, wanted)
    courier.condemn_refused()
    if behind := sum(call.durable < tokens and not call.rollout.over for call, tokens in wanted.items()):
        if courier.due is None:
            raise errors.LedgerError(f"the ledger refused the cuts of {behind} calls; ledger.refusals says why")
        raise errors.CheckpointDue(
            f"{behind} calls have tokens from newer weights than checkpoint {courier.due.checkpoint}",
            {"checkpoint": courier.due.checkpoint},
        )
