"""After a change of fingerprint, opening again the complete rollouts that hold a reward of the old one."""

from __future__ import annotations

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.core.once_format import last_results, result_name


def reopen(run: RunLink) -> Steps[None]:
    """Their tokens stay. The shards compute those results again, and give `complete` its `meta` again."""
    if not (outdated := (yield from offload(run.outdated))):
        return
    commands = []
    for row in (yield from offload(run.redo_queries.complete_rollouts)):
        recorded = dict(row.calls or ())
        results = last_results(recorded) if outdated.spares_tools else filter(result_name, recorded)
        rewards = [recorded[name] for name in results] + [row.completed] * row.has_meta
        if any(position in outdated for position in rewards):
            fields = {"rollout": row.rollout, "attempt": row.attempt, "carry": True}
            commands.append(run.command("supersede", **fields, reason="the fingerprint has changed"))
    yield from run.link.send(commands)
