"""Cutting running calls: their new tokens go into a pack or a few, and then into the ledger."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

from prefix_ledger.client.worker.interval import FlushInterval
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.state import CallState
from prefix_ledger.client.worker.uploads import Upload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.rules.checks import is_checkpoint_due
from prefix_ledger.postgres.write.flush import Cuts
from prefix_ledger.runtime.threads import Future
from prefix_ledger.stores.payload import TokenDigest

_log = logging.getLogger("prefix_ledger")
_MOST_WASTE = 8  # a pack, over the part of it that is likely to be needed longest
_SMALL_PACK_BYTES = 16 * 2**10  # not worth a second write
CALLS_A_PART = 2048


class Request(NamedTuple):
    interval: FlushInterval
    calls: list[CallState] | None = None  # by default all
    must_succeed: bool = False


class _Chunks(NamedTuple):
    """A column for each thing, since an object for each chunk would set off Python's search for reference cycles."""

    calls: list[CallState]
    nths: list[int]  # each one's place among its call's chunks in this flush
    digests: list[TokenDigest]
    prompt_arrays: list[Any]  # where a chunk is the first to have them
    fields: list[tuple[str, str, str, int, int, int]]  # those of `Cuts`, but for the attempt and the size


class _Part(NamedTuple):
    """The calls that share a transaction."""

    chunks: _Chunks  # whole once the upload is over
    uploading: Future[Upload]


def cut(sender: Sender, requests: list[Request]) -> Task[None]:
    """Whatever fails or is refused, the tokens stay in their buffers for the next cut."""
    asked = any(request.must_succeed for request in requests)
    if asked and sender.poller.due is not None:
        sender.poller.poll()
    if of_all := any(request.calls is None for request in requests):
        wanted = sender.state.unflushed()
    else:
        urgent = (call for each in requests for call in each.calls or () if call in sender.state.running)
        wanted = {call: call.tokens_to_cut for call in urgent}
    if not asked:  # a seal that is under way will save these tokens
        wanted = {call: tokens for call, tokens in wanted.items() if call.stage != "sealing"}
    due = sender.poller.due
    lock_seconds = yield from _cut_in_parts(sender, wanted, due.weight_version if due else None)
    if asked or sender.has_begins_overdue:
        sender.send_begins()
    if of_all and lock_seconds:
        requests[0].interval.note_flush(len(wanted), lock_seconds)
    behind = sum(call.durable < tokens and call in sender.state.running for call, tokens in wanted.items())
    if asked and behind:
        if (due := sender.poller.due or due) is None:
            raise errors.LedgerError(f"the ledger refused the cuts of {behind} calls; ledger.refusals says why")
        raise errors.CheckpointDue(
            f"{behind} calls have tokens from newer weights than checkpoint {due.checkpoint}",
            {"checkpoint": due.checkpoint},
        )


def _cut_in_parts(sender: Sender, wanted: Mapping[CallState, int], awaiting: int | None) -> Task[float]:
    """Each part is stored while the one before it is recorded. Gives the time for which that held the lock."""

    def start(packs: list[list[CallState]]) -> _Part:
        chunks = _Chunks([], [], [], [], [])
        encoded = (_encode(sender, calls, wanted, awaiting, chunks) for calls in packs)
        return _Part(chunks, sender.start_upload("chunk", *encoded))

    parts, times = map(start, _in_parts(_by_likely_end(wanted))), []
    following = next(parts, None)
    while part := following:
        upload = yield from sender.await_upload(part.uploading)
        following = None if upload.error else next(parts, None)
        try:
            if upload.keys:
                times.append(_record(sender, part.chunks, upload))
        except Exception:
            if following:
                sender.abandon(following.uploading)
            raise
        upload.raise_if_failed()
    return sum(times)


def _encode(
    sender: Sender, calls: list[CallState], wanted: Mapping[CallState, int], awaiting: int | None, chunks: _Chunks
) -> Iterator[bytes]:
    """One pack's members, each noted in `chunks`. It runs on the upload's thread.

    A call has a chunk for each weight version, and every call's first comes before any second. Those newer than a
    checkpoint that awaits the shard wait for its fragment. What it makes of a call that ends meanwhile is discarded.
    """
    running = sender.state.running
    left: Iterable[tuple[CallState, TokenDigest, int]] = ((call, call.digest, call.durable) for call in calls)
    for nth in count():
        unfinished = []
        for call, before, start in left:
            buffer = call.buffer
            end, version = buffer.first_span(start, wanted[call])
            if end <= start or call not in running or is_checkpoint_due(version, awaiting):
                continue
            check_logprobs(sender, call, start, end)
            arrays = buffer.prompt_arrays
            new_arrays = None if nth or arrays is call.durable_prompt_arrays else arrays
            digest = before.copy()
            digest.update(buffer.ids[start:end])
            chunks.calls.append(call)
            chunks.nths.append(nth)
            chunks.digests.append(digest)
            chunks.prompt_arrays.append(new_arrays)
            chunks.fields.append((call.rollout.name, call.name, digest.hexdigest(), version, start, end - start))
            yield buffer.encode_chunk(start, end, version, new_arrays)
            if end < wanted[call]:
                unfinished.append((call, digest, end))
        if not (left := unfinished):
            return


def _in_parts(packs: list[list[CallState]]) -> Iterator[list[list[CallState]]]:
    """A pack that does not fit in the rest of a part is split."""
    part: list[list[CallState]] = []
    room = CALLS_A_PART
    for calls in packs:
        while calls:
            part.append(calls[:room])
            calls, room = calls[room:], room - len(part[-1])
            if not room:
                yield part
                part, room = [], CALLS_A_PART
    if part:
        yield part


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


def _record(sender: Sender, chunks: _Chunks, upload: Upload) -> float:
    """Gives the time for which the cuts held the run's lock."""
    series = [slice(*bounds) for bounds in _series(sender, chunks, upload.keys)]
    flushes, lock_seconds = [], []
    for own in series:
        rollouts, calls, *rest = zip(*chunks.fields[own], strict=True)
        attempts = [call.rollout.attempt for call in chunks.calls[own]]  # only now: one may begin during the upload
        cuts = Cuts._make([rollouts, calls, attempts, *rest, upload.sizes[own]])
        flushes.append(sender.flush(upload.keys[own.start], cuts))

    def settle(answers: list[Answer]) -> None:
        for flush, own, whole in zip(flushes, series, answers, strict=True):
            lock_seconds.append(whole.get("lock_seconds", 0))
            sent = zip(
                flush.answers(whole), chunks.calls[own], chunks.digests[own], chunks.prompt_arrays[own], strict=True
            )
            for nth, (answer, call, digest, arrays) in enumerate(sent):
                if answer["ok"]:
                    call.durable, call.digest, call.durable_digest = answer["tokens"], digest, flush.cuts.digest[nth]
                    call.durable_prompt_arrays = arrays or call.durable_prompt_arrays
                else:
                    refusal = sender.refused(answer, call.rollout, flush.key(nth))
                    expected = call.rollout.over or isinstance(refusal, errors.Fenced | errors.CheckpointDue)
                    if not expected and flush.cuts.offset[nth] == call.durable:
                        _log.warning("a cut was refused, and its tokens are kept: %s", refusal.message)

    sender.send(flushes, settle)
    return sum(lock_seconds)


def _series(sender: Sender, chunks: _Chunks, keys: list[str]) -> list[list[int]]:
    """The bounds of each run of chunks whose keys count up, and whose calls differ."""
    running = sender.state.running
    series: list[list[int]] = []
    follows = None  # which of its call's chunks the last one was, if the next can join its series
    for place, (key, call, nth) in enumerate(zip(keys, chunks.calls, chunks.nths, strict=False)):
        if call not in running:  # it was sealed or dropped during the upload
            sender.discard(key)
            follows = None
        elif nth != follows or key.endswith("#0"):
            series.append([place, place + 1])
            follows = nth
        else:
            series[-1][1] += 1
    return series


def check_logprobs(sender: Sender, call: CallState, start: int, end: int) -> None:
    """Here and not in `append`, which runs between two steps of the engine."""
    if call.buffer.has_bad_logprob(start, end):
        sender.warn_once("logprobs", f"{call} has a log-probability that is NaN or +inf, which is stored as given")
