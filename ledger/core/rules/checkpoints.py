"""Decisions on checkpoints."""

from __future__ import annotations

from prefix_ledger.core import commands, errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.digests import commit_digest, fragment_digest
from prefix_ledger.core.rules import checks
from prefix_ledger.core.rules.runs import NAMED_IN_A_REFUSAL
from prefix_ledger.core.state import Checkpoint, RunState


def prepare(state: RunState, command: commands.Prepare) -> Answer:
    checks.no_open_checkpoint(state)
    version = command["weight_version"]
    if version < state.newest_weights:
        ends = (call.keys[-1] for rollout in state.rollouts.values() for call in rollout.calls.values() if call.keys)
        newest = max((key.weight_version for key in ends if not state.came_forward(key)), default=0)
        if version < newest:
            raise errors.WeightsRegressed(
                f"a live rollout has tokens from weight version {newest}, newer than {version}",
                {"expected": newest, "actual": version},
            )
    return {"checkpoint": state.last_checkpoint + 1}


def fragment(state: RunState, command: commands.Fragment) -> Answer:
    checkpoint = checks.checkpoint_in(state, command["checkpoint"], "open")
    shard = command["shard"]
    if shard not in checkpoint.fragments:
        raise errors.UnknownShard(f"checkpoint {checkpoint.checkpoint} has no shard {shard!r}", {"shard": shard})
    checks.latest_incarnation(state, shard, command["incarnation"])
    if checkpoint.fragments[shard].position is not None:
        raise errors.DuplicateFragment(f"{shard!r} has contributed to checkpoint {checkpoint.checkpoint}")
    if command["digest"] != (digest := fragment_digest(command)):
        raise checks.mismatch(errors.FragmentDigestMismatch, "not this fragment's digest", digest, command["digest"])
    if saved := command.get("state"):
        checks.unused_key(state, saved["key"])
    for entry in command["calls"]:
        if (entry["rollout"], entry["call"]) not in state.running_unloaded:
            _check_entry(state, shard, entry)
    _check_nothing_left_out(state, command)
    return {"report": command.get("report")}  # here too, so that reading it does not mean parsing the whole index


def _check_entry(state: RunState, shard: str, entry: commands.IndexEntry) -> None:
    rollout = state.rollouts.get(entry["rollout"])
    if rollout is None:
        if state.is_retired(entry["rollout"]):
            return
        raise _wrong_entry(entry, "its rollout is unknown", None, entry["rollout"])
    if rollout.completed is not None or entry["attempt"] < rollout.attempt:
        return
    if rollout.shard != shard:
        raise _wrong_entry(entry, "its rollout is another shard's", rollout.shard, shard)
    call = rollout.calls.get(entry["call"])
    holder = rollout.attempt if call is not None and call.holder == rollout.attempt else None
    if call is None or entry["attempt"] != holder:
        raise _wrong_entry(entry, "that attempt does not hold it", holder, entry["attempt"])
    end = (entry["tokens"], entry["digest"])
    if call.sealed or end == (0, None) or any(end == (key.tokens, key.digest) for key in reversed(call.keys)):
        return
    expected = {"tokens": call.tokens, "digest": call.digest}
    raise _wrong_entry(entry, "no chunk ends there", expected, {"tokens": entry["tokens"], "digest": entry["digest"]})


def _wrong_entry(entry: commands.IndexEntry, cause: str, expected: object, actual: object) -> errors.Refusal:
    what = f"the fragment lists call {entry['call']!r} of {entry['rollout']!r}, but {cause}"
    return checks.mismatch(
        errors.FragmentMismatch, what, expected, actual, rollout=entry["rollout"], call=entry["call"]
    )


def _check_nothing_left_out(state: RunState, command: commands.Fragment) -> None:
    listed = {(entry["rollout"], entry["call"], entry["attempt"]) for entry in command["calls"]}
    left_out = sorted(
        (call.rollout, call.call)
        for rollout in state.homes[command["shard"]].values()
        for call in rollout.calls.values()
        if call.unsealed
        and call.holder == rollout.attempt
        and (call.rollout, call.call, call.holder) not in listed
        and state.awaits_capture(rollout)
    )
    if left_out:
        named = [{"rollout": rollout, "call": call} for rollout, call in left_out[:NAMED_IN_A_REFUSAL]]
        raise errors.FragmentIncomplete(
            f"the fragment leaves out {len(left_out)} running calls", {"count": len(left_out), "calls": named}
        )


def commit(state: RunState, command: commands.OnCheckpoint) -> Answer:
    checkpoint = checks.checkpoint_in(state, command["checkpoint"], "open")
    if missing := checkpoint.missing_shards():
        raise missing_fragments(checkpoint.checkpoint, missing)
    digests = {shard: fragment.digest or "" for shard, fragment in checkpoint.fragments.items()}
    return {"released": _released_by(state, checkpoint), "digest": commit_digest(digests)}


def missing_fragments(checkpoint: int, shards: list[str]) -> errors.MissingFragments:
    named = ", ".join(shards[:NAMED_IN_A_REFUSAL])
    if len(shards) > NAMED_IN_A_REFUSAL:
        named += f" and {len(shards) - NAMED_IN_A_REFUSAL} more"
    return errors.MissingFragments(f"checkpoint {checkpoint} has no fragment from {named}", {"shards": shards})


def _released_by(state: RunState, head: Checkpoint) -> list[int]:
    if state.keep is None:
        return []
    rivals = [head, *(c for c in state.checkpoints.values() if c.state == "committed" and not c.pinned)]
    # A committed checkpoint is the head's ancestor exactly if this launch descends from its `prepare`.
    rivals.sort(key=lambda c: (state.in_lineage(c.prepared), c.checkpoint), reverse=True)
    return sorted(c.checkpoint for c in rivals[state.keep :])


def abort(state: RunState, command: commands.OnCheckpoint) -> Answer:
    checks.checkpoint_in(state, command["checkpoint"], "open")
    return {}


def pin(state: RunState, command: commands.Pin) -> Answer:
    checks.checkpoint_in(state, command["checkpoint"], "committed")
    return {}


def release(state: RunState, command: commands.Release) -> Answer:
    number = command["checkpoint"]
    if checks.checkpoint_in(state, number, "committed").pinned:
        raise errors.CheckpointPinned(f"checkpoint {number} is pinned", {"checkpoint": number})
    if number == state.head and not state.finished:
        raise errors.CheckpointInUse(f"checkpoint {number} is the head of an unfinished run", {"checkpoint": number})
    return {}
