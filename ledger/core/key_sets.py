"""Sets of keys as bitmaps, so that the thousands of keys of one pack take a few rows.

Keys that differ only in a number after a `#` go in blocks of 256. A block's first key is its *stem*, and bit n stands
for the nth key after that. Any other key is bit 0 of itself. The migrations' `stem_of` and `has_key` say the same.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

KeySet = dict[str, int]  # bitmaps by stem, none of them empty

_BLOCK = 256
_BITS = [1 << n for n in range(_BLOCK)]
MEMBER_NUMBER = re.compile("0|[1-9][0-9]{0,8}")
_MOST_REMEMBERED = 65_536


class _Numbers(dict[str, int | None]):
    """Remembers the small ones, since a look-up is several times as quick as parsing."""

    def __missing__(self, ending: str) -> int | None:
        number = int(ending) if MEMBER_NUMBER.fullmatch(ending) else None
        if number is not None and number < _MOST_REMEMBERED:
            self[ending] = number
        return number


member_numbers = _Numbers()


def key_set(keys: Iterable[str]) -> Mapping[str, int]:
    listed = tuple(keys)
    return _remembered(listed) if len(listed) <= _MOST_REMEMBERED else _key_set(listed)


def _key_set(keys: tuple[str, ...]) -> KeySet:
    found: KeySet = {}
    numbered: defaultdict[str, list[int]] = defaultdict(list)
    for key in keys:
        name, _, ending = key.rpartition("#")
        if name and (number := member_numbers[ending]) is not None:
            numbered[name].append(number)
        else:
            found[key] = 1
    for name, numbers in numbered.items():
        blocks: defaultdict[int, int] = defaultdict(int)
        for number in numbers:
            blocks[number // _BLOCK] |= _BITS[number % _BLOCK]
        found.update({f"{name}#{block * _BLOCK}": bitmap for block, bitmap in blocks.items()})
    return found


# A collector's page is asked about several times over: to load for it, to decide it and to apply it.
_remembered = lru_cache(maxsize=2)(_key_set)


def keys_in(keys: Mapping[str, int]) -> list[str]:
    found: list[str] = []
    for stem, bitmap in keys.items():
        if bitmap == 1:
            found.append(stem)
        else:
            name, _, first = stem.rpartition("#")
            bits = enumerate(reversed(f"{bitmap:b}"), int(first))
            found += [f"{name}#{number}" for number, bit in bits if bit == "1"]
    return found


def has_key(keys: Mapping[str, int], key: str) -> bool:
    [(stem, bit)] = _key_set((key,)).items()
    return bool(keys.get(stem, 0) & bit)


def add_keys(keys: KeySet, more: Mapping[str, int]) -> None:
    for stem, bitmap in more.items():
        keys[stem] = keys.get(stem, 0) | bitmap


def without(keys: Mapping[str, int], others: Mapping[str, int]) -> KeySet:
    return {stem: left for stem, bitmap in keys.items() if (left := bitmap & ~others.get(stem, 0))}


def to_bytes(bitmap: int) -> bytes:
    """In the order in which PostgreSQL's `get_bit` counts."""
    return bitmap.to_bytes((bitmap.bit_length() + 7) // 8, "little")


def from_bytes(stored: bytes) -> int:
    return int.from_bytes(stored, "little")
