"""A shard's part in checkpoints: on request, whenever one opens, and when it is told to drain."""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import logging
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from prefix_ledger.client.results import Contribution
from prefix_ledger.client.sync_async import GRACE_SECONDS, OutOfTime, Steps, offload, sleep, wait, within
from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.client.worker.state import CallState
from prefix_ledger.client.worker.writer import Gate, ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.digests import fragment_digest
from prefix_ledger.runtime.cycle_collector import no_cycle_search

State = bytes | bytearray | memoryview | None
StateSource = State | Callable[[], State | Awaitable[State]]

_log = logging.getLogger("prefix_ledger")
_WATCH_SECONDS = 0.02  # it reads what the last poll saw, and costs no query
_NOT_AWAITED = (errors.CheckpointUnavailable, errors.DuplicateFragment)


# How long a fragment waits for its cut before it settles for the durable prefixes. A large cut gets longer.
_PATIENCE_SECONDS = 2.0
_PATIENCE_FOR_A_CALL = 0.0002
_PATIENCE_FOR_A_BYTE = 1 / (8 * 2**20)


@dataclass(slots=True)
class _Fragment:
    checkpoint: int
    gate: Gate
    started: float
    state: bytes | None = None
    generated: dict[CallState, int] = field(default_factory=dict)
    contribution: Contribution | None = None
    error: errors.LedgerError | None = None


def checked(state: StateSource) -> StateSource:
    """Now, and not at the first checkpoint."""
    if not callable(state) and not isinstance(state, State):
        raise errors.UsageError(f"a shard's state must be bytes, None or a callback, not {type(state).__name__}")
    return state


def contribute(writer: ShardWriter, checkpoint: int, state: StateSource) -> Steps[Contribution]:
    fragment = _Fragment(checkpoint, Gate(_blocked_thread()), time.monotonic())
    try:
        writer.close_gate(fragment.gate)
        yield from writer.poll()  # calls that were already on their way begin before the state is taken
        if (due := writer.poller.due) and due.last:
            writer.preempted = True  # or `draining` would turn false again with the fragment, perhaps unseen
        fragment.state = yield from _taken(state)
        yield from writer.do(_count_tokens, [fragment])
        yield from _try_to_flush(writer, fragment)
        yield from writer.do_with_the_store(_send, [fragment])
    finally:
        writer.open_gate(fragment.gate)
    if fragment.contribution is None:
        raise fragment.error or errors.LedgerError("the fragment has no answer")
    return fragment.contribution


def _blocked_thread() -> int | None:
    """A thread that runs an event loop goes on with other tasks."""
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        return None
    return threading.get_ident()


def _taken(source: StateSource) -> Steps[bytes | None]:
    state = source() if callable(source) else source
    if inspect.isawaitable(state):
        state = yield state
    if state is not None and not isinstance(state, bytes | bytearray | memoryview):
        raise errors.UsageError(f"a shard's state must be bytes or None, not {type(state).__name__}")
    return None if state is None else bytes(state)


def _count_tokens(sender: Sender, fragments: list[_Fragment]) -> None:
    for fragment in fragments:
        fragment.generated = sender.state.unflushed()


def _try_to_flush(writer: ShardWriter, fragment: _Fragment) -> Steps[None]:
    """A store that is slow or away costs the checkpoint its newest tokens, and does not fail it."""
    if not fragment.generated:
        return
    size = sum((tokens - call.durable) * call.buffer.token_bytes for call, tokens in fragment.generated.items())
    patience = _PATIENCE_SECONDS + _PATIENCE_FOR_A_CALL * len(fragment.generated) + _PATIENCE_FOR_A_BYTE * size
    flushing = writer.submit_flush()
    try:
        with suppress(OutOfTime):
            yield from within(patience, wait(flushing))
    except errors.StoreUnreachable as error:
        _log.warning("checkpoint %d gets the last durable prefixes: %s", fragment.checkpoint, error)
    except errors.LedgerError as error:
        if type(error) not in (errors.CheckpointDue, errors.LedgerError):  # these say that some cuts were not made
            raise
    if not flushing.done():
        _log.warning("checkpoint %d waits no longer for a flush that has taken %.1f s", fragment.checkpoint, patience)


def _send(sender: Sender, fragments: list[_Fragment]) -> Task[None]:
    for fragment in fragments:
        saved = None
        if fragment.state is not None and not fragment.gate.is_open:
            upload = yield from sender.upload("state", [fragment.state])
            upload.raise_if_failed()
            saved = {"key": upload.keys[0], "digest": hashlib.sha256(fragment.state).hexdigest()}
        if not fragment.gate.is_open:  # else its caller gave up, and calls may have begun since the state was taken
            with no_cycle_search(len(sender.state.running)):
                _record(sender, fragment, saved)
        elif saved:
            sender.discard(saved["key"])


def _record(sender: Sender, fragment: _Fragment, saved: dict[str, str] | None) -> None:
    running, (_, shard, incarnation) = sender.state.running, sender.identity
    calls = [
        {
            "rollout": c.rollout.name,
            "call": c.name,
            "attempt": c.rollout.attempt,
            "tokens": c.durable,
            "digest": c.durable_digest,
        }
        for c in running
    ]
    fell_back = sum(call.durable < fragment.generated.get(call, 0) for call in running)
    seconds = round(time.monotonic() - fragment.started, 6)
    report = {"cut": len(calls) - fell_back, "fell_back": fell_back, "hold_seconds": seconds}
    command = sender.run.command("fragment", checkpoint=fragment.checkpoint, shard=shard, incarnation=incarnation)
    command.update(calls=calls, state=saved, report=report)
    command["digest"] = fragment_digest(command)

    def settle(answers: list[Answer]) -> None:
        if answers[0]["ok"]:
            fragment.contribution = Contribution(fragment.checkpoint, len(calls) - fell_back, fell_back, seconds)
        else:
            fragment.error = sender.refused(answers[0], key=saved["key"] if saved else None)
        due = sender.poller.due
        if answers[0]["ok"] or (
            due and due.checkpoint == fragment.checkpoint and isinstance(fragment.error, _NOT_AWAITED)
        ):
            sender.poller.note_answered(fragment.checkpoint)

    sender.send([command], settle)


def watch(writer: ShardWriter, state: StateSource) -> Steps[None]:
    """Contributes to each checkpoint until the shard stops. A failure is logged, and tried again."""
    while writer.poller.stopped is None:
        due, pause = writer.poller.due, _WATCH_SECONDS
        if due is not None and writer.contributes_unasked:
            try:
                yield from contribute(writer, due.checkpoint, state)
            except _NOT_AWAITED:
                pass
            except Exception as error:
                if writer.poller.stopped is None:
                    _log.error("cannot contribute to checkpoint %d: %s", due.checkpoint, _described(error))
                    pause = max(writer.poll_seconds, 1.0)
        yield from sleep(pause)


def _described(error: Exception) -> str:
    """The text of a callback's error might hold a prompt. Its type and place cannot."""
    if isinstance(error, errors.LedgerError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name} ({place.filename}, line {place.lineno})"


def drain(writer: ShardWriter, state: StateSource, timeout: float) -> Steps[bool]:
    """However short the timeout, it has time for one flush and one look for a checkpoint."""
    try:
        return (yield from within(max(timeout, GRACE_SECONDS), _drain(writer, state, time.monotonic() + timeout)))
    except OutOfTime:
        return False


def _drain(writer: ShardWriter, state: StateSource, deadline: float) -> Steps[bool]:
    flushing = writer.submit_flush()  # not waited for, since a slow store must not hide the checkpoint
    while True:
        yield from offload(writer.poller.poll)
        if due := writer.poller.due:
            try:
                contribution = yield from contribute(writer, due.checkpoint, state)
            except _NOT_AWAITED:
                continue
            if due.last:
                return not contribution.fell_back
        time_is_up = time.monotonic() >= deadline
        if flushing.done() or time_is_up:
            try:
                yield from wait(flushing)
            except (errors.StoreUnreachable, errors.CheckpointDue) as error:
                _log.warning("cannot flush yet: %s", error)
                flushing = writer.submit_flush()
        if time_is_up:
            return False
        yield from sleep(min(writer.poll_seconds, 0.1))
