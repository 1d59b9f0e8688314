"""Deciding which commands put Gym's rows into one rollout, given what the ledger had of it a moment ago.

Any number of processes write to a rollout, and none holds a lock. What keeps them apart is the call named `attempt`:
only one writer can seal it, only a `supersede` without carry removes it, and that names the attempt that its sender
saw. A writer whose view was out of date is refused, looks again and makes a new plan.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from prefix_ledger.client.link import RunLink
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Command
from prefix_ledger.integrations.gym.rows import ATTEMPT_CALL, GymAttempt, Row
from prefix_ledger.runtime.threads import Future

PATIENCE_SECONDS = 300.0  # longer than a checkpoint's usual timeout, after which it is aborted


@dataclass(eq=False)
class Write:
    """The rows of one `stage`, `record` or `record_failure`. They enter the ledger together."""

    attempt: GymAttempt
    model_call_id: str
    rows: list[Row]
    unless_failed: bool = False
    done: Future[None] = field(default_factory=Future)
    deadline: float = field(default_factory=lambda: time.monotonic() + PATIENCE_SECONDS)
    obstacle: errors.LedgerError | None = None  # why it had to wait, the last time that it did


@dataclass
class Seen:
    """A live rollout, with the admission digest of each sealed call."""

    shard: str
    attempt: int
    gym_attempt: int | None = None
    calls: dict[str, str] = field(default_factory=dict)


def superseded(attempt: GymAttempt, current: int | None) -> errors.StaleAttempt:
    details = {"expected": current, "actual": attempt.number}
    return errors.StaleAttempt(f"{attempt.rollout_id!r} is not Gym's current attempt at its rollout", details)


def is_new(write: Write, seen: Seen | None) -> bool:
    """False for a repeat. It raises for a write that can never be taken."""
    attempt, first = write.attempt, write.rows[0]
    if seen is None or seen.gym_attempt is None or seen.gym_attempt < attempt.number:
        return True
    if seen.gym_attempt > attempt.number:
        raise superseded(attempt, seen.gym_attempt)
    named = f"model call {write.model_call_id!r} of {attempt.rollout_id!r}"
    if first.call in seen.calls:
        if seen.calls[first.call] != first.admission:
            raise errors.UsageError(f"conflicting record for {named}: the ledger has it with other contents")
        return False
    failure = attempt.call("failure", write.model_call_id)
    if write.unless_failed and any(call.rpartition("/")[0] == failure for call in seen.calls):
        raise errors.UsageError(f"conflicting record for {named}: the ledger has it as failed")
    return True


def begin_and_seal(run: RunLink, rollout: str, attempt: int, row: Row, key: str) -> list[Command]:
    call = {"rollout": rollout, "attempt": attempt, "call": row.call}
    asked = {"admission": row.admission, "prompt_tokens": row.prompt_tokens, "max_tokens": max(row.tokens, 1)}
    stored = {"key": key, "bytes": len(row.member), "tokens": row.tokens, "digest": row.digest}
    uncut = {"prefix_tokens": 0, "prefix_digest": None, "finish_reason": "unknown"}
    return [
        run.command("begin", **call, **asked),
        run.command("seal", **call, **stored, **uncut, weight_version=row.weight_version, meta=row.meta or None),
    ]


class RolloutCommands:
    """One rollout's part of a transaction: writes of one Gym attempt, each for another model call."""

    def __init__(self, run: RunLink, shard: str, seen: Seen | None, writes: list[Write]) -> None:
        self._run, self.writes = run, writes
        gym = writes[0].attempt
        self.rollout, self.attempt = gym.rollout, 1 if seen is None else seen.attempt
        self.rows = [row for write in writes for row in write.rows]
        self._opening: list[Command] = []
        if seen is None:
            self._opening.append(self._command("admit", shard=shard))
        elif seen.gym_attempt is not None and seen.gym_attempt < gym.number:
            self._opening.append(self.supersede(carry=False, reason=f"Gym retried it as {gym.rollout_id}"))
            self.attempt += 1
        if seen is None or seen.gym_attempt != gym.number:
            self.rows.insert(0, Row.note(ATTEMPT_CALL, {"rollout_id": gym.rollout_id, "attempt": gym.number}))

    def _command(self, op: str, **fields: Any) -> Command:
        return self._run.command(op, rollout=self.rollout, **fields)

    def supersede(self, *, carry: bool, reason: str) -> Command:
        return self._command("supersede", attempt=self.attempt, carry=carry, reason=reason)

    def commands(self, keys: list[str]) -> list[Command]:
        sealing = (
            begin_and_seal(self._run, self.rollout, self.attempt, row, key)
            for row, key in zip(self.rows, keys, strict=True)
        )
        return [*self._opening, *(command for pair in sealing for command in pair)]
