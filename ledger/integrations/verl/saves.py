"""verl's checkpoints: which one it has loaded, and saving one together with the ledger's."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from prefix_ledger import Job, Save, read_save
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.layer.identity import digest
from prefix_ledger.runtime.syncing import sync

_LOADER_STATE = "data.pt"
_TRACKER = "latest_checkpointed_iteration.txt"
_KEY = "prefix_ledger"


def _folder(trainer: Any) -> Path:
    return Path(trainer.config.trainer.default_local_dir) / f"global_step_{trainer.global_steps}"


def loaded(trainer: Any) -> tuple[Save, int]:
    """The save, and how many prompts had been drawn by then.

    That count is in the data loader's state. Without it, stock verl was the last to write the folder.
    """
    options = trainer.config.trainer
    if trainer.global_steps == 0:
        return Save(), 0
    folder = Path(options.resume_from_path) if options.resume_mode == "resume_path" else _folder(trainer)
    file = folder / _LOADER_STATE
    state = torch.load(file, weights_only=False) if file.exists() else {}  # as verl has just done
    if _KEY not in state:
        return Save(folder, f"{folder.name}-{digest((file if state else folder).stat().st_mtime_ns)}"), 0
    label = state[_KEY].get("label")  # release 0.2.0 kept that here too
    return Save(folder, label) if label else read_save(folder), state[_KEY]["drawn"]


def save(trainer: Any, job: Job, drawn: int, stock: Callable[[], object]) -> None:
    folder, loader = _folder(trainer), trainer.train_dataloader
    state = {**loader.state_dict(), _KEY: {"drawn": drawn}}
    with job.save(folder, trainer.global_steps), replaced(loader, "state_dict", lambda: state):
        stock()
        for path in (*folder.rglob("*"), folder.parent / _TRACKER):  # verl loads the save that this file names
            sync(path)
