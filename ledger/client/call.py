"""One model call of a rollout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.results import CallResult
from prefix_ledger.client.sync_async import Steps, awaitable, blocking
from prefix_ledger.client.worker import seal
from prefix_ledger.client.worker.state import HeldCall
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.resume import Ending, after_prefix

if TYPE_CHECKING:
    from prefix_ledger.client.rollout import AsyncRollout, BaseRollout, Rollout  # noqa: F401

RolloutT = TypeVar("RolloutT", bound="BaseRollout[Any]")


class BaseCall(Generic[RolloutT]):
    __slots__ = ("_held", "_shard_writer", "rollout")

    def __init__(self, shard_writer: ShardWriter, held: HeldCall, rollout: RolloutT) -> None:
        self._shard_writer, self._held, self.rollout = shard_writer, held, rollout

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._held.rollout.name!r}, {self.name!r}, tokens={self.tokens})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a call stays in its shard's process. Its `result` can be pickled")

    @property
    def name(self) -> str:
        return self._held.name

    @property
    def ids(self) -> list[int]:
        """All ids generated so far, in any attempt. Give the engine the prompt followed by these."""
        return self._held.buffer.ids.tolist()

    @property
    def logprobs(self) -> list[float]:
        return self._held.buffer.logprobs.tolist()

    @property
    def tokens(self) -> int:
        return len(self._held.buffer)

    @property
    def remaining(self) -> int:
        """How many more tokens the budget allows."""
        return 0 if self.done else self._held.terms.max_tokens - self.tokens

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings for the engine now: as given, with `min_tokens` and any budget less the tokens so far."""
        return after_prefix(self._held.sampling, self.tokens)

    @property
    def done(self) -> bool:
        return self._held.result is not None

    @property
    def result(self) -> CallResult:
        if self._held.result is None:
            raise errors.UsageError(f"call {self.name!r} has no result until it is sealed")
        return self._held.result

    def append(
        self, ids: Any, logprobs: Any, *, weight_version: int | None = None, arrays: Mapping[str, Any] | None = None
    ) -> None:
        """Adds generated tokens, all or none, in memory only. `weight_version` is by default the last one given.

        `arrays` are per-token arrays, such as routed experts. A call has the same ones for all its tokens.
        """
        # This runs for each token of each call, between two steps of the engine, so it does nothing twice.
        new_ids, new_logprobs = arguments.token_ids(ids), arguments.log_probabilities(logprobs)
        if (count := len(new_ids)) != len(new_logprobs):
            raise errors.UsageError(f"{count} ids came with {len(new_logprobs)} log-probabilities")
        call, shard_writer, worker_state = self._held, self._shard_writer, self._shard_writer.worker_state
        version = call.weight_version if weight_version is None else arguments.number("weight_version", weight_version)
        columns = None
        if arrays is not None:
            arguments.require("arrays", arrays, Mapping, "a mapping from name to array")
            columns = {name: arguments.per_token_array(name, rows, count) for name, rows in arrays.items()}
        with worker_state.lock:
            worker_state.require_usable(call.rollout)
            buffer = call.buffer
            tokens, previous = len(buffer.ids) + count, buffer.newest_version
            self._check_fits(tokens, version, previous)
            if not count:
                return
            buffer.append(new_ids, new_logprobs, version, columns)
            call.weight_version = version
            worker_state.unflushed[call] = None
            unflushed = tokens - call.durable
            weights_changed = previous != version and unflushed > count
            if weights_changed or unflushed >= shard_writer.flush_tokens:
                if not worker_state.urgent:
                    shard_writer.wake()
                worker_state.urgent[call] = None

    def _check_fits(self, tokens: int, version: int, previous: int | None) -> None:
        call = self._held
        if call.stage != "running":
            raise errors.AlreadySealed(f"call {call.name!r} is sealed, or being sealed")
        if tokens > call.terms.max_tokens:
            raise errors.OverBudget(
                f"{tokens} tokens are more than the {call.terms.max_tokens} that call {call.name!r} may have",
                {"expected": call.terms.max_tokens, "actual": tokens},
            )
        if previous is not None and version < previous:
            raise errors.WeightsRegressed(
                f"call {call.name!r} has tokens from weight version {previous}, newer than {version}",
                {"expected": previous, "actual": version},
            )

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
        arguments.require("complete", complete, bool | Mapping, "True, False or the rollout's meta")
        ending = Ending(finish_reason, stop_reason, reasoning_tokens, meta)
        if complete is False:
            yield from seal.seal(self._shard_writer, [(self._held, ending)])
        else:
            completion = self.rollout._completion(None if complete is True else complete, None)
            yield from seal.seal_and_complete(self._shard_writer, self._held, ending, completion)
        return self.result


class Call(BaseCall["Rollout"]):
    __slots__ = ()
    seal = blocking(BaseCall["Rollout"]._seal)


class AsyncCall(BaseCall["AsyncRollout"]):
    __slots__ = ()
    seal = awaitable(BaseCall["AsyncRollout"]._seal)
