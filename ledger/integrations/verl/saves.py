"""verl's checkpoints: which one it has loaded, and committing the ledger's once a save is whole."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from prefix_ledger import Checkpoint
from prefix_ledger.integrations.digests import digest
from prefix_ledger.integrations.housekeeping import sync, sync_folder
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.verl.launch import Launch

_log = logging.getLogger("prefix_ledger")

_LOADER_STATE = "data.pt"
_TRACKER = "latest_checkpointed_iteration.txt"
_KEY = "prefix_ledger"


class Position(NamedTuple):
    """What the ledger calls a save's weights, and how many prompts had been drawn by then.

    It is kept in the data loader's state. A file of its own would outlast a save by stock verl into the same folder.
    """

    label: str
    drawn: int


def _folder(trainer: Any, step: int) -> Path:
    return Path(trainer.config.trainer.default_local_dir) / f"global_step_{step}"


def loaded(trainer: Any) -> Position:
    options, step = trainer.config.trainer, trainer.global_steps
    if step == 0:
        return Position("start", 0)
    folder = Path(options.resume_from_path) if options.resume_mode == "resume_path" else _folder(trainer, step)
    file = folder / _LOADER_STATE
    state = torch.load(file, weights_only=False) if file.exists() else {}  # as verl has just done
    if _KEY in state:
        return Position(**state[_KEY])
    return Position(f"global_step_{step}-{digest((file if state else folder).stat().st_mtime_ns)}", 0)


class Saves:
    """A save is whole once verl's tracker names it. After an asynchronous one, that is some steps later."""

    def __init__(self, trainer: Any, launch: Launch) -> None:
        self._trainer, self._launch = trainer, launch
        self._tracker = Path(trainer.config.trainer.default_local_dir) / _TRACKER
        self._tracked_before: tuple[str, int] | None = None
        self.unfinished: Checkpoint | None = None

    def save(self, stock: Callable[[], object], drawn: int) -> None:
        step, loader = self._trainer.global_steps, self._trainer.train_dataloader
        self.commit_if_whole()
        if self.unfinished:
            late = self.unfinished.weight_version
            _log.warning("the save of step %d has not ended by step %d, so a resume from it reuses nothing", late, step)
            self.unfinished.abort()
        # A later launch may save other weights under the same step.
        position = Position(f"global_step_{step}-{uuid.uuid4().hex[:16]}", drawn)
        self.unfinished, self._tracked_before = self._launch.prepare(step, position.label), self._tracked()
        state = {**loader.state_dict(), _KEY: position._asdict()}
        with replaced(loader, "state_dict", lambda: state):
            stock()
        self.commit_if_whole()

    def commit_if_whole(self) -> None:
        checkpoint, tracked = self.unfinished, self._tracked()
        # An earlier launch may have left the same step in the tracker.
        if checkpoint and tracked and tracked != self._tracked_before and tracked[0] == str(checkpoint.weight_version):
            sync_folder(_folder(self._trainer, checkpoint.weight_version))
            sync(self._tracker)
            checkpoint.commit()
            self.unfinished = None

    def _tracked(self) -> tuple[str, int] | None:
        try:
            return self._tracker.read_text().strip(), self._tracker.stat().st_mtime_ns
        except FileNotFoundError:
            return None
