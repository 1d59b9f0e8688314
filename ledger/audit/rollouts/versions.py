"""Telling apart the versions of a rollout.

A name can have several at once in the store, such as the one that a rollback gave up and the one that was generated
after it. The keys of one version are those that a single event let go, or else those that are still live.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC
from typing import Any, get_args

from prefix_ledger.core.commands import Outcome
from prefix_ledger.core.state import Ground
from prefix_ledger.postgres.queries.stored_rollouts import Milestone, StoredKey, StoredRollout

_OTHER_GROUNDS = [each for each in get_args(Ground) if each not in ("retired", "checkpoint_gone", "orphan")]
OUTCOMES = ("live", *get_args(Outcome), *_OTHER_GROUNDS)


@dataclass(slots=True)
class Version:
    calls: dict[str, list[StoredKey]]  # each has its terminal row, or else its chunks in order
    columns: dict[str, Any]  # what all its rows have in common


def versions_of(rollout: StoredRollout) -> list[Version]:
    """The oldest first."""
    terminals = [key for key in rollout.keys if key.kind == "terminal"]
    seals = {key.recorded for key in terminals}
    newest = {(key.call, key.digest): key for key in terminals}
    by_end: defaultdict[int | None, dict[str, list[StoredKey]]] = defaultdict(dict)
    for key in rollout.keys:
        # Neither has a token of its own: a chunk beside its terminal row, and a terminal row that was stored again.
        is_replaced = key.ground == "sealed" and key.died in seals
        is_repeated = key.ground == "restarted" and newest.get((key.call, key.digest), key) is not key
        if not (is_replaced or is_repeated):
            by_end[key.died].setdefault(key.call, []).append(key)
    ends = sorted(by_end, key=lambda end: (end is None, end))
    return [Version(by_end[end], _columns(rollout, [keys[-1] for keys in by_end[end].values()])) for end in ends]


def _columns(rollout: StoredRollout, keys: list[StoredKey]) -> dict[str, Any]:
    ended, ground, last = keys[0].died, keys[0].ground, max(key.recorded for key in keys)
    retired = rollout.came_back_from if ended is None else ended
    events: dict[str, Milestone] = {}
    for each in rollout.milestones:
        if each.op == "admit":
            belongs = each.position < last
        elif each.op == "complete":
            belongs = last < each.position and (ended is None or each.position < ended)
        else:
            belongs = each.position == retired
        if belongs:
            events[each.op] = each
    retire = events.get("retire")
    return {
        "outcome": retire.data["outcome"] if retire else ground or "live",
        "batch": retire.data.get("batch") if retire else None,
        "retired_at": retire.at.astimezone(UTC).isoformat(timespec="milliseconds") if retire else None,
        "rolled_back": ground == "abandoned" or (ground == "retired" and not _descends_from(rollout, ended or 0)),
        "ended": ended,
        "partial": ended in rollout.thinned or ground == "sealed",
        "meta": {op: each.data["meta"] for op, each in events.items() if each.data.get("meta") is not None},
    }


def _descends_from(rollout: StoredRollout, position: int) -> bool:
    return bisect_right(rollout.lineage, position) % 2 == 1
