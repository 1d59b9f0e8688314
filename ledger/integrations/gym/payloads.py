"""NeMo Gym's staged calls as standard payloads, and back."""

from __future__ import annotations

import json
import math
import struct
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from nemo_gym.token_id_capture.staging.records import StagedCallBaseSnapshot, StagedCallRecord

from prefix_ledger.core.errors import PayloadCorrupt, UsageError
from prefix_ledger.integrations.gym.rows import GymAttempt, Row, ungenerated
from prefix_ledger.stores.payload import Payload, PromptPart, Span

# Named one by one, so that a field which a later Gym adds cannot carry tokens into an event.
_TOKEN_FREE = {
    *("schema_version", "digest_version", "extras_digest_version", "rollout_id", "model_call_id", "parent_call_id"),
    *("mode", "prev_len", "delta_len", "cum_len", "weight_version"),
    *("digest", "extras_digest", "chain_hash", "cumulative_hash"),
}
_HEADER_SIZE = struct.Struct("<Q")


class Extras(NamedTuple):
    """What was staged beside a call's tokens."""

    extras: dict[str, Any] | None
    attachments: dict[str, bytes | np.ndarray[Any, Any]]


def staged_rows(attempt: GymAttempt, record: StagedCallRecord, attachments: Mapping[str, Any]) -> list[Row]:
    """The tokens, and apart from them any extras: each later turn reads the first, and the second may be far larger."""
    call, version = record.model_call_id, record.weight_version
    beside = []
    if record.extras is not None or attachments:
        packed = ungenerated(_packed(record.extras, attachments))
        beside.append(Row.of(attempt.call("extras", call), {}, packed, weight_version=version))
    meta = {"staged": record.model_dump(include=_TOKEN_FREE), "extras": beside[0].digest if beside else None}
    payload = _token_payload(record)
    prompt_tokens = record.cum_len - len(payload.ids)
    tokens = Row.of(attempt.call("tokens", call), meta, payload, prompt_tokens=prompt_tokens, weight_version=version)
    return [tokens, *beside]


def _token_payload(record: StagedCallRecord) -> Payload:
    """The delta's leading prompt tokens go in as the prompt, and the rest as what was generated."""
    mask = np.array(record.token_mask_delta, np.float64)
    logprobs = np.array(record.generation_log_probs_delta, np.float64)
    # Gym digests bit patterns, so only +0.0 can be left out and put back.
    kept = np.flatnonzero(mask.view(np.uint64) | logprobs.view(np.uint64))
    start = int(kept[0]) if len(kept) else len(mask)
    try:
        ids = array("I", record.token_ids_delta)
    except OverflowError:
        raise UsageError("a token id must fit in 32 bits") from None
    count = len(ids) - start
    spans = [Span(0, count, record.weight_version)] if count else []
    arrays = {} if mask[start:].all() else {"mask": mask[start:].astype(np.float32)}
    prompt = PromptPart(None, None, 0, ids[:start])
    return Payload(0, ids[start:], array("d", logprobs[start:].tobytes()), spans, arrays, prompt)


def snapshot(meta: Mapping[str, Any], payload: Payload, prompt: PromptPart) -> StagedCallBaseSnapshot:
    zeros = [0.0] * len(prompt.ids)
    mask = payload.arrays["mask"].tolist() if "mask" in payload.arrays else [1.0] * len(payload.ids)
    try:
        return StagedCallBaseSnapshot(
            **meta["staged"],
            token_ids_delta=(prompt.ids + payload.ids).tolist(),
            token_mask_delta=zeros + mask,
            generation_log_probs_delta=zeros + payload.logprobs.tolist(),
        )
    except ValueError:
        pass  # raised outside this block, because pydantic's error quotes the tokens
    raise PayloadCorrupt(f"the payload of model call {meta['staged']['model_call_id']!r} fails Gym's own digest")


def _packed(extras: dict[str, Any] | None, attachments: Mapping[str, Any]) -> array[int]:
    """The size of a JSON header, the header, and each attachment's bytes, padded to whole 32-bit words."""
    if not all(isinstance(name, str) for name in attachments):
        raise UsageError("an attachment's name must be text")
    described = {name: _described(name, attachments[name]) for name in sorted(attachments)}
    layout = [[name, dtype, shape] for name, (dtype, shape, _) in described.items()]
    header = json.dumps([extras, layout], sort_keys=True, separators=(",", ":")).encode()
    data = b"".join([_HEADER_SIZE.pack(len(header)), header, *(data for _, _, data in described.values())])
    return array("I", data + bytes(-len(data) % 4))


def _described(name: str, value: Any) -> tuple[str | None, tuple[int, ...], bytes]:
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        return None, (len(data),), data
    try:
        values = np.asarray(value) if hasattr(value, "__array__") else None
    except (TypeError, ValueError, RuntimeError):  # a tensor on a GPU, or of a type that NumPy lacks
        values = None
    if values is None or values.dtype.kind not in "biufc":
        raise UsageError(f"attachment {name!r} must be bytes, or an array of numbers that NumPy can read")
    return values.dtype.str, values.shape, values.tobytes()


def unpacked(words: array[int]) -> Extras:
    data = words.tobytes()
    start = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(data)[0]
    extras, layout = json.loads(data[_HEADER_SIZE.size : start])
    attachments: dict[str, bytes | np.ndarray[Any, Any]] = {}
    for name, dtype, shape in layout:
        piece = data[start : start + math.prod(shape) * np.dtype(dtype or "u1").itemsize]
        attachments[name] = piece if dtype is None else np.frombuffer(piece, dtype).reshape(shape).copy()
        start += len(piece)
    return Extras(extras, attachments)
