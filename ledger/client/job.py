"""A training loop in one process: a run, its one shard and a collector, behind one handle."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from datetime import timedelta
from functools import wraps
from typing import Any, Generic, Literal, NoReturn, ParamSpec, Self, TypeVar

from prefix_ledger.client import arguments
from prefix_ledger.client.checkpoint import AsyncCheckpoint, BaseCheckpoint, Checkpoint
from prefix_ledger.client.ledger import AsyncLedger, BaseLedger, Ledger, open_link
from prefix_ledger.client.results import Trajectory
from prefix_ledger.client.rollout import AsyncRollout, BaseRollout, Rollout
from prefix_ledger.client.run import AsyncRun, BaseRun, Run, attempts_of
from prefix_ledger.client.shard import AsyncShard, BaseShard, Shard
from prefix_ledger.client.sketch import MAX_DRIFT, Weights
from prefix_ledger.client.sync_async import Steps, awaitable, blocking, leaving, offload
from prefix_ledger.client.worker.operations import end_redo, upkeep
from prefix_ledger.core import errors
from prefix_ledger.core.commands import DEFAULT_KEEP, Outcome
from prefix_ledger.gc import Collector

P = ParamSpec("P")
RunT = TypeVar("RunT", bound=BaseRun[Any])
ShardT = TypeVar("ShardT", bound=BaseShard[Any, Any])
RolloutT = TypeVar("RolloutT", bound=BaseRollout[Any])
Meta = Mapping[str, Any]

_SHARD = "main"


class _BackgroundCollector:
    def __init__(self, url: str, run: str) -> None:
        self._stop, self._finished = threading.Event(), False
        self._thread = threading.Thread(target=self._collect, args=(url, run), name="prefix-ledger-gc", daemon=True)
        self._thread.start()

    def _collect(self, url: str, run: str) -> None:
        with Collector(url) as collector:
            collector.watch(self._stop, run=run)
            if self._finished:  # no later launch will come to delete what `finish` freed
                with suppress(errors.Unreachable):
                    collector.collect(run)

    def stop(self, finished: bool) -> None:
        self._finished = finished
        self._stop.set()

    def wait(self) -> None:
        self._thread.join()


class BaseJob(Generic[RunT, ShardT, RolloutT]):
    """`run` and `shard` are the handles that it stands on, for whatever it does not offer itself."""

    _ledger_type: type[BaseLedger[RunT, ShardT]]

    def __init__(self, ledger: BaseLedger[RunT, ShardT], run: RunT, shard: ShardT, collect: bool) -> None:
        self._ledger, self.run, self.shard = ledger, run, shard
        run._learner.writer, shard._learner, shard._is_the_trainers = shard._writer, run._learner, True
        self._saved_version = 0 if run.restored is None else run.restored.weight_version
        self._finished = False
        self._collector = _BackgroundCollector(ledger._link.database.url, run.name) if collect else None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.run.name!r}, launch={self.run.launch})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a job stays in the process that opened it. Its `run` can be pickled")

    @property
    def went_forward(self) -> bool:
        """Whether this launch kept the work since the checkpoint."""
        return self.run.went_forward

    @classmethod
    def _open(
        cls,
        name: str,
        *,
        weight_version: int = 0,
        weights: Weights | None = None,
        max_drift: float = MAX_DRIFT,
        url: str | None = None,
        store: str | os.PathLike[str] | None = None,
        keep: int | None = DEFAULT_KEEP,
        keep_for: float | str | timedelta | None = None,
        flush_seconds: float | Literal["auto"] = "auto",
        forward: bool = True,
        fingerprint: Any = None,
        from_scratch: bool = False,
        collect: bool = True,
    ) -> Steps[Self]:
        """Starts the run, or carries on from the weights of `weight_version`, which the caller has loaded.

        It goes forward where it can: every rollout since those weights is there again, to be learned from in the same
        order. `forward=False` rolls back to the weights instead, and `from_scratch` gives up all rollouts.

        `weights` is the model, a mapping of arrays, or a function that gives one. Stored work is then reused only while
        each step gives the weights that it gave before, up to `max_drift`. `fingerprint` is JSON that describes the
        learning, by default the program's own code. When it changes, rewards are computed again, and a job without
        `weights` rolls back. `collect` deletes what the run no longer needs, in the background.

        `url` is the database, by default PREFIX_LEDGER_URL or else the embedded server. `store` is a folder or a URL
        for the tokens, by default in PREFIX_LEDGER_HOME. `keep` is how many checkpoints to retain. Running calls are
        saved every `flush_seconds`, and "auto" is about a second for a small job.

        `keep_for` keeps each retired rollout in the store for at least that long, for `prefix-ledger rollouts` to read.
        It is seconds, a timedelta or a time such as "12h". Each launch gives its own.
        """
        arguments.require("name", name, str, "text")
        version = arguments.number("weight_version", weight_version)
        arguments.flush_seconds(flush_seconds)  # before the last launch is fenced
        arguments.require("collect", collect, bool, "True or False")
        ledger = cls._ledger_type((yield from offload(open_link, url)))
        try:
            run = yield from ledger._start_or_restore(
                name,
                [_SHARD],
                store,
                keep=keep,
                keep_for=keep_for,
                from_scratch=from_scratch,
                redo=True,
                forward=forward,
                fingerprint=fingerprint,
                weight_version=version,
                weights=weights,
                max_drift=max_drift,
            )
            shard = yield from ledger._join(name, _SHARD, launch=run.launch, flush_seconds=flush_seconds)
        except BaseException:
            yield from ledger._close()
            raise
        return cls(ledger, run, shard, collect)

    def _rollout(self, name: str, meta: Meta | None = None) -> Steps[RolloutT]:
        """The rollout of this name, whether new, half done or done. `meta` is recorded if it is new."""
        rollout: RolloutT = yield from self.shard._rollout(name, meta)
        return rollout

    def _rollouts(self, names: Iterable[str] | Mapping[str, Meta | None]) -> Steps[list[RolloutT]]:
        """`rollout` for many names, in one transaction. A mapping gives each its `meta`."""
        arguments.require("names", names, Iterable, "a list or a mapping")
        return (yield from self.shard._rollouts(names))

    def _retire(
        self,
        rollouts: RolloutT | Trajectory | str | Iterable[RolloutT | Trajectory | str],
        outcome: Outcome = "trained",
        *,
        meta: Meta | None = None,
    ) -> Steps[None]:
        """Ends a batch, complete or not. Call it after learning from the batch, and before the new weights generate."""
        names, writer = attempts_of(rollouts), self.shard._writer
        # A redo must find the very tokens that were learned from. It dates those without a version by their cuts.
        if writer.has_unflushed_tokens(None if writer.has_unversioned_calls else names):
            yield from self.shard._flush()
        yield from self.run._retire_attempts(names, outcome, meta)
        with suppress(errors.LedgerError):  # they are retired, whatever has become of the shard
            yield from writer.do(upkeep.note_retired, list(names))

    def _flush(self) -> Steps[None]:
        """Cuts every running call now, and returns once that is durable."""
        yield from self.shard._flush()

    def _begin_checkpoint(self, weight_version: int, label: str | None, meta: Meta | None) -> Steps[Any]:
        version = arguments.number("weight_version", weight_version)
        if version <= self._saved_version:
            raise errors.UsageError(
                f"a checkpoint needs a weight version above {self._saved_version}, which is saved already. The work "
                "since then is safe without one"
            )
        for left_open in (yield from offload(self.run._link.queries.retained_checkpoints)):
            if left_open.state == "open":
                yield from self.run._link.send("abort", checkpoint=left_open.checkpoint)
        if self.run.launch > 1:
            yield from self.shard._writer.do(end_redo.withdraw_emptied, [])
        checkpoint = yield from self.run._prepare(version, label=label, meta=meta)
        yield from self.shard._contribute(checkpoint)
        return checkpoint

    def _end_checkpoint(self, checkpoint: BaseCheckpoint[Any]) -> Steps[None]:
        yield from checkpoint._commit()
        self._saved_version = checkpoint.weight_version

    def _finish(self) -> Steps[None]:
        """Ends the run. It empties the redo log, and warns if that has work that no saved weights learned from."""
        yield from self.run._finish()
        self._finished = True

    def _close(self) -> Steps[None]:
        """Flushes, and lets go of threads and connections. It does not finish the run."""
        if self._collector is not None:
            self._collector.stop(self._finished)
        yield from self._ledger._close()
        if self._collector is not None:
            yield from offload(self._collector.wait)


_Sync = BaseJob[Run, Shard, Rollout]
_Async = BaseJob[AsyncRun, AsyncShard, AsyncRollout]


class Job(BaseJob[Run, Shard, Rollout]):
    _ledger_type = Ledger
    rollout = blocking(_Sync._rollout)
    rollouts = blocking(_Sync._rollouts)
    retire = blocking(_Sync._retire)
    flush = blocking(_Sync._flush)
    finish = blocking(_Sync._finish)
    close = blocking(_Sync._close)

    def checkpoint(
        self, weight_version: int, *, label: str | None = None, meta: Meta | None = None
    ) -> AbstractContextManager[Checkpoint]:
        """Save the weights inside this block. If it raises, they may be saved or not, and a restart takes either."""

        @contextmanager
        def block() -> Iterator[Checkpoint]:
            yield (checkpoint := blocking(self._begin_checkpoint)(weight_version, label, meta))
            blocking(self._end_checkpoint)(checkpoint)

        return block()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        blocking(leaving)(exception[0], self._close())


class AsyncJob(BaseJob[AsyncRun, AsyncShard, AsyncRollout]):
    _ledger_type = AsyncLedger
    rollout = awaitable(_Async._rollout)
    rollouts = awaitable(_Async._rollouts)
    retire = awaitable(_Async._retire)
    flush = awaitable(_Async._flush)
    finish = awaitable(_Async._finish)
    close = awaitable(_Async._close)

    def checkpoint(
        self, weight_version: int, *, label: str | None = None, meta: Meta | None = None
    ) -> AbstractAsyncContextManager[AsyncCheckpoint]:
        """As `Job.checkpoint`, for `async with`."""

        @asynccontextmanager
        async def block() -> AsyncIterator[AsyncCheckpoint]:
            yield (checkpoint := await awaitable(self._begin_checkpoint)(weight_version, label, meta))
            await awaitable(self._end_checkpoint)(checkpoint)

        return block()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await awaitable(leaving)(exception[0], self._close())


class _Opening:
    """Works with `await` and with `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, AsyncJob]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, AsyncJob]:
        return self._opening.__await__()

    def __enter__(self) -> NoReturn:
        self._opening.close()
        raise errors.UsageError("open_async_job needs `async with` or `await`. For a plain `with`, use open_job")

    def __exit__(self, *exception: object) -> None: ...

    async def __aenter__(self) -> AsyncJob:
        self._job = await self._opening
        return self._job

    async def __aexit__(self, *exception: object) -> None:
        await self._job.__aexit__(*exception)


def _also_for_async_with(function: Callable[P, Coroutine[Any, Any, AsyncJob]]) -> Callable[P, _Opening]:
    @wraps(function)
    def opening(*args: P.args, **kwargs: P.kwargs) -> _Opening:
        return _Opening(function(*args, **kwargs))

    return opening


open_job = blocking(Job._open)
open_async_job = _also_for_async_with(awaitable(AsyncJob._open))
for _name, _function, _kind in (("open_job", open_job, Job), ("open_async_job", open_async_job, AsyncJob)):
    _function.__name__ = _function.__qualname__ = _name
    vars(_function)["__signature__"] = inspect.signature(_function).replace(return_annotation=_kind.__name__)
