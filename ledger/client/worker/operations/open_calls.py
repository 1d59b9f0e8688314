"""Opening calls: beginning the new ones, and applying the resume rules to those that have tokens."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.client.worker.operations import attempts, find, seal
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import CallState, RolloutState, Stored
from prefix_ledger.client.worker.token_buffer import TokenBuffer
from prefix_ledger.client.worker.writer import ShardWriter, raise_first
from prefix_ledger.core import errors, resume
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.once_format import call_name
from prefix_ledger.core.resume import Ending, Left, Policy, Restart
from prefix_ledger.stores import chains
from prefix_ledger.stores.payload import Payload, TokenDigest

_MISMATCHES = (errors.TokenCountMismatch, errors.AdmissionMismatch)
_CONFLICTS = (*_MISMATCHES, errors.WeightsRegressed)


class Redo(Protocol):
    """What opening a call has to ask of the job's redo, and to tell it."""

    def had_begun(self, call: CallState) -> Steps[bool]: ...

    def before_declining(self, calls: list[CallState]) -> Steps[None]: ...


class _Loaded(NamedTuple):
    """What the store has of a call, verified."""

    stored: Stored
    buffer: TokenBuffer
    digest: TokenDigest
    terminal_row: Payload | None


@dataclass(slots=True)
class Opening:
    """One request for a call, and how far it has come."""

    asked: CallState
    policy: Policy
    call: CallState | None = None  # `asked`, unless this attempt had the call already
    loaded: _Loaded | None = None
    later_version: int = 0  # of the call's newest tokens, where a redo has yet to rebuild those weights
    hides: bool = False  # it is given without those tokens
    restart: str | None = None
    ending: Ending | None = None
    error: errors.LedgerError | None = None

    @property
    def version_to_consume(self) -> int:
        return max(self.policy.weight_version, self.later_version)


def open_calls(writer: ShardWriter, openings: list[Opening], redo: Redo) -> Steps[list[CallState]]:
    """Raises the first failure once every other call is open. Asking again goes on from where each had come."""
    writer.require_usable()
    yield from _take(writer, openings)
    if ahead := [each for each in openings if _may_be_ahead(writer, each, each.error)]:
        for each in ahead:
            each.later_version, each.error = each.error.details["expected"] if each.error else 0, None
        yield from _take(writer, ahead)
    yield from _load(writer.run, openings)
    too_new = []
    for each in openings:
        if isinstance(each.error, errors.AdmissionMismatch):
            each.error = yield from offload(_explained, writer.run, each.asked, each.error)
        problem = _problem(each)
        if each.loaded and _may_be_ahead(writer, each, problem):
            each.hides = yield from _was_under_way(writer.run, each, each.loaded, redo)
        if problem and not each.hides and (yield from _would_fail_every_start(writer, each, problem)):
            each.policy = each.policy._replace(on_mismatch="restart")
        if not each.hides:
            _decide(each, problem)
        if each.restart and isinstance(problem, errors.WeightsRegressed):
            too_new.append(each.asked)
    if continued := [each for each in openings if each.loaded and not (each.error or each.restart)]:
        yield from writer.do(_continue, continued)
        writer.ahead.update({each.call: each.policy for each in continued if each.hides and each.call})
    if too_new:
        yield from redo.before_declining(too_new)
    if restarts := [each for each in openings if each.restart]:
        yield from writer.do(_restart, restarts, gated=True)
    yield from seal.seal(writer, [(each.call, each.ending) for each in openings if each.call and each.ending])
    raise_first(openings)
    return [each.call for each in openings if each.call]


def catch_up(writer: ShardWriter, version: int | None, redo: Redo) -> Steps[None]:
    """Asks again for the calls that hide tokens, as the weights of this version would, or with None the newest.

    One whose tokens the end of the redo has taken begins again, under the handle that the job has.
    """
    openings = []
    for call in list(writer.ahead):
        policy, rollout = writer.ahead.pop(call), call.rollout
        is_held = call.handle is not None and call.handle() is not None and rollout.calls.get(call.name, call) is call
        if is_held and call.hidden_version is not None and (rollout.over is None or rollout.completed):
            is_forgotten = call.name not in rollout.left
            reached = call.hidden_version if version is None else min(version, call.hidden_version)
            call.weight_version = max(call.weight_version, (writer.newest_version or 0) if is_forgotten else reached)
            writer.note_version(call.weight_version)
            openings.append(Opening(call, policy._replace(weight_version=call.weight_version)))
    yield from open_calls(writer, openings, redo)


def _take(writer: ShardWriter, openings: list[Opening]) -> Steps[None]:
    complete = [each for each in openings if each.asked.rollout.completed]
    if under_way := [each for each in openings if not each.asked.rollout.completed]:
        yield from writer.do(_open, under_way, gated=True)
    yield from find.load_terminal_rows(writer, [each.asked.rollout for each in complete])
    for each in complete:
        _open_stored(each)


def _may_be_ahead(writer: ShardWriter, opening: Opening, problem: errors.LedgerError | None) -> bool:
    """Whether the call may have gone on under weights that the redo is yet to rebuild."""
    may_wait = writer.went_forward and opening.policy.on_mismatch != "restart"
    return may_wait and isinstance(problem, errors.WeightsRegressed)


def _was_under_way(run: RunLink, opening: Opening, loaded: _Loaded, redo: Redo) -> Steps[bool]:
    """Whether the call had begun under the caller's weights. If not, the caller is skipping ahead."""
    call = opening.call or opening.asked
    if call.hidden_version is not None or (loaded.buffer.oldest_version or 0) <= opening.policy.weight_version:
        return True
    begin = yield from offload(run.queries.first_asked, call.rollout.name, call.name, call.terms.admission)
    version = (begin or {}).get("meta", {}).get("weight_version")  # only a `begin` that was sent late has one
    return (version is not None and version <= opening.policy.weight_version) or (yield from redo.had_begun(call))


def _would_fail_every_start(writer: ShardWriter, opening: Opening, problem: errors.LedgerError) -> Steps[bool]:
    """Whether the problem has a known cause that is no mistake of the caller's, so that the call starts afresh."""
    call, is_stored = opening.asked, opening.call is None or opening.call.stage == "consumed"
    leaves_it_to_us = writer.is_of_a_job and opening.policy.on_mismatch == "auto"
    if leaves_it_to_us and is_stored and isinstance(problem, (*_CONFLICTS, errors.PayloadError)):
        writer.warn_once("mismatch", f"a stored call is generated again ({problem.message})")
        return True
    if isinstance(problem, errors.PayloadError):
        return writer.went_forward
    if isinstance(problem, _MISMATCHES) and (yield from offload(_has_lost_its_context, writer.run, call)):
        return True
    return isinstance(problem, _CONFLICTS) and (yield from offload(_is_of_another_fingerprint, writer.run, call))


def _is_of_another_fingerprint(run: RunLink, call: CallState) -> bool:
    was_begun_before = partial(run.redo_queries.was_begun_before, call.rollout.name, call.name)
    return any(was_begun_before(end) and not was_begun_before(start) for start, end in run.outdated().stretches())


def _has_lost_its_context(run: RunLink, call: CallState) -> bool:
    """Whether a turn or a result that was asked for before it has been made again since, so that its prompt differs."""
    rollout = call.rollout
    earlier = {*rollout.calls.copy(), *map(call_name, rollout.results.copy())} - {call.name}
    return bool(earlier) and run.redo_queries.any_restarted_since(rollout.name, call.name, earlier)


def _open(sender: Sender, openings: list[Opening]) -> None:
    """Begins or consumes each call that the attempt does not have."""
    state = sender.state
    first: dict[tuple[RolloutState, str], Opening] = {}
    for each in openings:
        rollout, name = each.asked.rollout, each.asked.name
        known = rollout.calls.get(name)
        if rollout.over is None and (
            known is None or known.stage == "dropped" or (each.restart and known is each.call)
        ):
            first.setdefault((rollout, name), each)
    _put_restarted_calls_in_their_place(sender, first)
    new = list({rollout: None for rollout, _ in first if not rollout.admitted})

    def settle(answers: list[Answer]) -> None:
        contested: dict[RolloutState, None] = {}
        for rollout, answer in zip(new, answers, strict=False):
            find.note_admitted(sender, rollout, answer)
        for each, answer in zip(first.values(), answers[len(new) :], strict=True):
            call, rollout = each.asked, each.asked.rollout
            if not rollout.admitted:
                contested.update({rollout: None} if answer["ok"] else {})
            elif not answer["ok"]:
                each.error = sender.refused(answer, rollout)
            elif rollout.over is None:
                if (replaced := rollout.calls.get(call.name)) not in (None, call):
                    state.drop(replaced)
                _note_opened(call, answer)
                rollout.calls[call.name] = call
                if answer.get("state") != "sealed":
                    state.running[call] = None
        # Someone else admitted the name after it was looked up. A call that no shard runs would block every checkpoint.
        why = "admitted by two processes at once"
        sender.send_next(
            [sender.command("supersede", each, carry=True, reason=why) for each in contested], lambda _: None
        )

    def command(opening: Opening) -> Command:
        if opening.restart or opening.asked.name not in opening.asked.rollout.left:
            return sender.begin(opening.asked, opening.restart)
        return sender.consume(opening.asked, opening.version_to_consume)

    are_new = not any(each.restart or name in rollout.left for (rollout, name), each in first.items())
    if are_new and not new and sender.begin_later([each.asked for each in first.values()]):
        settle([{"ok": True}] * len(first))
    else:
        sender.send([*(find.admission(sender, rollout) for rollout in new), *map(command, first.values())], settle)
    for each in openings:
        rollout, name = each.asked.rollout, each.asked.name
        each.error = rollout.over or first.get((rollout, name), each).error
        each.call = None if each.error else rollout.calls.get(name)


def _put_restarted_calls_in_their_place(sender: Sender, asked: Iterable[tuple[RolloutState, str]]) -> None:
    """A turn that was made again is newer than the turns after it, which would pass for ones that the agent skips."""
    firsts: dict[RolloutState, str] = {}
    for rollout, name in asked:
        if not rollout.calls and name in rollout.left:
            firsts.setdefault(rollout, name)
    skipping = {each.name: each for each, name in firsts.items() if each.default_calls()[:1] not in ([], [name])}
    for name, order in (sender.run.redo_queries.order_before_restarts(skipping) if skipping else {}).items():
        left = skipping[name].left
        skipping[name].left = {call: left[call] for call in order if call in left} | left


def _note_opened(call: CallState, answer: Answer) -> None:
    if "keys" not in answer:
        call.stage, call.stored, call.durable, call.durable_digest = "running", None, 0, None
        if call.hidden_version is not None:
            call.buffer, call.hidden_version = TokenBuffer(), None
        return
    ending = None
    if answer["state"] == "sealed":
        ending = Ending(answer["finish_reason"], answer["stop_reason"], answer["reasoning_tokens"], answer.get("meta"))
    call.stored = Stored(chains.Expected(answer["keys"], answer["tokens"], answer["digest"]), ending, call.digest)
    call.stage, call.durable, call.durable_digest = "consumed", answer["tokens"], answer["digest"]


def _open_stored(opening: Opening) -> None:
    """A complete rollout takes no `consume`. Its call is this caller's alone, and no part of the shard's state."""
    call = opening.asked
    if (row := (call.rollout.terminal_rows or {}).get(call.name)) is None:
        opening.error = errors.RolloutComplete(f"{call.rollout.name!r} is complete, and has no call {call.name!r}")
        return
    opening.error = resume.conflict(str(call), row, row.weight_version, call.terms, opening.version_to_consume)
    if opening.error is None:
        opening.call = call
        # Should a result reopen the rollout, that result rests on the turns asked for so far, and not on later ones.
        if call.name not in (asked := call.rollout.inside_results.setdefault(0, [])):
            asked.append(call.name)
        _note_opened(
            call, {"state": "sealed", "keys": [row.key], "tokens": row.tokens, "digest": row.digest, **row.ending}
        )


def _load(run: RunLink, openings: list[Opening]) -> Steps[None]:
    consumed = [(each, stored) for each in openings if each.call and (stored := each.call.stored)]
    if not consumed:
        return
    data = yield from run.read([key for _, stored in consumed for key in stored.expected.keys])

    def verify() -> None:
        for each, stored in consumed:
            try:
                payloads = [chains.decoded(key, data) for key in stored.expected.keys]
                digest = chains.verify(payloads, stored.prompt_digest, stored.expected)
            except errors.PayloadError as error:
                each.error = error
            else:
                row = payloads[0] if stored.ending else None
                each.loaded = _Loaded(
                    stored, TokenBuffer.sharing(row) if row else TokenBuffer.of(payloads), digest, row
                )

    yield from offload(verify)


def _problem(opening: Opening) -> errors.LedgerError | None:
    """Why the call, as this attempt now has it, does not fit the request or cannot be read."""
    asked, call = opening.asked, opening.call
    if call is None:
        return opening.error
    buffer = opening.loaded.buffer if opening.loaded else call.buffer
    newest = buffer.newest_version(len(buffer)) or 0
    return resume.conflict(str(call), call.terms, newest, asked.terms, opening.policy.weight_version) or opening.error


def _decide(opening: Opening, problem: errors.LedgerError | None) -> None:
    """Gives the resume rules what there is of the call, wherever that was found, and notes their verdict."""
    asked, call = opening.asked, opening.call
    if call is None:
        if not isinstance(problem, _CONFLICTS):
            return
        left = Left(problem=problem)
    else:
        buffer = opening.loaded.buffer if opening.loaded else call.buffer
        stored = opening.loaded.stored if opening.loaded else call.stored
        sealed = bool(stored.ending) if stored else call.stage == "sealed"
        if problem and not (buffer.ids or stored or sealed):  # after a crash, a call without tokens is forgotten
            opening.restart = f"{problem.code}: it had no tokens"
            return
        left = Left(buffer.ids, buffer.oldest_version, sealed, problem)
    verdict = resume.decide(asked.terms, opening.policy, left)
    opening.restart = verdict.reason if isinstance(verdict, Restart) else None
    opening.ending = verdict if isinstance(verdict, Ending) else None
    opening.error = verdict if isinstance(verdict, errors.LedgerError) else None


def _continue(sender: Sender, openings: list[Opening]) -> None:
    for each in openings:
        call, loaded = each.call, each.loaded
        if call is None or loaded is None or call.stage != "consumed" or call.stored is not loaded.stored:
            continue  # another caller got here first
        call.hidden_version = loaded.buffer.newest_version(len(loaded.buffer)) if each.hides else None
        if each.hides:
            call.buffer = loaded.buffer.up_to(each.policy.weight_version)
            continue
        if loaded.terminal_row and loaded.stored.ending:
            call.prompt_part = loaded.terminal_row.prompt or call.prompt_part
            sender.state.note_sealed(call, loaded.terminal_row, loaded.stored.expected.digest, loaded.stored.ending)
        else:
            call.buffer, call.digest, call.durable_prompt_arrays = (
                loaded.buffer,
                loaded.digest,
                loaded.buffer.prompt_arrays,
            )
            call.stage = "running"
        call.stored = None


def _restart(sender: Sender, openings: list[Opening]) -> None:
    """The ledger lets an attempt decline a call that it has only consumed. Any other restart takes another attempt."""
    superseded, restarting = [], []
    for each in openings:
        rollout, call = each.asked.rollout, each.call
        is_current = call is not None and rollout.calls.get(call.name) is call
        outdated = [name for name, result in rollout.results.items() if each.asked.name in result.calls]
        if call and is_current and call.stage not in ("consumed", "dropped"):
            restarting.append(call)
            superseded.append(rollout)
        elif rollout.completed or (outdated and rollout.over is None):
            superseded.append(rollout)
    attempts.start_next(sender, superseded, "a call restarts", restarting)
    for each in openings:
        _forget_results(each.asked)
    _open(sender, openings)
    for each in openings:
        if each.call and each.call is not each.asked:  # another caller restarted it, perhaps with other terms
            each.error = resume.conflict(str(each.call), each.call.terms, 0, each.asked.terms, 0)


def _forget_results(call: CallState) -> None:
    """Those that rest on a call that restarts. `once` checks them again, as it does an earlier attempt's."""
    rollout = call.rollout
    if rollout.over is None:
        outdated = [name for name, result in rollout.results.items() if call.name in result.calls]
        rollout.left.update(dict.fromkeys(map(call_name, outdated), True))
        rollout.results = {name: result for name, result in rollout.results.items() if name not in outdated}
        rollout.terminal_rows = None


def _explained(run: RunLink, asked: CallState, error: errors.AdmissionMismatch) -> errors.Refusal:
    """The ledger knows only that two digests differ. The first `begin` tells in what."""
    begin = run.queries.first_asked(asked.rollout.name, asked.name, error.details["expected"])
    differences = asked.terms.differences(begin["max_tokens"], begin.get("meta", {})) if begin else {}
    return resume.admission_mismatch(str(asked), error.details["expected"], asked.terms, differences)
