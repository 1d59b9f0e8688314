"""Reading back complete rollouts and shards' states. Nothing is returned before it is checked against the ledger."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.results import CallResult, Trajectory
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.core import errors
from prefix_ledger.core.once_format import StoredResult, result_name
from prefix_ledger.core.resume import Ending
from prefix_ledger.stores import chains


def trajectories(run: RunLink, names: Sequence[str]) -> Steps[list[Trajectory]]:
    rollouts, rows = yield from offload(run.queries.rollouts_and_terminal_rows, names)
    yield from offload(run.require_current)
    by_name = {row.rollout: row for row in rollouts}
    for name in names:
        if name not in by_name:
            if (yield from offload(run.queries.retired, [name])):
                raise errors.RolloutRetired(f"rollout {name!r} is retired", {"rollout": name})
            raise errors.UnknownRollout(f"the run has no live rollout {name!r}", {"rollout": name})
        if by_name[name].completion is None:
            raise errors.UsageError(f"rollout {name!r} is not complete; `completed()` lists those that are")
    calls: dict[str, dict[str, Any]] = {name: {} for name in names}
    for row in rows:
        calls[row.rollout][row.call] = row
    stored = yield from run.read([row.key for row in rows])
    return (yield from offload(lambda: [_trajectory(by_name[name], calls[name], stored) for name in names]))


def _trajectory(rollout: Any, rows: Mapping[str, Any], stored: chains.Stored) -> Trajectory:
    expected = {call: chains.Expected([row.key], row.tokens, row.digest) for call, row in rows.items()}
    found = chains.terminal_rows(expected, stored)
    calls, results = [], {}
    for call in rollout.completion["calls"]:
        if isinstance(row := found[call], errors.PayloadError):
            raise type(row)(
                f"call {call!r} of {rollout.rollout!r}: {row.message}. Supersede the rollout without carry, or drop it",
                {"rollout": rollout.rollout, "call": call, **row.details},
            )
        if (name := result_name(call)) is None:
            calls.append(CallResult(call, row, Ending(**rows[call].ending)))
        else:
            results[name] = StoredResult.from_words(row.prompt.joined()).value
    meta = rollout.completion.get("meta")
    return Trajectory(rollout.rollout, rollout.shard, rollout.attempt, calls, meta, rollout.meta, results)


def shard_states(run: RunLink, fragments: Sequence[Any]) -> Steps[dict[str, bytes]]:
    """The state in each of these fragments that has one, by shard."""
    saved = [fragment for fragment in fragments if fragment.state_key is not None]
    stored = yield from run.read([fragment.state_key for fragment in saved])
    states = {}
    for fragment in saved:
        data, what = stored[fragment.state_key], f"the saved state of shard {fragment.shard!r}"
        details = {"key": fragment.state_key, "expected": fragment.state_digest}
        if isinstance(data, errors.PayloadError):
            raise type(data)(f"{what} cannot be read: {data.message}. Restore an older checkpoint", details)
        if (digest := hashlib.sha256(data).hexdigest()) != fragment.state_digest:
            raise errors.PayloadCorrupt(f"{what} has another digest than the ledger's", {**details, "actual": digest})
        states[fragment.shard] = data
    return states
