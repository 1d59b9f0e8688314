"""Taking stock at a start: what this gateway has saved, what of that was delivered, and what may be given again."""

from __future__ import annotations

import time
from collections.abc import Iterable

from prefix_ledger import AsyncRollout
from prefix_ledger.gateway import exits
from prefix_ledger.gateway.history import HISTORY, History
from prefix_ledger.gateway.records import Records, numbers_in
from prefix_ledger.gateway.settings import Replay
from prefix_ledger.gateway.shelf import GIVEN_UP, Saved, earlier_turns, is_sample

# `undelivered.<launch>.<shard's digest>` lists the samples that had never been delivered when that launch began.
_UNDELIVERED = "undelivered."
_AT_ONCE = 4096


async def take_stock(
    records: Records, live: list[str], history: History, replay: Replay, is_in_doubt: bool
) -> list[Saved]:
    """`live` has the rollouts of all the run's gateways. What is of no more use is retired.

    `is_in_doubt` says that the last gateway died in an outage, and so may have delivered any of them.
    """
    run = records.run
    came_back = {name: outcome for outcome, names in await run.redo() for name in names}
    own = await run.live(records.shard.name)
    await records.retire([name for name in own if came_back.get(name) == "dropped"], "dropped")
    rollouts = await _handles(records, [name for name in own if came_back.get(name) != "dropped"])

    expired = exits.expired_launch(live)
    saved = {name: _as_saved(rollout) for name, rollout in rollouts.items() if is_sample(name)}
    unwanted = {name for name, each in saved.items() if expired and each.launch <= expired}
    for name, rollout in rollouts.items():
        if name.startswith(HISTORY) and (rollout.meta or {})["launch"] > expired and rollout.done:
            history.used_at[name] = (rollout.meta or {})["at"]
        elif name.startswith(HISTORY) and (rollout.meta or {})["launch"] <= expired:
            unwanted.add(name)
    saved = {name: each for name, each in saved.items() if name not in unwanted}

    await _find_the_delivered(records, saved, rollouts, came_back)
    if is_in_doubt:
        unwanted |= {name for name, each in saved.items() if not (each.was_delivered or each.is_keyed)}
        saved = {name: each for name, each in saved.items() if name not in unwanted}
    given_up = {name: (rollout.meta or {})["sample"] for name, rollout in rollouts.items() if name.startswith(GIVEN_UP)}
    await records.retire([name for name, sample in given_up.items() if sample not in saved], "dropped")
    if replay == "unfinished":
        unfinished = earlier_turns(saved, set(given_up.values()))
        for each in saved.values():
            each.is_withheld = each.was_delivered and not each.is_keyed and each.name not in unfinished
    # The answer that a command failed on would make it fail again.
    failures = [rollout for name, rollout in rollouts.items() if name.startswith(exits.FAILED)]
    suspects = [saved[name] for rollout in failures for name in (rollout.meta or {})["last"] if name in saved]
    if replay != "undelivered":
        unwanted |= {each.name for each in suspects if not each.is_withheld or each.meta.get("repeatable")}
    await records.erase({name: rollouts[name].attempt for name in unwanted})
    await records.retire([each.name for each in failures if all(s.name in unwanted for s in suspects)], "dropped")

    kept = [each for each in saved.values() if each.name not in unwanted]
    if replay == "undelivered":
        await records.retire([each.name for each in kept if each.was_delivered and not each.is_keyed], "trained")
        return [each for each in kept if each.is_keyed or not each.was_delivered]
    return kept


async def _handles(records: Records, names: list[str]) -> dict[str, AsyncRollout]:
    slices = [await records.shard.rollouts(names[at : at + _AT_ONCE]) for at in range(0, len(names), _AT_ONCE)]
    return {rollout.name: rollout for each in slices for rollout in each}


def _as_saved(rollout: AsyncRollout) -> Saved:
    meta = rollout.meta or {}
    return Saved(rollout.name, meta, rollout.attempt, is_unclaimed=True, idle_since=meta.get("at") or time.time())


async def _find_the_delivered(
    records: Records, saved: dict[str, Saved], rollouts: dict[str, AsyncRollout], came_back: Iterable[str]
) -> None:
    """`run.redo()` is sure to list only the last launch's deliveries, so a marker covers those before."""
    run, lists = records.run, [name for name in rollouts if name.startswith(_UNDELIVERED)]
    listed_in, listed = 0, set[str]()
    for name in sorted(lists, key=numbers_in):
        if (names := (await rollouts[name].results()).get("names")) is not None:
            listed_in, listed = numbers_in(name)[0], set(names)
    came_back = set(came_back)
    for name, each in saved.items():
        if each.is_keyed:
            each.was_delivered = rollouts[name].done
        else:
            each.was_delivered = name in came_back or (each.launch < listed_in and name not in listed)
    unkeyed = [each for each in saved.values() if not each.is_keyed]
    if listed_in < run.launch and any(each.was_delivered for each in unkeyed):
        marker = await records.shard.rollout(
            f"{_UNDELIVERED}{run.launch}.{int(records.digest(records.shard.name), 16)}"
        )
        await marker.once("names", lambda: [each.name for each in unkeyed if not each.was_delivered])
        await marker.complete(calls=[])
        await records.erase({name: rollouts[name].attempt for name in lists if name != marker.name})
