"""A payload is refused as corrupt, or gives values that encode to a payload that reads the same."""

import zlib
from array import array

import numpy as np

from prefix_ledger.core.errors import PayloadCorrupt
from prefix_ledger.stores.payload import Payload, PromptPart, Span, decode_payload, encode_payload

_TOKENS = (array("I", [7, 8]), array("d", [-0.5, -1]), [Span(5, 6, 3), Span(6, 7, 4)])
_ARRAYS = {"experts": np.arange(8, dtype="i2").reshape(2, 2, 2), "mask": np.array([True, False])}

LONGEST = 512
SEEDS = [
    encode_payload(payload)[:-4]
    for payload in (
        Payload(5, *_TOKENS, {}),
        Payload(5, *_TOKENS, _ARRAYS, PromptPart("tour-é", "ab" * 32, 9, array("I", [1, 2]))),
        Payload(0, array("I"), array("d"), [], {"a": np.zeros((0, 1, 1))}, PromptPart(None, None, 0, array("I"))),
    )
]


def check(body, folder):
    data = body + zlib.crc32(body).to_bytes(4, "little")
    try:
        payload = decode_payload(data)
    except PayloadCorrupt:
        return
    again = encode_payload(payload)
    assert again == data or (len(payload.arrays) > 1 and sorted(again[:-4]) == sorted(body))  # arrays get sorted
    assert encode_payload(decode_payload(again)) == again
