"""Opening a launch, by starting or restoring, and sharing its rollouts among the shards that it has."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from typing import Any

from prefix_ledger.client.link import Link, RunLink
from prefix_ledger.client.restore import high_water, snapshots
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.postgres.queries.runs import RunRecord, find_run, get_run
from prefix_ledger.stores.registry import open_store, store_url

_log = logging.getLogger("prefix_ledger")


def start_or_restore(link: Link, start: Command, target: Command) -> Steps[tuple[RunLink, int | None]]:
    """Given the two commands that it may send, returns the new launch and the checkpoint that it came from.

    All that can be checked is checked before the previous launch is fenced.
    """
    name = start["run"]
    record = yield from offload(find_run, link.database, name)
    if record is None:
        if "checkpoint" in target or "label" in target:
            raise errors.CheckpointUnavailable(f"the ledger has no run {name!r}, and so no checkpoint", {"state": None})
        start = {**start, "store": start.get("store") or _default_store()}
        started = yield from _start(link, start)
        record = yield from offload(get_run, link.database, name)
        if started:
            run = RunLink(link, record, 1)
            yield from offload(run.folder)
            yield from offload(snapshots.load, run, None)
            yield from offload(high_water.mark_progress, run)
            return run, None
    if start.get("store") and (record.store is None or store_url(record.store) != start["store"]):
        raise errors.UsageError(f"run {name!r} keeps its payloads in {record.store}, and its store cannot change")
    return (yield from _restore(link, record, start["shards"], target))


def _default_store() -> str:
    from prefix_ledger.postgres.embedded import default_store

    return store_url(default_store())


def _start(link: Link, start: Command) -> Steps[bool]:
    """False if a rival has just started the run."""
    if not (yield from offload(_make_empty_folder, start["store"], start["run"])):
        if (yield from offload(find_run, link.database, start["run"])):
            return False
        # The collector would take whatever is there for the run's orphans.
        raise errors.WrongStore(
            f"the store already has a folder {start['run']!r} that is not empty. It may belong to a run of the same "
            "name in another database. Choose another name or store"
        )
    with suppress(errors.RunExists):
        yield from link.send([start])
        return True
    return False


def _make_empty_folder(url: str, run: str) -> bool:
    with closing(open_store(url, run)) as store:
        store.create()
        return next(iter(store.list()), None) is None


def _restore(link: Link, record: RunRecord, shards: list[str], target: Command) -> Steps[tuple[RunLink, int | None]]:
    previous = RunLink(link, record, record.launch)
    in_memory = record.mode == "live" and (yield from offload(snapshots.is_needed, previous))
    if record.mode == "live" and not in_memory:
        folder = yield from offload(previous.folder)
        yield from offload(high_water.require_whole_history, previous, folder)  # the claim may have been long ago
    if in_memory:
        yield from offload(snapshots.require_whole_history, previous)
    if "label" in target and record.open is not None:
        yield from _commit_if_only_that_was_left(previous, record.open, target["label"])
    if target.keys() & {"checkpoint", "label", "from_scratch"}:
        answer = yield from _send_restore(previous, target, None, in_memory)
    else:
        answer = yield from _restore_head_or_scratch(previous, target, in_memory)
    run = RunLink(link, record, answer["launch"])
    if in_memory:
        yield from offload(snapshots.load, run, answer["checkpoint"])
    yield from offload(high_water.mark_progress, run)
    if set(answer["shards"]) != set(shards):
        yield from reshard(run, shards, {})
    return run, answer["checkpoint"]


def _send_restore(previous: RunLink, restore: Command, head: int | None, in_memory: bool) -> Steps[Answer]:
    if in_memory:
        yield from offload(snapshots.check, previous, head, restore)
    return (yield from previous.link.send([restore]))[0]


def _restore_head_or_scratch(previous: RunLink, restore: Command, in_memory: bool) -> Steps[Answer]:
    """Until it is fenced, the previous launch may still release its head, or commit its first."""

    def committed() -> set[int]:
        return {row.checkpoint for row in previous.queries.retained_checkpoints() if row.state == "committed"}

    earlier = yield from offload(committed)
    head = (yield from offload(get_run, previous.link.database, previous.name)).head
    if head is not None:
        with suppress(errors.NoCheckpoint):
            return (yield from _send_restore(previous, restore, head, in_memory))
    answer = yield from _send_restore(previous, {**restore, "from_scratch": True}, None, in_memory)
    if meanwhile := (yield from offload(committed)) - earlier:
        with suppress(errors.CheckpointUnavailable):
            return (yield from _send_restore(previous, {**restore, "checkpoint": max(meanwhile)}, None, in_memory))
    _log.warning("run %s has no checkpoint yet, so it starts again from scratch", previous.name)
    return answer


def _commit_if_only_that_was_left(run: RunLink, checkpoint: int, label: str) -> Steps[None]:
    """The trainer has found weights with this label, so the crash fell between their save and the commit."""
    [row] = yield from offload(run.queries.checkpoints, [checkpoint])
    fragments = yield from offload(run.queries.fragments, checkpoint)
    if row.label == label and all(fragment.position for fragment in fragments):
        try:
            yield from offload(snapshots.save, run, checkpoint)
        except errors.WrongStore as lost:
            message = f"checkpoint {checkpoint}, labelled {label!r}, lost its payloads before the store was saved"
            raise errors.CheckpointUnavailable(message, {"state": "open"}) from lost
        with suppress(errors.CheckpointUnavailable, errors.StaleLaunch):  # someone else has settled it meanwhile
            yield from run.send("commit", checkpoint=checkpoint)


def heirs(before: Collection[str], after: Collection[str]) -> dict[str, str]:
    """Who takes over each shard that leaves, newcomers first. Its rollouts stay together, and with its state."""
    leaving = sorted(set(before) - set(after))
    takers = sorted(after, key=lambda shard: (shard in before, shard))
    return {shard: takers[index % len(takers)] for index, shard in enumerate(leaving)}


def reshard(run: RunLink, shards: list[str], chosen: Mapping[str, str]) -> Steps[None]:
    heir = heirs(set((yield from offload(run.queries.shards))), shards)
    live = yield from offload(run.queries.live)
    moves = {row.rollout: heir[row.shard] for row in live if row.shard in heir}
    yield from run.send("reshard", shards=shards, moves={**moves, **chosen})


def fragments_for(run: RunLink, head: int | None, shard: str) -> list[Any]:
    """The head's fragments whose state this shard needs: its own, and those of the shards that it took over."""
    snapshots.await_load(run)
    if head is None:
        return []
    fragments = run.queries.fragments(head)
    heir = heirs({fragment.shard for fragment in fragments}, run.queries.shards())
    wanted = {shard, *run.queries.former_homes(head, shard), *(gone for gone in heir if heir[gone] == shard)}
    return [fragment for fragment in fragments if fragment.shard in wanted]
