"""Decisions on a run and its rollouts. Each rule raises a refusal or returns the answer's fields."""

from __future__ import annotations

from prefix_ledger.core import commands, errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.rules import checks
from prefix_ledger.core.state import Checkpoint, Key, RunState

NAMED_IN_A_REFUSAL = 10


def start(state: RunState, command: commands.Start) -> Answer:
    if state.launch:
        raise errors.RunExists(f"run {command['run']!r} exists", {"launch": state.launch})
    return {"launch": 1}


def restore(state: RunState, command: commands.Restore) -> Answer:
    if command.get("from_scratch"):
        return _next_launch(state, state.active_shards(), None)
    chosen = _checkpoint_to_restore(state, command)
    if command.get("forward"):
        _check_forward(state, chosen)
        return {**_next_launch(state, state.active_shards(), chosen), "forward": True}
    if chosen is None:
        raise errors.NoCheckpoint("the run has no head to restore")
    return _next_launch(state, sorted(chosen.fragments), chosen)


def _check_forward(state: RunState, chosen: Checkpoint | None) -> None:
    if not state.redo:
        raise errors.ForwardUnavailable("the run was started without a redo log", {"why": "no_redo"})
    if state.finished:
        raise errors.ForwardUnavailable("the run is finished, which emptied its redo log", {"why": "finished"})
    if chosen is not None and chosen.checkpoint != state.head:
        raise errors.ForwardUnavailable(
            f"checkpoint {chosen.checkpoint} is not the head, where the redo log begins",
            {"why": "not_head", "checkpoint": chosen.checkpoint, "head": state.head},
        )


def _next_launch(state: RunState, shards: list[str], chosen: Checkpoint | None) -> Answer:
    opened = {"launch": state.launch + 1, "shards": shards}
    if chosen is None:
        return {**opened, "checkpoint": None, "weight_version": None, "meta": None}
    return {
        **opened,
        "checkpoint": chosen.checkpoint,
        "weight_version": chosen.weight_version,
        "meta": chosen.meta,
        "label": chosen.label,
    }


def newest_bearer(state: RunState, label: str) -> int | None:
    bearers = (c.checkpoint for c in state.checkpoints.values() if c.state == "committed" and c.label == label)
    return max(bearers, default=None)


def _checkpoint_to_restore(state: RunState, command: commands.Restore) -> Checkpoint | None:
    number = command.get("checkpoint", state.head)
    if label := command.get("label"):
        number = newest_bearer(state, label)
        if number is None:
            raise errors.CheckpointUnavailable(
                f"no committed checkpoint has the label {label!r}", {"label": label, "state": None}
            )
    return None if number is None else checks.checkpoint_in(state, number, "committed")


def always(state: RunState, command: object) -> Answer:
    return {}


def join(state: RunState, command: commands.Join) -> Answer:
    shard = checks.active_shard(state, command["shard"])
    saved = None if state.head is None else state.checkpoints[state.head].fragments.get(shard.shard)
    return {
        "incarnation": shard.incarnation + 1,
        "state": {"key": saved.state_key, "digest": saved.state_digest} if saved and saved.state_key else None,
        "checkpoint": state.head,
    }


def reshard(state: RunState, command: commands.Reshard) -> Answer:
    if state.open is not None and (missing := state.checkpoints[state.open].missing_shards()):
        raise errors.CheckpointOpen(
            f"checkpoint {state.open} still lacks fragments", {"checkpoint": state.open, "shards": missing}
        )
    shards, moves = set(command["shards"]), command.get("moves") or {}
    for rollout, target in moves.items():
        if target not in shards:
            raise errors.UnknownShard(f"{target!r} is not among the new shards", {"shard": target})
        checks.live_rollout(state, rollout)
    for shard in sorted(state.homes.keys() - shards):
        if stranded := sorted(state.homes[shard].keys() - moves.keys()):
            raise errors.ShardNotEmpty(
                f"shard {shard!r} would leave {len(stranded)} live rollouts behind",
                {"shard": shard, "rollouts": stranded[:NAMED_IN_A_REFUSAL]},
            )
    return {}


def admit(state: RunState, command: commands.Admit) -> Answer:
    name = command["rollout"]
    if name in state.rollouts:
        raise errors.RolloutExists(f"rollout {name!r} is live", {"rollout": name})
    checks.not_retired(state, name)
    checks.active_shard(state, command["shard"])
    checks.latest_incarnation(state, command["shard"], command.get("incarnation"))
    return {"attempt": 1}


def supersede(state: RunState, command: commands.Supersede) -> Answer:
    return {"attempt": checks.addressed_rollout(state, command).attempt + 1}


def complete(state: RunState, command: commands.Complete) -> Answer:
    rollout = checks.rollout_under_way(state, command)
    if unsealed := [name for name in command["calls"] if name not in rollout.calls or not rollout.calls[name].sealed]:
        raise errors.CallsUnsealed(
            f"{len(unsealed)} of the calls of {rollout.rollout!r} are missing or not sealed, such as {unsealed[0]!r}",
            {"calls": unsealed[:NAMED_IN_A_REFUSAL]},
        )
    return {}


def retire(state: RunState, command: commands.Retire) -> Answer:
    checks.addressed_rollout(state, command)
    return {}


def withdraw(state: RunState, command: commands.Withdraw) -> Answer:
    checks.addressed_rollout(state, command)
    checks.no_open_checkpoint(state)  # which includes this rollout, and may have yet to capture it
    return {}


def end_redo(state: RunState, command: commands.EndRedo) -> Answer:
    """The answer names the calls to forget, so that no reader of the log has to work this rule out again."""
    forgotten: dict[str, list[str]] = {}
    tokens = 0
    for name, rollout in sorted(state.rollouts.items()):
        for _, call in sorted(rollout.calls.items()):
            if any(state.came_forward(key) and _is_from_later_weights(key, command) for key in call.keys):
                forgotten.setdefault(name, []).append(call.call)
                tokens += call.tokens
    return {"rollouts": len(forgotten), "tokens": tokens, "forgotten": forgotten}


def _is_from_later_weights(key: Key, command: commands.EndRedo) -> bool:
    if key.weight_version > command["weight_version"]:
        return True
    span = command.get("unversioned")
    return span is not None and key.tokens > 0 and key.recorded > span["after"] and key.weight_version <= span["up_to"]
