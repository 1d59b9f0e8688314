"""Cutting running calls: their new tokens go into a pack or a few, and then into the ledger."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from prefix_ledger.client.worker.interval import FlushInterval
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.state import CallState
from prefix_ledger.client.worker.token_buffer import TokenBuffer
from prefix_ledger.client.worker.uploads import Upload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.rules.checks import is_checkpoint_due
from prefix_ledger.postgres.write.flush import MOST_CUTS, Cuts
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from prefix_ledger.stores.payload import TokenDigest

_log = logging.getLogger("prefix_ledger")
_MOST_WASTE = 8  # a pack, over the part of it that is likely to be needed longest
_SMALL_PACK_BYTES = 16 * 2**10  # not worth a second write


class Request(NamedTuple):
    interval: FlushInterval
    calls: list[CallState] | None = None  # by default all
    must_succeed: bool = False


class _Chunk(NamedTuple):
    buffer: TokenBuffer
    start: int
    end: int
    weight_version: int
    prompt_arrays: Any  # if this chunk is the first to have them
    call: CallState
    nth: int  # among its call's chunks in this flush

    def encoded(self) -> bytes:
        return self.buffer.encode_chunk(self.start, self.end, self.weight_version, self.prompt_arrays)


_Row = tuple[str, str, int, str, int, int, int, int]  # the fields of `Cuts`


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
    if packs := _new_chunks(wanted, due.weight_version if due else None):
        upload = yield from sender.upload("chunk", *(map(_Chunk.encoded, chunks) for chunks in packs))
        with no_cycle_search(len(upload.keys)):
            seconds = _record(sender, [chunk for chunks in packs for chunk in chunks], upload)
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


def _new_chunks(wanted: Mapping[CallState, int], awaiting: int | None) -> list[list[_Chunk]]:
    """One for each weight version, in a list for each pack. A call's first come before any call's second.

    Those newer than a checkpoint that awaits the shard wait for its fragment.
    """
    packs = []
    for calls in _by_likely_end(wanted):
        firsts: list[_Chunk] = []
        others: list[_Chunk] = []
        for call in calls:
            buffer, arrays = call.buffer, call.buffer.prompt_arrays
            for nth, (start, end, version) in enumerate(buffer.spans(call.durable, wanted[call])):
                if not is_checkpoint_due(version, awaiting):
                    new_arrays = None if nth or arrays is call.durable_prompt_arrays else arrays
                    (others if nth else firsts).append(_Chunk(buffer, start, end, version, new_arrays, call, nth))
        if firsts:
            packs.append(firsts + sorted(others, key=attrgetter("nth")))
    return packs


def _by_likely_end(wanted: Mapping[CallState, int]) -> list[list[CallState]]:
    """A pack stays until its last call is over, so a call that is older, or may grow longer, is kept apart.

    Calls of like length and budget form a cohort. Younger cohorts join one only while they add little to its pack.
    """
    cohorts: defaultdict[tuple[int, int], list[CallState]] = defaultdict(list)
    for call, tokens in wanted.items():
        cohorts[tokens.bit_length(), call.terms.max_tokens.bit_length()].append(call)
    packs: list[list[CallState]] = []
    room = 0
    for _, calls in sorted(cohorts.items(), reverse=True):
        size = sum(wanted[call] - call.durable for call in calls) * calls[0].buffer.token_bytes
        if not packs or size > room:
            packs.append([])
            room = max(_MOST_WASTE * size, _SMALL_PACK_BYTES)
        packs[-1] += calls
        room -= size
    return packs


def _record(sender: Sender, chunks: list[_Chunk], upload: Upload) -> float:
    """Gives the time that the ledger took."""
    running = sender.state.running
    cut: list[_Chunk] = []
    digests: list[TokenDigest] = []
    newest: dict[CallState, TokenDigest] = {}
    series: list[tuple[str, list[_Row]]] = []  # each with its first key
    rows: list[_Row] = []
    follows = None  # which of its call's chunks the last one was, if the next can join its series
    for chunk, key, size in zip(chunks, upload.keys, upload.sizes, strict=False):
        buffer, start, end, version, _, call, nth = chunk
        if call not in running:  # it was sealed or dropped during the upload
            sender.discard(key)
            follows = None
            continue
        if nth != follows or key.endswith("#0") or len(rows) == MOST_CUTS:
            series.append((key, rows := []))
            follows = nth
        check_logprobs(sender, call, start, end)
        digest = newest[call] = (newest[call] if nth else call.digest).copy()
        digest.update(buffer.ids[start:end])
        cut.append(chunk)
        digests.append(digest)
        rows.append(
            (call.rollout.name, call.name, call.rollout.attempt, digest.hexdigest(), version, start, end - start, size)
        )
    flushes = [sender.flush(key, Cuts._make(zip(*rows, strict=True))) for key, rows in series]

    def settle(answers: list[Answer]) -> None:
        sent = zip(cut, digests, strict=True)
        for flush, whole in zip(flushes, answers, strict=True):
            for nth, (answer, (chunk, digest)) in enumerate(zip(flush.answers(whole), sent, strict=False)):
                call = chunk.call
                if answer["ok"]:
                    call.durable, call.digest, call.durable_digest = answer["tokens"], digest, flush.cuts.digest[nth]
                    call.durable_prompt_arrays = chunk.prompt_arrays or call.durable_prompt_arrays
                else:
                    refusal = sender.refused(answer, call.rollout, flush.key(nth))
                    expected = call.rollout.over or isinstance(refusal, errors.Fenced | errors.CheckpointDue)
                    if not expected and chunk.start == call.durable:
                        _log.warning("a cut was refused, and its tokens are kept: %s", refusal.message)

    started = time.monotonic()
    sender.send(flushes, settle)
    return time.monotonic() - started


def check_logprobs(sender: Sender, call: CallState, start: int, end: int) -> None:
    """Here and not in `append`, which runs between two steps of the engine."""
    if call.buffer.has_bad_logprob(start, end):
        sender.warn_once("logprobs", f"{call} has a log-probability that is NaN or +inf, which is stored as given")
