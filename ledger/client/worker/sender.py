"""A shard's line to the ledger and the store. Only the shard's own thread uses it, so nothing here races."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.worker.state import HeldCall, HeldRollout, WorkerState
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.rules import checks
from prefix_ledger.postgres.queries.contacts import SECONDS_BETWEEN_CONTACTS
from prefix_ledger.stores.pack import PackKind, Writer
from prefix_ledger.stores.payload import Payload, encode_payload

_ATTEMPT_IS_OVER = (errors.StaleAttempt, errors.RolloutRetired, errors.UnknownRollout, errors.RolloutComplete)


class Due(NamedTuple):
    """The open checkpoint that awaits this shard's fragment."""

    checkpoint: int
    weight_version: int
    last: bool


class Sender:
    def __init__(self, run: RunLink, writer: Writer, worker_state: WorkerState) -> None:
        self.run, self.writer, self.worker_state = run, writer, worker_state
        self.due: Due | None = None
        self._unanswered: tuple[list[Command], Callable[[list[Answer]], None]] | None = None
        self._refused_keys: list[str] = []
        self._needs_a_look = False
        self._next_contact = time.monotonic() + SECONDS_BETWEEN_CONTACTS

    def command(self, op: str, rollout: HeldRollout, **fields: Any) -> Command:
        return {
            "op": op,
            "run": self.run.name,
            "launch": self.run.launch,
            "incarnation": self.writer.incarnation,
            "rollout": rollout.name,
            "attempt": rollout.attempt,
            **fields,
        }

    def begin(self, call: HeldCall, restart: str | None) -> Command:
        terms = call.terms
        asked = {"admission": terms.admission, "prompt_tokens": terms.prompt_tokens, "max_tokens": terms.max_tokens}
        return self.command("begin", call.rollout, call=call.name, **asked, restart=restart, meta=terms.fingerprints())

    def store(self, kind: PackKind, members: Sequence[bytes]) -> list[str]:
        return self.run.folder().write(kind, self.writer, members)

    def store_payloads(self, kind: PackKind, payloads: Iterable[Payload]) -> tuple[list[str], list[int]]:
        """Gives their keys and sizes. Their bytes are let go here, before any wait for the database."""
        members = list(map(encode_payload, payloads))
        return self.store(kind, members), list(map(len, members))

    def send(self, commands: list[Command], settle: Callable[[list[Answer]], None]) -> None:
        """`settle` gets the answers, under the lock: now, or else from the `resend` that first gets through."""
        if commands:
            new_id = self.run.link.batcher.new_id
            for command in commands:
                command["id"] = new_id()
            self._unanswered = (commands, settle)
            self.resend()

    def resend(self) -> None:
        """Comes before any other work, so that nothing is built on a command whose fate is unknown."""
        if self._unanswered is not None:
            commands, settle = self._unanswered
            answers = self.run.link.batcher.submit(commands).result()
            self._unanswered = None
            with self.worker_state.lock:
                settle(answers)
        if self._needs_a_look:
            self.look()
        self.worker_state.require_usable()

    def refused(self, answer: Answer, rollout: HeldRollout | None = None, key: str | None = None) -> errors.Refusal:
        """Draws what follows from a refusal, and returns it."""
        refusal = errors.refusal_from(answer)
        if key is not None:
            self._refused_keys.append(key)
        if isinstance(refusal, errors.Fenced):
            self.worker_state.stopped = refusal
        elif rollout is not None and isinstance(refusal, _ATTEMPT_IS_OVER):
            self.worker_state.end(rollout, refusal)
        # A process that another has replaced hears `stale_attempt` first.
        self._needs_a_look |= isinstance(refusal, errors.StaleAttempt | errors.CheckpointDue)
        return refusal

    def condemn_refused(self) -> None:
        """No command names these payloads, and the collector leaves a live writer's alone."""
        keys, self._refused_keys = self._refused_keys, []
        if keys:
            self.send([{"op": "condemn", "run": self.run.name, "keys": keys}], lambda answers: None)

    def look(self) -> None:
        """Finds out whether this process is fenced, and whether a checkpoint awaits it."""
        shard, incarnation = self.writer.shard, self.writer.incarnation
        now = self.run.queries.shard_status(shard)
        self._needs_a_look = False
        fence: errors.Refusal | None = None
        if now.finished:
            fence = errors.StaleLaunch("the run is finished")
        elif now.launch != self.run.launch:
            fence = checks.mismatch(errors.StaleLaunch, "not the current launch", now.launch, self.run.launch)
        elif now.incarnation != incarnation:
            what = f"not the latest incarnation of {shard!r}"
            fence = checks.mismatch(errors.StaleIncarnation, what, now.incarnation, incarnation)
        self.worker_state.stopped = self.worker_state.stopped or fence
        self.due = None if fence or now.checkpoint is None else Due(now.checkpoint, now.weight_version, bool(now.last))
        if not fence and time.monotonic() >= self._next_contact:
            self._next_contact = time.monotonic() + SECONDS_BETWEEN_CONTACTS
            self.run.queries.note_contact(shard)
