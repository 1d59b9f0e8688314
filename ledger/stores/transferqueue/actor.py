"""The one Ray actor through which the ledger's objects enter and leave a TransferQueue.

TransferQueue turns a key into a slot and then acts on the slot, and it reuses slots. So a clear that overlaps another
clear, or a put or clear that overlaps a load, can hit some other key's row. This actor takes such steps in turn.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from zlib import crc32

import ray

from prefix_ledger.core.errors import (
    LedgerError,
    PayloadCorrupt,
    PayloadError,
    PayloadMissing,
    StaleLaunch,
    StoreUnreachable,
    UsageError,
    WrongStore,
)
from prefix_ledger.runtime.groups import within_limits
from prefix_ledger.stores.base import Entry, Range

_FIELD = "prefix_ledger_bytes"
_HOME = "prefix-ledger"  # the partition whose one row says which launch the queue serves
_TENANT = "tenant"
_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 64 * 2**20
_SECONDS_BETWEEN_PINGS = 2.0

Tag = Mapping[str, Any]


class Tenant(NamedTuple):
    run: str
    uid: str
    launch: int


def _partition(run: str) -> str:
    return f"{_HOME}/{run}"


def _tag_for(data: bytes) -> dict[str, int]:
    return {"prefix_ledger_size": len(data), "prefix_ledger_crc": crc32(data)}


def _size(tag: Tag) -> int:
    """A row that another program wrote has no size that can be known."""
    return int(tag.get("prefix_ledger_size", 0))


def _is_ours(tag: Tag) -> bool:
    return "prefix_ledger_crc" in tag


def _exists(name: str, tag: Tag) -> bool:
    """A put sets the tag last, so a pack or a mark without one was never finished."""
    return _is_ours(tag) or not name.startswith(".")


def _end_with(controller: Any, actor: Any) -> None:
    """TransferQueue's client would wait for ever for a controller that has died."""
    while True:
        try:
            ray.get(controller.__ray_ready__.remote())
        except ray.exceptions.ActorDiedError:
            ray.kill(actor)
            return
        except ray.exceptions.RayError:
            pass
        time.sleep(_SECONDS_BETWEEN_PINGS)


class QueueActor:
    """It holds no payload, so Ray may restart it at any time."""

    def __init__(self, controller: Any) -> None:
        actor = ray.get_runtime_context().current_actor
        threading.Thread(target=_end_with, args=(controller, actor), daemon=True).start()
        import transfer_queue  # only here, because it loads torch

        self._tq, self._controller = transfer_queue, controller
        self._tq.kv_list(_HOME)  # This connects. `init` would start a new queue if this one had just gone.
        self._expected: defaultdict[str, set[str]] = defaultdict(set)  # by run: put or loaded, and not deleted

    def serve(self, method: str, *arguments: Any) -> Any:
        """Errors travel as values, so that they arrive as themselves and not wrapped by Ray."""
        try:
            return getattr(self, method)(*arguments)
        except LedgerError as error:
            return error
        except Exception as error:
            return StoreUnreachable(f"TransferQueue failed to {method}: {type(error).__name__}: {error}")

    def _tags(self, run: str, names: Sequence[str]) -> dict[str, Tag]:
        """TransferQueue leaves out the keys that it lacks, and does not say which they were."""
        client, keys = self._tq.get_client(), list(dict.fromkeys(names))
        rows = client.kv_retrieve_meta(keys, _partition(run))
        if rows.size != len(keys):
            keys = client.kv_retrieve_keys(list(rows.global_indexes), _partition(run)) if rows.size else []
        return dict(zip(keys, rows.custom_meta if keys else (), strict=True))

    def _all_tags(self, run: str) -> dict[str, Tag]:
        return dict(self._tq.kv_list(_partition(run)).get(_partition(run), {}))

    def _is_readable(self, run: str, names: list[str]) -> bool:
        return _FIELD in self._tq.get_client().kv_retrieve_meta(names, _partition(run)).field_names

    def _fetch(self, run: str, names: list[str], tags: Mapping[str, Tag]) -> dict[str, bytes | PayloadError]:
        try:
            values = list(self._tq.kv_batch_get(names, _partition(run), _FIELD)[_FIELD])
        except (KeyError, ValueError):  # one row whose clear was cut short spoils its whole batch
            values = []
        if len(values) == len(names):
            return {name: _checked(name, value, tags[name]) for name, value in zip(names, values, strict=True)}
        if len(names) > 1:
            return {name: self._fetch(run, [name], tags)[name] for name in names}
        if self._tags(run, names) and self._is_readable(run, names):
            raise StoreUnreachable(f"TransferQueue has {names[0]!r} but did not return it")
        return {names[0]: PayloadMissing(f"TransferQueue has no {names[0]!r}")}

    def put(self, run: str, name: str, data: bytes) -> bool:
        tag = self._tags(run, [name]).get(name)
        if tag is not None and _exists(name, tag):
            return self.read(run, [Range(name)]) == [data]
        # One row, and bytes: rows cut from one tensor would each be saved with a copy of the whole of it.
        self._tq.kv_put(name, _partition(run), {_FIELD: data}, _tag_for(data))
        if not self._is_readable(run, [name]):  # TransferQueue only logs it when its controller misses a put
            self.delete(run, [name])
            raise StoreUnreachable(f"TransferQueue did not register {name!r}")
        self._expected[run].add(name)
        return True

    def read(self, run: str, ranges: Sequence[Range]) -> list[bytes | PayloadError]:
        tags = self._tags(run, [name for name, _, _ in ranges])
        results: list[bytes | PayloadError] = []
        places = defaultdict(list)
        for place, (name, _, _) in enumerate(ranges):
            places[name].append(place)
            if name in tags and _exists(name, tags[name]):
                results.append(PayloadCorrupt(f"{name!r} holds another program's fields: read it from TransferQueue"))
            else:
                results.append(PayloadMissing(f"TransferQueue has no {name!r}"))
        sizes = {name: _size(tag) for name, tag in tags.items() if _is_ours(tag)}
        for batch in within_limits(sizes, _ROWS_AT_ONCE, _BYTES_AT_ONCE, sizes.__getitem__):
            for name, data in self._fetch(run, batch, tags).items():
                for place in places[name]:
                    results[place] = data[ranges[place].start : ranges[place].end] if isinstance(data, bytes) else data
        return results

    def sizes(self, run: str, names: Sequence[str]) -> dict[str, int]:
        return {name: _size(tag) for name, tag in self._tags(run, names).items() if _exists(name, tag)}

    def entries(self, run: str, prefix: str = "") -> list[Entry]:
        tags = self._all_tags(run).items()
        return [Entry(name, _size(tag)) for name, tag in tags if name.startswith(prefix) and _exists(name, tag)]

    def delete(self, run: str, names: Sequence[str]) -> dict[str, str]:
        self._expected[run].difference_update(names)
        self._tq.kv_clear(list(dict.fromkeys(names)), _partition(run))
        return dict.fromkeys(self._tags(run, names), "TransferQueue still has it")

    def tenant(self) -> Tenant | None:
        tag = self._tq.kv_list(_HOME).get(_HOME, {}).get(_TENANT)
        return Tenant(**tag) if tag else None

    def _units(self) -> int:
        backend = ray.get(self._controller.get_config.remote()).backend
        if backend.storage_backend != "SimpleStorage":
            raise UsageError(f"tq:// needs TransferQueue's SimpleStorage, and this queue has {backend.storage_backend}")
        return int(backend.SimpleStorage.num_data_storage_units)

    def admit(self, run: str, uid: str | None, units: int | None) -> None:
        """Raises unless the queue can take this run, with a snapshot of that many storage units.

        A run that has yet to start has no `uid`, and goes by its name.
        """
        tenant, have = self.tenant(), self._units()
        if tenant is not None and (tenant.run != run or uid not in (None, tenant.uid)):
            raise WrongStore(
                f"This TransferQueue serves another run, named {tenant.run!r}. A restore rolls back a whole queue, "
                f"so {run!r} needs one of its own"
            )
        if units not in (None, have):
            raise UsageError(f"The snapshot needs a TransferQueue with num_data_storage_units={units}, not {have}")

    def save(self, tenant: Tenant, path: str) -> int:
        """Gives the number of storage units saved."""
        if self.tenant() != tenant:
            raise WrongStore(f"This TransferQueue is not the one that launch {tenant.launch} wrote to. Restore the run")
        if lost := sorted(self._expected[tenant.run] - self._all_tags(tenant.run).keys()):
            raise WrongStore(
                f"Another program has cleared or rolled back {len(lost)} of the run's objects in TransferQueue, "
                f"such as {lost[0]!r}. Restore the run"
            )
        self._tq.save_checkpoint(path)
        return self._units()

    def load(self, tenant: Tenant, path: str | None) -> None:
        self.admit(tenant.run, tenant.uid, None)
        if (before := self.tenant()) is not None and before.launch > tenant.launch:
            raise StaleLaunch(f"TransferQueue already serves launch {before.launch}")
        if path is not None:
            # Storage units load one by one. If that stops half-way, the queue must not pass for the run's.
            self._tq.kv_clear(_TENANT, _HOME)
            self._tq.get_client().clear_partition(_partition(tenant.run))
            self._tq.load_checkpoint(path)
        tags = self._all_tags(tenant.run)
        if unfinished := [name for name, tag in tags.items() if not _exists(name, tag)]:
            self.delete(tenant.run, unfinished)
        self._expected[tenant.run] = {name for name, tag in tags.items() if _is_ours(tag)}
        self._tq.kv_put(_TENANT, _HOME, tag=tenant._asdict())


def _checked(name: str, value: Any, tag: Tag) -> bytes | PayloadError:
    if isinstance(value, bytes) and _tag_for(value).items() <= tag.items():
        return value
    return PayloadCorrupt(f"TransferQueue returned other bytes than were put as {name!r}")
