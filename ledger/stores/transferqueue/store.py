"""TransferQueue as a store: `tq:///folder`, where the folder is for its snapshots."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ray

from prefix_ledger.core.errors import LedgerError, PayloadError, StoreUnreachable, Unreachable, UsageError
from prefix_ledger.stores.base import Entry, Range, Snapshots, Store
from prefix_ledger.stores.ray_connection import connect_to_ray
from prefix_ledger.stores.registry import file_path
from prefix_ledger.stores.transferqueue.actor import QueueActor, Tenant
from prefix_ledger.stores.transferqueue.snapshots import SnapshotFolder

if find_spec("transfer_queue") is None:
    raise ModuleNotFoundError("No module named 'transfer_queue'")

_NAMESPACE = "transfer_queue"
_CONTROLLER = "TransferQueueController"
_SECONDS_TO_ANSWER = 120.0
_SECONDS_TO_SAVE_OR_LOAD = 3600
# TransferQueue's own limit on each answer of a storage unit, which would end a save or a load after 200 s.
_UNIT_TIMEOUT = "TQ_SIMPLE_STORAGE_SEND_RECV_TIMEOUT"


def _connect() -> None:
    """A collector serves many runs, so it must not guess at which cluster has this one's."""
    address = os.environ.get("RAY_ADDRESS", "")
    if not (address or ray.is_initialized()):
        raise StoreUnreachable("A tq:// store is in a Ray cluster: set RAY_ADDRESS, or call ray.init() first")
    try:
        connect_to_ray(address)
    except Unreachable as error:
        raise StoreUnreachable(error.message) from error


class _Queue:
    """The line to the actor of whichever TransferQueue the cluster has now."""

    def __init__(self) -> None:
        self._actor: Any = None

    def _find_actor(self) -> Any:
        _connect()
        try:
            controller = ray.get_actor(_CONTROLLER, _NAMESPACE)
        except ValueError:
            raise StoreUnreachable("The Ray cluster has no TransferQueue: call transfer_queue.init() first") from None
        remote: Any = ray.remote(QueueActor)
        return remote.options(
            name=f"prefix-ledger-{controller._actor_id.hex()}",
            namespace=_NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=0,
            runtime_env={"env_vars": {_UNIT_TIMEOUT: os.environ.get(_UNIT_TIMEOUT, str(_SECONDS_TO_SAVE_OR_LOAD))}},
        ).remote(controller)

    def ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        try:
            actor = self._actor = self._actor or self._find_actor()
            answer = ray.get(actor.serve.remote(method, *arguments), timeout=timeout or _SECONDS_TO_ANSWER)
        except ray.exceptions.RayError as error:
            self._actor = None
            raise StoreUnreachable(f"TransferQueue did not answer ({type(error).__name__})") from error
        if isinstance(answer, LedgerError):
            raise answer
        return answer


class TransferQueueStore(Store):
    """Each object is one row of the partition `prefix-ledger/<run>`."""

    merge_gap = 2**62  # a row is fetched whole, however little of it is wanted

    def __init__(self, url: str, run: str) -> None:
        if not url.startswith("tq:///") or not url.removeprefix("tq:").strip("/") or "?" in url:
            raise UsageError("The URL must be tq:///folder, with the absolute path of a shared folder for snapshots")
        self._folder = Path(file_path("file" + url.removeprefix("tq"))) / run
        self._run, self._queue = run, _Queue()

    def __str__(self) -> str:
        return f"TransferQueue's partition for {self._run!r}"

    def create(self) -> None:
        self._queue.ask("admit", self._run, None, None)

    def put(self, name: str, data: bytes) -> bool:
        return bool(self._queue.ask("put", self._run, name, bytes(data)))

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | PayloadError]:
        return self._queue.ask("read", self._run, ranges) if ranges else []

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        return self._queue.ask("sizes", self._run, names) if names else {}

    def list(self) -> Iterator[Entry]:
        yield from self._queue.ask("entries", self._run)  # TransferQueue has no pages

    def list_folder(self, path: str) -> Iterator[Entry]:
        yield from self._queue.ask("entries", self._run, f"{path}/")

    def delete(self, names: Sequence[str]) -> dict[str, str]:
        return self._queue.ask("delete", self._run, names) if names else {}

    def snapshots(self, uid: str) -> Snapshots:
        return _QueueSnapshots(self._queue, SnapshotFolder(self._folder / uid), self._run, uid)


class _QueueSnapshots(Snapshots):
    def __init__(self, queue: _Queue, folder: SnapshotFolder, run: str, uid: str) -> None:
        self._queue, self._folder, self._run, self._uid = queue, folder, run, uid

    def save(self, checkpoint: int, launch: int) -> None:
        if self._folder.has(checkpoint):
            self._folder.verify(checkpoint)
            return
        with self._folder.draft(checkpoint) as draft:
            tenant = Tenant(self._run, self._uid, launch)
            units = self._queue.ask("save", tenant, str(draft), timeout=_SECONDS_TO_SAVE_OR_LOAD)
            self._folder.publish(checkpoint, draft, units)

    def check(self, checkpoint: int | None) -> None:
        self._queue.ask("admit", self._run, self._uid, None if checkpoint is None else self._folder.verify(checkpoint))

    def load(self, checkpoint: int | None, launch: int) -> None:
        if checkpoint is None:
            self._folder.create()
        path = None if checkpoint is None else str(self._folder.path(checkpoint))
        self._queue.ask("load", Tenant(self._run, self._uid, launch), path, timeout=_SECONDS_TO_SAVE_OR_LOAD)

    def loaded(self) -> int | None:
        tenant = self._queue.ask("tenant")
        return tenant.launch if tenant is not None and tenant.uid == self._uid else None

    def checkpoints(self) -> set[int]:
        return self._folder.checkpoints()

    def remove(self, checkpoint: int) -> None:
        self._folder.remove(checkpoint)
