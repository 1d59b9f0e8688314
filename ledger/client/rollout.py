"""One attempt at a rollout, on its home shard."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.call import AsyncCall, BaseCall, Call
from prefix_ledger.client.once_format import result_name
from prefix_ledger.client.sync_async import Steps, awaitable, blocking
from prefix_ledger.client.worker import complete, find, once
from prefix_ledger.client.worker.open_calls import Claim, FindEnding, OnMismatch, claim_calls
from prefix_ledger.client.worker.state import HeldCall, HeldRollout
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core.errors import UsageError
from prefix_ledger.runtime.cycle_collector import no_cycle_search

CallT = TypeVar("CallT", bound=BaseCall[Any])
RolloutT = TypeVar("RolloutT", bound="BaseRollout[Any]")


@dataclass(frozen=True, repr=False)
class CallRequest:
    """The arguments of `rollout.call`, for asking for many calls at once with `shard.calls`.

    `rollout` may be a name. It is then found, or admitted in the transaction that begins the call.
    """

    rollout: BaseRollout[Any] | str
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


def _claim_for(request: CallRequest, rollout: HeldRollout) -> Claim:
    if request.on_mismatch not in ("fail", "restart"):
        raise UsageError("on_mismatch must be 'fail' or 'restart'")
    if not isinstance(request.sampling, Mapping | None):
        raise UsageError(f"sampling must be a mapping of settings, not {type(request.sampling).__name__}")
    if not isinstance(request.name, str):
        raise UsageError("a call's name must be text")
    if result_name(request.name) is not None:
        raise UsageError(f"the name {request.name!r} is that of a result of `once`, and not free for a call")
    if request.ending is not None and not callable(request.ending):
        raise UsageError("ending must be a function of the ids")
    asked = HeldCall.asked(
        rollout,
        request.name,
        arguments.token_ids(request.prompt_ids),
        arguments.as_json(request.sampling or {}),
        arguments.number("max_tokens", request.max_tokens, least=1),
        arguments.number("weight_version", request.weight_version),
    )
    staleness = None if request.max_staleness is None else arguments.number("max_staleness", request.max_staleness)
    return Claim(asked, request.on_mismatch, staleness, arguments.names(request.continues), request.ending)


def handle_of(shard_writer: ShardWriter, held: HeldRollout, kind: type[RolloutT]) -> RolloutT:
    """Under the shard's lock. A rollout that is over keeps no handle, which would make a reference cycle."""
    handle: RolloutT = held.handle or kind(shard_writer, held)
    if held.over is None:
        held.handle = handle
    return handle


def open_calls(
    shard_writer: ShardWriter, requests: Sequence[CallRequest], kind: type[BaseRollout[Any]]
) -> Steps[list[Any]]:
    names = arguments.names([request.rollout for request in requests if isinstance(request.rollout, str)])
    found = yield from find.find(shard_writer, dict.fromkeys(names), admit=False)
    with shard_writer.worker_state.lock:
        named = {held.name: handle_of(shard_writer, held, kind) for held in found}
    rollouts = [named[each.rollout] if isinstance(each.rollout, str) else each.rollout for each in requests]
    with no_cycle_search(len(requests)):
        claims = [_claim_for(request, rollout._held) for request, rollout in zip(requests, rollouts, strict=True)]
        calls = yield from claim_calls(shard_writer, claims)
    handles = []
    with shard_writer.worker_state.lock:
        for request, rollout, call in zip(requests, rollouts, calls, strict=True):
            handles.append(call.handle or kind._call_type(shard_writer, call, rollout))
            call.handle = handles[-1] if call.rollout.over is None else None
            call.weight_version = max(call.weight_version, int(request.weight_version))
    return handles


def run_once(
    shard_writer: ShardWriter, name: str, rollouts: Sequence[RolloutT], function: Callable[[list[RolloutT]], Any]
) -> Steps[list[Any]]:
    handles = {rollout._held: rollout for rollout in rollouts}
    held = [rollout._held for rollout in rollouts]
    return (yield from once.once(shard_writer, name, held, lambda missing: function([handles[h] for h in missing])))


def _in_a_list(value: Any) -> Any:
    async def later() -> list[Any]:
        return [await value]

    return later() if inspect.isawaitable(value) else [value]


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

    @property
    def done(self) -> bool:
        """Whether it is complete. `call` and `once` then give what is stored."""
        return self._held.completed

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

        `on_mismatch="restart"` starts afresh where what was left does not fit the request, cannot be read, or has
        tokens from newer weights than `weight_version`.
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
        call: CallT = (yield from open_calls(self._shard_writer, [request], type(self)))[0]
        return call

    def _once(self, name: str, function: Callable[[], Any]) -> Steps[Any]:
        """Runs `function` and stores its result, which is JSON or bytes. From then on it gives the stored result.

        The function runs again if a call that came before it has changed, or after a crash between its return and the
        write. Under asyncio it may be a coroutine function.
        """
        if not callable(function):
            raise UsageError(f"once needs a function to call, not {type(function).__name__}")
        return (yield from run_once(self._shard_writer, name, [self], lambda _: _in_a_list(function())))[0]

    def _results(self) -> Steps[dict[str, Any]]:
        """What `once` has stored and would give now, by name."""
        yield from once.load_results(self._shard_writer, [self._held])
        return {name: result.value for name, result in dict(self._held.results).items()}

    def _completion(self, meta: Mapping[str, Any] | None, calls: Iterable[str] | None) -> complete.Completion:
        with self._shard_writer.worker_state.lock:
            names = self._held.default_calls() if calls is None else arguments.names(calls)
        return complete.Completion(self._held, arguments.as_json(meta), names)

    def _complete(self, meta: Mapping[str, Any] | None = None, *, calls: Iterable[str] | None = None) -> Steps[None]:
        """Hands the rollout to the trainer. Its trajectory is `calls`, by default all of them in order."""
        yield from complete.complete(self._shard_writer, [self._completion(meta, calls)])


class Rollout(BaseRollout[Call]):
    _call_type = Call
    call = blocking(BaseRollout[Call]._call)
    results = blocking(BaseRollout[Call]._results)
    once = blocking(BaseRollout[Call]._once)
    complete = blocking(BaseRollout[Call]._complete)


class AsyncRollout(BaseRollout[AsyncCall]):
    _call_type = AsyncCall
    call = awaitable(BaseRollout[AsyncCall]._call)
    results = awaitable(BaseRollout[AsyncCall]._results)
    once = awaitable(BaseRollout[AsyncCall]._once)
    complete = awaitable(BaseRollout[AsyncCall]._complete)
