"""The digests that bind fragments to a commit."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def canonical_json(value: object) -> bytes:
    return _CANONICAL.encode(value).encode()


def fragment_digest(fragment: Mapping[str, Any]) -> str:
    """What a `fragment` command's `digest` must be."""
    bound = {name: fragment.get(name) for name in ("run", "launch", "checkpoint", "shard", "state")}
    # No rollout-and-call comes twice, so sorting never looks past those two.
    bound["calls"] = sorted(
        (entry["rollout"], entry["call"], entry["attempt"], entry["tokens"], entry["digest"])
        for entry in fragment["calls"]
    )
    return hashlib.sha256(canonical_json(bound)).hexdigest()


def commit_digest(digests_by_shard: Mapping[str, str]) -> str:
    return hashlib.sha256("".join(digests_by_shard[shard] for shard in sorted(digests_by_shard)).encode()).hexdigest()
