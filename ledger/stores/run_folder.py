"""A run's folder in any store: its mark, its packs and its plain keys."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from prefix_ledger.core.errors import PayloadError, PayloadMissing, StoreUnreachable, UsageError, WrongStore
from prefix_ledger.core.fields import is_key
from prefix_ledger.runtime.groups import within_limits
from prefix_ledger.stores.base import Entry, Range, Store
from prefix_ledger.stores.pack import (
    MAX_MEMBERS,
    PackIndex,
    PackKind,
    Writer,
    encode_pack,
    member_keys,
    pack_name,
    pack_writer,
    split_key,
)
from prefix_ledger.stores.pack_reader import PACKS, PackReader, Wanted

MARK = ".run"
HIGH_WATER = ".reached/"
PACK_BYTES = 64 * 2**20

_LEFTOVER = re.compile(r"\.packs/\.(.+)\.[0-9a-f]{16}\.partial")
_MARK_OR_ITS_LEFTOVER = re.compile(r"\.run|\.\.run\.[0-9a-f]{16}\.partial")


class StoredObject(NamedTuple):
    """`name` is a pack's name, a plain key, or for the other two kinds the path within the folder."""

    kind: Literal["pack", "leftover", "plain", "unknown"]
    name: str
    size: int
    writer: Writer | None


class RunFolder:
    """All that clients, the collector and audits ask of a store. Threads may share one.

    Writing and deleting need a `claim` or `check` first. From then on the mark is read again around each write and
    delete, and before anything is reported missing. Where it has gone, as when a file system is no longer mounted,
    the answer is StoreUnreachable; where it is another run's, WrongStore.
    """

    def __init__(
        self, store: Store, *, random_bytes: Callable[[int], bytes] = os.urandom, pack_bytes: int = PACK_BYTES
    ) -> None:
        self.store = store
        self._random_bytes = random_bytes
        self._pack_bytes = pack_bytes
        self._reader = PackReader(store)
        self._uid: str | None = None

    def close(self) -> None:
        self.store.close()

    def claim(self, uid: str, *, may_mark: bool, must_hold_data: bool) -> None:
        """Makes sure that this folder is the run's, and marks it if nobody has and the caller may."""
        if may_mark and self._read_mark() is None:
            # Any object will do, a rival's new mark included: the check below settles whose the folder is.
            if must_hold_data and not any(entry.name == MARK or _is_data(entry) for entry in self.store.list()):
                raise WrongStore(f"The run has recorded payloads, but {self.store} is empty. Is the store mounted?")
            self.store.create()
            self.store.put(MARK, f"{uid}\n".encode())
        self.check(uid)

    def check(self, uid: str) -> None:
        """Raises WrongStore unless the folder bears this run's mark now."""
        if not self._bears(uid):
            raise WrongStore(f"{self.store} lacks the run's marker file, {MARK}. Is the store mounted?")
        self._uid = uid

    def _read_mark(self) -> str | None:
        for pause in (0.0, 0.05, 0.2, 1.0):  # Without hard links, a new mark is empty for a moment.
            if pause:
                time.sleep(pause)
            (mark,) = self.store.read([Range(MARK, 0, 1024)])
            if isinstance(mark, PayloadMissing):
                return None
            if isinstance(mark, PayloadError):
                break
            if mark:
                return mark.decode(errors="replace").strip()
        raise WrongStore(f"The marker file {MARK} in {self.store} is damaged. If the folder is this run's, remove it")

    def _bears(self, uid: str) -> bool:
        mark = self._read_mark()
        if mark is not None and mark != uid:
            raise WrongStore(
                f"{self.store} belongs to another run, perhaps one of the same name in another database. "
                "Choose another name or store",
                {"expected": uid},
            )
        return mark is not None

    def _confirm(self) -> None:
        if self._uid is not None and not self._bears(self._uid):
            raise StoreUnreachable(f"{self.store} has vanished, or lost its marker file. Is the store still mounted?")

    def _confirm_claimed(self) -> None:
        if self._uid is None:
            raise UsageError("A run's folder must be claimed before it is changed")
        self._confirm()

    def write(self, kind: PackKind, writer: Writer, members: Sequence[bytes]) -> list[str]:
        """Stores the members durably, and gives their keys in order. No name is ever used twice."""
        keys: list[str] = []
        for group in self.in_packs(members):
            self._confirm_claimed()
            name = pack_name(kind, writer, self._random_bytes(8))
            try:
                stored = self.store.put(PACKS + name, encode_pack(group))
            except StoreUnreachable as error:
                error.details["pack"] = name  # it may be there all the same
                raise
            if not stored:
                raise StoreUnreachable(f"{self.store} already has another pack named {name}")
            keys += member_keys(name, len(group))
        return keys

    def in_packs(self, members: Iterable[bytes]) -> Iterator[list[bytes]]:
        """As many members at a time as go into one pack."""
        return within_limits(members, MAX_MEMBERS, self._pack_bytes, len)

    def read(self, keys: Iterable[str]) -> dict[str, bytes | PayloadError]:
        """Each key's bytes, or the error that is that key's alone."""
        packs, plain, malformed = _sort_keys(keys)
        results = self._reader.read(packs)
        if plain:
            results.update(zip(plain, self.store.read([Range(key) for key in plain]), strict=True))
        results.update((key, PayloadMissing(f"{key!r} is not a key")) for key in malformed)
        if any(isinstance(result, PayloadError) for result in results.values()):
            self._confirm()
        return results

    def present(self, keys: Iterable[str]) -> set[str]:
        """The keys whose bytes are all there. It reads sizes and indexes, afresh, and no member."""
        packs, plain, _ = _sort_keys(keys)
        sizes = self.store.sizes([*plain, *(PACKS + pack for pack in packs)])
        found = {key for key in plain if key in sizes}
        for pack, index in self._reader.indexes([pack for pack in packs if PACKS + pack in sizes]):
            if isinstance(index, PackIndex):
                size, count = sizes[PACKS + pack], len(index.crcs)
                found.update(key for n, key in packs[pack].items() if n < count and index.bounds[n + 1] <= size)
        self._confirm()
        return found

    def members(self, pack: str) -> list[str]:
        """Every key in the pack's own index."""
        if pack_writer(pack) is None:
            raise PayloadMissing(f"{pack!r} is not a pack's name")
        ((_, index),) = self._reader.indexes([pack])
        if isinstance(index, PayloadError):
            self._confirm()
            raise index
        return member_keys(pack, len(index.crcs))

    def objects(self) -> Iterator[StoredObject]:
        """Everything in the folder but its marks, in any order."""
        yield from map(_classify, filter(_is_data, self.store.list()))
        self._confirm()

    def delete_packs(self, packs: Iterable[str]) -> dict[str, str]:
        """Deletes whole packs. Like the next two, it gives the reason for each name that may remain."""
        return self._delete({pack: PACKS + pack if pack_writer(pack) else None for pack in packs}, "a pack's name")

    def delete_keys(self, keys: Iterable[str]) -> dict[str, str]:
        return self._delete({key: key if _is_plain(key) else None for key in keys}, "a plain key")

    def delete_leftovers(self, names: Iterable[str]) -> dict[str, str]:
        return self._delete({name: name if _leftover_writer(name) else None for name in names}, "a leftover")

    def high_water_marks(self) -> list[str]:
        """Their names, which `high_water` gives a meaning."""
        names = [entry.name.removeprefix(HIGH_WATER) for entry in self.store.list_folder(HIGH_WATER.rstrip("/"))]
        if not names:
            self._confirm()
        return names

    def put_high_water_mark(self, name: str) -> None:
        self._confirm_claimed()
        self.store.put(HIGH_WATER + name, b"")

    def delete_high_water_marks(self, names: Iterable[str]) -> dict[str, str]:
        return self._delete({name: HIGH_WATER + name for name in names}, "a high-water mark")

    def _delete(self, paths: Mapping[str, str | None], expected: str) -> dict[str, str]:
        failed = {name: f"it is not {expected}" for name, path in paths.items() if path is None}
        names = {path: name for name, path in paths.items() if path is not None}
        if names:
            self._confirm_claimed()
            failed.update((names[path], reason) for path, reason in self.store.delete(list(names)).items())
            self._confirm()  # In a store that went away meanwhile, every name was missing and so looked deleted.
        return failed


def _is_plain(key: str) -> bool:
    return is_key(key) and split_key(key) is None


def _sort_keys(keys: Iterable[str]) -> tuple[dict[str, Wanted], list[str], list[str]]:
    """Members by pack, plain keys, and whatever is neither."""
    packs: dict[str, Wanted] = defaultdict(dict)
    plain: list[str] = []
    malformed: list[str] = []
    for key in keys:
        if member := split_key(key):
            packs[member[0]][member[1]] = key
        else:
            (plain if _is_plain(key) else malformed).append(key)
    return packs, plain, malformed


def _is_data(entry: Entry) -> bool:
    return not (_MARK_OR_ITS_LEFTOVER.fullmatch(entry.name) or entry.name.startswith(HIGH_WATER))


def _leftover_writer(name: str) -> Writer | None:
    match = _LEFTOVER.fullmatch(name)
    return pack_writer(match[1]) if match else None


def _classify(entry: Entry) -> StoredObject:
    name, size = entry
    if name.startswith(PACKS) and (writer := pack_writer(name.removeprefix(PACKS))):
        return StoredObject("pack", name.removeprefix(PACKS), size, writer)
    if writer := _leftover_writer(name):
        return StoredObject("leftover", name, size, writer)
    return StoredObject("plain" if _is_plain(name) else "unknown", name, size, None)
