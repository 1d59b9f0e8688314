"""Shards and the collector as Ray actors. Ray places and restarts them, and the ledger fences their earlier lives.

The database's URL travels as an argument of a method. Ray would keep a constructor's arguments, or a runtime
environment, in the cluster's metadata.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import ray

from prefix_ledger import Ledger, Run, Shard
from prefix_ledger.errors import LedgerError, UsageError
from prefix_ledger.gc import Collector
from prefix_ledger.postgres.database import resolve_url

__all__ = ["ShardActors", "start_collector"]

Options = Mapping[str, Any]

# Ray sends the unfinished call to each new life of the actor. The second thread answers pings.
_RESTARTING = {"max_restarts": -1, "max_task_retries": -1, "max_concurrency": 2}


def _start(kind: type, options: Options) -> Any:
    if not ray.is_initialized():  # Ray would start a cluster of its own
        raise UsageError("call ray.init() first")
    actor: Any = ray.remote(kind)
    return actor.options(**{**_RESTARTING, **options}).remote()


class _ShardActor:
    def serve(self, ledger: Ledger, run: str, name: str, launch: int, work: Callable[[Shard], Any]) -> Any:
        with ledger.join(run, name, launch=launch) as shard:
            return work(shard)

    def ping(self) -> None:
        pass


class ShardActors:
    """An actor for each of the run's shards, which joins and calls `work`, and does so again whenever Ray restarts it.

    `options` are Ray's for an actor, or a function from a shard's name to them. The actors end with this process.
    """

    def __init__(
        self,
        ledger: Ledger,
        run: Run,
        work: Callable[[Shard], Any],
        options: Options | Callable[[str], Options] | None = None,
    ) -> None:
        self._run = run
        self._actors: dict[str, Any] = {}
        self._serving: dict[str, Any] = {}
        self._pings: dict[str, tuple[Any, float]] = {}
        for name in run.shards:
            own = options(name) if callable(options) else options or {}
            actor = self._actors[name] = _start(_ShardActor, {"num_cpus": 1, "scheduling_strategy": "SPREAD", **own})
            self._serving[name] = actor.serve.remote(ledger, run.name, name, run.launch, work)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def results(self, timeout: float | None = None) -> dict[str, Any]:
        """What `work` has returned within `timeout` seconds, by shard. What it has raised is raised at once."""
        deadline = None if timeout is None else time.monotonic() + timeout
        waiting, results = {call: name for name, call in self._serving.items()}, {}
        while waiting:
            done, _ = ray.wait(list(waiting), timeout=None if deadline is None else max(deadline - time.monotonic(), 0))
            if not done:
                break
            try:
                results[waiting.pop(done[0])] = ray.get(done[0])
            except ray.exceptions.RayTaskError as error:
                if isinstance(error.cause, LedgerError):
                    raise error.cause from error
                raise
        return results

    def move_stranded(self, after: float = 60.0) -> list[str]:
        """Reshards without the shards that Ray has found no place for in `after` seconds, and gives their names.

        Call it now and then, between checkpoints: the time counts from the first call that a shard does not answer.
        """
        now = time.monotonic()
        pings = [ping for ping, _ in self._pings.values()]
        settled = set(ray.wait(pings, num_returns=len(pings), timeout=0)[0]) if pings else set()
        answering, stranded = [], []
        for name, actor in self._actors.items():
            ping, since = self._pings.get(name, (None, now))
            if ping in settled and _succeeded(ping):
                answering.append(name)
                self._pings[name] = actor.ping.remote(), now
            elif ping is None or ping in settled:
                self._pings[name] = actor.ping.remote(), since
            if ping is not None and name not in answering and now - since >= after:
                stranded.append(name)
        if not (stranded and answering):
            return []
        self._run.reshard(name for name in self._run.shards if name not in stranded)
        for name in stranded:
            ray.kill(self._actors.pop(name))
            del self._serving[name], self._pings[name]
        return stranded

    def close(self) -> None:
        """Ends the actors at once. Tokens that they have not cut are generated again."""
        while self._actors:
            ray.kill(self._actors.popitem()[1])
        self._serving.clear()
        self._pings.clear()


def _succeeded(call: Any) -> bool:
    try:
        ray.get(call)
    except ray.exceptions.RayError:
        return False
    return True


class _CollectorActor:
    def watch(self, url: str, run: str, interval: float, min_age: float) -> None:
        with Collector(url) as collector:
            collector.watch(threading.Event(), interval, run=run, min_age=min_age)


def start_collector(
    run: str, url: str | None = None, *, interval: float = 2, min_age: float = 0, options: Options | None = None
) -> Any:
    """An actor that collects for the run until this process ends, or until it is given to `ray.kill`."""
    if not (0 < interval < float("inf") and 0 <= min_age < float("inf")):
        raise UsageError("interval must be a number of seconds above 0, and min_age one of 0 or more")
    url = resolve_url(url)
    Ledger.connect(url).close()  # in the actor, a wrong URL would fail unseen
    actor = _start(_CollectorActor, {"num_cpus": 0, **(options or {})})
    actor.watch.remote(url, run, interval, min_age)
    return actor
