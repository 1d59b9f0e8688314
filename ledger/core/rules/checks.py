"""Checks that several commands make. Each raises its refusal, or returns what it found."""

from __future__ import annotations

from typing import Any

from prefix_ledger.core import errors
from prefix_ledger.core.state import Checkpoint, CheckpointState, Rollout, RunState, Shard


def mismatch(kind: type[errors.Refusal], what: str, expected: Any, actual: Any, **more: Any) -> errors.Refusal:
    return kind(f"{what}: expected {expected}, got {actual}", {"expected": expected, "actual": actual, **more})


def current_launch(state: RunState, launch: int) -> None:
    if state.finished:
        raise errors.StaleLaunch("the run is finished", {"expected": None, "actual": launch})
    if launch != state.launch:
        raise mismatch(errors.StaleLaunch, "not the current launch", state.launch, launch)


def active_shard(state: RunState, name: str) -> Shard:
    shard = state.shards.get(name)
    if shard is None or not shard.active:
        raise errors.UnknownShard(f"the run has no shard {name!r}", {"shard": name})
    return shard


def latest_incarnation(state: RunState, shard: str, incarnation: int | None) -> None:
    if incarnation is None:
        return
    latest = state.shards[shard].incarnation or None
    if incarnation != latest:
        raise mismatch(errors.StaleIncarnation, f"not the latest incarnation of {shard!r}", latest, incarnation)


def not_retired(state: RunState, name: str) -> None:
    if state.is_retired(name):
        raise errors.RolloutRetired(f"rollout {name!r} is retired", {"rollout": name})


def live_rollout(state: RunState, name: str) -> Rollout:
    rollout = state.rollouts.get(name)
    if rollout is None:
        not_retired(state, name)
        raise errors.UnknownRollout(f"the run has no live rollout {name!r}", {"rollout": name})
    return rollout


def addressed_rollout(state: RunState, command: Any) -> Rollout:
    """The rollout of a command on one rollout, provided that its sender is not fenced."""
    rollout = live_rollout(state, command["rollout"])
    attempt = command.get("attempt")
    if attempt is not None and attempt != rollout.attempt:
        raise mismatch(errors.StaleAttempt, f"not the current attempt of {rollout.rollout!r}", rollout.attempt, attempt)
    latest_incarnation(state, rollout.shard, command.get("incarnation"))
    return rollout


def rollout_under_way(state: RunState, command: Any) -> Rollout:
    rollout = addressed_rollout(state, command)
    if rollout.completed is not None:
        raise errors.RolloutComplete(f"rollout {rollout.rollout!r} is complete", {"rollout": rollout.rollout})
    return rollout


def unused_key(state: RunState, key: str) -> None:
    if key in state.keys or key in state.tombstones:
        raise errors.KeyReused(f"the run has recorded or condemned {key!r} before", {"key": key})


def is_checkpoint_due(weight_version: int, awaiting: int | None) -> bool:
    """Whether a payload must wait for a fragment. `awaiting` is the version of a checkpoint yet to capture its rollout.

    A client asks this too, so as not to write a payload that the ledger would refuse.
    """
    return awaiting is not None and weight_version > awaiting


def no_open_checkpoint(state: RunState) -> None:
    if state.open is not None:
        raise errors.CheckpointOpen(f"checkpoint {state.open} is open", {"checkpoint": state.open})


def checkpoint_in(state: RunState, number: int, needed: CheckpointState) -> Checkpoint:
    checkpoint = state.checkpoints.get(number)
    if checkpoint is None:
        raise errors.CheckpointUnavailable(f"the run has no checkpoint {number}", {"checkpoint": number, "state": None})
    if checkpoint.state != needed:
        raise errors.CheckpointUnavailable(
            f"checkpoint {number} is {checkpoint.state}, not {needed}",
            {"checkpoint": number, "state": checkpoint.state},
        )
    return checkpoint
