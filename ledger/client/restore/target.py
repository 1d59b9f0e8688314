"""Choosing where a run restarts: from which checkpoint, and whether it goes forward from there or rolls back."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import fingerprint, snapshots
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Command
from prefix_ledger.postgres.queries.runs import RunRecord, get_run

NOT_DURABLE = "its store is memory until it is saved, and so keeps no redo log"


@dataclass(frozen=True)
class Restart:
    """What the caller of `start_or_restore` asked for."""

    restore: Command  # with the checkpoint, label or `from_scratch` that was named
    redo: bool
    forward: bool
    fingerprint: fingerprint.Record | None
    weight_version: int | None

    @property
    def wants_first_checkpoint(self) -> bool:
        """The weights that a job starts from are a checkpoint too: the one that its first redo log begins at."""
        return self.weight_version is not None or (self.redo and "label" in self.restore)


def choose(previous: RunLink, record: RunRecord, asked: Restart) -> Steps[Command | None]:
    """The `restore` that fits the weights which the caller has loaded, or None if there is nothing to restore."""
    restore, version = asked.restore, asked.weight_version
    if "from_scratch" in restore or (version is None and "label" not in restore):
        return restore
    field, wanted = ("label", restore["label"]) if version is None else ("weight_version", version)
    retained = yield from offload(previous.queries.retained_checkpoints)
    fitting = {row.checkpoint: row for row in retained if getattr(row, field) == wanted}
    blank = asked.wants_first_checkpoint and record.head is None and not (yield from offload(previous.queries.has_work))
    if blank and (version is not None or not fitting.keys() - {record.open}):
        return None
    if version is not None and record.head in fitting:
        return {**restore, "checkpoint": record.head}
    if record.open in fitting and (yield from _commit_if_only_that_was_left(previous, fitting[record.open])):
        return restore if version is None else {**restore, "checkpoint": record.open}
    if version is None:
        return restore
    if committed := [number for number, row in fitting.items() if row.state == "committed"]:
        return {**restore, "checkpoint": max(committed)}
    held = sorted({row.weight_version for row in retained if row.state == "committed"})
    raise errors.CheckpointUnavailable(
        f"run {previous.name!r} has no checkpoint of weight version {version}. It holds "
        f"{', '.join(map(str, held)) or 'none'}. Load one of those, or pass from_scratch=True to give up its rollouts",
        {"state": None, "weight_version": version, "held": held},
    )


def _commit_if_only_that_was_left(run: RunLink, checkpoint: Any) -> Steps[bool]:
    """The trainer has found this checkpoint's weights, so the crash fell between their save and the commit."""
    number = checkpoint.checkpoint
    if not all(fragment.position for fragment in (yield from offload(run.queries.fragments, number))):
        return False
    try:
        yield from offload(snapshots.save, run, number)
    except errors.WrongStore as lost:
        labelled = "" if checkpoint.label is None else f", labelled {checkpoint.label!r},"
        message = f"checkpoint {number}{labelled} lost its payloads before the store was saved"
        raise errors.CheckpointUnavailable(message, {"state": "open"}) from lost
    with suppress(errors.CheckpointUnavailable, errors.StaleLaunch):  # someone else has settled it meanwhile
        yield from run.send("commit", checkpoint=number)
    return True


def why_not_forward(previous: RunLink, asked: Restart, restore: Command, in_memory: bool) -> str | None:
    """Only what the client alone knows, and what spares the log a refusal. The ledger decides the rest."""
    record = get_run(previous.link.database, previous.name)
    obstacles = {
        "it was asked to start from scratch": "from_scratch" in restore and not record.finished,
        NOT_DURABLE: in_memory,
        "it was started without a redo log": not record.redo,
        "redo=True was not given": not asked.redo,
        "forward=False was given": not asked.forward,
        "it had finished": record.finished,
    }
    first = next((reason for reason, applies in obstacles.items() if applies), None)
    return first or fingerprint_change(previous, asked)


def fingerprint_change(previous: RunLink, asked: Restart) -> str | None:
    """Against every launch from the previous one on, since a rival may have opened others."""
    changes = (fingerprint.change(meta, asked.fingerprint) for meta in previous.queries.launch_metas(previous.launch))
    return next(filter(None, changes), None)
