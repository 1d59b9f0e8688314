"""Each member of a pack is refused by itself, or is exactly the bytes that the index gives it."""

import struct
from zlib import crc32

from prefix_ledger.core.errors import PayloadError
from prefix_ledger.stores.pack import encode_pack, member_keys
from prefix_ledger.stores.pack_reader import PackReader

_NAME = "c-1-1-0123456789abcdef-w0"
_ASKED = 8

LONGEST = 512
SEEDS = [encode_pack(members) for members in ([], [b"one"], [b"one", b"", b"a longer member", b"x" * 40, b"last"])]


class OneObject:
    merge_gap = 8

    def __init__(self, data):
        self._data = data

    def read(self, ranges):
        assert all(0 <= start <= end < 2**63 for _, start, end in ranges)
        return [self._data[start:end] for _, start, end in ranges]


def repaired(mutated):
    """With every checksum right but each fourth member's, and the members as the index bounds them."""
    data, members = bytearray(mutated), []
    if len(data) < 20:
        return mutated, members
    [count] = struct.unpack_from("<I", data, 8)
    if (size := 20 + 12 * count) <= len(data):
        bounds = (size, *struct.unpack_from(f"<{count}Q", data, 20))
        for number in range(count):
            members.append(mutated[bounds[number] : bounds[number + 1]])
            if number % 4 != 3:
                struct.pack_into("<I", data, 20 + 8 * count + 4 * number, crc32(members[-1]))
    struct.pack_into("<I", data, 12, crc32(data[20:size]))
    struct.pack_into("<I", data, 16, crc32(data[:16]))
    return bytes(data), members


def check(mutated, folder):
    data, members = repaired(mutated)
    reader = PackReader(OneObject(data))
    for step in (1, 2):  # the second time from the cached index, and with gaps
        wanted = dict(list(enumerate(member_keys(_NAME, _ASKED)))[::step])
        found = reader.read({_NAME: wanted})
        for number, key in wanted.items():
            assert isinstance(found[key], PayloadError) or found[key] == members[number]
