"""Packs: many payloads behind one index, in one immutable object. See docs/reference/stores.md for the format."""

from __future__ import annotations

import operator
import re
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple
from zlib import crc32

from prefix_ledger.core.errors import PayloadCorrupt, UsageError
from prefix_ledger.core.key_sets import MEMBER_NUMBER, member_numbers

PackKind = Literal["chunk", "terminal", "state"]

MAX_MEMBERS = 65_536

_LETTERS: dict[PackKind, str] = {"chunk": "c", "terminal": "t", "state": "s"}
_NUMBER = "(0|[1-9][0-9]{0,15})"
_NAME = re.compile(rf"([cts])-{_NUMBER}-{_NUMBER}-[0-9a-f]{{16}}-([A-Za-z0-9][A-Za-z0-9._-]{{0,127}})")

_MAGIC = b"PLPK"
_VERSION = 1
_HEADER = struct.Struct("<4sIIII")  # magic, version, members, CRC of the index, CRC of these four fields
_ENTRY_SIZE = 12  # where a member ends (u64) and its CRC (u32)


class Writer(NamedTuple):
    """The process that wrote a pack. Once it is over, whatever it left unrecorded is an orphan."""

    launch: int
    shard: str
    incarnation: int


class PackIndex(NamedTuple):
    """Member n lies from `bounds[n]` up to `bounds[n + 1]`, and has the checksum `crcs[n]`."""

    bounds: array[int]
    crcs: array[int]


def pack_name(kind: PackKind, writer: Writer, nonce: bytes) -> str:
    name = f"{_LETTERS[kind]}-{writer.launch}-{writer.incarnation}-{nonce.hex()}-{writer.shard}"
    if pack_writer(name) != writer:
        raise UsageError(f"{writer!r} cannot name a pack")
    return name


@lru_cache(maxsize=4096)  # The thousands of keys in a batch share a few names.
def pack_writer(name: str) -> Writer | None:
    """Who wrote the pack of this name, or None if it is not a pack's name."""
    match = _NAME.fullmatch(name)
    return Writer(int(match[2]), match[4], int(match[3])) if match else None


def member_keys(name: str, count: int) -> list[str]:
    return [f"{name}#{number}" for number in range(count)]


def split_key(key: str) -> tuple[str, int] | None:
    """A member's pack and number, or None for a plain key."""
    name, _, number = key.rpartition("#")
    if name and pack_writer(name) and MEMBER_NUMBER.fullmatch(number):
        return name, int(number)
    return None


def by_pack(keys: Iterable[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The members of each pack, and the plain keys. It is `split_key` for many."""
    packs: defaultdict[str, list[str]] = defaultdict(list)
    plain: list[str] = []
    for key in keys:
        name, _, ending = key.rpartition("#")
        (packs[name] if member_numbers[ending] is not None else plain).append(key)
    for name in [name for name in packs if not pack_writer(name)]:
        plain += packs.pop(name)
    return packs, plain


def encode_pack(members: Sequence[bytes]) -> bytes:
    if len(members) > MAX_MEMBERS:
        raise UsageError(f"A pack holds at most {MAX_MEMBERS} members")
    bounds = array("Q", accumulate(map(len, members), initial=_HEADER.size + _ENTRY_SIZE * len(members)))
    index = bounds[1:].tobytes() + array("I", map(crc32, members)).tobytes()
    fields = (_MAGIC, _VERSION, len(members), crc32(index))
    header = _HEADER.pack(*fields, crc32(_HEADER.pack(*fields, 0)[:-4]))
    return b"".join([header, index, *members])


def index_size(head: bytes) -> int:
    """How many bytes the header and index take, judging by the first bytes of a pack."""
    if len(head) < _HEADER.size:
        raise PayloadCorrupt("it ends inside its header")
    magic, version, count, _, checksum = _HEADER.unpack_from(head)
    if magic != _MAGIC or crc32(head[: _HEADER.size - 4]) != checksum:
        raise PayloadCorrupt("its header is damaged")
    if version != _VERSION:
        raise PayloadCorrupt(f"it has format {version}, and this release reads {_VERSION}")
    if count > MAX_MEMBERS:
        raise PayloadCorrupt(f"it claims more than {MAX_MEMBERS} members")
    return int(_HEADER.size + _ENTRY_SIZE * count)


def decode_index(head: bytes) -> PackIndex:
    """The index, from at least the first `index_size` bytes of a pack."""
    size = index_size(head)
    if len(head) < size:
        raise PayloadCorrupt("it ends inside its index")
    _, _, count, checksum, _ = _HEADER.unpack_from(head)
    index = memoryview(head)[_HEADER.size : size]
    if crc32(index) != checksum:
        raise PayloadCorrupt("its index fails its checksum")
    bounds, crcs = array("Q", [size]), array("I")
    bounds.frombytes(index[: 8 * count])
    crcs.frombytes(index[8 * count :])
    if bounds[-1] >= 2**62 or any(map(operator.gt, bounds, bounds[1:])):
        raise PayloadCorrupt("its index has impossible positions")
    return PackIndex(bounds, crcs)
