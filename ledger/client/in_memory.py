"""The rollouts that go on in memory alone, because they needed the ledger during an outage.

The caller's handles stay the same, and get new states. The shard's thread keeps the old ones, since it may still be
in the middle of the operation that the caller gave up on. A rollout never returns to the ledger, and whatever the
ledger had of it is forgotten there, so that a restart cannot take that for what the job went on to learn from.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from prefix_ledger.client.learner import Learner
from prefix_ledger.client.protection import Protection
from prefix_ledger.client.results import CallResult
from prefix_ledger.client.sync_async import Steps, offload, wait
from prefix_ledger.client.worker.operations.open_calls import Opening
from prefix_ledger.client.worker.state import CallState, RolloutState
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors, resume
from prefix_ledger.core.once_format import StoredResult
from prefix_ledger.core.resume import Ending, Left, Restart
from prefix_ledger.stores.chains import TerminalRow

if TYPE_CHECKING:
    from prefix_ledger.client.rollout import BaseRollout

_NEVER_CUT = 2**62  # as a call's count of durable tokens, so that no append asks for a flush
_FORGOTTEN_AT_ONCE = 4096


class InMemory(RolloutState):
    __slots__ = ()


class Memory:
    """`learner` is given where stored batches are learned from in order, so that forgetting one ends the redo.

    A rollout can be asked for by its name until it is complete, or with `keeps_complete` until it is retired.
    """

    def __init__(self, writer: ShardWriter, protection: Protection, learner: Learner | None = None) -> None:
        self._writer, self.protection, self._learner = writer, protection, learner
        self.keeps_complete, self.forgets_complete = False, True
        self.rollouts: dict[str, RolloutState] = {}
        self._to_forget: list[str] = []

    def under_way(self) -> list[RolloutState]:
        known = self._writer._sender.state.rollouts.copy() | self.rollouts
        return [rollout for rollout in known.values() if not rollout.completed]

    def find(self, name: str, meta: Mapping[str, Any] | None) -> RolloutState:
        """One that the shard is running stays in the ledger for as long as it needs no answer from there."""
        self._writer.require_usable()
        known = self.rollouts.get(name) or self._writer._sender.state.rollouts.get(name)
        return known or self._add(InMemory(name, 1, meta, {}))

    def _add(self, rollout: InMemory) -> InMemory:
        self.rollouts[rollout.name] = rollout
        self._to_forget.append(rollout.name)
        self.protection.catch_up_with(self._forget)
        return rollout

    def take_over(self, handle: BaseRollout[Any]) -> None:
        """It keeps the calls and results that this attempt has had. The others cannot be read, and are made again."""
        old = handle._state
        if isinstance(old, InMemory):
            return
        self._writer.require_usable(None if old.completed else old)
        new = InMemory(old.name, old.attempt, old.meta, {}, results=old.results.copy(), handle=old.handle)
        for name, call in old.calls.copy().items():
            held = call.handle() if call.handle else None
            if call.stage == "dropped" or (call.stage == "consumed" and held is None):
                continue
            stage: Any = "sealed" if call.result else "running"
            # Sharing the buffer loses no token that another thread is appending. One that hides tokens takes none.
            buffer = call.buffer.up_to(call.weight_version) if call.stage == "consumed" else call.buffer
            own = {"stored": None, "hidden_version": None, "durable": _NEVER_CUT}
            new.calls[name] = replace(call, rollout=new, stage=stage, buffer=buffer, **own)  # type: ignore[arg-type]
            if held is not None:
                held._state = new.calls[name]
        handle._state = self._add(new)

    def open(self, opening: Opening) -> CallState:
        """By the same resume rules as a stored call."""
        asked, policy = opening.asked, opening.policy
        rollout = asked.rollout
        self._writer.require_usable(rollout)
        if (call := rollout.calls.get(asked.name)) is not None:
            buffer = call.buffer
            newest = buffer.newest_version(len(buffer)) or 0
            problem = resume.conflict(str(call), call.terms, newest, asked.terms, policy.weight_version)
            left = Left(buffer.ids, buffer.oldest_version, call.stage == "sealed", problem)
            verdict = Restart("") if problem and not buffer.ids else resume.decide(asked.terms, policy, left)
            if isinstance(verdict, errors.LedgerError):
                raise verdict
            if isinstance(verdict, Ending):
                self.seal(call, verdict)
            if not isinstance(verdict, Restart):
                return call
            call.stage = "dropped"
            rollout.results = {name: each for name, each in rollout.results.items() if call.name not in each.calls}
        asked.durable, rollout.calls[asked.name], rollout.completed = _NEVER_CUT, asked, False
        return asked

    def seal(self, call: CallState, ending: Ending) -> None:
        self._writer.require_usable(call.rollout)
        if refusal := call.why_not_running():
            raise refusal
        if call.result is None:
            call.stage = "sealed"
            row = call.terminal_row(len(call.buffer), call.buffer.prompt_arrays)
            call.result, call.rollout.last_sealed = CallResult(call.name, TerminalRow(call.prompt, row), ending), call

    def once(
        self, name: str, rollouts: Sequence[BaseRollout[Any]], function: Callable[[list[Any]], Any]
    ) -> Steps[list[Any]]:
        self._writer.require_usable()
        if missing := [each for each in dict.fromkeys(rollouts) if name not in each._state.results]:
            values = function(missing)
            for each, value in zip(missing, (yield values) if inspect.isawaitable(values) else values, strict=True):
                each._state.results.setdefault(name, StoredResult.of(value, list(each._state.calls), [], ""))
        return [each._state.results[name].value for each in rollouts]

    def complete(self, rollout: RolloutState) -> None:
        self._writer.require_usable(rollout)
        rollout.completed = True
        if not self.keeps_complete:
            self.let_go([rollout.name])

    def let_go(self, names: Iterable[str]) -> None:
        """It leaves no reference cycle, since many trainers switch the cycle collector off."""
        for name in names:
            if rollout := self.rollouts.pop(name, None):
                rollout.calls, rollout.last_sealed = {}, None

    def _forget(self) -> Steps[None]:
        run = self._writer.run
        while names := self._to_forget[:_FORGOTTEN_AT_ONCE]:
            if self._learner:
                yield from self._learner.before_restarting(names)
            rows = yield from offload(run.redo_queries.contents, names)
            rows = [row for row in rows if row.calls and (self.forgets_complete or not row.complete)]
            fields = {"carry": False, "reason": "it went on in memory during an outage"}
            commands = [run.command("supersede", rollout=r.rollout, attempt=r.attempt, **fields) for r in rows]
            if commands:  # a refusal means that the trainer has retired it meanwhile
                yield from wait(run.link.batcher.submit(commands))
            del self._to_forget[: len(names)]
