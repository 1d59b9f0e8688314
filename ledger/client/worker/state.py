"""What a shard holds in memory: its rollouts and their calls. The lock of `WorkerState` guards all of it."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from prefix_ledger.client.once_format import StoredResult, result_name
from prefix_ledger.client.results import CallResult
from prefix_ledger.client.worker.token_buffer import TokenBuffer
from prefix_ledger.core.errors import LedgerError, RolloutComplete
from prefix_ledger.core.resume import Ending, Terms
from prefix_ledger.stores.chains import Expected, Pieces, TerminalRow
from prefix_ledger.stores.payload import Payload, PromptPart, TokenDigest

# consumed: the ledger has handed it over, and its payloads are not yet read and verified.
Stage = Literal["consumed", "running", "sealing", "sealed"]


@dataclass(slots=True, eq=False, repr=False)
class HeldRollout:
    name: str
    attempt: int
    meta: Mapping[str, Any] | None
    left: dict[str, bool]  # the calls that earlier attempts left, oldest first, and whether each is sealed
    calls: dict[str, HeldCall] = field(default_factory=dict)
    last_sealed: HeldCall | None = None
    over: LedgerError | None = None  # why this attempt takes no more work
    completed: bool = False
    completion_meta: Mapping[str, Any] | None = None
    admitted: bool = True  # if not, its first `begin` admits it
    terminal_rows: dict[str, Any] | None = None  # the ledger's, by call, once they have been needed
    results: dict[str, StoredResult] = field(default_factory=dict)  # those that this attempt stored or found valid
    handle: Any = None

    def default_calls(self) -> list[str]:
        """Those that this attempt asked for, after the sealed ones that came before its first.

        An agent that restored its own state skips its earlier turns, and they belong to the trajectory. One that
        replays them and then stops sooner than last time has left the later ones behind.
        """
        earlier = []
        for name, sealed in self.left.items():
            if name in self.calls:
                break
            if sealed and result_name(name) is None:
                earlier.append(name)
        return [*earlier, *self.calls]


@dataclass(slots=True, eq=False, repr=False)
class HeldCall:
    rollout: HeldRollout
    name: str
    terms: Terms
    sampling: Mapping[str, Any]
    weight_version: int
    prompt: Pieces
    prompt_part: PromptPart  # as its terminal row has it, or will
    digest: TokenDigest  # of the prompt and the durable tokens; of the prompt alone while `consumed`
    stage: Stage = "running"
    buffer: TokenBuffer = field(default_factory=TokenBuffer)
    durable: int = 0
    durable_digest: str | None = None
    left: tuple[Expected, Ending | None] | None = None  # what `consume` answered, with the ending if it is sealed
    result: CallResult | None = None
    handle: Any = None

    @classmethod
    def asked(
        cls, rollout: HeldRollout, name: str, prompt: array[int], sampling: Any, max_tokens: int, weight_version: int
    ) -> HeldCall:
        digest = TokenDigest(prompt)
        terms = Terms.of(len(prompt), digest.hexdigest(), max_tokens, sampling)
        context, part = Pieces(), PromptPart(None, None, 0, prompt)
        if (base := rollout.last_sealed) is not None:
            covered = base.prompt.plus(base.buffer.ids)
            if shared := covered.shared_with(prompt):
                context, part = (
                    covered.head(shared),
                    PromptPart(base.name, base.durable_digest, shared, prompt[shared:]),
                )
        return cls(rollout, name, terms, sampling, weight_version, context.plus(part.ids), part, digest)

    @property
    def newest_version(self) -> int:
        newest = self.buffer.newest_version
        return self.weight_version if newest is None else newest

    def terminal_row(self) -> Payload:
        payload = self.buffer.whole()
        payload.prompt = self.prompt_part
        return payload


class WorkerState:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.rollouts: dict[str, HeldRollout] = {}
        self.running: dict[HeldCall, None] = {}  # the active cut index: claimed, and not sealed
        self.unflushed: dict[HeldCall, None] = {}
        self.urgent: dict[HeldCall, None] = {}  # due for a cut before the next timed flush
        self.stopped: LedgerError | None = None  # the shard is fenced or closed

    def require_usable(self, rollout: HeldRollout | None = None) -> None:
        if error := self.stopped or (rollout.over if rollout else None):
            raise type(error)(error.message, error.details)  # a fresh one, or its traceback would grow for ever

    def drop(self, call: HeldCall) -> None:
        for index in (self.running, self.unflushed, self.urgent):
            index.pop(call, None)

    def note_sealed(self, call: HeldCall, row: Payload, digest: str, ending: Ending) -> None:
        self.drop(call)
        call.stage, call.durable, call.durable_digest = "sealed", len(row.ids), digest
        call.result = CallResult(call.name, TerminalRow(call.prompt, row), ending)
        if call.rollout.over is None:
            call.rollout.last_sealed = call

    def carry_over(self, rollout: HeldRollout, attempt: int) -> None:
        """The shard has superseded its own attempt. The new one holds none of the calls that were running."""
        rollout.attempt = attempt
        for call in [call for call in rollout.calls.values() if call.stage != "sealed"]:
            self.drop(rollout.calls.pop(call.name))
            if call.durable:
                rollout.left.setdefault(call.name, False)

    def note_complete(self, rollout: HeldRollout, meta: Mapping[str, Any] | None) -> None:
        rollout.completed, rollout.completion_meta = True, meta
        self.end(rollout, RolloutComplete(f"{rollout.name!r} is complete"))

    def end(self, rollout: HeldRollout, why: LedgerError) -> None:
        rollout.over = why
        for call in rollout.calls.values():
            self.drop(call)
            call.handle = None  # no cycle is left, since many trainers switch the cycle collector off
        rollout.calls, rollout.last_sealed, rollout.handle = {}, None, None
        rollout.results, rollout.terminal_rows = {}, None
        if self.rollouts.get(rollout.name) is rollout:
            del self.rollouts[rollout.name]
