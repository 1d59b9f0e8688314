"""Decisions on one call: begin, cut, consume and seal."""

from __future__ import annotations

from prefix_ledger.core import commands, errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.rules import checks
from prefix_ledger.core.rules.checks import mismatch
from prefix_ledger.core.state import Call, Rollout, RunState


def _named(command: commands.OnCall) -> str:
    return f"call {command['call']!r} of {command['rollout']!r}"


def _taken(command: commands.OnCall) -> errors.Refusal:
    return errors.CallTaken(f"this attempt has already begun or consumed {_named(command)}")


def begin(state: RunState, command: commands.Begin) -> Answer:
    rollout = checks.rollout_under_way(state, command)
    call = rollout.find_call(command["call"])
    if call is None:
        return {}
    restarting = "restart" in command
    if call.holder == rollout.attempt:
        only_consumed = call.consumed is not None and call.keys[-1].recorded < call.consumed
        if not (restarting and only_consumed):
            raise _taken(command)
    elif not restarting:
        raise errors.PrefixAvailable(
            f"an earlier attempt left {call.tokens} tokens of {_named(command)}",
            {"tokens": call.tokens, "sealed": call.sealed},
        )
    return {"declined_tokens": call.tokens}


def consume(state: RunState, command: commands.Consume) -> Answer:
    rollout = checks.rollout_under_way(state, command)
    call = rollout.find_call(command["call"])
    if call is None:
        raise errors.NothingToConsume(f"no earlier attempt left anything of {_named(command)}")
    if call.holder == rollout.attempt:
        raise _taken(command)
    if command["prompt_tokens"] != call.prompt_tokens:
        what = f"the prompt of {_named(command)} has another length"
        raise mismatch(errors.TokenCountMismatch, what, call.prompt_tokens, command["prompt_tokens"])
    if command["admission"] != call.admission:
        what = f"the prompt or settings of {_named(command)} differ"
        raise mismatch(errors.AdmissionMismatch, what, call.admission, command["admission"])
    _check_weights(call, command)
    left = {"keys": [key.key for key in call.keys], "tokens": call.tokens, "digest": call.digest}
    if call.sealed:
        return {"state": "sealed", **left, "remaining": 0, **(call.keys[-1].ending or {})}
    remaining = call.max_tokens - call.tokens
    return {"state": "resumed" if remaining else "exhausted", **left, "remaining": remaining}


def cut(state: RunState, command: commands.Cut) -> Answer:
    rollout, call = _held_call(state, command)
    if command["offset"] != call.tokens:
        what = f"the chunk does not start where {_named(command)} ends"
        raise mismatch(errors.OffsetMismatch, what, call.tokens, command["offset"])
    tokens = command["offset"] + command["tokens"]
    _check_payload(state, rollout, call, command, tokens)
    return {"tokens": tokens}


def seal(state: RunState, command: commands.Seal) -> Answer:
    rollout, call = _held_call(state, command)
    if command["prefix_tokens"] != call.tokens:
        what = f"prefix_tokens is not the length of the prefix of {_named(command)}"
        raise mismatch(errors.TokenCountMismatch, what, call.tokens, command["prefix_tokens"])
    if command["tokens"] < call.tokens:
        what = f"the terminal row is shorter than the prefix of {_named(command)}"
        raise mismatch(errors.TokenCountMismatch, what, call.tokens, command["tokens"])
    if command["prefix_digest"] != call.digest:
        what = f"the terminal row does not extend the prefix of {_named(command)}"
        raise mismatch(errors.PrefixMismatch, what, call.digest, command["prefix_digest"])
    _check_payload(state, rollout, call, command, command["tokens"])
    return {}


def _held_call(state: RunState, command: commands.Cut | commands.Seal) -> tuple[Rollout, Call]:
    rollout = checks.rollout_under_way(state, command)
    call = rollout.calls.get(command["call"])
    if call is None or call.holder != rollout.attempt:
        raise errors.CallNotHeld(f"this attempt does not hold {_named(command)}")
    if not call.unsealed:
        raise errors.AlreadySealed(f"{_named(command)} is sealed")
    checks.unused_key(state, command["key"])
    return rollout, call


def _check_payload(
    state: RunState, rollout: Rollout, call: Call, command: commands.Cut | commands.Seal, tokens: int
) -> None:
    if tokens > call.max_tokens:
        raise errors.OverBudget(
            f"{tokens} tokens are more than the {call.max_tokens} that {_named(command)} may have",
            {"expected": call.max_tokens, "actual": tokens},
        )
    _check_weights(call, command)
    if state.open is not None:
        saved = state.checkpoints[state.open].weight_version
        if checks.is_checkpoint_due(command["weight_version"], saved) and state.awaits_capture(rollout):
            raise errors.CheckpointDue(
                f"checkpoint {state.open}, of weight version {saved}, has yet to capture {rollout.rollout!r}",
                {"checkpoint": state.open, "expected": saved, "actual": command["weight_version"]},
            )


def _check_weights(call: Call, command: commands.Cut | commands.Seal | commands.Consume) -> None:
    if call.keys and command["weight_version"] < (newest := call.keys[-1].weight_version):
        raise errors.WeightsRegressed(
            f"{_named(command)} has tokens from weight version {newest}, newer than {command['weight_version']}",
            {"expected": newest, "actual": command["weight_version"]},
        )
