"""A worker's handle: one incarnation of one shard."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, Generic, Self, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.call import AsyncCall, BaseCall, Call
from prefix_ledger.client.checkpoint import BaseCheckpoint
from prefix_ledger.client.results import CallResult, Contribution
from prefix_ledger.client.rollout import (
    AsyncRollout,
    BaseRollout,
    CallRequest,
    CallT,
    Rollout,
    handle_of,
    open_calls,
    run_once,
)
from prefix_ledger.client.sync_async import Steps, awaitable, blocking
from prefix_ledger.client.worker import complete, find, flush, fragment, seal
from prefix_ledger.client.worker.fragment import StateSource
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.resume import Ending

RolloutT = TypeVar("RolloutT", bound=BaseRollout[Any])

_log = logging.getLogger("prefix_ledger")


def close_shard(shard_writer: ShardWriter) -> Steps[None]:
    try:
        if shard_writer.worker_state.unflushed and shard_writer.worker_state.stopped is None:
            yield from shard_writer.do(flush.flush, [])
    except errors.LedgerError as error:
        if not isinstance(error, errors.Fenced):
            _log.warning(
                "shard %s closes with tokens that are not durable: %s", shard_writer.sender.writer.shard, error
            )
    finally:
        shard_writer.stop()


class BaseShard(Generic[RolloutT, CallT]):
    """`state` is what this shard saved in the head checkpoint. `inherited` has the states of those it took over."""

    _rollout_type: type[RolloutT]

    def __init__(self, shard_writer: ShardWriter, state: bytes | None, inherited: dict[str, bytes]) -> None:
        self._shard_writer = shard_writer
        self.launch, self.name, self.incarnation = shard_writer.sender.writer
        self.state, self.inherited = state, inherited
        self._watched_state: StateSource = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, launch={self.launch}, incarnation={self.incarnation})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a shard stays in the process that joined. Send the ledger or the run, and join there")

    @property
    def checkpoint_due(self) -> int | None:
        """The open checkpoint that awaits this shard's fragment, as of the last poll. It costs no query."""
        self._shard_writer.worker_state.require_usable()
        due = self._shard_writer.sender.due
        return None if due is None else due.checkpoint

    @property
    def draining(self) -> bool:
        """Whether to stop generating and call `drain`: SIGTERM has come, or the trainer's last checkpoint."""
        due = self._shard_writer.sender.due
        return self._shard_writer.preempted or (due is not None and due.last)

    def flush_on_sigterm(self) -> None:
        """Makes SIGTERM a preemption notice: the shard flushes at once, and `draining` turns true.

        Call it from the main thread. It is a promise to call `drain`, so `watch` leaves a last checkpoint to that.
        """
        previous = signal.getsignal(signal.SIGTERM)
        alive = weakref.ref(self._shard_writer)  # the handler outlives the shard, and must not keep its tokens

        def on_notice(number: int, frame: FrameType | None) -> None:
            if shard_writer := alive():
                shard_writer.preempted = True
                shard_writer.wake()
            if callable(previous):
                previous(number, frame)

        try:
            signal.signal(signal.SIGTERM, on_notice)
        except ValueError:
            raise errors.UsageError("flush_on_sigterm works only in the main thread") from None
        self._shard_writer.drains = True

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
        shard_writer = self._shard_writer
        if names is None:
            yield from shard_writer.do(find.refresh, [])
            with shard_writer.worker_state.lock:
                held = [each for each in shard_writer.worker_state.rollouts.values() if each.admitted]
                chosen = [each for each in held if not (only_new and each.handle)]
                return [handle_of(shard_writer, each, self._rollout_type) for each in chosen]
        listed = arguments.names(names)
        metas = {name: arguments.as_json(names[name]) if isinstance(names, Mapping) else None for name in listed}
        found = yield from find.find(shard_writer, metas, admit=True)
        with shard_writer.worker_state.lock:
            handles = {each.name: handle_of(shard_writer, each, self._rollout_type) for each in found}
        return [handles[name] for name in listed]

    def _own(self, handles: Iterable[BaseCall[Any] | BaseRollout[Any]], kind: type, what: str) -> None:
        for handle in handles:
            arguments.require(f"each {what}", handle, kind, "one that this shard gave")
            if handle._shard_writer is not self._shard_writer:
                raise errors.UsageError(f"shard {self.name!r} was given another shard's {what}")

    def _calls(self, requests: Iterable[CallRequest]) -> Steps[list[CallT]]:
        """`rollout.call` for many calls, in one transaction."""
        arguments.require("requests", requests, Iterable, "a list")
        listed = list(requests)
        for request in listed:
            arguments.require("each request", request, CallRequest, "a CallRequest")
        self._own((each.rollout for each in listed if not isinstance(each.rollout, str)), BaseRollout, "rollout")
        return (yield from open_calls(self._shard_writer, listed, self._rollout_type))

    def _once(
        self, name: str, rollouts: Iterable[RolloutT], function: Callable[[list[RolloutT]], Any]
    ) -> Steps[list[Any]]:
        """`rollout.once` for many rollouts, in one pack and one transaction.

        `function` gets those that have no stored result, if there are any, and returns a value for each.
        """
        arguments.require("rollouts", rollouts, Iterable, "a list")
        listed = list(rollouts)
        self._own(listed, BaseRollout, "rollout")
        if not callable(function):
            raise errors.UsageError(f"once needs a function to call, not {type(function).__name__}")
        return (yield from run_once(self._shard_writer, name, listed, function))

    def _seal(self, endings: Mapping[CallT, str | Ending]) -> Steps[list[CallResult]]:
        """`call.seal` for many calls, each with its finish reason or `Ending`, in one pack and one transaction."""
        arguments.require("endings", endings, Mapping, "a mapping from call to finish reason")
        self._own(endings, BaseCall, "call")
        pairs = [(call._held, end if isinstance(end, Ending) else Ending(end)) for call, end in endings.items()]
        yield from seal.seal(self._shard_writer, pairs)
        return [call.result for call in endings]

    def _complete(self, rollouts: Sequence[RolloutT] | Mapping[RolloutT, Mapping[str, Any] | None]) -> Steps[None]:
        """`rollout.complete` for many rollouts, in one transaction. A mapping gives each its `meta`."""
        arguments.require("rollouts", rollouts, Iterable, "a list or a mapping")
        listed = list(rollouts)
        self._own(listed, BaseRollout, "rollout")
        metas = rollouts if isinstance(rollouts, Mapping) else dict.fromkeys(listed)
        yield from complete.complete(self._shard_writer, [each._completion(meta, None) for each, meta in metas.items()])

    def _flush(self) -> Steps[None]:
        """Cuts every running call now, and returns once that is durable."""
        yield from self._shard_writer.do(flush.flush, [])

    def _contribute(self, checkpoint: int | BaseCheckpoint[Any], *, state: StateSource = None) -> Steps[Contribution]:
        """Cuts every running call and sends this shard's fragment, with its own state as bytes or from a callback.

        From before the callback until the fragment is in, no call begins and no rollout completes.
        """
        number = checkpoint.number if isinstance(checkpoint, BaseCheckpoint) else checkpoint
        return (yield from fragment.contribute(self._shard_writer, arguments.number("checkpoint", number), state))

    def _start_watching(self, state: StateSource) -> None:
        if self._shard_writer.watched:
            raise errors.UsageError("this shard is watching already")
        self._shard_writer.watched, self._watched_state = True, fragment.checked(state)

    def _drain(self, timeout: float = 30.0, *, state: StateSource = None) -> Steps[bool]:
        """Call it once generation has stopped. Flushes, and contributes to checkpoints until the trainer's last.

        True if that one holds every token; False after `timeout` seconds without it. `state` is by default `watch`'s.
        """
        timeout, state = arguments.timeout(timeout), fragment.checked(state)
        self._shard_writer.drains = True
        return (yield from fragment.drain(self._shard_writer, self._watched_state if state is None else state, timeout))

    def _close(self) -> Steps[None]:
        """Flushes what it can, and stops the shard's background work."""
        yield from close_shard(self._shard_writer)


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

    def watch(self, state: StateSource = None) -> None:
        """Contributes to every checkpoint from now on, in a thread, which also calls `state`."""
        self._start_watching(state)
        watching = blocking(fragment.watch)
        threading.Thread(
            target=watching, args=(self._shard_writer, state), name="prefix-ledger-watch", daemon=True
        ).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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

    def watch(self, state: StateSource = None) -> None:
        """Contributes to every checkpoint from now on, in a task of the running loop, which also calls `state`."""
        loop = asyncio.get_running_loop()
        self._start_watching(state)
        self._watcher = loop.create_task(awaitable(fragment.watch)(self._shard_writer, state))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
