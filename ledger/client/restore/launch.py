"""Opening a launch, by starting the run or restoring it."""

from __future__ import annotations

import logging
from contextlib import closing, suppress
from dataclasses import replace

from prefix_ledger.client.link import Link, RunLink
from prefix_ledger.client.restore import first_checkpoint, high_water, outdated, snapshots, target
from prefix_ledger.client.restore.launch_notes import Notes, Rollback
from prefix_ledger.client.restore.shards import reshard
from prefix_ledger.client.restore.target import Restart
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import DEFAULT_KEEP, Answer, Command
from prefix_ledger.postgres.queries.removal import undo_start
from prefix_ledger.postgres.queries.runs import RunRecord, find_run, get_run
from prefix_ledger.stores.registry import located, open_store, store_url

_log = logging.getLogger("prefix_ledger")


def start_or_restore(
    link: Link, record: RunRecord | None, start: Command, asked: Restart
) -> Steps[tuple[RunLink, int | None]]:
    """Given the run, if it exists, and the `start` to send if not. Returns the launch and its checkpoint.

    All that can be checked is checked before the previous launch is fenced.
    """
    name = start["run"]
    if record is None:
        if asked.restore.keys() & {"checkpoint", "label"} and not asked.wants_first_checkpoint:
            raise errors.CheckpointUnavailable(f"the ledger has no run {name!r}, and so no checkpoint", {"state": None})
        start = {**start, "store": start.get("store") or (yield from offload(_default_store))}
        started = yield from _start(link, start, asked)
        record = yield from offload(get_run, link.database, name)
        if started:
            run = RunLink(link, record, 1)
            yield from offload(_claim_new_folder, run, record)
            yield from offload(snapshots.load, run, None)
            first = yield from first_checkpoint.commit(run, start["shards"], asked)
            yield from offload(high_water.mark_progress, run)
            return run, first
    if start.get("store") and (record.store is None or located(record.store) != located(start["store"])):
        raise errors.UsageError(
            f"run {name!r} keeps its payloads in {record.store}, and its store cannot change. "
            "If that store has moved, set PREFIX_LEDGER_STORE_MAP"
        )
    _warn_of_another_keep(record, start["keep"])
    return (yield from _restore(link, record, start["shards"], asked))


def _warn_of_another_keep(record: RunRecord, keep: int | None) -> None:
    """A caller who names none gets the default, and has no complaint if the run keeps more."""
    if keep != record.keep and (keep != DEFAULT_KEEP or (record.keep or DEFAULT_KEEP) < DEFAULT_KEEP):
        _log.warning(
            "run %s was started with keep=%s, which cannot change, so keep=%s has no effect. Pin a checkpoint to keep "
            "it longer, or release it to keep fewer",
            *(record.name, record.keep, keep),
        )


def _default_store() -> str:
    from prefix_ledger.postgres.embedded import default_store

    return store_url(default_store())


def _start(link: Link, start: Command, asked: Restart) -> Steps[bool]:
    """False if a rival has just started the run."""
    empty, in_memory = yield from offload(_make_folder, start["store"], start["run"])
    if not empty:
        if (yield from offload(find_run, link.database, start["run"])):
            return False
        # The collector would take whatever is there for the run's orphans.
        raise errors.WrongStore(
            f"the store already has a folder {start['run']!r} that is not empty. It may belong to a run of the same "
            "name in another database. Choose another name or store"
        )
    if asked.redo and in_memory:
        _log.warning("run %s will roll back to its last checkpoint after a crash: %s", start["run"], target.NOT_DURABLE)
    with suppress(errors.RunExists):
        meta = asked.notes().added_to(start.get("meta"))
        yield from link.send([{**start, "redo": asked.redo and not in_memory, "meta": meta}])
        return True
    return False


def _claim_new_folder(run: RunLink, record: RunRecord) -> None:
    """A run of the same name in another database may get it first. This one's store cannot change, so it must go."""
    try:
        run.folder()
    except errors.WrongStore:
        undo_start(run.link.database, record)
        raise


def _make_folder(url: str, run: str) -> tuple[bool, bool]:
    """Whether it is empty, and whether the store is memory until it is saved."""
    with closing(open_store(url, run)) as store:
        store.create()
        return next(iter(store.list()), None) is None, store.snapshots("unstarted") is not None


def _restore(link: Link, record: RunRecord, shards: list[str], asked: Restart) -> Steps[tuple[RunLink, int | None]]:
    previous = RunLink(link, record, record.launch)
    in_memory = record.mode == "live" and (yield from offload(snapshots.is_needed, previous))
    if record.mode == "live" and not in_memory:
        folder = yield from offload(previous.folder)
        yield from offload(high_water.require_whole_history, previous, folder)  # the claim may have been long ago
    if in_memory:
        yield from offload(snapshots.require_whole_history, previous)
    given, asked = asked, (yield from offload(target.with_weights_checked, previous, record, asked))
    if is_new_experiment := asked.objection is target.NEW_EXPERIMENT and not in_memory:
        if (yield from first_checkpoint.take_back(previous, record, given)):
            return (yield from _restore(link, (yield from offload(previous.record)), shards, given))
        yield from first_checkpoint.set_aside(previous, record)
    restore = yield from target.choose(previous, record, asked)
    meta = (yield from offload(asked.notes, previous)).added_to()
    if restore is None:
        # Going forward gives up nothing, should the last launch do some work before it is fenced.
        how = "forward" if record.redo and not record.finished and not in_memory else "from_scratch"
        opening = {"op": "restore", "run": record.name, how: True, "meta": meta}
        answer = yield from _send_restore(previous, opening, None, in_memory)
        if answer["checkpoint"] is not None or (yield from offload(previous.queries.has_work)):
            now = yield from offload(get_run, link.database, record.name)
            return (yield from _restore(link, replace(now, launch=record.launch), shards, asked))
    else:
        is_named = restore.keys() & {"checkpoint", "label", "from_scratch"}
        checked = record.head if asked.weights and not is_named else None
        opened = yield from _forward_or_back(previous, asked, {**restore, "meta": meta}, in_memory, checked)
        if opened is None:
            return (yield from _restore(link, (yield from offload(previous.record)), shards, asked))
        answer = opened
    run, restored = RunLink(link, record, answer["launch"]), answer["checkpoint"]
    if in_memory:
        yield from offload(snapshots.load, run, restored)
    if set(answer["shards"]) != set(shards):
        yield from reshard(run, shards, {})
    if restore is None or "from_scratch" in restore:
        if is_new_experiment:
            yield from first_checkpoint.spare_what_is_aside(run)
        restored = yield from first_checkpoint.commit(run, shards, asked)
    yield from outdated.reopen(run)
    yield from offload(high_water.mark_progress, run)
    return run, restored


def _forward_or_back(
    previous: RunLink, asked: Restart, restore: Command, in_memory: bool, checked: int | None
) -> Steps[Answer | None]:
    """`checked` is the head that the weights were compared with. If a rival has replaced it, nothing is opened."""
    redo = asked.redo
    reason = (yield from offload(target.why_not_forward, previous, asked, restore, in_memory)) if redo else None
    if redo and reason is None:
        try:
            [answer] = yield from previous.link.send(
                [{**restore, "forward": True, **({"checkpoint": checked} if checked else {})}]
            )
            if answer["launch"] > previous.launch + 1:
                reason = yield from offload(target.fingerprint_change, previous, asked)
            if reason is None:
                return answer
        except errors.CheckpointUnavailable:
            if checked:
                return None
            raise
        except errors.ForwardUnavailable as refusal:
            kind, older = refusal.details["why"], "these are not the weights that it last saved or started from"
            if checked and kind == "not_head":
                return None
            reason = Rollback(kind, older if kind == "not_head" else refusal.message)
    noted = Notes(rollback=(reason or target.NO_REDO).record())  # a job that wants no redo log gets no warning
    restore = {**restore, "meta": noted.added_to(restore["meta"])}
    if restore.keys() & {"checkpoint", "label", "from_scratch"}:
        answer = yield from _send_restore(previous, restore, None, in_memory)
    else:
        answer = yield from _restore_head_or_scratch(previous, restore, in_memory)
    if reason:
        place = "its start" if answer["checkpoint"] is None else f"weight version {answer['weight_version']}"
        _log.warning("run %s rolls back to %s and reuses no later work, because %s", previous.name, place, reason.words)
    return answer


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
    if retained := (yield from offload(committed)):
        _log.warning(
            "run %s starts again from scratch, because its last launch had no head. Name one of its checkpoints to "
            "restore that instead: %s",
            *(previous.name, ", ".join(map(str, sorted(retained)))),
        )
    else:
        _log.warning("run %s has no checkpoint yet, so it starts again from scratch", previous.name)
    return answer
