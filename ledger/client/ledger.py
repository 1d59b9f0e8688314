"""The way in: a connection to a ledger, from which runs are opened and shards join."""

from __future__ import annotations

import logging
import math
import os
import weakref
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Generic, Self, TypeVar

from prefix_ledger.client import arguments, reading
from prefix_ledger.client.link import Link, RunLink
from prefix_ledger.client.restore import high_water
from prefix_ledger.client.restore.fingerprint import Fingerprint
from prefix_ledger.client.restore.launch import start_or_restore
from prefix_ledger.client.restore.shards import fragments_for
from prefix_ledger.client.restore.target import Restart
from prefix_ledger.client.restore.weights import WeightWatch
from prefix_ledger.client.run import AsyncRun, BaseRun, Run
from prefix_ledger.client.shard import AsyncShard, BaseShard, Shard, close_shard
from prefix_ledger.client.sketch import MAX_DRIFT, Weights
from prefix_ledger.client.sync_async import Steps, all_of, awaitable, blocking, leaving, offload, to_thread, wait
from prefix_ledger.client.worker.interval import FlushSeconds
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core.commands import DEFAULT_KEEP
from prefix_ledger.core.errors import UsageError
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres.queries.runs import find_run, get_run
from prefix_ledger.postgres.urls import public_url
from prefix_ledger.runtime.retry import Retry
from prefix_ledger.stores.pack import Writer
from prefix_ledger.stores.registry import store_url

RunT = TypeVar("RunT", bound=BaseRun[Any])
ShardT = TypeVar("ShardT", bound=BaseShard[Any, Any])

_log = logging.getLogger("prefix_ledger")
_POLL_SECONDS = 0.5


def open_link(url: str | None, retry: Retry | None = None, poll_seconds: float = _POLL_SECONDS) -> Link:
    arguments.require("url", url, str | None, "text")
    arguments.require("retry", retry, Retry | None, "a Retry")
    if (poll_seconds := arguments.interval("poll_seconds", poll_seconds)) == math.inf:
        raise UsageError("poll_seconds must be finite")
    return Link(url, retry or Retry(), poll_seconds)


class BaseLedger(Generic[RunT, ShardT]):
    _run_type: type[RunT]
    _shard_type: type[ShardT]

    def __init__(self, link: Link) -> None:
        self._link = link
        self._shard_writers: weakref.WeakKeyDictionary[ShardWriter, int] = weakref.WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({public_url(self._link.database.url)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._link,)

    def _start_or_restore(
        self,
        run: str,
        shards: Iterable[str],
        store: str | os.PathLike[str] | None = None,
        *,
        keep: int | None = DEFAULT_KEEP,
        keep_for: float | str | timedelta | None = None,
        meta: Mapping[str, Any] | None = None,
        checkpoint: int | None = None,
        label: str | None = None,
        from_scratch: bool = False,
        redo: bool = False,
        forward: bool = True,
        fingerprint: Any = None,
        weight_version: int | None = None,
        weights: Weights | None = None,
        max_drift: float = MAX_DRIFT,
    ) -> Steps[RunT]:
        """Starts the run, or opens its next launch and fences the one before.

        It restores the head, or the `checkpoint` or `label` given, or with no head starts from scratch. `store`, `keep`
        and `meta` are fixed by the first start. The default store is a folder in PREFIX_LEDGER_HOME.

        A run that was first started with `redo` keeps a redo log, and a restart from the head goes forward: it keeps
        all later work, unless `forward=False`. `weight_version` chooses the checkpoint by the weights that the caller
        has loaded, unless a `label` does. `weights`, `max_drift`, `fingerprint` and `keep_for` are as for `open_job`.
        """
        arguments.require("store", store, str | os.PathLike | None, "a path or a URL")
        url = None if store is None else store_url(store)
        settings = {
            "shards": arguments.names(shards),
            "store": url,
            "keep": arguments.as_json(keep),
            "meta": arguments.as_json(meta),
        }
        start = validate({"op": "start", "run": run, **settings})
        chosen = {"checkpoint": arguments.as_json(checkpoint), "label": label}
        restore = validate({"op": "restore", "run": run, **chosen})
        # From scratch, a label only names the first checkpoint.
        restore |= validate({"op": "restore", "run": run, **chosen, "label": None, "from_scratch": from_scratch})
        for name, flag in {"redo": redo, "forward": forward}.items():
            arguments.require(name, flag, bool, "True or False")
        if weight_version is not None:
            weight_version = arguments.number("weight_version", weight_version)
            if "checkpoint" in restore:
                raise UsageError("give at most one of checkpoint and weight_version")
        limit, seconds_kept = arguments.drift_limit(max_drift), arguments.keep_for(keep_for)
        watch = None if weights is None else WeightWatch(weights, limit)
        found = yield from offload(find_run, self._link.database, run)
        redo |= found is not None and found.redo
        if fingerprint is None and redo:
            described = yield from offload(Fingerprint.of_the_code)
        else:
            described = Fingerprint() if fingerprint is None or fingerprint is False else Fingerprint.given(fingerprint)
        choosing = None if "label" in restore else weight_version
        asked = Restart(restore, redo, forward, described, choosing, watch, seconds_kept, weight_version or 0)
        link, restored = yield from start_or_restore(self._link, found, start, asked)
        record = yield from offload(get_run, self._link.database, run)
        handle = yield from offload(self._run_type, link, record, restored, watch)
        if redo and fingerprint is None and weights is None:
            _log.info(
                "run %s has no weights=, so its weights go unchecked, and any edit to its code rolls it back", run
            )
        if link.launch > 1:
            yield from offload(handle._count_what_was_kept)
        return handle

    def _attach(self, run: str) -> Steps[RunT]:
        """A handle on the run's current launch. It fences nothing."""
        arguments.require("run", run, str, "the run's name")
        record = yield from offload(get_run, self._link.database, run)
        link = RunLink(self._link, record, record.launch)
        yield from offload(high_water.check_if_reachable, link)
        return (yield from offload(self._run_type, link, record, None))

    def _join(
        self,
        run: str,
        shard: str,
        *,
        launch: int | None = None,
        flush_seconds: FlushSeconds = "auto",
        flush_tokens: int = 4096,
    ) -> Steps[ShardT]:
        """Becomes the shard, and fences any process that was it before.

        Pass the trainer's `launch`: without it, a straggler from an old launch could join the current one. Calls are
        cut every `flush_seconds`, and sooner where one has `flush_tokens` uncut tokens or its weights change. With
        "auto" that is every second for a small job, and less often where the run's log or its lock needs that.
        """
        arguments.require("run", run, str, "the run's name")
        pace = arguments.flush_seconds(flush_seconds), arguments.number("flush_tokens", flush_tokens, least=1)
        record = yield from offload(get_run, self._link.database, run)
        link = RunLink(self._link, record, record.launch if launch is None else arguments.number("launch", launch))
        yield from offload(link.folder)  # first, so that a machine without the store fences no healthy process
        answer = yield from link.send("join", shard=shard)
        yield from offload(link.notes)  # the shard needs them, and must not block an event loop to read them
        fragments = yield from offload(fragments_for, link, answer["checkpoint"], shard)
        states = yield from reading.shard_states(link, fragments)
        shard_writer = ShardWriter(link, Writer(link.launch, shard, answer["incarnation"]), *pace)
        shard_writer.went_forward = record.went_forward
        self._shard_writers[shard_writer] = os.getpid()
        return self._shard_type(shard_writer, states.pop(shard, None), states)

    def _apply(self, commands: Iterable[Mapping[str, Any]]) -> Steps[list[dict[str, Any]]]:
        """Sends commands of the protocol as they are, and returns their answers. Refusals are not raised."""
        if isinstance(commands, Mapping | str) or not isinstance(commands, Iterable):
            raise UsageError("commands must be a list, even of one")
        sent = [dict(command) if isinstance(command, Mapping) else command for command in commands]
        return (yield from wait(self._link.batcher.submit(sent)))

    def _close(self) -> Steps[None]:
        """Closes the shards that joined through this ledger, and its connections."""
        shards = [close_shard(writer) for writer, pid in list(self._shard_writers.items()) if pid == os.getpid()]
        yield from all_of(*shards, offload(self._link.close))


_Sync = BaseLedger[Run, Shard]
_Async = BaseLedger[AsyncRun, AsyncShard]


class Ledger(BaseLedger[Run, Shard]):
    """Threads may share one. It, its runs and their checkpoints can be pickled, with the database's password."""

    _run_type = Run
    _shard_type = Shard
    start_or_restore = blocking(_Sync._start_or_restore)
    attach = blocking(_Sync._attach)
    join = blocking(_Sync._join)
    apply = blocking(_Sync._apply)
    close = blocking(_Sync._close)

    @classmethod
    def connect(
        cls, url: str | None = None, *, retry: Retry | None = None, poll_seconds: float = _POLL_SECONDS
    ) -> Self:
        """To `url`, else PREFIX_LEDGER_URL, else the embedded server.

        `retry` bounds the wait for a database or store that has gone away. Every `poll_seconds`, a shard looks for an
        open checkpoint and for being fenced.
        """
        return cls(open_link(url, retry, poll_seconds))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        blocking(leaving)(exception[0], self._close())


class AsyncLedger(BaseLedger[AsyncRun, AsyncShard]):
    """`Ledger` for asyncio: whatever can block is awaited."""

    _run_type = AsyncRun
    _shard_type = AsyncShard
    start_or_restore = awaitable(_Async._start_or_restore)
    attach = awaitable(_Async._attach)
    join = awaitable(_Async._join)
    apply = awaitable(_Async._apply)
    close = awaitable(_Async._close)

    @classmethod
    async def connect(
        cls, url: str | None = None, *, retry: Retry | None = None, poll_seconds: float = _POLL_SECONDS
    ) -> Self:
        """As `Ledger.connect`."""
        return cls(await to_thread(open_link, url, retry, poll_seconds))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await awaitable(leaving)(exception[0], self._close())
