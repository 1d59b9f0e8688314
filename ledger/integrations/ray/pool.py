"""The shards of `generate` as Ray actors. The job limits their restarts, so each life is an actor of its own."""

from __future__ import annotations

import math
import os
import queue
import threading
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.settings import Job
from prefix_ledger.jobs.generate.shards.pool import Ended, News, Orders, ShardPool, Work
from prefix_ledger.jobs.generate.shards.worker import engine_for, work
from prefix_ledger.postgres.database import resolve_url
from prefix_ledger.postgres.urls import parameters_of
from prefix_ledger.runtime.threads import all_waiting
from prefix_ledger.stores.ray_connection import connect_to_ray

# Enough to keep off a head without CPUs, and so little that a dead node's shards always fit on the others.
_CPUS = 0.01
_SECONDS_BETWEEN_REPORTS = 0.02


def _gpu_share(job: Job, gpus: float) -> float:
    """A GPU for each shard that loads a model, or an equal part of one. Ray counts in ten-thousandths."""
    if job.endpoint or job.model.partition(":")[0] == "synthetic" or gpus < 1:
        return 0
    return 10_000 // math.ceil(job.shards / gpus) / 10_000


class _GenerateActor:
    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()

    def begin(self, orders: Orders, url: str, threads: int) -> None:
        """The URL comes this way because Ray keeps a constructor's arguments in the cluster's metadata."""
        engine = partial(engine_for, threads=min(threads, os.cpu_count() or 1))
        threading.Thread(target=work, args=(orders, url, self._inbox, self._news.put, engine), daemon=True).start()

    def take(self, given: Work) -> None:
        self._inbox.put(given)

    def report(self) -> list[News]:
        return all_waiting(self._news, None)


class RayPool(ShardPool):
    def __init__(self, address: str, url: str | None = None) -> None:
        connect_to_ray(address)
        self._url = resolve_url(url)
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        machines = {node["NodeManagerAddress"] for node in nodes if node["Alive"]}
        if len(machines) > 1 and parameters_of(self._url).get("host", "").startswith(("/", "@")):
            raise UsageError("the cluster has several machines, and the database a local socket. Give --url over TCP")
        self._news: queue.SimpleQueue[tuple[str, News]] = queue.SimpleQueue()
        self._actors: dict[str, Any] = {}
        self._listeners: dict[str, threading.Thread] = {}
        self._closed = threading.Event()

    def start(self, orders: Orders) -> None:
        job = orders.job
        if os.path.isdir(job.model):  # an actor has another working folder
            orders = replace(orders, job=replace(job, model=os.path.abspath(job.model)))
        cluster = ray.cluster_resources()
        threads = max(int(cluster.get("CPU", 0)) // job.shards, 1)
        kind: Any = ray.remote(_GenerateActor)
        gpus = _gpu_share(job, cluster.get("GPU", 0))
        actor = kind.options(num_cpus=_CPUS, num_gpus=gpus, scheduling_strategy="SPREAD", max_concurrency=2).remote()
        begun = actor.begin.remote(orders, self._url, threads)
        listener = threading.Thread(target=self._listen, args=(orders.shard, actor, begun), daemon=True)
        self._actors[orders.shard], self._listeners[orders.shard] = actor, listener
        listener.start()

    def _listen(self, shard: str, actor: Any, begun: Any) -> None:
        try:
            ray.get(begun)
            while not self._closed.wait(_SECONDS_BETWEEN_REPORTS):
                for said in ray.get(actor.report.remote()):
                    if isinstance(said, Ended):
                        ray.kill(actor)
                        self._news.put((shard, said))
                        return
                    self._news.put((shard, said))
        except ray.exceptions.RayError as error:
            ray.kill(actor)
            self._news.put((shard, Ended(f"lost its Ray actor ({type(error).__name__})")))

    def send(self, shard: str, work: Work) -> None:
        self._actors[shard].take.remote(work)

    def news(self, timeout: float) -> list[tuple[str, News]]:
        return all_waiting(self._news, timeout)

    def kill(self, shard: str) -> None:
        ray.kill(self._actors[shard])

    def close(self) -> None:
        self._closed.set()
        while self._actors:
            ray.kill(self._actors.popitem()[1])
        while self._listeners:  # none may still be inside Ray when the interpreter shuts it down
            self._listeners.popitem()[1].join(5)
