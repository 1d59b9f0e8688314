import struct
from zlib import crc32

import pytest

from prefix_ledger.core.errors import PayloadCorrupt, UsageError
from prefix_ledger.stores.pack import Writer, decode_index, encode_pack, pack_name, pack_writer, split_key

NAME = "c-1-2-0123456789abcdef-w0"


def head(count, index, version=1):
    fields = struct.pack("<4sIII", b"PLPK", version, count, crc32(index))
    return fields + struct.pack("<I", crc32(fields)) + index


def test_the_bytes_are_the_documented_ones():
    index = struct.pack("<2Q2I", 47, 49, crc32(b"one"), crc32(b"to"))
    assert encode_pack([b"one", b"to"]) == head(2, index) + b"oneto"


@pytest.mark.parametrize("kind", ["chunk", "terminal", "state"])
@pytest.mark.parametrize("shard", ["w0", "1-2-0123456789abcdef-w", "a._-" * 32])
def test_a_name_tells_its_writer(kind, shard):
    writer = Writer(2**53, shard, 7)
    name = pack_name(kind, writer, bytes(8))
    assert (pack_writer(name), name[0], split_key(f"{name}#10")) == (writer, kind[0], (name, 10))


@pytest.mark.parametrize("writer", [Writer(1, "../x", 1), Writer(-1, "w", 1), Writer(1, "", 1), Writer("1", "w", 1)])
def test_a_writer_that_no_name_can_hold_is_refused(writer):
    with pytest.raises(UsageError):
        pack_name("chunk", writer, bytes(8))


@pytest.mark.parametrize("ending", ["", "#", "#01", "#-1", "#+1", "#1 ", "#1\n", "#٣", "#1#1", "/a#1", "#" + "9" * 10])
def test_a_member_has_one_spelling(ending):
    assert split_key(NAME + ending) is None


@pytest.mark.parametrize("name", ["", "a", f"x/{NAME}", NAME.upper(), NAME.replace("-1-", "-01-"), f"{NAME}\n"])
def test_other_keys_with_a_hash_sign_are_plain(name):
    assert split_key(f"{name}#1") is None


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (head(2**32 - 1, b""), "claims more"),
        (head(60_000, b""), "ends inside its index"),
        (head(0, b"", version=2), "format 2"),
        (head(1, struct.pack("<QI", 3, 0)), "impossible"),
        (head(1, struct.pack("<QI", 2**64 - 1, 0)), "impossible"),
        (head(2, struct.pack("<2Q2I", 90, 80, 0, 0)), "impossible"),
    ],
)
def test_an_index_that_lies_under_good_checksums(data, cause):
    with pytest.raises(PayloadCorrupt, match=cause):
        decode_index(data)
