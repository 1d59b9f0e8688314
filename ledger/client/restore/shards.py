"""Restarting with other shards: each shard that is gone hands its rollouts and its state to one that remains."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import snapshots
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.core.digests import fragment_digest


def successors(before: Collection[str], after: Collection[str]) -> dict[str, str]:
    """Who takes over each shard that leaves, newcomers first. Its rollouts stay together, and with its state."""
    leaving = sorted(set(before) - set(after))
    takers = sorted(after, key=lambda shard: (shard in before, shard))
    return {shard: takers[index % len(takers)] for index, shard in enumerate(leaving)}


def reshard(run: RunLink, shards: list[str], chosen: Mapping[str, str]) -> Steps[None]:
    successor = successors(set((yield from offload(run.queries.shards))), shards)
    live = yield from offload(run.queries.live)
    moves = {row.rollout: successor[row.shard] for row in live if row.shard in successor}
    yield from run.send("reshard", shards=shards, moves={**moves, **chosen})


def contribute_nothing(run: RunLink, checkpoint: int, shards: list[str]) -> Steps[None]:
    """Joins as each of these shards and gives an empty fragment, in a launch in which no call has begun."""
    joined = yield from run.link.send(run.command("join", shard=shard) for shard in shards)
    fragments = (
        run.command("fragment", checkpoint=checkpoint, shard=shard, incarnation=answer["incarnation"], calls=[])
        for shard, answer in zip(shards, joined, strict=True)
    )
    yield from run.link.send({**fragment, "digest": fragment_digest(fragment)} for fragment in fragments)


def fragments_for(run: RunLink, head: int | None, shard: str) -> list[Any]:
    """The head's fragments whose state this shard needs: its own, and those of the shards that it took over."""
    snapshots.await_load(run)
    if head is None:
        return []
    fragments = run.queries.fragments(head)
    successor = successors({fragment.shard for fragment in fragments}, run.queries.shards())
    wanted = {shard, *run.queries.former_homes(head, shard), *(gone for gone in successor if successor[gone] == shard)}
    return [fragment for fragment in fragments if fragment.shard in wanted]
