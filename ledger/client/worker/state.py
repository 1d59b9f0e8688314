"""A shard's rollouts and calls in memory.

Only the shard's thread changes them, except for the fields that are marked as the caller's. Other threads may read any
field, and copy a dict before they go through it.
"""

from __future__ import annotations

import threading
import weakref
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from prefix_ledger.client.results import CallResult
from prefix_ledger.client.worker.token_buffer import TokenBuffer
from prefix_ledger.core.errors import LedgerError, RolloutComplete, StaleAttempt
from prefix_ledger.core.once_format import StoredResult, result_name
from prefix_ledger.core.resume import Ending, Terms, weights_regressed
from prefix_ledger.stores.chains import Expected, Pieces, TerminalRow
from prefix_ledger.stores.payload import Payload, PromptPart, TokenDigest

# consumed: the ledger has handed it over, and its payloads are not yet read and verified, or are partly hidden.
# dropped: it will never be sealed, because it restarted or its attempt is over.
Stage = Literal["consumed", "running", "sealing", "sealed", "dropped"]


class Stored(NamedTuple):
    """What the ledger says that the store has of a call, and the digest of the prompt that it follows."""

    expected: Expected
    ending: Ending | None
    prompt_digest: TokenDigest


@dataclass(slots=True, eq=False, repr=False, weakref_slot=True)
class RolloutState:
    name: str
    attempt: int
    meta: Mapping[str, Any] | None
    left: dict[str, bool]  # the calls that earlier attempts left, oldest first, and whether each is sealed
    calls: dict[str, CallState] = field(default_factory=dict)
    last_sealed: CallState | None = None
    over: LedgerError | None = None  # why this attempt takes no more work
    completed: bool = False
    completion_meta: Mapping[str, Any] | None = None
    admitted: bool = True  # if not, its first `begin` admits it
    handed_out: bool = False
    terminal_rows: dict[str, Any] | None = None  # the ledger's, by call, once they have been needed
    results: dict[str, StoredResult] = field(default_factory=dict)  # those that this attempt stored or found valid
    compared: set[str] = field(default_factory=set)  # the results whose settings need no further look, as calls
    # The calls that a stored result's function made, by the number of calls that this attempt had asked for by then.
    # Those that were asked for while the rollout was complete are under 0.
    inside_results: dict[int, list[str]] = field(default_factory=dict)
    handle: weakref.ref[Any] | None = None  # the caller's

    def default_calls(self) -> list[str]:
        """Those that this attempt asked for, after the sealed ones that came before its first.

        An agent that restored its own state skips its earlier turns, and they belong to the trajectory. One that
        replays them and then stops sooner than last time has left the later ones behind.
        """
        earlier, asked = [], self.asked_calls()
        for name, sealed in self.left.copy().items():
            if name in asked:
                break
            if sealed and result_name(name) is None:
                earlier.append(name)
        return [*earlier, *asked]

    def asked_calls(self) -> dict[str, None]:
        """In order, with those that a function would have asked for had its result not been stored."""
        names = list(self.calls.copy())
        for place, inner in sorted(self.inside_results.copy().items(), reverse=True):
            names[place:place] = [name for name in inner if self.left.get(name)]
        return dict.fromkeys(names)


@dataclass(slots=True, eq=False, repr=False)
class CallState:
    rollout: RolloutState
    name: str
    terms: Terms
    sampling: Mapping[str, Any]
    weight_version: int  # the caller's: that of the tokens to come
    prompt: Pieces
    prompt_part: PromptPart  # as its terminal row has it, or will
    digest: TokenDigest  # of the prompt and the durable tokens
    stage: Stage = "running"
    buffer: TokenBuffer = field(default_factory=TokenBuffer)  # the caller appends to it
    durable: int = 0
    durable_digest: str | None = None
    durable_prompt_arrays: object = None
    final_tokens: int = 0  # while `sealing`
    stored: Stored | None = None  # while `consumed`
    hidden_version: int | None = None  # the newest, while its buffer leaves out tokens of weights not yet rebuilt
    unversioned: bool = False  # the caller gave no weight version
    result: CallResult | None = None
    # The caller's. The shard's threads never take the lock, which is only for callers that append at once.
    handle: weakref.ref[Any] | None = None
    append_lock: threading.RLock = field(default_factory=threading.RLock)
    appending: bool = False
    has_ended: bool = False  # its seal is to follow

    @classmethod
    def asked(
        cls,
        name: str,
        rollout: RolloutState,
        prompt: array[int],
        digest: TokenDigest,
        terms: Terms,
        sampling: Any,
        weight_version: int | None,
    ) -> CallState:
        context, part = Pieces(), PromptPart(None, None, 0, prompt)
        if (base := rollout.last_sealed) is not None and base.name != name:
            covered = base.prompt.plus(base.buffer.ids)
            if shared := covered.shared_with(prompt):
                context = covered.head(shared)
                part = PromptPart(base.name, base.durable_digest, shared, prompt[shared:])
        whole, unversioned = context.plus(part.ids), weight_version is None
        return cls(rollout, name, terms, sampling, weight_version or 0, whole, part, digest, unversioned=unversioned)

    def __str__(self) -> str:
        return f"call {self.name!r} of {self.rollout.name!r}"

    @property
    def tokens(self) -> int:
        """An `append` that races with the seal may add more to the buffer. It raises, and those do not count."""
        return self.final_tokens if self.stage == "sealing" else len(self.buffer.ids)

    @property
    def tokens_to_cut(self) -> int:
        tokens = self.tokens  # read first, since `append` sets `has_ended` first
        return tokens - 1 if self.has_ended else tokens

    @property
    def newest_version(self) -> int:
        newest = self.hidden_version or self.buffer.newest_version(self.tokens)
        return self.weight_version if newest is None else newest

    def why_dropped(self) -> LedgerError:
        return self.rollout.over or StaleAttempt(f"{self} was asked for again and restarted. Use the newer handle")

    def why_not_running(self) -> LedgerError | None:
        """None if it is running, sealed or being sealed."""
        if self.stage == "consumed" and self.hidden_version is not None:
            return weights_regressed(str(self), self.hidden_version, self.weight_version)
        return self.why_dropped() if self.stage == "dropped" else None

    def terminal_row(self, tokens: int, prompt_arrays: Any) -> Payload:
        payload = self.buffer.payload(0, tokens, prompt_arrays)
        payload.prompt = self.prompt_part
        return payload


class WorkerState:
    def __init__(self) -> None:
        self.rollouts: dict[str, RolloutState] = {}
        self.complete: weakref.WeakSet[RolloutState] = weakref.WeakSet()  # for as long as a handle has them
        self.running: dict[CallState, None] = {}  # what a fragment lists: begun or consumed, and not sealed

    def unflushed(self) -> dict[CallState, int]:
        """The calls that have tokens which are not durable, each with its length."""
        return {call: tokens for call in self.running.copy() if (tokens := call.tokens_to_cut) > call.durable}

    def drop(self, call: CallState) -> None:
        self.running.pop(call, None)
        if call.stage != "sealed":
            call.stage = "dropped"

    def note_sealed(self, call: CallState, row: Payload, digest: str, ending: Ending) -> None:
        self.running.pop(call, None)
        call.durable, call.durable_digest, call.buffer = len(row.ids), digest, TokenBuffer.sharing(row)
        call.result, call.stage = CallResult(call.name, TerminalRow(call.prompt, row), ending), "sealed"
        if call.rollout.over is None:
            call.rollout.last_sealed = call

    def note_complete(self, rollout: RolloutState, meta: Mapping[str, Any] | None) -> None:
        rollout.completed, rollout.completion_meta = True, meta
        self.complete.add(rollout)
        self.end(rollout, RolloutComplete(f"{rollout.name!r} is complete"))

    def end(self, rollout: RolloutState, why: LedgerError) -> None:
        """It leaves no reference cycle, since many trainers switch the cycle collector off."""
        rollout.over = why
        for call in rollout.calls.values():
            self.drop(call)
        rollout.calls, rollout.last_sealed, rollout.results, rollout.terminal_rows = {}, None, {}, None
        if self.rollouts.get(rollout.name) is rollout:
            del self.rollouts[rollout.name]
