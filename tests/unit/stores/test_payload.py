import hashlib
import pickle
import struct
import sys
import tracemalloc
import zlib
from array import array
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefix_ledger.core.errors import PayloadCorrupt, UsageError
from prefix_ledger.stores.payload import Payload, PromptPart, Span, TokenDigest, decode_payload, encode_payload
from tests.support.processes import run

CHUNK = Payload(5, array("I", [987654, 2**32 - 1]), array("d", [-0.5, -np.inf]), [Span(5, 6, 3), Span(6, 7, 2**53)], {})
FULL = replace(
    CHUNK,
    arrays={"experts": np.arange(8, dtype="i2").reshape(2, 2, 2), "mask": np.array([True, False])},
    prompt=PromptPart("tour-é", "ab" * 32, 9, array("I", [876543, 2])),
    prompt_arrays={"e": np.full(3, 7, "u1")},
)


def sealed(body):
    return bytes(body) + struct.pack("<I", zlib.crc32(body))


def test_the_bytes_are_the_documented_ones():
    chunk = struct.pack("<QII2d2I6Q", 5, 2, 2, -0.5, -np.inf, 987654, 2**32 - 1, 5, 6, 3, 6, 7, 2**53)
    prompt = struct.pack("<QIH", 9, 2, 7) + "tour-é".encode() + b"\xab" * 32 + struct.pack("<2I", 876543, 2)
    arrays = b"\7\0i2\2experts" + struct.pack("<2I8h", 2, 2, *range(8)) + b"\4\0b1\0mask\1\0"
    assert encode_payload(CHUNK) == sealed(b"PLTK\1\0\0\0" + chunk)
    for_the_prompt = b"\1\0\3\0\0\0" + b"\1\0u1\0e\7\7\7"
    assert encode_payload(replace(FULL, prompt_arrays=None)) == sealed(b"PLTK\1\7\2\0" + chunk + prompt + arrays)
    assert encode_payload(FULL) == sealed(b"PLTK\1\17\2\0" + chunk + prompt + arrays + for_the_prompt)


def test_a_chunk_can_hold_rows_for_the_prompt():
    back = decode_payload(encode_payload(replace(CHUNK, prompt_arrays=FULL.prompt_arrays)))
    assert (back.prompt, back.prompt_arrays["e"].tolist()) == (None, [7, 7, 7])


def test_a_payload_can_be_pickled():
    assert pickle.loads(pickle.dumps(CHUNK)) == CHUNK


@given(
    ids=st.lists(st.integers(0, 2**32 - 1), max_size=20),
    offset=st.integers(0, 2**53),
    prompt=st.none()
    | st.builds(
        PromptPart,
        st.none() | st.text(),
        st.sampled_from([None, "0f" * 32]),
        st.integers(0, 2**53),
        st.lists(st.integers(0, 2**32 - 1)).map(lambda ids: array("I", ids)),
    ),
)
def test_round_trip(ids, offset, prompt):
    spans = [Span(offset + n, offset + n + 1, n) for n in range(len(ids))]
    payload = Payload(offset, array("I", ids), array("d", [-n / 7 for n in ids]), spans, {}, prompt)
    assert decode_payload(encode_payload(payload)) == payload


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "u8", "f2", "f4", ">f8"])
@pytest.mark.parametrize("tokens", [0, 3])
def test_arrays_of_any_layout_come_back_writable(dtype, tokens):
    values = np.arange(4 * tokens).reshape(4, tokens).astype(dtype).T
    payload = Payload(0, array("I", [0] * tokens), array("d", [0] * tokens), [], {"a": values})
    back = decode_payload(encode_payload(payload)).arrays["a"]
    assert np.array_equal(back, values)
    assert (back.dtype.name, back.flags.writeable) == (values.dtype.name, True)


@pytest.mark.parametrize(
    "change",
    [
        {"ids": array("q", [1, 2])},
        {"logprobs": array("f", [0, 0])},
        {"logprobs": array("d", [0])},
        {"offset": -1, "spans": []},
        {"spans": [Span(0, 2, 1)]},
        {"spans": [Span(5, 8, 1)]},
        {"spans": [Span(6, 7, 1), Span(5, 6, 1)]},
        {"spans": [Span(5, 7, -1)]},
        {"arrays": {"a": np.zeros(3)}},
        {"arrays": {"a": np.array(1)}},
        {"arrays": {"a": np.array([None, None])}},
        {"arrays": {"a": np.zeros(2, "c8")}},
        {"arrays": {"\ud800": np.zeros(2)}},
        {"prompt": PromptPart("a", "a" * 31 + "X" + "a" * 32, 0, array("I"))},
        {"prompt": PromptPart(None, None, 0, array("q"))},
    ],
)
def test_what_would_not_read_back_is_refused(change):
    with pytest.raises(UsageError):
        encode_payload(replace(CHUNK, **change))


def test_every_flipped_bit_and_every_truncation_is_caught():
    data = encode_payload(FULL)
    flipped = [(int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    cut = [data[:size] for size in range(len(data))]
    resealed = [sealed(data[:size]) for size in range(len(data) - 4)]
    for damaged in [*flipped, *cut, *resealed, data + b"\0", sealed(data)]:
        with pytest.raises(PayloadCorrupt) as caught:
            decode_payload(damaged)
        assert "987654" not in repr(caught.value)


@pytest.mark.parametrize("tokens", [0, 2])
def test_lies_under_a_good_checksum_cost_no_memory_and_raise_nothing_else(tokens):
    empty = Payload(0, array("I"), array("d"), [], {"a": np.zeros((0, 1, 1, 1))})
    body = encode_payload(FULL if tokens else empty)[:-4]
    tracemalloc.start()
    try:
        for at in range(len(body)):
            for lie in (b"\0", b"\xff", b"\xff" * 4, b"\xff" * 12):
                with suppress(PayloadCorrupt):
                    decode_payload(sealed(body[:at] + lie + body[at + len(lie) :]))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_later_format_is_named():
    with pytest.raises(PayloadCorrupt, match="format 2"):
        decode_payload(sealed(b"PLTK\2" + encode_payload(CHUNK)[5:-4]))


def test_a_repr_shows_no_token():
    assert "987654" not in repr(FULL)
    assert "876543" not in repr(FULL)


def test_the_digest_ignores_cuts_but_not_where_the_prompt_ends():
    digest = TokenDigest(array("I", [1, 2]))
    digest.update(array("I", [3]))
    earlier = digest.copy()
    digest.update(memoryview(array("I", [3, 4]))[1:])
    assert digest.hexdigest() == hashlib.sha256(struct.pack("<Q4I", 2, 1, 2, 3, 4)).hexdigest()
    assert earlier.hexdigest() == hashlib.sha256(struct.pack("<Q3I", 2, 1, 2, 3)).hexdigest()
    assert earlier.hexdigest() != TokenDigest(array("I", [1, 2, 3])).hexdigest()
    with pytest.raises(UsageError):
        digest.update(array("q", [5]))


def test_numpy_and_obstore_load_only_when_needed():
    script = f"""
import sys
from prefix_ledger.stores import payload, registry
from prefix_ledger.stores import run_folder
payload.encode_payload(payload.decode_payload({encode_payload(CHUNK)!r}))
registry.open_store("anywhere", "run")
print({{"numpy", "obstore"}} & set(sys.modules))
"""
    assert run(sys.executable, "-c", script).stdout == "set()\n"
