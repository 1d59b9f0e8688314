"""A store in memory, with the faults of both a file system and an object store."""

from prefix_ledger.core.errors import PayloadMissing, StoreUnreachable
from prefix_ledger.stores.base import Entry, Store
from prefix_ledger.stores.pack_reader import PACKS

_LISTED_AT_ONCE = 16


class SimulatedStore(Store):
    merge_gap = 64

    def __init__(self, world):
        self._world, self._faults, self._objects = world, world.faults, world.objects

    def __str__(self):
        return "the simulated store"

    def _arrive(self):
        self._faults.travel()
        if self._faults.is_away("store outage") or self._faults.strikes("failed store operation"):
            raise StoreUnreachable("the store did not answer")

    def _answer(self, result):
        self._faults.travel()
        return result

    def put(self, name, data):
        faults = self._faults
        self._arrive()
        if name.startswith(PACKS):
            # As in a folder: a crash at this point leaves half a file under another name.
            partial = f"{PACKS}.{name.removeprefix(PACKS)}.{self._world.random.randbytes(8).hex()}.partial"
            self._objects[partial] = data[: self._world.random.randrange(len(data))]
            faults.travel()
            if faults.strikes("torn write") or self._objects.pop(partial, None) is None:
                raise StoreUnreachable("the write was cut short")
        if faults.strikes("late write"):
            faults.later(lambda: self._publish(name, data))
            raise StoreUnreachable("the write timed out")
        stored = self._answer(self._publish(name, data))
        if faults.strikes("unconfirmed write"):
            raise StoreUnreachable("the write's answer was lost")
        return stored

    def _publish(self, name, data):
        self._world.scheduler.note(f"put {name}, {len(data)} bytes")
        return self._objects.setdefault(name, data) == data

    def read(self, ranges):
        self._arrive()
        objects = self._objects
        return self._answer(
            [objects[name][start:end] if name in objects else PayloadMissing(name) for name, start, end in ranges]
        )

    def sizes(self, names):
        self._arrive()
        return self._answer({name: len(self._objects[name]) for name in names if name in self._objects})

    def list(self):
        return self._list("")

    def list_folder(self, path):
        return self._list(f"{path}/")

    def _list(self, prefix):
        """No snapshot: each page is as of its own moment."""
        after = ""
        while True:
            self._arrive()
            names = sorted(name for name in self._objects if name > after and name.startswith(prefix))[:_LISTED_AT_ONCE]
            yield from self._answer([Entry(name, len(self._objects[name])) for name in names])
            if len(names) < _LISTED_AT_ONCE:
                return
            after = names[-1]

    def delete(self, names):
        failed = {}
        for name in names:
            self._arrive()
            if self._faults.strikes("failed delete"):
                failed[name] = "permission denied"
            elif self._faults.strikes("late delete"):
                failed[name] = "timed out"
                self._faults.later(lambda name=name: self._remove(name))
            else:
                self._remove(name)
                if self._faults.strikes("unconfirmed delete"):
                    failed[name] = "no answer"
        return self._answer(failed)

    def _remove(self, name):
        self._world.scheduler.note(f"delete {name}")
        self._world.judge.deleting(name)
        self._objects.pop(name, None)
