"""What each event does to the state. Nothing here decides, so a later change of rule cannot rewrite the past."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter

from prefix_ledger.core.events import Event
from prefix_ledger.core.key_sets import add_keys, key_set
from prefix_ledger.core.state import (
    Call,
    Capture,
    Checkpoint,
    CheckpointState,
    Fragment,
    Ground,
    Key,
    Kind,
    RedoEntry,
    Rollout,
    RunState,
    Shard,
    Tombstone,
)


def apply(state: RunState, event: Event) -> None:
    state.position = event.position
    if event.answer["ok"]:
        _EFFECTS[event.command["op"]](state, event)


def _let_go(state: RunState, keys: Iterable[Key], ground: Ground) -> None:
    for key in keys:
        key.died, key.ground = state.position, ground


def _forget(state: RunState, rollout: Rollout, calls: Iterable[str], ground: Ground) -> None:
    for name in list(calls):
        _let_go(state, rollout.calls.pop(name).keys, ground)


def _interrupt(rollout: Rollout) -> None:
    if rollout.completed is None:
        rollout.attempt += 1


def _capture(state: RunState, rollout: Rollout) -> None:
    if state.open is None or not state.awaits_capture(rollout):
        return
    name, at, completed = rollout.rollout, state.position, rollout.completed
    if state.forwarded_at and rollout.has_payload_newer_than(state.checkpoints[state.open].weight_version):
        at, completed = rollout.admitted, None  # when it had no calls: a restore would undo the weights that made them
    state.captures.setdefault(name, {})[state.open] = Capture(
        name, state.open, at, rollout.shard, rollout.attempt, rollout.admitted, completed
    )


def _trim_redo_log(state: RunState, up_to: int) -> None:
    if state.redo:
        state.redo_from = up_to


def _give_up(state: RunState, number: int, end: CheckpointState) -> None:
    checkpoint = state.checkpoints[number]
    checkpoint.state, checkpoint.ended = end, state.position
    for rollout, captures in list(state.captures.items()):
        if captures.pop(number, None) and not captures:
            del state.captures[rollout]


def _abort(state: RunState, event: Event) -> None:
    if state.open is not None:
        _give_up(state, state.open, "aborted")
        state.open = None


def _open_launch(state: RunState, event: Event, shards: list[str]) -> None:
    state.launch, state.finished = event.answer["launch"], False
    state.shards = {name: Shard(name) for name in shards}
    state.head, state.lineage, state.forwarded_at = None, [event.position], None


def _start(state: RunState, event: Event) -> None:
    state.keep, state.store = event.command["keep"], event.command.get("store")
    state.redo_from = event.position if event.command.get("redo") else None
    _open_launch(state, event, event.command["shards"])


def _restore(state: RunState, event: Event) -> None:
    _abort(state, event)
    _open_launch(state, event, event.answer["shards"])
    number = event.answer["checkpoint"]
    if number is not None:
        checkpoint = state.checkpoints[number]
        state.head, state.lineage = number, [*checkpoint.lineage, checkpoint.prepared + 1, event.position]
    if event.answer.get("forward"):
        state.forwarded_at = event.position
        _go_forward(state)
    else:
        state.newest_weights = 0 if number is None else state.checkpoints[number].weight_version
        _replace_rollouts(state, number, "abandoned")
    _trim_redo_log(state, event.position)


def _finish(state: RunState, event: Event) -> None:
    _abort(state, event)
    state.finished = True
    _replace_rollouts(state, None, "finished")
    _trim_redo_log(state, event.position)


def _go_forward(state: RunState) -> None:
    """Makes the redo log's rollouts live again. `postgres/write/go_forward.sql` is the same, set-based."""
    first_shard = min(state.shards)
    for entry in state.redo_log():
        home = entry.shard if entry.shard in state.shards else first_shard
        place = (entry.redo_position, entry.redo_outcome, entry.redo_batch)
        state.add_rollout(Rollout(entry.rollout, home, entry.attempt, entry.admitted, entry.completed, *place))
    for rollout in state.rollouts.values():
        _interrupt(rollout)
        rollout.calls.clear()
    held = [key for key in state.keys.values() if key.died is None or state.in_redo_log(key)]
    for key in sorted(held, key=attrgetter("recorded")):
        _hand_to_call(state, key)


def _hand_to_call(state: RunState, key: Key) -> None:
    """Puts the key at the end of its call, which no attempt holds yet. One that was let go begins another life."""
    if key.died is not None:
        key.earlier = [*(key.earlier or ()), key.born, key.died]
        key.born, key.died, key.ground = state.position, None, None
    left = Call.left_with(key)
    state.rollouts[left.rollout].calls.setdefault(left.call, left).keys.append(key)


def _replace_rollouts(state: RunState, checkpoint: int | None, ground: Ground) -> None:
    """Makes the checkpoint's rollouts the live ones. `postgres/write/replace_rollouts.sql` is the same, set-based."""
    captured = {name: captures[checkpoint] for name, captures in state.captures.items() if checkpoint in captures}
    state.rollouts.clear()
    state.homes.clear()
    for name, capture in captured.items():
        rollout = Rollout(name, capture.shard, capture.attempt, capture.admitted, capture.completed)
        _interrupt(rollout)
        state.add_rollout(rollout)
    for key in sorted(state.keys.values(), key=attrgetter("recorded")):
        if key.rollout is None or key.call is None:
            continue
        if key.rollout in captured and key.was_held_at(captured[key.rollout].at):
            _hand_to_call(state, key)
        elif key.died is None:
            _let_go(state, [key], ground)


def _join(state: RunState, event: Event) -> None:
    shard = state.shards[event.command["shard"]]
    shard.incarnation, shard.joined = event.answer["incarnation"], event.position
    if shard.incarnation > 1:
        for rollout in state.homes[shard.shard].values():
            _interrupt(rollout)


def _reshard(state: RunState, event: Event) -> None:
    for shard in state.shards.values():
        shard.active = False
    for name in event.command["shards"]:
        state.shards.setdefault(name, Shard(name)).active = True
    for name, target in event.command.get("moves", {}).items():
        rollout = state.rollouts[name]
        if rollout.shard != target:
            state.remove_rollout(rollout)
            rollout.shard = target
            _interrupt(rollout)
            state.add_rollout(rollout)


def _admit(state: RunState, event: Event) -> None:
    state.add_rollout(Rollout(event.command["rollout"], event.command["shard"], 1, event.position))


def _supersede(state: RunState, event: Event) -> None:
    rollout = state.rollouts[event.command["rollout"]]
    rollout.attempt, rollout.completed = event.answer["attempt"], None
    if not event.command["carry"]:
        _forget(state, rollout, rollout.calls, "superseded")
        rollout.leave_redo()


def _withdraw(state: RunState, event: Event) -> None:
    rollout = state.rollouts[event.command["rollout"]]
    _forget(state, rollout, rollout.calls, "withdrawn")
    state.remove_rollout(rollout)


def _end_redo(state: RunState, event: Event) -> None:
    for name, calls in event.answer["forgotten"].items():
        rollout = state.rollouts[name]
        _forget(state, rollout, calls, "redo_ended")
        rollout.attempt, rollout.completed = rollout.attempt + 1, None
    for rollout in state.rollouts.values():
        rollout.leave_redo()


def _complete(state: RunState, event: Event) -> None:
    rollout = state.rollouts[event.command["rollout"]]
    rollout.completed = event.position
    _forget(state, rollout, rollout.calls.keys() - event.command["calls"], "forgotten")


def _retire(state: RunState, event: Event) -> None:
    rollout = state.rollouts[event.command["rollout"]]
    _capture(state, rollout)
    _forget(state, rollout, rollout.calls, "retired")
    state.remove_rollout(rollout)
    state.retired.setdefault(rollout.rollout, []).append(event.position)
    if state.redo:
        state.redo_entries.append(_redo_entry(rollout, event))


def _redo_entry(rollout: Rollout, retire: Event) -> RedoEntry:
    """One that came back keeps its first place, so that a crash in mid-redo does not change the order."""
    stood = (retire.position, rollout.rollout, rollout.shard, rollout.attempt, rollout.admitted, rollout.completed)
    if rollout.redo_position is None or rollout.redo_outcome is None:
        return RedoEntry(*stood, retire.position, retire.command["outcome"], retire.command.get("batch"))
    return RedoEntry(*stood, rollout.redo_position, rollout.redo_outcome, rollout.redo_batch)


def _begin(state: RunState, event: Event) -> None:
    command = event.command
    rollout, name = state.rollouts[command["rollout"]], command["call"]
    if name in rollout.calls:
        _forget(state, rollout, [name], "restarted")
    rollout.calls[name] = Call(
        rollout.rollout,
        name,
        command["admission"],
        command["prompt_tokens"],
        command["max_tokens"],
        holder=rollout.attempt,
        unsealed=True,
    )


def _call_of(state: RunState, event: Event) -> Call:
    return state.rollouts[event.command["rollout"]].calls[event.command["call"]]


def _consume(state: RunState, event: Event) -> None:
    call = _call_of(state, event)
    call.holder, call.consumed, call.unsealed = event.command["attempt"], event.position, not call.sealed


def _record(state: RunState, event: Event, call: Call, kind: Kind, tokens: int) -> Key:
    command = event.command
    version = command["weight_version"]
    if version > state.newest_weights:
        state.newest_weights = version
    key = state.keys[command["key"]] = Key(
        command["key"],
        kind,
        command["digest"],
        event.position,
        event.position,
        call.rollout,
        call.call,
        command["attempt"],
        tokens,
        version,
        command.get("bytes"),
        call.admission,
        call.prompt_tokens,
        call.max_tokens,
    )
    return key


def _cut(state: RunState, event: Event) -> None:
    call = _call_of(state, event)
    call.keys.append(_record(state, event, call, "chunk", event.answer["tokens"]))


def _seal(state: RunState, event: Event) -> None:
    call = _call_of(state, event)
    _let_go(state, call.keys, "sealed")
    terminal = _record(state, event, call, "terminal", event.command["tokens"])
    terminal.ending = {name: event.command.get(name) for name in ("finish_reason", "stop_reason", "reasoning_tokens")}
    if "meta" in event.command:
        terminal.ending["meta"] = event.command["meta"]
    call.keys, call.unsealed = [terminal], False


def _prepare(state: RunState, event: Event) -> None:
    command, number = event.command, event.answer["checkpoint"]
    state.open = state.last_checkpoint = number
    state.checkpoints[number] = Checkpoint(
        number,
        state.launch,
        command.get("label"),
        command["weight_version"],
        command.get("meta"),
        parent=state.head,
        prepared=event.position,
        lineage=state.lineage,
        fragments={name: Fragment(number, name) for name, shard in state.shards.items() if shard.active},
    )


def _fragment(state: RunState, event: Event) -> None:
    command, position = event.command, event.position
    for rollout in state.homes[command["shard"]].values():
        _capture(state, rollout)
    fragment = state.checkpoints[command["checkpoint"]].fragments[command["shard"]]
    fragment.position, fragment.digest = position, command["digest"]
    if saved := command.get("state"):
        fragment.state_key, fragment.state_digest = saved["key"], saved["digest"]
        key = Key(saved["key"], "state", saved["digest"], position, position, checkpoint=fragment.checkpoint)
        _let_go(state, [key], "checkpoint_gone")  # no call ever holds it
        state.keys[key.key] = key


def _commit(state: RunState, event: Event) -> None:
    checkpoint = state.checkpoints[event.command["checkpoint"]]
    checkpoint.state, checkpoint.committed = "committed", event.position
    state.head, state.open = checkpoint.checkpoint, None
    _trim_redo_log(state, checkpoint.prepared)
    for number in event.answer["released"]:
        _give_up(state, number, "released")


def _pin(state: RunState, event: Event) -> None:
    state.checkpoints[event.command["checkpoint"]].pinned = event.command["pinned"]


def _release(state: RunState, event: Event) -> None:
    _give_up(state, event.command["checkpoint"], "released")
    if state.head == event.command["checkpoint"]:
        state.head = None


def _condemn(state: RunState, event: Event) -> None:
    now, keys, tombstones = event.position, state.keys, state.tombstones
    new = [name for name in event.answer["condemned"] if name not in tombstones]
    for name in new:
        if (key := keys.pop(name, None)) is not None:
            origin = (key.rollout, key.call, key.checkpoint, key.bytes, key.recorded, key.died)
            tombstones[name] = Tombstone(name, key.kind, key.ground, now, *origin)
        elif name not in state.collectable_unloaded:
            tombstones[name] = Tombstone(name, "orphan", "orphan", now)
    add_keys(state.undeleted, key_set(new))


def _deleted(state: RunState, event: Event) -> None:
    for stem, named in key_set(event.command["keys"]).items():
        if gone := named & state.undeleted.get(stem, 0):
            state.deletions.setdefault(event.position, {})[stem] = gone
            state.undeleted[stem] ^= gone
            if not state.undeleted[stem]:
                del state.undeleted[stem]


def _hold(state: RunState, event: Event) -> None:
    if event.command["held"]:
        state.holds[event.command["name"]] = event.position
    else:
        state.holds.pop(event.command["name"], None)


_EFFECTS: dict[str, Callable[[RunState, Event], None]] = {
    "start": _start,
    "restore": _restore,
    "finish": _finish,
    "join": _join,
    "reshard": _reshard,
    "admit": _admit,
    "supersede": _supersede,
    "complete": _complete,
    "retire": _retire,
    "withdraw": _withdraw,
    "end_redo": _end_redo,
    "begin": _begin,
    "cut": _cut,
    "consume": _consume,
    "seal": _seal,
    "prepare": _prepare,
    "fragment": _fragment,
    "commit": _commit,
    "abort": _abort,
    "pin": _pin,
    "release": _release,
    "condemn": _condemn,
    "deleted": _deleted,
    "hold": _hold,
}
