"""Reading members out of packs with few, merged requests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from zlib import crc32

from prefix_ledger.core.errors import PayloadCorrupt, PayloadError, PayloadMissing
from prefix_ledger.runtime.groups import in_groups
from prefix_ledger.stores.base import Range, Store
from prefix_ledger.stores.pack import PackIndex, decode_index, index_size

PACKS = ".packs/"

_FIRST_READ = 16 * 1024  # Enough for the index of 1,300 members; a longer one takes a second request.
_PACKS_AT_ONCE = 256
_BYTES_AT_ONCE = 64 * 2**20
_CACHED_MEMBERS = 2_000_000  # 12 bytes each

Wanted = dict[int, str]
"""The keys to find in one pack, by their numbers."""


class _Stretch(NamedTuple):
    """Members that lie close enough together to be read as one range."""

    pack: str
    entries: PackIndex
    numbers: list[int]

    @property
    def start(self) -> int:
        return self.entries.bounds[self.numbers[0]]

    @property
    def end(self) -> int:
        return self.entries.bounds[self.numbers[-1] + 1]


class PackReader:
    """Packs never change, so their indexes are cached. Threads that race over the cache only repeat a read."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache: dict[str, PackIndex] = {}
        self._cached_members = 0

    def indexes(self, packs: Sequence[str]) -> Iterator[tuple[str, PackIndex | PayloadError]]:
        """Each pack's index as the store has it now, or what is wrong with it."""
        for first in range(0, len(packs), _PACKS_AT_ONCE):
            heads = self._heads(dict.fromkeys(packs[first : first + _PACKS_AT_ONCE], _FIRST_READ))
            needed = {pack: _bytes_needed(head) for pack, head in heads.items()}
            heads |= self._heads({pack: size for pack, size in needed.items() if size > _FIRST_READ})
            for pack, head in heads.items():
                yield pack, _index_from(pack, head)

    def _heads(self, sizes: Mapping[str, int]) -> dict[str, bytes | PayloadError]:
        ranges = [Range(PACKS + pack, 0, size) for pack, size in sizes.items()]
        return dict(zip(sizes, self._store.read(ranges) if ranges else (), strict=True))

    def read(self, wanted: Mapping[str, Wanted]) -> dict[str, bytes | PayloadError]:
        results: dict[str, bytes | PayloadError] = {}
        # The unwanted bytes between members are read too, so the memory that they take has to be bounded.
        for batch in in_groups(self._plan(wanted, results), _BYTES_AT_ONCE, lambda each: each.end - each.start):
            ranges = [Range(PACKS + stretch.pack, stretch.start, stretch.end) for stretch in batch]
            for stretch, data in zip(batch, self._store.read(ranges), strict=True):
                _unpack(stretch, data, wanted[stretch.pack], results)
        return results

    def _plan(self, wanted: Mapping[str, Wanted], results: dict[str, bytes | PayloadError]) -> Iterator[_Stretch]:
        """Gives the ranges to read. A key that cannot be found gets its error in `results` at once."""
        for pack, index in self._cached_indexes(wanted):
            keys = wanted[pack]
            if isinstance(index, PayloadError):
                results.update(dict.fromkeys(keys.values(), index))
                continue
            numbers = sorted(keys)
            while numbers and numbers[-1] >= len(index.crcs):
                key = keys[numbers.pop()]
                results[key] = PayloadMissing(f"{key} is not among its pack's {len(index.crcs)} members")
            yield from _stretches(pack, index, numbers, self._store.merge_gap)

    def _cached_indexes(self, packs: Iterable[str]) -> Iterator[tuple[str, PackIndex | PayloadError]]:
        known = {pack: self._cache.get(pack) for pack in packs}
        yield from ((pack, index) for pack, index in known.items() if index is not None)
        for pack, fetched in self.indexes([pack for pack, index in known.items() if index is None]):
            if isinstance(fetched, PackIndex):
                if self._cached_members > _CACHED_MEMBERS:
                    self._cache, self._cached_members = {}, 0
                self._cache[pack] = fetched
                self._cached_members += len(fetched.crcs) + 32  # An entry's own weight, in members
            yield pack, fetched


def _bytes_needed(head: bytes | PayloadError) -> int:
    try:
        return 0 if isinstance(head, PayloadError) else index_size(head)
    except PayloadCorrupt:
        return 0


def _index_from(pack: str, head: bytes | PayloadError) -> PackIndex | PayloadError:
    try:
        return head if isinstance(head, PayloadError) else decode_index(head)
    except PayloadCorrupt as error:
        return PayloadCorrupt(f"The pack {pack} cannot be read: {error}")


def _stretches(pack: str, index: PackIndex, numbers: list[int], gap: int) -> Iterator[_Stretch]:
    bounds, first = index.bounds, 0
    for at in range(1, len(numbers)):
        if bounds[numbers[at]] - bounds[numbers[at - 1] + 1] > gap:
            yield _Stretch(pack, index, numbers[first:at])
            first = at
    if numbers:
        yield _Stretch(pack, index, numbers[first:])


def _unpack(
    stretch: _Stretch, data: bytes | PayloadError, keys: Wanted, results: dict[str, bytes | PayloadError]
) -> None:
    if isinstance(data, PayloadError):
        results.update((keys[number], data) for number in stretch.numbers)
        return
    (bounds, crcs), origin, size = stretch.entries, stretch.start, len(data)
    for number in stretch.numbers:
        key, end = keys[number], bounds[number + 1] - origin
        member = data[bounds[number] - origin : end]
        if end > size:
            results[key] = PayloadCorrupt(f"{key} is lost: its pack has been cut short")
        elif crc32(member) != crcs[number]:
            results[key] = PayloadCorrupt(f"{key} fails its checksum")
        else:
            results[key] = member
