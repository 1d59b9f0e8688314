"""Finding a shard's rollouts in the ledger, and admitting those that are new."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from prefix_ledger.client.sync_async import Steps
from prefix_ledger.client.worker.sender import Sender
from prefix_ledger.client.worker.state import RolloutState, WorkerState
from prefix_ledger.client.worker.writer import ShardWriter, raise_first
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command


@dataclass(slots=True)
class _Lookup:
    name: str
    meta: Mapping[str, Any] | None
    admit: bool
    rollout: RolloutState | None = None
    error: errors.LedgerError | None = None


@dataclass(slots=True)
class _Listing:
    only_new: bool
    rollouts: list[RolloutState] = field(default_factory=list)


@dataclass(slots=True)
class _RowsWanted:
    rollout: RolloutState
    error: errors.LedgerError | None = None


def find(writer: ShardWriter, metas: Mapping[str, Any], *, admit: bool) -> Steps[list[RolloutState]]:
    """Without `admit`, a new rollout is left for its first `begin` to admit, in the same transaction."""
    lookups = [_Lookup(name, meta, admit) for name, meta in metas.items()]
    if lookups:
        yield from writer.do(_find, lookups)
    raise_first(lookups)
    for each in lookups:
        if each.rollout and each.meta not in (None, each.rollout.meta):
            writer.warn_once(
                "admit", f"rollout {each.name!r} keeps the meta that it was admitted with: another is dropped"
            )
    return [each.rollout for each in lookups if each.rollout]


def _find(sender: Sender, lookups: list[_Lookup], again: bool = True) -> None:
    shard, found = sender.identity.shard, read(sender, {lookup.name for lookup in lookups})
    if any(home != shard for home, _ in found.values()):
        sender.poller.poll()  # if a later launch has moved it, the error to raise is that this shard is fenced
    for lookup in lookups:
        home, fresh = found.get(lookup.name) or (shard, RolloutState(lookup.name, 1, lookup.meta, {}, admitted=False))
        if home == shard:
            lookup.rollout, lookup.error = _known(sender.state, fresh), None
            lookup.rollout.handed_out = True
        else:
            message = f"rollout {lookup.name!r} belongs to shard {home!r}; `run.reshard` can move it"
            lookup.error = errors.RolloutExists(message, {"rollout": lookup.name, "shard": home})
    new = list({each.rollout: None for each in lookups if each.admit and each.rollout and not each.rollout.admitted})

    def settle(answers: list[Answer]) -> None:
        for rollout, answer in zip(new, answers, strict=True):
            note_admitted(sender, rollout, answer)

    sender.send([admission(sender, rollout) for rollout in new], settle)
    for lookup in lookups:
        if lookup.rollout is not None and not lookup.rollout.completed:
            lookup.error = lookup.error or lookup.rollout.over
    if again and (raced := [each for each in lookups if each.rollout and isinstance(each.error, errors.RolloutExists)]):
        _find(sender, raced, again=False)


def admission(sender: Sender, rollout: RolloutState) -> Command:
    place = {"shard": sender.identity.shard, "incarnation": sender.identity.incarnation}
    return sender.run.command("admit", rollout=rollout.name, meta=rollout.meta, **place)


def note_admitted(sender: Sender, rollout: RolloutState, answer: Answer) -> None:
    if answer["ok"]:
        rollout.admitted = True
    else:
        sender.state.end(rollout, sender.refused(answer))


def read(sender: Sender, names: Collection[str]) -> dict[str, tuple[str, RolloutState]]:
    """Each live one with its home shard."""
    rollouts, calls = sender.run.queries.rollouts_and_calls(names) if names else ((), ())
    found = {row.rollout: (row.shard, RolloutState(row.rollout, row.attempt, row.meta, {})) for row in rollouts}
    for row in calls:
        found[row.rollout][1].left[row.call] = row.sealed
    for row in rollouts:
        if row.completion is not None:
            sender.state.note_complete(found[row.rollout][1], row.completion.get("meta"))
    return found


def _known(state: WorkerState, fresh: RolloutState) -> RolloutState:
    """The attempt as the shard already has it, if it does. A complete rollout is kept by its handle alone."""
    if (known := state.rollouts.get(fresh.name)) is not None:
        if (known.attempt, known.admitted, False) == (fresh.attempt, fresh.admitted, fresh.completed):
            return known
        state.end(known, _attempt_is_over(known))
    if not fresh.completed:
        state.rollouts[fresh.name] = fresh
    return fresh


def _attempt_is_over(rollout: RolloutState) -> errors.StaleAttempt:
    return errors.StaleAttempt(f"attempt {rollout.attempt} of {rollout.name!r} is over")


def under_way(writer: ShardWriter, only_new: bool) -> Steps[list[RolloutState]]:
    yield from writer.do(_refresh, [listing := _Listing(only_new)])
    return listing.rollouts


def _refresh(sender: Sender, listings: list[_Listing]) -> None:
    """Brings the shard's rollouts in line with the ledger's. On the shard's thread, no command of its is under way."""
    state, shard = sender.state, sender.identity.shard
    attempts = {row.rollout: row.attempt for row in sender.run.queries.live(complete=False, shard=shard)}
    known = {name: rollout.attempt for name, rollout in state.rollouts.items() if rollout.admitted}
    found = read(sender, [name for name, attempt in attempts.items() if known.get(name) != attempt])
    sender.poller.poll()  # last, so that a fenced process never takes its successor's attempts for its own
    for name, attempt in known.items():
        if attempts.get(name) != attempt and (rollout := state.rollouts.get(name)):
            state.end(rollout, _attempt_is_over(rollout))
    for home, fresh in found.values():
        if home == shard:
            _known(state, fresh)
    for listing in listings:
        admitted = (rollout for rollout in state.rollouts.values() if rollout.admitted)
        listing.rollouts = [rollout for rollout in admitted if not (listing.only_new and rollout.handed_out)]
        for rollout in listing.rollouts:
            rollout.handed_out = True


def load_terminal_rows(writer: ShardWriter, rollouts: Iterable[RolloutState]) -> Steps[None]:
    """Fills in what the ledger says of the calls that are sealed and that this attempt has not asked for."""
    unknown = (each for each in rollouts if each.terminal_rows is None)
    if wanted := [_RowsWanted(each) for each in unknown if each.completed or True in each.left.copy().values()]:
        yield from writer.do(_read_terminal_rows, wanted)
        raise_first(wanted)


def _read_terminal_rows(sender: Sender, wanted: list[_RowsWanted]) -> None:
    details, rows = sender.run.queries.rollouts_and_terminal_rows({each.rollout.name for each in wanted})
    sender.run.require_current()
    attempts = {row.rollout: row.attempt for row in details}
    by_rollout: dict[str, dict[str, Any]] = {name: {} for name in attempts}
    for row in rows:
        by_rollout[row.rollout][row.call] = row
    for each in wanted:
        name = each.rollout.name
        if name not in attempts:
            each.error = errors.RolloutRetired(f"rollout {name!r} is retired", {"rollout": name})
        elif attempts[name] != each.rollout.attempt:
            each.error = _attempt_is_over(each.rollout)
        else:
            each.rollout.terminal_rows = by_rollout[name]
