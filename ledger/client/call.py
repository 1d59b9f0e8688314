"""One model call of a rollout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.results import CallResult
from prefix_ledger.client.sync_async import Steps, awaitable, blocking
from prefix_ledger.client.worker.operations import seal
from prefix_ledger.client.worker.state import CallState
from prefix_ledger.core import errors
from prefix_ledger.core.resume import Ending, after_prefix, weights_regressed
from prefix_ledger.stores.payload import Span

if TYPE_CHECKING:
    from prefix_ledger.client.rollout import AsyncRollout, BaseRollout, Rollout  # noqa: F401

RolloutT = TypeVar("RolloutT", bound="BaseRollout[Any]")


class BaseCall(Generic[RolloutT]):
    __slots__ = ("__weakref__", "_state", "_writer", "rollout")

    def __init__(self, state: CallState, rollout: RolloutT) -> None:
        self._writer, self._state, self.rollout = rollout._writer, state, rollout

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._state.rollout.name!r}, {self.name!r}, tokens={self.tokens})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a call stays in its shard's process. Its `result` can be pickled")

    @property
    def name(self) -> str:
        return self._state.name

    @property
    def ids(self) -> list[int]:
        """All ids generated so far, in any attempt. Give the engine the prompt followed by these."""
        return self._state.buffer.ids.tolist()

    @property
    def logprobs(self) -> list[float]:
        buffer = self._state.buffer
        return buffer.logprobs[: len(buffer)].tolist()

    @property
    def spans(self) -> list[Span]:
        """Which weight version generated which of `ids`."""
        return self._state.buffer.spans(0, self.tokens)

    @property
    def prompt_arrays(self) -> Mapping[str, Any]:
        """What `set_prompt_arrays` was last given, in any attempt."""
        return self._state.buffer.prompt_arrays or {}

    @property
    def tokens(self) -> int:
        return len(self._state.buffer)

    @property
    def remaining(self) -> int:
        """How many more tokens the budget allows."""
        return 0 if self.done else self._state.terms.max_tokens - self.tokens

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings for the engine now: as given, with `min_tokens` and any budget less the tokens so far."""
        return after_prefix(self._state.sampling, self.tokens)

    @property
    def done(self) -> bool:
        return self._state.result is not None

    @property
    def result(self) -> CallResult:
        if self._state.result is None:
            raise errors.UsageError(f"call {self.name!r} has no result until it is sealed")
        return self._state.result

    def append(
        self,
        ids: Any,
        logprobs: Any,
        *,
        weight_version: int | None = None,
        arrays: Mapping[str, Any] | None = None,
        last: bool = False,
    ) -> None:
        """Adds generated tokens, all or none, in memory only. `weight_version` is by default the last one given.

        `arrays` are per-token arrays, such as routed experts. A call has the same ones for all its tokens.
        `last` says that these end the call. Only the seal then saves its final token, so that no restart can find that
        token in a prefix and go on past it.
        """
        # This runs for each token of each call, between two steps of the engine, so it does nothing twice.
        new_ids, new_logprobs = arguments.token_ids(ids), arguments.log_probabilities(logprobs)
        if (count := len(new_ids)) != len(new_logprobs):
            raise errors.UsageError(f"{count} ids came with {len(new_logprobs)} log-probabilities")
        call, writer = self._state, self._writer
        version = call.weight_version if weight_version is None else arguments.number("weight_version", weight_version)
        columns = None if arrays is None else arguments.per_token_arrays("arrays", arrays, count)
        with call.append_lock:
            if call.appending:
                raise errors.UsageError(f"a signal handler cannot append to {call} while it interrupts an append to it")
            try:
                call.appending = True
                buffer = call.buffer
                if call.stage != "running" or writer.poller.stopped:
                    self._refuse()
                tokens = len(buffer.ids) + count
                previous = buffer.newest_version(tokens - count)
                if tokens > call.terms.max_tokens:
                    raise errors.OverBudget(
                        f"{tokens} tokens are more than the {call.terms.max_tokens} that {call} may have",
                        {"expected": call.terms.max_tokens, "actual": tokens},
                    )
                if previous is not None and version < previous:
                    if weight_version is not None:
                        raise weights_regressed(str(call), previous, version)
                    version = previous  # an interrupt fell between the next two statements
                call.has_ended = last
                if count:
                    buffer.append(new_ids, new_logprobs, version, columns)
                    call.weight_version = version
                    if version != previous and weight_version is not None:
                        writer.note_version(version)
            finally:
                call.appending = False
        if call.stage != "running":  # another thread or a signal handler has sealed it, perhaps without these
            self._refuse()
        unflushed = tokens - call.durable
        if unflushed >= writer.flush_tokens or (previous != version and unflushed > count):
            writer.flush_soon(call)

    def set_prompt_arrays(self, arrays: Mapping[str, Any]) -> None:
        """Keeps per-token arrays for the prompt, such as its routed experts. They are stored with the next tokens.

        With fewer rows than the prompt has tokens, they are for its last ones. They replace any given before.
        """
        call, given = self._state, arguments.per_token_arrays("arrays", arrays, None)
        counts = set(map(len, given.values()))
        if len(counts) != 1 or max(counts) > call.terms.prompt_tokens:
            raise errors.UsageError(
                f"the arrays for a prompt must have one number of rows, at most its {call.terms.prompt_tokens} tokens"
            )
        if call.stage != "running" or self._writer.poller.stopped:
            self._refuse()
        call.buffer.prompt_arrays = {name: rows.copy() for name, rows in given.items()}

    def _refuse(self) -> NoReturn:
        call = self._state
        self._writer.require_usable(call.rollout)
        if refusal := call.why_not_running():
            raise refusal
        raise errors.AlreadySealed(f"{call} is sealed, or being sealed")

    def _seal(
        self,
        finish_reason: str,
        *,
        stop_reason: str | int | None = None,
        reasoning_tokens: int | None = None,
        meta: Mapping[str, Any] | None = None,
        complete: bool | Mapping[str, Any] = False,
    ) -> Steps[CallResult]:
        """Ends the call, and returns once its whole output is durable. Safe to repeat after an error.

        `complete` also completes the rollout, in the same transaction. A mapping is the `meta` of that.
        """
        complete = complete if isinstance(complete, Mapping) else arguments.as_json(complete)
        arguments.require("complete", complete, bool | Mapping, "True, False or the rollout's meta")
        ending = Ending(finish_reason, stop_reason, reasoning_tokens, meta)
        rollout, shard = self.rollout, self.rollout._shard
        if complete is False:
            yield from shard._seal_each({self: ending})
            return self.result
        completion = rollout._completion(None if complete is True else complete, None)
        if not (
            yield from rollout._durably(lambda: seal.seal_and_complete(self._writer, self._state, ending, completion))
        ):
            shard._memory.seal(self._state, ending)
            shard._memory.complete(rollout._state)
        return self.result


class Call(BaseCall["Rollout"]):
    __slots__ = ()
    seal = blocking(BaseCall["Rollout"]._seal)


class AsyncCall(BaseCall["AsyncRollout"]):
    __slots__ = ()
    seal = awaitable(BaseCall["AsyncRollout"]._seal)
