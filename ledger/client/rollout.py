"""One attempt at a rollout, on its home shard."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.call import AsyncCall, BaseCall, Call
from prefix_ledger.client.sync_async import Steps, awaitable, blocking
from prefix_ledger.client.worker import complete
from prefix_ledger.client.worker.open_calls import Claim, FindEnding, OnMismatch, claim_calls
from prefix_ledger.client.worker.state import HeldCall, HeldRollout
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core.errors import UsageError
from prefix_ledger.runtime.cycle_collector import no_cycle_search

CallT = TypeVar("CallT", bound=BaseCall)


@dataclass(frozen=True, repr=False)
class CallRequest:
    """The arguments of `rollout.call`, for asking for many calls at once with `shard.calls`."""

    rollout: BaseRollout[Any]
    name: str
    prompt_ids: Any
    sampling: Mapping[str, Any] | None = None
    _: KW_ONLY
    max_tokens: int
    weight_version: int = 0
    on_mismatch: OnMismatch = "fail"
    max_staleness: int | None = None
    continues: Collection[str] = ()
    ending: FindEnding | None = None


def _claim_for(request: CallRequest) -> Claim:
    if request.on_mismatch not in ("fail", "restart"):
        raise UsageError("on_mismatch must be 'fail' or 'restart'")
    if not isinstance(request.sampling, Mapping | None):
        raise UsageError(f"sampling must be a mapping of settings, not {type(request.sampling).__name__}")
    if not isinstance(request.name, str):
        raise UsageError("a call's name must be text")
    if request.ending is not None and not callable(request.ending):
        raise UsageError("ending must be a function of the ids")
    asked = HeldCall.asked(
        request.rollout._held,
        request.name,
        arguments.token_ids(request.prompt_ids),
        arguments.as_json(request.sampling or {}),
        arguments.number("max_tokens", request.max_tokens, least=1),
        arguments.number("weight_version", request.weight_version),
    )
    staleness = None if request.max_staleness is None else arguments.number("max_staleness", request.max_staleness)
    return Claim(asked, request.on_mismatch, staleness, arguments.names(request.continues), request.ending)


def open_calls(shard_writer: ShardWriter, requests: Sequence[CallRequest]) -> Steps[list[Any]]:
    with no_cycle_search(len(requests)):
        calls = yield from claim_calls(shard_writer, [_claim_for(request) for request in requests])
    with shard_writer.worker_state.lock:
        for request, call in zip(requests, calls, strict=True):
            call.handle = call.handle or request.rollout._call_type(shard_writer, call)
            call.weight_version = max(call.weight_version, int(request.weight_version))
        return [call.handle for call in calls]


class BaseRollout(Generic[CallT]):
    _call_type: type[CallT]

    def __init__(self, shard_writer: ShardWriter, held: HeldRollout) -> None:
        self._shard_writer, self._held = shard_writer, held

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, attempt={self.attempt})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a rollout stays in its shard's process. Send its `name`")

    @property
    def name(self) -> str:
        return self._held.name

    @property
    def attempt(self) -> int:
        return self._held.attempt

    @property
    def meta(self) -> Mapping[str, Any] | None:
        """What `admit` was given."""
        return self._held.meta

    def _call(
        self,
        name: str,
        prompt_ids: Any,
        sampling: Mapping[str, Any] | None = None,
        *,
        max_tokens: int,
        weight_version: int = 0,
        on_mismatch: OnMismatch = "fail",
        max_staleness: int | None = None,
        continues: Collection[str] = (),
        ending: FindEnding | None = None,
    ) -> Steps[CallT]:
        """Begins the call, or continues it from what this attempt or an earlier one has of it.

        `on_mismatch="restart"` starts afresh where what was left does not fit the request or cannot be read.
        `max_staleness` restarts a prefix whose oldest weights are more than that many versions behind.
        `continues` names the sampling settings that the engine continues faithfully, though a plain request cannot.
        `ending(ids)` says whether a restored prefix had already ended, where only a tokenizer can tell.
        """
        request = CallRequest(
            self,
            name,
            prompt_ids,
            sampling,
            max_tokens=max_tokens,
            weight_version=weight_version,
            on_mismatch=on_mismatch,
            max_staleness=max_staleness,
            continues=continues,
            ending=ending,
        )
        call: CallT = (yield from open_calls(self._shard_writer, [request]))[0]
        return call

    def _completion(self, meta: Mapping[str, Any] | None, calls: Iterable[str] | None) -> complete.Completion:
        with self._shard_writer.worker_state.lock:
            names = complete.default_calls(self._held) if calls is None else arguments.names(calls)
        return complete.Completion(self._held, arguments.as_json(meta), names)

    def _complete(self, meta: Mapping[str, Any] | None = None, *, calls: Iterable[str] | None = None) -> Steps[None]:
        """Hands the rollout to the trainer. Its trajectory is `calls`, by default all of them in order."""
        yield from complete.complete(self._shard_writer, [self._completion(meta, calls)])


class Rollout(BaseRollout[Call]):
    _call_type = Call
    call = blocking(BaseRollout[Call]._call)
    complete = blocking(BaseRollout[Call]._complete)


class AsyncRollout(BaseRollout[AsyncCall]):
    _call_type = AsyncCall
    call = awaitable(BaseRollout[AsyncCall]._call)
    complete = awaitable(BaseRollout[AsyncCall]._complete)
