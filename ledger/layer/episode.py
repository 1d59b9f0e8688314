"""One run of an agent's loop over a rollout. It numbers the turns and tools, so that a second run finds the first's."""

from __future__ import annotations

import inspect
import json
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.call import AsyncCall, Call
from prefix_ledger.client.restore.redo import NOTE
from prefix_ledger.client.restore.settings import surroundings, unchanged
from prefix_ledger.client.results import CallResult
from prefix_ledger.client.rollout import AsyncRollout, BaseRollout, CallT, Rollout, run_once_for
from prefix_ledger.client.sync_async import Steps, awaitable, blocking, when_ready
from prefix_ledger.client.worker.operations import once
from prefix_ledger.core import errors
from prefix_ledger.core.once_format import MAX_VALUE_BYTES
from prefix_ledger.engines import Source, continue_call
from prefix_ledger.layer import identity
from prefix_ledger.layer.randomness import own_randomness, seed_of
from prefix_ledger.runtime.threads import hears_signals

if TYPE_CHECKING:
    from prefix_ledger.layer.worker import BaseWorker

RolloutT = TypeVar("RolloutT", bound=BaseRollout[Any])

LARGEST_RESULT = MAX_VALUE_BYTES  # for a plug-in that would rather store nothing than be refused
SLOW_SECONDS = 1.0  # a reward that takes less is called again after a crash, which is right whatever it depends on
OF_THE_ENGINE = (errors.EngineUnreachable, errors.EngineFault)  # these cost one rollout, as they would without us
SETTINGS_OF_REWARDS = f"rewards{NOTE}settings"  # the name of a result that no step learns from
_SETTINGS_OF_ANSWERS = f"answers{NOTE}settings"
_NOT_AS_STORED = (errors.AdmissionMismatch, errors.TokenCountMismatch, errors.WeightsRegressed, errors.PayloadError)


def encode(value: object, otherwise: Callable[[object], object] | None = None) -> bytes:
    """JSON that may hold NaN, with arrays and tensors as lists. A pickle would let the store run code here.

    Anything else would not come back as it was, and is refused unless `otherwise` gives something in its place.
    """

    def plain(item: Any) -> object:
        if hasattr(item, "tolist"):
            return item.tolist()
        if otherwise is None:
            raise errors.UsageError(
                f"a result has a {type(item).__name__}, and only JSON, arrays and tensors can be stored"
            )
        return otherwise(item)

    return json.dumps(value, default=plain).encode()


@dataclass(frozen=True)
class RemoteReward:
    """For `episode.reward`, a function that only asks another process, so that its own code says nothing.

    `identity()` gives that of the real function, or None if it is unknown or has a state. The reward counts as quick
    only if `calls_in_a_batch` calls of it together would. `surroundings()` gives a digest, by any name, of each file or
    the like that the real function may read. A value is reused only while those that its call left alone are the same.
    """

    function: Callable[..., Any]
    identity: Callable[[], str | None]
    calls_in_a_batch: int = 1
    surroundings: Callable[[], Mapping[str, str]] = dict


class BaseEpisode(Generic[RolloutT, CallT]):
    """An agent's loop may swallow an exception and carry on. So the ledger's first is raised again by all that follows.

    `answers` names the result in which the answers of the tools that have a state are stored.
    """

    def __init__(
        self, rollout: RolloutT, worker: BaseWorker[Any, Any, Any, Any], replayed_at: int | None = None
    ) -> None:
        self.rollout, self.name, self.answers = rollout, rollout.name, "answers"
        self._worker, self._replayed_at = worker, replayed_at
        self._asked: Counter[str] = Counter()
        self._answers: dict[str, Any] = {}
        self._settings_of_answers: dict[str, dict[str, str]] = {}
        self._has_skipped_a_tool = False
        self._failure: errors.LedgerError | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def next_name(self, kind: str) -> str:
        """`turn-0`, `turn-1` and so on. Each kind counts by itself."""
        self._asked[kind] += 1
        return f"{kind}-{self._asked[kind] - 1}"

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Keeps a ledger's error that the block raises. Put it around whatever else uses the rollout or its calls."""
        if self._failure is not None:
            raise self._failure
        try:
            yield
            if self._has_skipped_a_tool and not self.rollout.done:
                raise errors.Departed(f"rollout {self.name!r} has to go on, and a tool lacks the state for that")
        except OF_THE_ENGINE:
            raise
        except errors.LedgerError as error:
            self._failure = self._failure or error
            raise

    def _call(
        self, prompt_ids: Any, sampling: Mapping[str, Any] | None = None, *, max_tokens: int, **options: Any
    ) -> Steps[CallT]:
        """The next turn's call, under the worker's weights. The options are those of `rollout.call`.

        What is stored of it under another prompt or other settings is generated again.
        """
        options = {"weight_version": self._worker.weight_version, "on_mismatch": "restart", **options}
        if is_replay := self._replayed_at is not None and self.rollout.done:
            # The worker need not have the weights that made it, and so must not generate any of it.
            version = max(options["weight_version"], self._replayed_at)
            options |= {"weight_version": version, "on_mismatch": "fail"}
        with self.guarded():
            try:
                name = self.next_name("turn")
                call: CallT = yield from self.rollout._call(
                    name, prompt_ids, sampling, max_tokens=max_tokens, **options
                )
            except _NOT_AS_STORED as error:
                if not is_replay:
                    raise
                raise errors.Departed(f"rollout {self.name!r} is not as it was stored ({error.code})") from None
            if is_replay and not call.done:
                raise errors.Departed(f"rollout {self.name!r} cannot be read during an outage")
            return call

    def _once(self, name: str, function: Callable[[], Any]) -> Steps[Any]:
        """`rollout.once` for a function that gives JSON, arrays or tensors. It has random numbers of its own."""

        def encoded() -> Any:
            return when_ready(self._run(name, function), encode)

        with self.guarded():
            return json.loads((yield from run_once_for(self.rollout, name, encoded, function)))

    def _run(self, name: str, function: Callable[[], Any]) -> Any:
        """Only on the main thread can the generators be put back without undoing another thread's draws."""
        is_own = hears_signals() and not inspect.iscoroutinefunction(function)
        with own_randomness(seed_of(self.name, name, hash(random.getstate()[1]))) if is_own else nullcontext():
            return function()

    def _value_of(self, name: str, function: Callable[[], Any]) -> Steps[Any]:
        """As it would come back from the store, so that the first run sees exactly what a later one will."""
        value = self._run(name, function)
        return json.loads(encode((yield value) if inspect.isawaitable(value) else value))

    def _tool(
        self, function: Callable[..., Any], /, *inputs: Any, has_state: bool = False, name: str | None = None
    ) -> Steps[Any]:
        """The next tool's answer to these inputs. It is stored at once, and only for the same inputs and settings.

        A tool that `has_state`, such as a sandbox, has to see every call again for the rollout to go on. So it runs
        again until the rollout is complete. If it then answers differently, the turn after it starts afresh.
        Tools that run on threads need their `name` from `next_name` beforehand, so that the order is the agent's.
        """
        name = name or self.next_name("tool")
        if inputs:
            name = f"{name}-{identity.digest(*inputs)}"
        function = partial(function, *inputs)
        if not has_state:
            return (yield from self._once(name, function))
        settings = self.rollout._shard._settings_of(function)
        with self.guarded():
            if not self.rollout.done:
                if settings:
                    settings.note_before_the_call()
                answer = yield from self._value_of(name, function)
                if settings:
                    self._settings_of_answers[name] = settings.record_after_the_call()
                return self._answers.setdefault(name, answer)
            self._has_skipped_a_tool = True
            results = yield from self.rollout._results()
            stored, recorded = (json.loads(results.get(each, b"{}")) for each in (self.answers, _SETTINGS_OF_ANSWERS))
            if name not in stored or (settings and settings.changed_from(recorded.get(name, {}))):
                raise errors.Departed(f"rollout {self.name!r} was complete without this call of a tool")
            return stored[name]

    def _reward(self, function: Callable[..., Any] | RemoteReward, /, *inputs: Any, **named: Any) -> Steps[Any]:
        """What the function gives for these inputs.

        A quick function is called again after a crash. A slow one is not, unless its code, its inputs, or what it holds
        or names has changed, it has a state, or it gave None or NaN. Another value than before ends the redo.
        """
        name, known_as = self.next_name("reward"), getattr(function, "__code__", type(function))
        is_remote = isinstance(function, RemoteReward)
        if not isinstance(function, RemoteReward):
            function = RemoteReward(
                function, partial(identity.of_function, function), surroundings=partial(surroundings, function)
            )
        with self.guarded():
            results = yield from self.rollout._results()
            # A result cannot be replaced, so a new value is stored behind the old one. Only the last counts.
            revision = next(number for number in count() if f"{name}.{number}" not in results)
            last = f"{name}.{revision - 1}"
            is_noted = any(each.startswith(last + NOTE) for each in results)
            is_quick = not (is_remote or is_noted) and known_as in self._worker._quick_rewards
            before = None if is_quick else function.identity()
            note = f"{NOTE}{identity.digest(before, inputs, named)}" if before else None
            around = function.surroundings() if note else {}
            if revision and note:
                noted, _, read = results.get(last + note, b"").partition(b"\n")
                if noted == results[last] and json.loads(read).items() <= around.items():
                    return json.loads(noted)
            started = time.monotonic()
            value = yield from self._value_of(name, lambda: function.function(*inputs, **named))
            is_slow = (time.monotonic() - started) * function.calls_in_a_batch >= SLOW_SECONDS
            (self._worker._quick_rewards.discard if is_slow else self._worker._quick_rewards.add)(known_as)
            rollout, stored = self.rollout, encode(value)
            if results.get(last) != stored:
                if rollout.done:
                    reason = "a reward has changed"
                    yield from rollout._durably(lambda: once.reopen(rollout._writer, [rollout._state], reason))
                    self._has_skipped_a_tool = False  # a reward is all that is left to do
                yield from rollout._once(last := f"{name}.{revision}", lambda: stored)
            is_missing = value is None or (isinstance(value, float) and math.isnan(value))
            if note and is_slow and not (is_missing or rollout.done) and before == function.identity():
                read = encode(unchanged(around, function.surroundings()))
                yield from rollout._once(last + note, lambda: stored + b"\n" + read)
            return value

    def _complete(self, meta: Mapping[str, Any] | None = None) -> Steps[None]:
        """Hands the rollout to the trainer. It is safe to repeat."""
        with self.guarded():
            if self._answers:
                yield from self.rollout._once(self.answers, lambda: encode(self._answers))
            if self._settings_of_answers:
                yield from self.rollout._once(_SETTINGS_OF_ANSWERS, lambda: encode(self._settings_of_answers))
            yield from self.rollout._complete(meta)


_Sync = BaseEpisode[Rollout, Call]
_Async = BaseEpisode[AsyncRollout, AsyncCall]


class Episode(BaseEpisode[Rollout, Call]):
    call = blocking(_Sync._call)
    once = blocking(_Sync._once)
    tool = blocking(_Sync._tool)
    reward = blocking(_Sync._reward)
    complete = blocking(_Sync._complete)


class AsyncEpisode(BaseEpisode[AsyncRollout, AsyncCall]):
    call = awaitable(_Async._call)
    once = awaitable(_Async._once)
    tool = awaitable(_Async._tool)
    reward = awaitable(_Async._reward)
    complete = awaitable(_Async._complete)

    async def generate(
        self,
        source: Source,
        prompt_ids: Sequence[int],
        sampling: Mapping[str, Any] | None = None,
        *,
        max_tokens: int,
        seed: int | None = None,
        **options: Any,
    ) -> CallResult:
        """The next turn, from what is stored of it and from the source for the rest. `options` are as for `call`."""
        arguments.require("source", source, Source, "a prefix_ledger.engines.Source")
        call = await self.call(prompt_ids, sampling, max_tokens=max_tokens, continues=source.continues, **options)
        with self.guarded():
            return await continue_call(call, prompt_ids, source, seed=seed)
