"""Sets of keys as bitmaps, so that the thousands of keys of one pack take one row.

A key that ends in `#n`, with n from 0 to 99,999, is bit n + 1 of the *stem* before that. Any other key is bit 0 of
itself. `stem_of` and `has_key` in the migrations say the same in SQL.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

KeySet = dict[str, int]  # bitmaps by stem, none of them empty

_MOST_REMEMBERED = 16_384
_NUMBER = re.compile("0|[1-9][0-9]{0,4}")


class _Bits(dict[str, int]):
    """Remembers each number's bit, since a look-up is several times as quick as parsing."""

    def __missing__(self, ending: str) -> int:
        return self.setdefault(ending, int(ending) + 1) if _NUMBER.fullmatch(ending) else 0


_bits = _Bits()


def stem_and_bit(key: str) -> tuple[str, int]:
    stem, _, ending = key.rpartition("#")
    return (stem, bit) if stem and (bit := _bits[ending]) else (key, 0)


def key_set(keys: Iterable[str]) -> Mapping[str, int]:
    listed = tuple(keys)
    return _remembered(listed) if len(listed) <= _MOST_REMEMBERED else _key_set(listed)


def _key_set(keys: tuple[str, ...]) -> KeySet:
    bits: defaultdict[str, list[int]] = defaultdict(list)
    for key in keys:  # `stem_and_bit`, without a call for each key
        stem, _, ending = key.rpartition("#")
        if stem and (bit := _bits[ending]):
            bits[stem].append(bit)
        else:
            bits[key].append(0)
    return {stem: _bitmap(of_stem) for stem, of_stem in bits.items()}


# A collector's page is asked about several times over: to load for it, to decide it and to apply it.
_remembered = lru_cache(maxsize=2)(_key_set)


def _bitmap(bits: list[int]) -> int:
    if len(bits) == 1:
        return 1 << bits[0]
    digits = bytearray(b"0") * (max(bits) + 1)
    for bit in bits:
        digits[bit] = 49  # "1"
    return int(digits[::-1], 2)


def keys_in(keys: Mapping[str, int]) -> list[str]:
    return [
        f"{stem}#{bit - 1}" if bit else stem
        for stem, bitmap in keys.items()
        for bit in map(re.Match.start, re.finditer("1", f"{bitmap:b}"[::-1]))
    ]


def has_key(keys: Mapping[str, int], key: str) -> bool:
    stem, bit = stem_and_bit(key)
    return bool(keys.get(stem, 0) >> bit & 1)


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
