"""One attempt at a rollout, on its home shard."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, KeysView, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args

from prefix_ledger.client import arguments
from prefix_ledger.client.call import AsyncCall, BaseCall, Call
from prefix_ledger.client.in_memory import InMemory
from prefix_ledger.client.sync_async import Steps, awaitable, blocking, when_ready
from prefix_ledger.client.worker.operations import attempts, complete, once
from prefix_ledger.client.worker.operations.open_calls import Opening, open_calls
from prefix_ledger.client.worker.state import CallState, RolloutState
from prefix_ledger.core.errors import UsageError
from prefix_ledger.core.once_format import result_name
from prefix_ledger.core.resume import FindEnding, OnMismatch, Policy, Terms
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from prefix_ledger.stores.payload import TokenDigest

if TYPE_CHECKING:
    from prefix_ledger.client.shard import BaseShard

T = TypeVar("T")
CallT = TypeVar("CallT", bound=BaseCall[Any])
RolloutT = TypeVar("RolloutT", bound="BaseRollout[Any]")


class _Unstated(int):
    """The weight version of a call that gives none. It counts as 0, but says nothing of which weights made a token."""


_UNSTATED = _Unstated(0)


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
    weight_version: int = _UNSTATED
    on_mismatch: OnMismatch = "auto"
    max_staleness: int | None = None
    continues: Collection[str] = ()
    ending: FindEnding | None = None
    media: Any = None


def _checked(request: CallRequest) -> Callable[[RolloutState], Opening]:
    """Refuses what is wrong before any rollout is looked up. What it gives makes the request for the one found."""
    arguments.require("a call's name", request.name, str, "text")
    name = arguments.field("call", request.name)
    if result_name(name) is not None:
        raise UsageError("the name is that of a result of `once`, and not free for a call")
    if not isinstance(request.on_mismatch, str) or request.on_mismatch not in get_args(OnMismatch):
        raise UsageError("on_mismatch must be 'auto', 'fail' or 'restart'")
    arguments.require("sampling", request.sampling, Mapping | None, "a mapping of settings")
    if request.ending is not None and not callable(request.ending):
        raise UsageError("ending must be a function of the ids")
    prompt, sampling = arguments.token_ids(request.prompt_ids), arguments.as_json(request.sampling or {})
    digest, max_tokens = TokenDigest(prompt), arguments.number("max_tokens", request.max_tokens, least=1)
    terms = Terms.of(len(prompt), digest.hexdigest(), max_tokens, sampling, arguments.media_digest(request.media))
    if terms.settings:
        with arguments.naming("the sampling settings are recorded as meta"):
            arguments.field("meta", terms.fingerprints())
    unstated = isinstance(request.weight_version, _Unstated)
    version = None if unstated else arguments.number("weight_version", request.weight_version)
    staleness = None if request.max_staleness is None else arguments.number("max_staleness", request.max_staleness)
    policy = Policy(version or 0, request.on_mismatch, staleness, arguments.names(request.continues), request.ending)
    return lambda rollout: Opening(CallState.asked(name, rollout, prompt, digest, terms, sampling, version), policy)


def handle_of(state: RolloutState | CallState, kind: Callable[[Any, Any], T], owner: object) -> T:
    """The one that the caller still has, or a new one. The state must not keep it alive, since that keeps the shard."""
    handle: T | None = state.handle() if state.handle else None
    if handle is None:
        handle = kind(state, owner)
        state.handle = weakref.ref(handle)
    return handle


def request_calls(shard: BaseShard[Any, Any], requests: Sequence[CallRequest]) -> Steps[list[Any]]:
    writer, names = shard._writer, [each.rollout if isinstance(each.rollout, str) else None for each in requests]
    with no_cycle_search(len(requests)):
        checked = []
        for request, name in zip(requests, names, strict=True):
            shown = arguments.shown(request.name), arguments.shown(getattr(request.rollout, "name", name))
            with arguments.naming("call {} of {}".format(*shown)):
                arguments.field("rollout", name)
                checked.append(_checked(request))
        named = yield from shard._find(dict.fromkeys(filter(None, names)), admit=False)
        rollouts = [named[each.rollout] if isinstance(each.rollout, str) else each.rollout for each in requests]
        opened: dict[int, tuple[Opening, CallState]] = {}

        def open_in_the_ledger(places: list[int]) -> Steps[None]:
            openings = [checked[place](rollouts[place]._state) for place in places]
            if shard._checks_the_redo:
                yield from shard._learner.before_calls(openings)
            calls = yield from open_calls(writer, openings, shard._learner)
            opened.update(zip(places, zip(openings, calls, strict=True), strict=True))

        for place in (yield from shard._durably(open_in_the_ledger, range(len(requests)), rollouts.__getitem__)):
            opening = checked[place](rollouts[place]._state)
            opened[place] = opening, shard._memory.open(opening)
    for opening, call in opened.values():
        if opening.asked.unversioned:
            writer.has_unversioned_calls = True
        else:
            writer.note_version(opening.policy.weight_version)
        if call.stage == "running":
            call.weight_version = opening.policy.weight_version
    return [handle_of(opened[place][1], rollout._call_type, rollout) for place, rollout in enumerate(rollouts)]


def run_once(
    shard: BaseShard[Any, Any],
    name: str,
    rollouts: Sequence[RolloutT],
    function: Callable[[list[RolloutT]], Any],
    own: object,
) -> Steps[list[Any]]:
    """`own` is the program's own function, which `function` calls."""
    if not callable(own):
        raise UsageError(f"once needs a function to call, not {type(own).__name__}")
    computed: dict[RolloutT, Any] = {}  # so that an outage in the write does not run the function a second time
    values: dict[RolloutT, Any] = {}

    def compute(missing: list[RolloutT]) -> Any:
        new = [each for each in missing if each not in computed]

        def noted(given: Any) -> list[Any]:
            arguments.require("what the function returns", given, Iterable, "a list with a value for each rollout")
            if isinstance(given, str | bytes | Mapping) or len(given := list(given)) != len(new):
                raise UsageError(f"the function must return a list with a value for each of {len(new)} rollouts")
            computed.update(zip(new, given, strict=True))
            return [computed[each] for each in missing]

        return when_ready(function(new) if new else [], noted)

    def in_the_ledger(stored: list[RolloutT]) -> Steps[None]:
        handles = {each._state: each for each in stored}
        settings = shard._settings_of(own)
        found = yield from once.once(
            shard._writer, name, list(handles), lambda ones: compute([handles[each] for each in ones]), settings
        )
        values.update(zip(handles.values(), found, strict=True))

    if shard._memory.protection.is_lost:
        values.update({each: result.value for each in rollouts if (result := each._state.results.get(name))})
    waiting = [each for each in rollouts if each not in values]
    if in_memory := (yield from shard._durably(in_the_ledger, waiting, lambda each: each, has_callbacks=True)):
        values.update(zip(in_memory, (yield from shard._memory.once(name, in_memory, compute)), strict=True))
    return [values[each] for each in rollouts]


def run_once_for(rollout: BaseRollout[Any], name: str, function: Callable[[], Any], own: object) -> Steps[Any]:
    def in_a_list(_: object) -> Any:
        return when_ready(function(), lambda value: [value])

    return (yield from run_once(rollout._shard, name, [rollout], in_a_list, own))[0]


class BaseRollout(Generic[CallT]):
    _call_type: type[CallT]

    def __init__(self, state: RolloutState, shard: BaseShard[Any, Any]) -> None:
        self._shard, self._writer, self._state = shard, shard._writer, state

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, attempt={self.attempt})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a rollout stays in its shard's process. Send its `name`")

    @property
    def name(self) -> str:
        return self._state.name

    @property
    def attempt(self) -> int:
        return self._state.attempt

    @property
    def meta(self) -> Mapping[str, Any] | None:
        """What `admit` was given."""
        return self._state.meta

    @property
    def done(self) -> bool:
        """Whether it is complete. `call` and `once` then give what is stored."""
        return self._state.completed

    @property
    def protected(self) -> bool:
        """False once it has met an outage, from when it goes on in memory alone."""
        return not isinstance(self._state, InMemory)

    def _durably(self, operation: Callable[[], Steps[None]]) -> Steps[bool]:
        """False if this rollout is in memory instead, as it is from when it meets an outage."""
        return not (yield from self._shard._durably(lambda _: operation(), [self], lambda each: each))

    def _call(
        self,
        name: str,
        prompt_ids: Any,
        sampling: Mapping[str, Any] | None = None,
        *,
        max_tokens: int,
        weight_version: int = _UNSTATED,
        on_mismatch: OnMismatch = "auto",
        max_staleness: int | None = None,
        continues: Collection[str] = (),
        ending: FindEnding | None = None,
        media: Any = None,
    ) -> Steps[CallT]:
        """Begins the call, or continues it from what this attempt or an earlier one has of it.

        `weight_version` is that of the weights which generate now. In a redo, a call that went on under later weights
        shows its tokens up to these, and takes no more until they have caught up.
        `on_mismatch="restart"` starts afresh where what was left does not fit the request, cannot be read, or has
        tokens from newer weights than `weight_version`, and "fail" raises. In a job, "auto" restarts a call that comes
        from the store. Otherwise it raises.
        `max_staleness` restarts a prefix whose oldest weights are more than that many versions behind.
        `continues` names the sampling settings that the engine continues faithfully, though a plain request cannot.
        `ending(ids)` says whether a restored prefix had already ended, where only a tokenizer can tell.
        `media` is the images or other inputs that go with the prompt, as bytes or as text that identifies them, or a
        list of those. Only a digest is kept, so that a prefix is never continued with other media.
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
            media=media,
        )
        call: CallT = (yield from request_calls(self._shard, [request]))[0]
        return call

    def _once(self, name: str, function: Callable[[], Any]) -> Steps[Any]:
        """Runs `function` and stores its result, which is JSON or bytes. From then on it gives the stored result.

        The function runs again if a call that came before it or a setting that it reads has changed, or after a crash
        between its return and the write. Under asyncio it may be a coroutine function.
        """
        return (yield from run_once_for(self, name, function, function))

    def _results(self) -> Steps[dict[str, Any]]:
        """What `once` has stored and would give now, by name."""
        if self._state.completed or self._state.left:  # else the ledger has none that this attempt lacks
            yield from self._durably(lambda: once.load_results(self._writer, [self._state]))
        self._writer.require_usable()
        return {name: result.value for name, result in self._state.results.copy().items()}

    def _completion(self, meta: Mapping[str, Any] | None, calls: Iterable[str] | None) -> complete.Completion:
        with arguments.naming(f"rollout {self.name!r}"):
            if isinstance(calls, Set) and not isinstance(calls, KeysView) and len(calls) > 1:
                raise UsageError("calls must be in order, and a set has none")
            names = self._state.default_calls() if calls is None else arguments.field("calls", arguments.names(calls))
            return complete.Completion(self._state, arguments.field("meta", meta), names)

    def _suspend(self) -> Steps[None]:
        """Flushes, and lets go of the rollout's tokens in memory. `shard.rollout` then gives its next attempt."""
        yield from self._durably(lambda: attempts.suspend(self._writer, self._state))

    def _complete(self, meta: Mapping[str, Any] | None = None, *, calls: Iterable[str] | None = None) -> Steps[None]:
        """Hands the rollout to the trainer. Its trajectory is `calls`, by default all of them in order."""
        yield from self._shard._complete_each({self: self._completion(meta, calls)})


class Rollout(BaseRollout[Call]):
    _call_type = Call
    call = blocking(BaseRollout[Call]._call)
    results = blocking(BaseRollout[Call]._results)
    once = blocking(BaseRollout[Call]._once)
    suspend = blocking(BaseRollout[Call]._suspend)
    complete = blocking(BaseRollout[Call]._complete)


class AsyncRollout(BaseRollout[AsyncCall]):
    _call_type = AsyncCall
    call = awaitable(BaseRollout[AsyncCall]._call)
    results = awaitable(BaseRollout[AsyncCall]._results)
    once = awaitable(BaseRollout[AsyncCall]._once)
    suspend = awaitable(BaseRollout[AsyncCall]._suspend)
    complete = awaitable(BaseRollout[AsyncCall]._complete)
