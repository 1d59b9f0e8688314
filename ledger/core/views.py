"""The rows of the protocol's SQL views, less `run`, from a whole state in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from prefix_ledger.core.key_sets import has_key
from prefix_ledger.core.state import Key, RunState

Row = dict[str, Any]


def _standing(state: RunState, key: Key) -> tuple[str, str | None]:
    if key.died is None:
        return "protected", "prefix" if key.kind == "chunk" else "terminal_row"
    if state.in_redo_log(key):
        return "protected", "redo_log"
    return ("protected", "checkpoint") if state.is_protected(key) else ("collectable", key.ground)


def protection(state: RunState) -> Iterator[Row]:
    for key in state.keys.values():
        standing, reason = _standing(state, key)
        yield {"key": key.key, "kind": key.kind, "bytes": key.bytes, "state": standing, "reason": reason}
    for gone in state.tombstones.values():
        standing = "condemned" if has_key(state.undeleted, gone.key) else "deleted"
        yield {"key": gone.key, "kind": gone.kind, "bytes": gone.bytes, "state": standing, "reason": gone.ground}


def rollouts(state: RunState) -> Iterator[Row]:
    for live in state.rollouts.values():
        complete = live.completed is not None
        yield {"rollout": live.rollout, "shard": live.shard, "attempt": live.attempt, "complete": complete}


def calls(state: RunState) -> Iterator[Row]:
    for rollout in state.rollouts.values():
        for call in filter(None, map(rollout.find_call, rollout.calls)):
            standing = "sealed" if call.sealed else "running" if call.holder == rollout.attempt else "offered"
            yield {"rollout": call.rollout, "call": call.call, "state": standing, "tokens": call.tokens}


def checkpoints(state: RunState) -> Iterator[Row]:
    columns = ("checkpoint", "label", "weight_version", "parent", "pinned", "state")
    for checkpoint in state.checkpoints.values():
        yield {column: getattr(checkpoint, column) for column in columns}


def redo(state: RunState) -> Iterator[Row]:
    for live in state.rollouts.values():
        if (first := live.redo_position) is not None:
            yield {"rollout": live.rollout, "position": first, "outcome": live.redo_outcome, "batch": live.redo_batch}


VIEWS: dict[str, Callable[[RunState], Iterator[Row]]] = {
    "protection": protection,
    "rollouts": rollouts,
    "calls": calls,
    "checkpoints": checkpoints,
}
