"""TRL's checkpoint folders: which one to load, and saving one so that a kill at any moment leaves a whole one."""

from __future__ import annotations

import logging
import os
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from transformers import PreTrainedModel, TrainerState, trainer_utils

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.digests import digest
from prefix_ledger.integrations.housekeeping import sync, sync_folder
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl.launch import Launch, Weights, from_main
from prefix_ledger.integrations.trl.position import Position

_log = logging.getLogger("prefix_ledger")

_STATE = "trainer_state.json"
_UNFINISHED = "prefix_ledger.unfinished"
_LABEL = "prefix_ledger.label"


@dataclass(frozen=True)
class Start:
    """The folder that TRL is to load, if any, and what the ledger calls those weights."""

    folder: str | None
    weights: Weights


def choose(output_dir: str, asked: str | os.PathLike[str] | bool | None) -> Start:
    """As TRL chooses, but past a save that was cut short. With nothing saved yet, `True` starts from the beginning."""
    folder = None
    if asked is True:
        folder = newest_whole(Path(output_dir))
    elif asked:
        folder = Path(asked)
        if not folder.is_dir():
            raise UsageError(f"resume_from_checkpoint names {folder}, which is not a folder")
        if (folder / _UNFINISHED).exists() or not any(folder.iterdir()):
            _log.warning("the save of %s was cut short, so training resumes from before it", folder)
            folder = newest_whole(folder.parent, before=_step(folder))
        elif not (folder / _STATE).is_file():
            raise UsageError(f"resume_from_checkpoint names {folder}, which has no {_STATE}")
    if folder is None:
        return Start(None, Weights(0, "start"))
    step = TrainerState.load_from_json(str(folder / _STATE)).global_step
    if (folder / _LABEL).exists():
        return Start(str(folder), Weights(step, (folder / _LABEL).read_text()))
    return Start(str(folder), Weights(step, f"checkpoint-{step}-{digest((folder / _STATE).stat().st_mtime_ns)}"))


def _step(folder: Path) -> int | None:
    named = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return int(named[1]) if named else None


def newest_whole(output_dir: Path, before: int | None = None) -> Path | None:
    whole = {
        step: folder
        for folder in output_dir.glob("checkpoint-*")
        if (step := _step(folder)) is not None and (before is None or step < before)
        if (folder / _STATE).is_file() and not (folder / _UNFINISHED).exists()
    }
    return whole[max(whole)] if whole else None


def save(trainer: Any, launch: Launch, position: Position, stock: Callable[[], object]) -> None:
    """transformers neither syncs a checkpoint nor marks it as whole, and it deletes the old ones at once."""
    args, accelerator, step = trainer.args, trainer.accelerator, trainer.state.global_step
    folder = Path(args.output_dir) / f"checkpoint-{step}"
    # A later launch may save other weights under the same step.
    label = from_main(lambda: f"{folder.name}-{uuid.uuid4().hex[:16]}")
    if args.should_save:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _UNFINISHED).touch()
        sync(folder)
        (folder / _LABEL).write_text(label)
    accelerator.wait_for_everyone()
    with replaced(args, "save_total_limit", None):
        stock()
    position.save(trainer, folder)
    accelerator.wait_for_everyone()
    if accelerator.is_local_main_process:
        sync_folder(folder)
    with launch.checkpoint(Weights(step, label)):
        if args.should_save:
            (folder / _UNFINISHED).unlink(missing_ok=True)
            sync(folder)
    if args.should_save:
        best = trainer.state.best_model_checkpoint
        trainer_utils.rotate_checkpoints(args.output_dir, args.save_total_limit, best, use_mtime=True)


def load_the_rest(trainer: Any, folder: Path) -> None:
    """transformers saves some tensors under other names, such as a mixture's experts, and resumes without them."""
    model, stored = trainer.model, set[str]()
    for file in folder.glob("model*.safetensors"):
        with safetensors.safe_open(file, "pt") as tensors:
            stored.update(tensors.keys())
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled  # those load checkpoints of their own
    if stored and not is_sharded and isinstance(model, PreTrainedModel) and stored - model.state_dict().keys():
        model.load_state_dict(type(model).from_pretrained(folder, config=model.config, dtype="auto").state_dict())
