"""Choosing where a run restarts: from which checkpoint, and whether it goes forward from there or rolls back."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import snapshots, unfinished_save
from prefix_ledger.client.restore.fingerprint import Fingerprint
from prefix_ledger.client.restore.launch_notes import Notes, Rollback, stretches
from prefix_ledger.client.restore.weights import WeightWatch, checkpoints_of_weights, recorded_for
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import STAND_IN, Command
from prefix_ledger.postgres.queries.runs import RunRecord, get_run

_log = logging.getLogger("prefix_ledger")

NOT_DURABLE = "its store is memory until it is saved, and so keeps no redo log"
NO_REDO = Rollback("no_redo", "it was started without a redo log")
NEW_EXPERIMENT = Rollback("new_experiment", "it starts from other weights, and so is a new experiment")
_OTHER_SAVE = Rollback("other_save", "these are the weights of an earlier save of their version")
_SAVED_TWICE = Rollback("saved_twice", "it has saved that version twice, and only weights= could show which is loaded")
_MODULES_RECORDED = 10  # `meta` has a limit


@dataclass(frozen=True)
class Restart:
    """What the caller of `start_or_restore` asked for."""

    restore: Command  # with the checkpoint, label or `from_scratch` that was named
    redo: bool
    forward: bool
    fingerprint: Fingerprint
    weight_version: int | None
    weights: WeightWatch | None
    keep_for: float = 0
    first_version: int = 0  # of the loaded weights, should they need a first checkpoint
    objection: Rollback | None = None  # why the loaded weights rule out going forward

    @property
    def wants_first_checkpoint(self) -> bool:
        """The weights that a job starts from are a checkpoint too: the one that its first redo log begins at."""
        return self.weight_version is not None or (self.redo and "label" in self.restore)

    def notes(self, previous: RunLink | None = None) -> Notes:
        launches = [] if previous is None else previous.queries.launches()
        unlike = (row.launch for row in launches if self.fingerprint.change_from(Notes.of(row.meta).fingerprint))
        weights = self.weights.loaded if self.weights else None
        return Notes(self.fingerprint.record, weights, stretches(unlike), keep_for=self.keep_for)


def with_weights_checked(previous: RunLink, record: RunRecord, asked: Restart) -> Restart:
    """Comes before `choose`, which may commit a checkpoint on the word of the caller's weights."""
    if "from_scratch" in asked.restore:
        return asked
    if asked.weights is None:
        return replace(asked, objection=_SAVED_TWICE) if _is_ambiguous(previous, record, asked) else asked
    named = asked.weight_version is not None or asked.restore.keys() & {"checkpoint", "label"}
    checkpoint = _named(previous, record, asked) if named else record.head
    if checkpoint is None and named:
        return asked
    saved, began_with = recorded_for(previous, checkpoint)
    if (newest := began_with or saved) is None or asked.weights.are_loaded(newest):
        return asked
    if not asked.forward or (saved and asked.weights.are_loaded(saved)):
        other = Rollback("other_weights", "these are not the weights that its last launch began with")
        return replace(asked, objection=other)
    is_first = checkpoint is None or _is_first(previous, checkpoint)
    # A new experiment that dies before its own first checkpoint leaves no head, or the one with the work set aside.
    has_no_head = record.head not in {row.checkpoint for row in checkpoints_of_weights(previous)}
    if is_first and (record.head == checkpoint or has_no_head) and "checkpoint" not in asked.restore:
        return replace(asked, restore={**asked.restore, "from_scratch": True}, objection=NEW_EXPERIMENT)
    if checkpoint is not None and not asked.restore.keys() & {"checkpoint", "label"}:
        others = filter(None, previous.redo_queries.other_saves(checkpoint))
        if any(map(asked.weights.are_loaded, others)):
            return replace(asked, restore={**asked.restore, "from_scratch": True}, objection=_OTHER_SAVE)
    raise errors.WrongWeights(
        f"the weights given are not those that run {previous.name!r} saved in checkpoint {checkpoint}",
        {"checkpoint": checkpoint},
    )


def _is_first(previous: RunLink, checkpoint: int) -> bool:
    """Whether it stands for weights that a launch was started from, and not for a save."""
    return [row.shard for row in previous.queries.fragments(checkpoint)] == [STAND_IN]


def _is_ambiguous(previous: RunLink, record: RunRecord, asked: Restart) -> bool:
    """A job that went back and trained again has two saves of one version, as after a start with a mistyped path."""
    if asked.weight_version is None or "label" in asked.restore or asked.fingerprint.record is None:
        return False
    checkpoint = _named(previous, record, asked)
    return bool(checkpoint and previous.redo_queries.other_saves(checkpoint) and not _is_first(previous, checkpoint))


def _fitting(previous: RunLink, asked: Restart) -> dict[int, Any]:
    """The retained checkpoints that have the weight version, label or number that the caller named."""
    named = {**asked.restore, "weight_version": asked.weight_version}
    field = next(name for name in ("weight_version", "label", "checkpoint") if named.get(name) is not None)
    return {row.checkpoint: row for row in checkpoints_of_weights(previous) if getattr(row, field) == named[field]}


def _named(previous: RunLink, record: RunRecord, asked: Restart) -> int | None:
    """The checkpoint that `choose` will take."""
    fitting = _fitting(previous, asked)
    if asked.weight_version is not None and record.head in fitting:
        return record.head
    if record.open in fitting and not _has_all_fragments(previous, record.open):
        del fitting[record.open]
    if fitting or asked.weight_version is None:
        return max(fitting, default=None)
    aborted = previous.redo_queries.aborted_save(asked.weight_version)
    return None if aborted is None else int(aborted.checkpoint)


def choose(previous: RunLink, record: RunRecord, asked: Restart) -> Steps[Command | None]:
    """The `restore` that fits the weights which the caller has loaded, or None if there is nothing to restore."""
    restore, version = asked.restore, asked.weight_version
    if "from_scratch" in restore:
        return {name: value for name, value in restore.items() if name != "label"}
    if version is None and "label" not in restore:
        return restore
    fitting = yield from offload(_fitting, previous, asked)
    blank = asked.wants_first_checkpoint and record.head is None and not (yield from offload(previous.queries.has_work))
    if blank and (version is not None or not fitting.keys() - {record.open}):
        return None
    number = yield from offload(_named, previous, record, asked)
    if number is not None and number == record.open:
        yield from _commit(previous, fitting[number])
    if version is None:
        return restore
    if number in fitting:
        return {**restore, "checkpoint": number}
    if aborted := (yield from offload(previous.redo_queries.aborted_save, version)):
        return {**restore, "checkpoint": (yield from unfinished_save.make_again(previous, aborted))}
    retained = yield from offload(checkpoints_of_weights, previous)
    held = sorted({row.weight_version for row in retained if row.state == "committed"})
    is_plausible = yield from offload(_is_plausible, previous, record, asked, version, max(held, default=0))
    raise errors.CheckpointUnavailable(
        f"run {previous.name!r} has no checkpoint of weight version {version}. It holds "
        f"{', '.join(map(str, held)) or 'none'}. Load one of those, or pass from_scratch=True to give up its rollouts",
        {"state": None, "weight_version": version, "held": held, "plausible": is_plausible},
    )


def _is_plausible(previous: RunLink, record: RunRecord, asked: Restart, version: int, newest: int) -> bool:
    """Whether these may be the weights of a released checkpoint or of a save in an outage, and no mistyped version."""
    saved = recorded_for(previous, record.head)[0]
    is_the_heads = saved is not None and asked.weights is not None and asked.weights.are_loaded(saved)
    return not is_the_heads and (version > newest or previous.redo_queries.has_heard_of(version))


def _has_all_fragments(run: RunLink, checkpoint: int) -> bool:
    return all(fragment.position for fragment in run.queries.fragments(checkpoint))


def _commit(run: RunLink, checkpoint: Any) -> Steps[None]:
    """The trainer has found this checkpoint's weights, so the crash fell between their save and the commit."""
    number = checkpoint.checkpoint
    try:
        yield from offload(snapshots.save, run, number)
    except errors.WrongStore as lost:
        labelled = "" if checkpoint.label is None else f", labelled {checkpoint.label!r},"
        message = f"checkpoint {number}{labelled} lost its payloads before the store was saved"
        raise errors.CheckpointUnavailable(message, {"state": "open"}) from lost
    with suppress(errors.CheckpointUnavailable, errors.StaleLaunch):  # someone else has settled it meanwhile
        yield from run.send("commit", checkpoint=number)


def why_not_forward(previous: RunLink, asked: Restart, restore: Command, in_memory: bool) -> Rollback | None:
    """Only what the client alone knows, and what spares the log a refusal. The ledger decides the rest."""
    record = get_run(previous.link.database, previous.name)
    is_afresh = "from_scratch" in restore and not record.finished
    obstacles = {
        Rollback("from_scratch", "it starts from scratch"): is_afresh,
        Rollback("not_durable", NOT_DURABLE): in_memory,
        NO_REDO: not record.redo,
        Rollback("asked", "forward=False was given"): not asked.forward,
        Rollback("finished", "it had finished"): record.finished,
    }
    first = next((reason for reason, applies in obstacles.items() if applies), None)
    return asked.objection or first or fingerprint_change(previous, asked)


def fingerprint_change(previous: RunLink, asked: Restart) -> Rollback | None:
    """Against every launch from the previous one on, since a rival may have opened others.

    Where both launches give their weights, those will show whether the change matters.
    """
    for row in previous.queries.launches(metas_from=previous.launch)[previous.launch - 1 :]:
        notes = Notes.of(row.meta)
        if words := asked.fingerprint.change_from(notes.fingerprint):
            edited = asked.fingerprint.edited_since(notes.fingerprint)[:_MODULES_RECORDED]
            change = Rollback("code" if edited else "fingerprint", words, edited)
            if not (asked.weights and notes.weights):
                return change
            _log.info("run %s computes its rewards again, because %s", previous.name, words)
    return None
