"""A shard's part in checkpoints: on request, whenever one opens, and when it is told to drain."""

from __future__ import annotations

import hashlib
import inspect
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from prefix_ledger.client.results import Contribution
from prefix_ledger.client.sync_async import Steps, outlasting_the_store, sleep
from prefix_ledger.client.worker import flush
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.digests import fragment_digest
from prefix_ledger.runtime.cycle_collector import no_cycle_search

State = bytes | bytearray | memoryview | None
StateSource = State | Callable[[], State | Awaitable[State]]

_log = logging.getLogger("prefix_ledger")
_WATCH_SECONDS = 0.02  # it reads what the shard's own thread last saw, and costs no query


@dataclass(slots=True)
class _Fragment:
    checkpoint: int
    held_since: float
    state: bytes | None = None
    given_up: bool = False  # calls may have begun since the state was taken
    contribution: Contribution | None = None
    error: errors.LedgerError | None = None


def checked(state: StateSource) -> StateSource:
    """Now, and not at the first checkpoint."""
    if not callable(state) and not isinstance(state, State):
        raise errors.UsageError(f"a shard's state must be bytes, None or a callback, not {type(state).__name__}")
    return state


def contribute(shard_writer: ShardWriter, checkpoint: int, state: StateSource) -> Steps[Contribution]:
    fragment = _Fragment(checkpoint, time.monotonic())
    shard_writer.close_gate()
    try:
        yield from shard_writer.do(look, [])  # calls that were already on their way begin before the state is taken
        if (due := shard_writer.sender.due) and due.last:
            shard_writer.preempted = True  # or `draining` would turn false again with the fragment, perhaps unseen
        fragment.state = yield from _taken(state)
        yield from outlasting_the_store(shard_writer.sender.run.link.retry, lambda: shard_writer.do(_send, [fragment]))
    finally:
        fragment.given_up = True
        shard_writer.open_gate()
    if fragment.contribution is None:
        raise fragment.error or errors.LedgerError("the fragment has no answer")
    return fragment.contribution


def look(sender: Sender, _: list[None]) -> None:
    sender.look()
    sender.worker_state.require_usable()


def _taken(source: StateSource) -> Steps[bytes | None]:
    state = source() if callable(source) else source
    if inspect.isawaitable(state):
        state = yield state
    if state is not None and not isinstance(state, bytes | bytearray | memoryview):
        raise errors.UsageError(f"a shard's state must be bytes or None, not {type(state).__name__}")
    return None if state is None else bytes(state)


def _send(sender: Sender, fragments: list[_Fragment]) -> None:
    for fragment in fragments:
        if not fragment.given_up:
            with no_cycle_search(len(sender.worker_state.running)):
                _send_one(sender, fragment)
    sender.condemn_refused()


def _send_one(sender: Sender, fragment: _Fragment) -> None:
    worker_state, writer = sender.worker_state, sender.writer
    with worker_state.lock:
        generated = {call: len(call.buffer) for call in worker_state.unflushed}
    try:
        flush.cut(sender, generated)
    except errors.StoreUnreachable as error:
        _log.warning("checkpoint %d gets the last durable prefixes: %s", fragment.checkpoint, error)
    saved = None
    if fragment.state is not None:
        saved = {
            "key": sender.store("state", [fragment.state])[0],
            "digest": hashlib.sha256(fragment.state).hexdigest(),
        }
    with worker_state.lock:
        running = list(worker_state.running)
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
    fell_back = sum(call.durable < generated.get(call, 0) for call in running)
    held = round(time.monotonic() - fragment.held_since, 6)
    report = {"cut": len(running) - fell_back, "fell_back": fell_back, "hold_seconds": held}
    command = sender.run.command(
        "fragment", checkpoint=fragment.checkpoint, shard=writer.shard, incarnation=writer.incarnation
    )
    command.update(calls=calls, state=saved, report=report)
    command["digest"] = fragment_digest(command)

    def settle(answers: list[Answer]) -> None:
        if answers[0]["ok"]:
            fragment.contribution = Contribution(fragment.checkpoint, len(running) - fell_back, fell_back, held)
        else:
            fragment.error = sender.refused(answers[0], key=saved["key"] if saved else None)
        answered_for = (type(None), errors.DuplicateFragment, errors.CheckpointUnavailable)
        if sender.due and sender.due.checkpoint == fragment.checkpoint and isinstance(fragment.error, answered_for):
            sender.due = None

    sender.send([command], settle)


def watch(shard_writer: ShardWriter, state: StateSource) -> Steps[None]:
    """Contributes to each checkpoint until the shard stops. A failure is logged, and tried again."""
    while shard_writer.worker_state.stopped is None:
        due, pause = shard_writer.sender.due, _WATCH_SECONDS
        if due is not None and shard_writer.contributes_unasked:
            try:
                yield from contribute(shard_writer, due.checkpoint, state)
            except (errors.CheckpointUnavailable, errors.DuplicateFragment):
                pass
            except Exception as error:
                if shard_writer.worker_state.stopped is None:
                    _log.error("cannot contribute to checkpoint %d: %s", due.checkpoint, _described(error))
                    pause = max(shard_writer.sender.run.link.poll_seconds, 1.0)
        yield from sleep(pause)


def _described(error: Exception) -> str:
    """The text of a callback's error might hold a prompt. Its type and place cannot."""
    if isinstance(error, errors.LedgerError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name} ({place.filename}, line {place.lineno})"


def drain(shard_writer: ShardWriter, state: StateSource, timeout: float) -> Steps[bool]:
    deadline = time.monotonic() + timeout
    flushed = False
    while True:
        yield from shard_writer.do(look, [])
        if due := shard_writer.sender.due:
            try:
                contribution = yield from contribute(shard_writer, due.checkpoint, state)
            except (errors.CheckpointUnavailable, errors.DuplicateFragment):
                continue
            if due.last:
                return not contribution.fell_back
        elif not flushed:
            try:
                yield from shard_writer.do(flush.flush, [])
                flushed = True
            except (errors.StoreUnreachable, errors.CheckpointDue) as error:
                _log.warning("cannot flush yet: %s", error)
        if time.monotonic() >= deadline:
            return False
        yield from sleep(min(shard_writer.sender.run.link.poll_seconds, 0.1))
