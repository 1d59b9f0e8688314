"""Finding a shard's rollouts in the ledger, and admitting those that are new."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import HeldRollout, WorkerState
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command


@dataclass(slots=True)
class _Lookup:
    name: str
    meta: Mapping[str, Any] | None
    admit: bool
    held: HeldRollout | None = None
    error: errors.LedgerError | None = None


def find(shard_writer: ShardWriter, metas: Mapping[str, Any], *, admit: bool) -> Steps[list[HeldRollout]]:
    """Without `admit`, a new rollout is left for its first `begin` to admit, in the same transaction."""
    lookups = [_Lookup(name, meta, admit) for name, meta in metas.items()]
    if lookups:
        yield from shard_writer.do(_find, lookups)
    for lookup in lookups:
        if lookup.error is not None:
            raise lookup.error
    return [lookup.held for lookup in lookups if lookup.held]


def _find(sender: Sender, lookups: list[_Lookup], again: bool = True) -> None:
    worker_state, shard = sender.worker_state, sender.writer.shard
    found = _read(sender, {lookup.name for lookup in lookups})
    with worker_state.lock:
        for lookup in lookups:
            home, fresh = found.get(lookup.name) or (
                shard,
                HeldRollout(lookup.name, 1, lookup.meta, {}, admitted=False),
            )
            if home == shard:
                lookup.held, lookup.error = _hold(worker_state, fresh), None
            else:
                message = f"rollout {lookup.name!r} belongs to shard {home!r}; `run.reshard` can move it"
                lookup.error = errors.RolloutExists(message, {"rollout": lookup.name, "shard": home})
    new = list({each.held: None for each in lookups if each.admit and each.held and not each.held.admitted})

    def settle(answers: list[Answer]) -> None:
        for rollout, answer in zip(new, answers, strict=True):
            note_admitted(sender, rollout, answer)

    sender.send([admission(sender, rollout) for rollout in new], settle)
    for lookup in lookups:
        if lookup.held is not None and not lookup.held.completed:
            lookup.error = lookup.error or lookup.held.over
    if again and (raced := [each for each in lookups if each.held and isinstance(each.error, errors.RolloutExists)]):
        _find(sender, raced, again=False)


def admission(sender: Sender, rollout: HeldRollout) -> Command:
    place = {"shard": sender.writer.shard, "incarnation": sender.writer.incarnation}
    return sender.run.command("admit", rollout=rollout.name, meta=rollout.meta, **place)


def note_admitted(sender: Sender, rollout: HeldRollout, answer: Answer) -> None:
    if answer["ok"]:
        rollout.admitted = True
    else:
        sender.worker_state.end(rollout, sender.refused(answer))


def _read(sender: Sender, names: Collection[str]) -> dict[str, tuple[str, HeldRollout]]:
    """Each live one with its home shard."""
    rollouts, calls = sender.run.queries.rollouts_and_calls(names) if names else ((), ())
    found = {row.rollout: (row.shard, HeldRollout(row.rollout, row.attempt, row.meta, {})) for row in rollouts}
    for row in calls:
        found[row.rollout][1].left[row.call] = row.sealed
    for row in rollouts:
        if row.completion is not None:
            sender.worker_state.note_complete(found[row.rollout][1], row.completion.get("meta"))
    return found


def _hold(worker_state: WorkerState, fresh: HeldRollout) -> HeldRollout:
    """The attempt as the shard already holds it, if it does. A complete rollout is held by its handle alone."""
    if (held := worker_state.rollouts.get(fresh.name)) is not None:
        if (held.attempt, held.admitted, False) == (fresh.attempt, fresh.admitted, fresh.completed):
            return held
        worker_state.end(held, errors.StaleAttempt(f"attempt {held.attempt} of {held.name!r} is over"))
    if not fresh.completed:
        worker_state.rollouts[fresh.name] = fresh
    return fresh


def refresh(sender: Sender, _: list[None]) -> None:
    """Brings the held rollouts in line with the ledger's. On the shard's thread, no command of its own is under way."""
    worker_state, shard = sender.worker_state, sender.writer.shard
    attempts = {row.rollout: row.attempt for row in sender.run.queries.live(complete=False, shard=shard)}
    known = {name: held.attempt for name, held in worker_state.rollouts.items() if held.admitted}
    found = _read(sender, [name for name, attempt in attempts.items() if known.get(name) != attempt])
    # Last, so that a fenced process never takes its successor's attempts for its own.
    sender.look()
    worker_state.require_usable()
    with worker_state.lock:
        for name, attempt in known.items():
            if attempts.get(name) != attempt and (held := worker_state.rollouts.get(name)):
                worker_state.end(held, errors.StaleAttempt(f"attempt {attempt} of {name!r} is over"))
        for home, fresh in found.values():
            if home == shard:
                _hold(worker_state, fresh)


def load_terminal_rows(shard_writer: ShardWriter, rollouts: Iterable[HeldRollout]) -> Steps[None]:
    """Fills in what the ledger says of the calls that are sealed and that this attempt has not asked for."""
    run = shard_writer.sender.run
    wanted = [each for each in rollouts if each.terminal_rows is None and (each.completed or any(each.left.values()))]
    if not wanted:
        return
    details, rows = yield from offload(run.queries.rollouts_and_terminal_rows, {each.name for each in wanted})
    yield from offload(run.require_current)
    attempts = {row.rollout: row.attempt for row in details}
    by_rollout: dict[str, dict[str, Any]] = {name: {} for name in attempts}
    for row in rows:
        by_rollout[row.rollout][row.call] = row
    for rollout in wanted:
        if rollout.name not in attempts:
            raise errors.RolloutRetired(f"rollout {rollout.name!r} is retired", {"rollout": rollout.name})
        if attempts[rollout.name] != rollout.attempt:
            raise errors.StaleAttempt(f"attempt {rollout.attempt} of {rollout.name!r} is over")
        rollout.terminal_rows = by_rollout[rollout.name]


def reopen(sender: Sender, rollouts: list[HeldRollout]) -> None:
    """Starts another attempt at complete rollouts, with their calls, so that one of those can be restarted."""
    complete = list({rollout: None for rollout in rollouts if rollout.completed})

    def settle(answers: list[Answer]) -> None:
        for rollout, answer in zip(complete, answers, strict=True):
            if answer["ok"]:
                rollout.attempt, rollout.completed, rollout.over = answer["attempt"], False, None
                rollout.left = dict.fromkeys(rollout.terminal_rows or (), True)
                sender.worker_state.rollouts[rollout.name] = rollout
            else:
                rollout.over = sender.refused(answer)

    sender.send([sender.command("supersede", each, carry=True, reason="a call restarts") for each in complete], settle)
