"""Keeping a shard's memory and its part of the store from growing with the job's age."""

from __future__ import annotations

from prefix_ledger.client.worker.sender import Sender, Task
from prefix_ledger.core import errors

_FEWEST_ROLLOUTS = 32


class Upkeep:
    """Nothing tells a shard that a rollout it never completed is retired. It asks when its rollouts have doubled."""

    def __init__(self) -> None:
        self.most_rollouts = _FEWEST_ROLLOUTS

    def is_due(self, sender: Sender) -> bool:
        rollouts = len(sender.state.rollouts)
        self.most_rollouts = min(self.most_rollouts, max(2 * rollouts, _FEWEST_ROLLOUTS))
        return sender.has_loose_ends or rollouts >= self.most_rollouts


def tidy(sender: Sender, items: list[Upkeep]) -> Task[None]:
    [upkeep], state = items, sender.state
    if len(state.rollouts) >= upkeep.most_rollouts:
        note_retired(sender, sorted(sender.run.queries.retired(state.rollouts)))
        upkeep.most_rollouts = max(2 * len(state.rollouts), _FEWEST_ROLLOUTS)
    yield from sender.discard_unconfirmed()


def note_retired(sender: Sender, names: list[str]) -> None:
    for name in names:
        if rollout := sender.state.rollouts.get(name):
            sender.state.end(rollout, errors.RolloutRetired(f"rollout {name!r} is retired", {"rollout": name}))
