"""A worker's handle: one incarnation of one shard."""

from __future__ import annotations

import asyncio
import logging
import math
import signal
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar
from weakref import finalize

from prefix_ledger.client import arguments
from prefix_ledger.client.call import AsyncCall, BaseCall, Call
from prefix_ledger.client.checkpoint import BaseCheckpoint
from prefix_ledger.client.in_memory import Memory
from prefix_ledger.client.learner import Learner
from prefix_ledger.client.protection import Protection
from prefix_ledger.client.restore.settings import Settings
from prefix_ledger.client.results import CallResult, Contribution
from prefix_ledger.client.rollout import (
    AsyncRollout,
    BaseRollout,
    CallRequest,
    CallT,
    Rollout,
    handle_of,
    request_calls,
    run_once,
)
from prefix_ledger.client.sync_async import OutOfTime, Steps, awaitable, blocking, leaving, wait, within
from prefix_ledger.client.worker import signals
from prefix_ledger.client.worker.operations import complete, find, fragment, seal
from prefix_ledger.client.worker.operations.fragment import StateSource
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.resume import Ending

T = TypeVar("T")
RolloutT = TypeVar("RolloutT", bound=BaseRollout[Any])

_log = logging.getLogger("prefix_ledger")


def close_shard(writer: ShardWriter, timeout: float = math.inf) -> Steps[None]:
    try:
        if writer.poller.stopped is None and writer.has_unflushed_tokens():
            yield from within(timeout, wait(writer.submit_flush()))
    except (errors.LedgerError, OutOfTime) as error:
        if writer.poller.stopped is None and writer.has_unflushed_tokens():
            why = f"the flush took over {timeout:g} s" if isinstance(error, OutOfTime) else error
            _log.warning("shard %s closes with tokens that are not durable: %s", writer.identity.shard, why)
    finally:
        writer.stop()
        signals.remove_idle_handlers()


class BaseShard(Generic[RolloutT, CallT]):
    """`state` is what this shard saved in the head checkpoint. `inherited` has the states of those it took over."""

    _rollout_type: type[RolloutT]

    def __init__(self, writer: ShardWriter, state: bytes | None, inherited: dict[str, bytes]) -> None:
        self._writer = writer
        self.launch, self.name, self.incarnation = writer.identity
        self.state, self.inherited = state, inherited
        self._watched_state: StateSource = None
        self._learner = Learner(writer.run, writer.went_forward, writer=writer)
        self._compares_settings = writer.run.notes().is_of_the_code
        self._changed_by_calls: set[str] = set()
        # A job replaces these two. A shard that a program has joined by itself leaves the redo and outages to it.
        self._checks_the_redo = False
        self._memory = Memory(writer, Protection())
        finalize(self, writer.stop_after_a_flush).atexit = False  # its rollouts, calls and watcher keep it alive

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, launch={self.launch}, incarnation={self.incarnation})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a shard stays in the process that joined. Send the ledger or the run, and join there")

    @property
    def checkpoint_due(self) -> int | None:
        """The open checkpoint that awaits this shard's fragment, as of the last poll. It costs no query."""
        self._writer.require_usable()
        due = self._writer.poller.due
        return None if due is None else due.checkpoint

    @property
    def draining(self) -> bool:
        """Whether to stop generating and call `drain`: a notice has come, or the trainer's last checkpoint."""
        due = self._writer.poller.due
        return self._writer.preempted or (due is not None and due.last)

    def watch(self, state: StateSource = None, *, drains: bool = False) -> None:
        raise NotImplementedError

    def flush_on_sigterm(self) -> None:
        """Makes SIGTERM a preemption notice: the shard flushes at once, and `draining` turns true.

        Call it from the main thread. It is a promise to call `drain`, so `watch` leaves a last checkpoint to that.
        """
        self.flush_on_signals(signal.SIGTERM)

    def flush_on_signals(self, *numbers: int) -> None:
        """`flush_on_sigterm` for other signals, such as the one that Slurm's `--signal` names.

        A handler that was there before is still called. Once the shard has stopped, and in a forked child, each signal
        does what it did before.
        """
        signals.listen(self._writer, [arguments.number("a signal", number, least=1) for number in numbers])
        self._writer.drains = True

    def start_draining(self) -> None:
        """Gives the shard a notice of preemption, as a signal would. Any thread may call it, and it does not wait."""
        self._writer.start_draining()

    def _rollout(self, name: str, meta: Mapping[str, Any] | None = None) -> Steps[RolloutT]:
        """The rollout of this name, whether under way or complete. A new one is admitted to this shard, with `meta`."""
        arguments.require("name", name, str, "text")
        return (yield from self._rollouts({name: meta}))[0]

    def _rollouts(
        self, names: Iterable[str] | Mapping[str, Mapping[str, Any] | None] | None = None, *, only_new: bool = False
    ) -> Steps[list[RolloutT]]:
        """`rollout` for many names. A mapping gives each its `meta`.

        Without `names`, it gives this shard's rollouts that are not complete, new and restored alike. `only_new` then
        leaves out the attempts that an earlier call has given.
        """
        if names is None:
            memory = self._memory
            stored = yield from memory.protection.attempt(find.under_way(self._writer, only_new), None)
            under_way = memory.under_way() if stored is None else [memory.rollouts.get(r.name, r) for r in stored]
            return [handle_of(each, self._rollout_type, self) for each in under_way]
        listed, metas = arguments.names(names), {}
        for name in listed:
            with arguments.naming(f"rollout {arguments.shown(name)}"):
                arguments.field("rollout", name)
                metas[name] = arguments.field("meta", names[name]) if isinstance(names, Mapping) else None
        handles = yield from self._find(metas, admit=True)
        return [handles[name] for name in listed]

    def _find(self, metas: Mapping[str, Any], *, admit: bool) -> Steps[dict[str, RolloutT]]:
        memory = self._memory
        stored = {name: meta for name, meta in metas.items() if name not in memory.rollouts}
        states = (
            (yield from memory.protection.attempt(find.find(self._writer, stored, admit=admit), ())) if stored else ()
        )
        found = {each.name: each for each in states}
        return {
            name: handle_of(found.get(name) or memory.find(name, meta), self._rollout_type, self)
            for name, meta in metas.items()
        }

    def _durably(
        self,
        operation: Callable[[list[T]], Steps[None]],
        items: Iterable[T],
        rollout_of: Callable[[T], BaseRollout[Any]],
        *,
        has_callbacks: bool = False,
    ) -> Steps[list[T]]:
        """Runs the operation on the items whose rollouts are in the ledger, and gives the others.

        In an outage that is all of them. The caller then does the same for those in memory.
        """
        listed, memory = list(items), self._memory
        stored = [each for each in listed if rollout_of(each).protected]
        # With nothing to do, an operation still raises if the shard is fenced.
        if (stored or not listed) and not (
            yield from memory.protection.succeeds(operation(stored), has_callbacks=has_callbacks)
        ):
            for each in stored:
                memory.take_over(rollout_of(each))
        return [each for each in listed if not rollout_of(each).protected] if memory.protection.was_ever_lost else []

    def _own(self, handles: Iterable[BaseCall[Any] | BaseRollout[Any]], kind: type, what: str) -> None:
        for place, handle in enumerate(handles):
            arguments.require(f"item {place}", handle, kind, f"a {what} that this shard gave")
            if handle._writer is not self._writer:
                raise errors.UsageError(f"shard {self.name!r} was given another shard's {what}, {handle!r}")

    def _calls(self, requests: Iterable[CallRequest]) -> Steps[list[CallT]]:
        """`rollout.call` for many calls, in one transaction."""
        arguments.require("requests", requests, Iterable, "a list")
        listed = list(requests)
        for place, request in enumerate(listed):
            arguments.require(f"request {place}", request, CallRequest, "a CallRequest")
        self._own((each.rollout for each in listed if not isinstance(each.rollout, str)), BaseRollout, "rollout")
        return (yield from request_calls(self, listed))

    def _once(
        self, name: str, rollouts: Iterable[RolloutT], function: Callable[[list[RolloutT]], Any]
    ) -> Steps[list[Any]]:
        """`rollout.once` for many rollouts, in one pack and one transaction.

        `function` gets those that have no stored result, if there are any, and returns a value for each.
        """
        arguments.require("rollouts", rollouts, Iterable, "a list")
        listed = list(rollouts)
        self._own(listed, BaseRollout, "rollout")
        return (yield from run_once(self, name, listed, function, function))

    def _settings_of(self, function: object) -> Settings | None:
        """None if the program has given a fingerprint, which then says what counts, or keeps no redo log."""
        return Settings(function, self._changed_by_calls) if self._compares_settings else None

    def _seal(self, endings: Mapping[CallT, str | Ending]) -> Steps[list[CallResult]]:
        """`call.seal` for many calls, each with its finish reason or `Ending`, in one pack and one transaction."""
        arguments.require("endings", endings, Mapping, "a mapping from call to finish reason")
        self._own(endings, BaseCall, "call")
        yield from self._seal_each(
            {call: end if isinstance(end, Ending) else Ending(end) for call, end in endings.items()}
        )
        return [call.result for call in endings]

    def _seal_each(self, endings: Mapping[Any, Ending]) -> Steps[None]:
        def in_the_ledger(calls: list[BaseCall[Any]]) -> Steps[None]:
            return seal.seal(self._writer, [(call._state, endings[call]) for call in calls])

        waiting = [call for call in endings if not (self._memory.protection.is_lost and call.done)]
        for call in (yield from self._durably(in_the_ledger, waiting, lambda call: call.rollout)):
            self._memory.seal(call._state, endings[call])

    def _complete(self, rollouts: Sequence[RolloutT] | Mapping[RolloutT, Mapping[str, Any] | None]) -> Steps[None]:
        """`rollout.complete` for many rollouts, in one transaction. A mapping gives each its `meta`."""
        arguments.require("rollouts", rollouts, Iterable, "a list or a mapping")
        listed = list(rollouts)
        self._own(listed, BaseRollout, "rollout")
        metas = rollouts if isinstance(rollouts, Mapping) else dict.fromkeys(listed)
        yield from self._complete_each({each: each._completion(meta, None) for each, meta in metas.items()})

    def _complete_each(self, completions: Mapping[Any, complete.Completion]) -> Steps[None]:
        def in_the_ledger(rollouts: list[BaseRollout[Any]]) -> Steps[None]:
            return complete.complete(self._writer, [completions[each] for each in rollouts])

        waiting = [each for each in completions if not (self._memory.protection.is_lost and each.done)]
        for each in (yield from self._durably(in_the_ledger, waiting, lambda each: each)):
            self._memory.complete(each._state)

    def _flush(self) -> Steps[None]:
        """Cuts every running call now, and returns once that is durable."""

        def flush() -> Steps[None]:
            yield from wait(self._writer.submit_flush())

        yield from self._memory.protection.succeeds(flush())

    def _contribute(self, checkpoint: int | BaseCheckpoint[Any], *, state: StateSource = None) -> Steps[Contribution]:
        """Cuts every running call and sends this shard's fragment, with its own state as bytes or from a callback.

        From before the callback until the fragment is in, no call begins and no rollout completes.
        """
        number = checkpoint.number if isinstance(checkpoint, BaseCheckpoint) else checkpoint
        return (yield from fragment.contribute(self._writer, arguments.number("checkpoint", number), state))

    def _start_watching(self, state: StateSource, drains: bool) -> None:
        if self._writer.watched:
            raise errors.UsageError("this shard is watching already")
        self._watched_state, self._writer.watched = fragment.checked(state), True
        self._writer.drains |= bool(drains)

    def _watch(self) -> Steps[None]:
        yield from fragment.watch(self._writer, self._watched_state)

    def _drain(self, timeout: float = 30.0, *, state: StateSource = None) -> Steps[bool]:
        """Call it once generation has stopped. Flushes, and contributes to checkpoints until the trainer's last.

        True if that one holds every token; False after `timeout` seconds without it. `state` is by default `watch`'s.
        """
        timeout, state = arguments.timeout(timeout), fragment.checked(state)
        self._writer.drains = True
        return (yield from fragment.drain(self._writer, self._watched_state if state is None else state, timeout))

    def _close(self, timeout: float = math.inf) -> Steps[None]:
        """Flushes what it can within `timeout` seconds, and stops the shard's background work."""
        protection = self._memory.protection
        timeout = min(arguments.timeout(timeout), protection.seconds_to_close())
        protection.stop()
        yield from close_shard(self._writer, timeout)

    def _exit(self, *exception: object) -> Steps[None]:
        yield from leaving(exception[0], self._close())


_Sync = BaseShard[Rollout, Call]
_Async = BaseShard[AsyncRollout, AsyncCall]


class Shard(BaseShard[Rollout, Call]):
    _rollout_type = Rollout
    rollout = blocking(_Sync._rollout)
    once = blocking(_Sync._once)
    rollouts = blocking(_Sync._rollouts)
    calls = blocking(_Sync._calls)
    seal = blocking(_Sync._seal)
    complete = blocking(_Sync._complete)
    flush = blocking(_Sync._flush)
    contribute = blocking(_Sync._contribute)
    drain = blocking(_Sync._drain)
    close = blocking(_Sync._close)
    __exit__ = blocking(_Sync._exit)

    def watch(self, state: StateSource = None, *, drains: bool = False) -> None:
        """Contributes to every checkpoint from now on, in a thread, which also calls `state`.

        `drains` is the promise that `flush_on_sigterm` makes: the last checkpoint is left to `drain`.
        """
        self._start_watching(state, drains)
        threading.Thread(target=blocking(_Sync._watch), args=(self,), name="prefix-ledger-watch", daemon=True).start()

    def __enter__(self) -> Self:
        return self


class AsyncShard(BaseShard[AsyncRollout, AsyncCall]):
    _rollout_type = AsyncRollout
    rollout = awaitable(_Async._rollout)
    once = awaitable(_Async._once)
    rollouts = awaitable(_Async._rollouts)
    calls = awaitable(_Async._calls)
    seal = awaitable(_Async._seal)
    complete = awaitable(_Async._complete)
    flush = awaitable(_Async._flush)
    contribute = awaitable(_Async._contribute)
    drain = awaitable(_Async._drain)
    close = awaitable(_Async._close)
    __aexit__ = awaitable(_Async._exit)

    def watch(self, state: StateSource = None, *, drains: bool = False) -> None:
        """As `Shard.watch`, in a task of the running loop."""
        loop = asyncio.get_running_loop()
        self._start_watching(state, drains)
        self._watcher = loop.create_task(awaitable(_Async._watch)(self))

    async def __aenter__(self) -> Self:
        return self
