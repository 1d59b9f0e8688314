"""What no accepted event may do, whatever its answer says. None of the code that decides takes part."""

from __future__ import annotations

from prefix_ledger.audit.history.fold import Fold
from prefix_ledger.audit.verify.custody import Custody
from prefix_ledger.core.digests import commit_digest, fragment_digest
from prefix_ledger.core.events import Event
from prefix_ledger.core.state import RunState


def breach(event: Event, fold: Fold, custody: Custody) -> str | None:
    """Judges an event by the state just before it."""
    command, state = event.command, fold.state
    if (event.type == "start") != (state.launch == 0) and event.answer["ok"]:
        return "a run has one start, which is its first event"
    if not event.answer["ok"]:
        return None
    if "launch" in command and (state.finished or command["launch"] != state.launch):
        return f"launch {command['launch']} is not under way"
    key = command.get("state", command).get("key")
    if key is not None and (key in state.keys or fold.tombstone(key)):
        return f"it records {key!r}, which was recorded or condemned before"
    if "rollout" in command:
        return _on_rollout(event, state) or (_on_call(event, state, custody) if "call" in command else None)
    if event.type in ("condemn", "deleted"):
        return _on_keys(event, fold, custody)
    if event.type == "end_redo":
        is_right = event.answer["forgotten"] == custody.left_behind_by(command)
        return None if is_right else "the calls that it forgets are not those that came forward from later weights"
    return _on_checkpoint(event, state)


def _on_rollout(event: Event, state: RunState) -> str | None:
    command = event.command
    name, rollout = command["rollout"], state.rollouts.get(command["rollout"])
    if event.type == "admit":
        return None if rollout is None else f"rollout {name!r} is live already"
    if rollout is None:
        return f"rollout {name!r} is not live"
    if command.get("attempt", rollout.attempt) != rollout.attempt:
        return f"attempt {command['attempt']} of {name!r} is not the current one"
    if "incarnation" in command and command["incarnation"] != state.shards[rollout.shard].incarnation:
        return f"incarnation {command['incarnation']} of {rollout.shard!r} is not the latest"
    if event.type == "complete" and not all(c in rollout.calls and rollout.calls[c].sealed for c in command["calls"]):
        return f"it completes {name!r} with a call that is not sealed"
    if event.type == "withdraw" and state.open is not None:
        return f"it withdraws {name!r} while checkpoint {state.open} is open"
    return None


def _on_call(event: Event, state: RunState, custody: Custody) -> str | None:
    command, rollout = event.command, state.rollouts[event.command["rollout"]]
    call = rollout.find_call(command["call"])
    if event.type == "begin":
        return "it drops a prefix without a restart" if call and call.keys and "restart" not in command else None
    if event.type == "consume":
        held = custody.live[rollout.rollout].get(command["call"], ())
        if call is None or (event.answer["keys"], event.answer["tokens"]) != (list(held), call.tokens):
            return "it hands out something else than the call holds"
        return next((f"it hands out {key!r}, which is condemned" for key in held if key not in state.keys), None)
    if call is None or call.holder != rollout.attempt or call.sealed:
        return f"the attempt is not running call {command['call']!r}"
    if event.type == "cut":
        end = command["offset"] + command["tokens"]
        if (command["offset"], event.answer["tokens"]) != (call.tokens, end):
            return "the chunk does not continue the prefix"
    else:
        end = command["tokens"]
        if (command["prefix_tokens"], command["prefix_digest"]) != (call.tokens, call.digest) or end < call.tokens:
            return "the terminal row does not extend the prefix"
    if end > call.max_tokens:
        return "the call goes over its budget"
    newer = state.open is not None and command["weight_version"] > state.checkpoints[state.open].weight_version
    return "the open checkpoint would hold tokens of newer weights" if newer and state.awaits_capture(rollout) else None


def _on_keys(event: Event, fold: Fold, custody: Custody) -> str | None:
    state = fold.state
    if event.type == "deleted":
        strays = (key for key in event.command["keys"] if not fold.tombstone(key))
        return next((f"{key!r} was deleted without being condemned" for key in strays), None)
    for key in event.answer["condemned"]:
        if key in custody.holders:
            return f"it condemns {key!r}, which is protected by {' and '.join(custody.holders_of(key))}"
        if state.holds and not fold.tombstone(key):
            return f"it condemns {key!r} while the run is on hold"
    return None


def _on_checkpoint(event: Event, state: RunState) -> str | None:
    command, answer = event.command, event.answer
    match event.type:
        case "prepare" if state.open is not None or answer["checkpoint"] != state.last_checkpoint + 1:
            return "it opens a checkpoint out of turn"
        case "fragment" | "commit" | "abort" if command["checkpoint"] != state.open:
            return f"checkpoint {command['checkpoint']} is not open"
        case "fragment":
            if command["shard"] not in state.checkpoints[command["checkpoint"]].missing_shards():
                return f"the checkpoint is not waiting for {command['shard']!r}"
            return None if command["digest"] == fragment_digest(command) else "the fragment does not match its digest"
        case "commit":
            checkpoint = state.checkpoints[command["checkpoint"]]
            if missing := checkpoint.missing_shards():
                return f"checkpoint {checkpoint.checkpoint} has no fragment from {missing[0]!r}"
            if answer["digest"] != commit_digest({name: f.digest or "" for name, f in checkpoint.fragments.items()}):
                return "the commit's digest is not that of the fragments"
            return next(filter(None, (_on_release(state, number) for number in answer["released"])), None)
        case "release":
            in_use = command["checkpoint"] == state.head and not state.finished
            return "it releases the head of an unfinished run" if in_use else _on_release(state, command["checkpoint"])
        case "restore":
            if answer["launch"] != state.launch + 1:
                return "it opens a launch out of turn"
            if answer["checkpoint"] is not None and state.checkpoints[answer["checkpoint"]].state != "committed":
                return f"it restores checkpoint {answer['checkpoint']}, which is not committed"
            if answer.get("forward") and (not state.redo or state.finished or answer["checkpoint"] != state.head):
                return "it goes forward without a redo log that starts at its checkpoint"
    return None


def _on_release(state: RunState, number: int) -> str | None:
    checkpoint = state.checkpoints[number]
    if checkpoint.pinned or checkpoint.state != "committed":
        return f"it releases checkpoint {number}, which is {'pinned' if checkpoint.pinned else checkpoint.state}"
    return None
