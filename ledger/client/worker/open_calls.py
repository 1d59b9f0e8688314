"""Opening calls: beginning the new ones, and taking over what earlier attempts left."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.client.worker import find, seal
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import HeldCall, HeldRollout
from prefix_ledger.client.worker.token_buffer import TokenBuffer
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.resume import Ending, why_too_stale
from prefix_ledger.core.rules import checks
from prefix_ledger.stores import chains

OnMismatch = Literal["fail", "restart"]
FindEnding = Callable[[list[int]], Ending | None]

_MISMATCHES = (errors.TokenCountMismatch, errors.AdmissionMismatch, errors.WeightsRegressed, errors.PayloadError)


@dataclass(slots=True)
class Claim:
    """One asking for a call, and how far it has come."""

    asked: HeldCall
    on_mismatch: OnMismatch
    max_staleness: int | None
    continues: Collection[str]
    find_ending: FindEnding | None
    held: HeldCall | None = None  # `asked`, unless this attempt had the call already
    restart: str | None = None
    error: errors.LedgerError | None = None


def claim_calls(shard_writer: ShardWriter, claims: list[Claim]) -> Steps[list[HeldCall]]:
    """Raises the first failure once every other call is open. Asking again goes on from where each had come."""
    run = shard_writer.sender.run
    complete = [claim for claim in claims if claim.asked.rollout.completed]
    under_way = [claim for claim in claims if not claim.asked.rollout.completed]
    shard_writer.worker_state.require_usable()
    if under_way:
        yield from shard_writer.do(_claim, under_way, gated=True)
    yield from find.load_terminal_rows(shard_writer, [claim.asked.rollout for claim in complete])
    for claim in complete:
        _claim_stored(claim)
    consumed = [(claim, claim.held) for claim in claims if claim.held and not claim.error and claim.held.left]
    if consumed:
        stored = yield from run.read([key for _, call in consumed if call.left for key in call.left[0].keys])
        yield from offload(_load_all, shard_writer, consumed, stored)
    for claim in claims:
        if isinstance(claim.error, errors.AdmissionMismatch):
            claim.error = yield from offload(_explained, run, claim.asked, claim.error)
        mendable = claim.held is None or claim.held.stage == "consumed"
        if isinstance(claim.error, _MISMATCHES) and claim.on_mismatch == "restart" and mendable:
            claim.restart, claim.error = f"{claim.error.code}: {claim.error.message}"[:1000], None
    if restarts := [claim for claim in claims if claim.restart]:
        if complete:
            yield from shard_writer.do(find.reopen, [claim.asked.rollout for claim in restarts], gated=True)
        yield from shard_writer.do(_claim, restarts, gated=True)
    ended = [(call, ending) for claim in claims if (call := claim.held) and (ending := _ending(claim, call))]
    yield from seal.seal(shard_writer, ended)
    for claim in claims:
        if claim.error is not None:
            raise claim.error
    return [claim.held for claim in claims if claim.held]


def _claim(sender: Sender, claims: list[Claim]) -> None:
    worker_state = sender.worker_state
    first: dict[tuple[object, str], Claim] = {}
    for claim in claims:
        rollout, name = claim.asked.rollout, claim.asked.name
        held = rollout.calls.get(name)
        if rollout.over is None and (held is None or (claim.restart and held.stage == "consumed")):
            first.setdefault((rollout, name), claim)

    new = list({claim.asked.rollout: None for claim in first.values() if not claim.asked.rollout.admitted})
    trespassed: dict[HeldRollout, None] = {}

    def settle(answers: list[Answer]) -> None:
        for rollout, answer in zip(new, answers, strict=False):
            find.note_admitted(sender, rollout, answer)
        for claim, answer in zip(first.values(), answers[len(new) :], strict=True):
            call = claim.asked
            if not call.rollout.admitted:
                trespassed.update({call.rollout: None} if answer["ok"] else {})
            elif not answer["ok"]:
                claim.error = sender.refused(answer, call.rollout)
            elif call.rollout.over is None:
                worker_state.drop(call.rollout.calls.get(call.name, call))
                call.rollout.calls[call.name] = call
                _take_over(call, answer)
                if answer.get("state") != "sealed":
                    worker_state.running[call] = None

    admissions = [find.admission(sender, rollout) for rollout in new]
    sender.send([*admissions, *(_command(sender, claim) for claim in first.values())], settle)
    # Someone else admitted the name after it was looked up. A call that no shard holds would block every checkpoint.
    why = "admitted by two processes at once"
    sender.send([sender.command("supersede", each, carry=True, reason=why) for each in trespassed], lambda _: None)
    for claim in claims:
        rollout, name = claim.asked.rollout, claim.asked.name
        claim.held = rollout.calls.get(name)
        claim.error = rollout.over or first.get((rollout, name), claim).error
        if claim.error is None and claim.held is not None and claim.held is not claim.asked:
            claim.error = _differences(claim.held, claim.asked)


def _claim_stored(claim: Claim) -> None:
    """A complete rollout takes no `consume`, so the same checks are made here."""
    call = claim.asked
    what, terms = f"call {call.name!r} of {call.rollout.name!r}", call.terms
    if (row := (call.rollout.terminal_rows or {}).get(call.name)) is None:
        claim.error = errors.RolloutComplete(f"{call.rollout.name!r} is complete, and has no call {call.name!r}")
    elif row.prompt_tokens != terms.prompt_tokens:
        what = f"the prompt of {what} has another length"
        claim.error = checks.mismatch(errors.TokenCountMismatch, what, row.prompt_tokens, terms.prompt_tokens)
    elif row.admission != terms.admission:
        what = f"the prompt or settings of {what} differ"
        claim.error = checks.mismatch(errors.AdmissionMismatch, what, row.admission, terms.admission)
    elif row.weight_version > call.weight_version:
        what = f"{what} has tokens from newer weights"
        claim.error = checks.mismatch(errors.WeightsRegressed, what, row.weight_version, call.weight_version)
    else:
        claim.held = call
        _take_over(
            call, {"state": "sealed", "keys": [row.key], "tokens": row.tokens, "digest": row.digest, **row.ending}
        )


def _command(sender: Sender, claim: Claim) -> Command:
    call = claim.asked
    if call.name not in call.rollout.left or claim.restart:
        return sender.begin(call, claim.restart)
    asked = {"admission": call.terms.admission, "prompt_tokens": call.terms.prompt_tokens}
    return sender.command("consume", call.rollout, call=call.name, **asked, weight_version=call.weight_version)


def _take_over(call: HeldCall, answer: Answer) -> None:
    if "keys" not in answer:
        call.stage, call.left, call.durable, call.durable_digest = "running", None, 0, None
        return
    ending = None
    if answer["state"] == "sealed":
        ending = Ending(answer["finish_reason"], answer["stop_reason"], answer["reasoning_tokens"], answer.get("meta"))
    call.stage, call.durable, call.durable_digest = "consumed", answer["tokens"], answer["digest"]
    call.left = (chains.Expected(answer["keys"], answer["tokens"], answer["digest"]), ending)


def _load_all(shard_writer: ShardWriter, consumed: list[tuple[Claim, HeldCall]], stored: chains.Stored) -> None:
    for claim, call in consumed:
        _load(shard_writer, claim, call, stored)


def _load(shard_writer: ShardWriter, claim: Claim, call: HeldCall, stored: chains.Stored) -> None:
    """Verifies what was consumed and continues it, or gives the claim an error or a reason to restart."""
    left, prompt_digest = call.left, call.digest
    if left is None or call.stage != "consumed":
        return
    expected, sealed_with = left
    unfaithful = None if sealed_with else call.terms.why_not_continuable(claim.continues)
    try:
        payloads = [chains.decoded(key, stored) for key in expected.keys]
        digest = chains.verify(payloads, prompt_digest, expected)
    except errors.PayloadError as error:
        claim.restart, claim.error = unfaithful, None if unfaithful else error
        return
    buffer = TokenBuffer.of(payloads)
    if sealed_with is None:
        oldest = claim.asked.weight_version if buffer.oldest_version is None else buffer.oldest_version
        claim.restart = why_too_stale(oldest, claim.asked.weight_version, claim.max_staleness)
        if unfaithful and not claim.restart and _ending_of(claim, buffer) is None:
            claim.restart = unfaithful
        if claim.restart:
            return
    with shard_writer.worker_state.lock:
        if call.left is left:  # else another caller got here first
            call.stage, call.buffer, call.digest, call.left = "running", buffer, digest, None
            if sealed_with is not None:
                call.prompt_part = payloads[0].prompt or call.prompt_part
                shard_writer.worker_state.note_sealed(call, call.terminal_row(), expected.digest, sealed_with)


def _ending(claim: Claim, call: HeldCall) -> Ending | None:
    """A call that is found at its end is sealed without the engine."""
    return (
        _ending_of(claim, call.buffer) if claim.error is None and call.stage == "running" and call.buffer.ids else None
    )


def _ending_of(claim: Claim, buffer: TokenBuffer) -> Ending | None:
    found = claim.find_ending(buffer.ids.tolist()) if claim.find_ending else None
    if found and not isinstance(found, Ending):
        raise errors.UsageError(f"ending must return an Ending or None, not {type(found).__name__}")
    return found or claim.asked.terms.ending_of(buffer.ids)


def _differences(held: HeldCall, asked: HeldCall) -> errors.Refusal | None:
    was, now = held.terms, asked.terms
    if was.prompt_tokens != now.prompt_tokens:
        what = f"the prompt of call {held.name!r} of {held.rollout.name!r} has another length"
        return checks.mismatch(errors.TokenCountMismatch, what, was.prompt_tokens, now.prompt_tokens)
    if was.admission != now.admission:
        return _admission_mismatch(asked, was.admission, now.differences(was.max_tokens, was.fingerprints()))
    return None


def _explained(run: RunLink, asked: HeldCall, error: errors.AdmissionMismatch) -> errors.Refusal:
    """The ledger knows only that two digests differ. The first `begin` tells in what."""
    if "differs" in error.details:
        return error
    begin = run.queries.first_asked(asked.rollout.name, asked.name, error.details["expected"])
    differences = asked.terms.differences(begin["max_tokens"], begin.get("meta", {})) if begin else {}
    return _admission_mismatch(asked, error.details["expected"], differences) if differences else error


def _admission_mismatch(asked: HeldCall, expected: str, differences: dict[str, str]) -> errors.Refusal:
    return errors.AdmissionMismatch(
        f"call {asked.name!r} of {asked.rollout.name!r} is not as first asked for: {'; '.join(differences.values())}",
        {"expected": expected, "actual": asked.terms.admission, "differs": list(differences)},
    )
