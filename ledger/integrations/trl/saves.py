"""TRL's checkpoint folders: which one to load, and what transformers leaves out when it loads one."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
from transformers import PreTrainedModel, TrainerState

from prefix_ledger import Save, newest_save, read_save
from prefix_ledger.errors import UsageError
from prefix_ledger.layer.identity import digest
from prefix_ledger.layer.saves import is_whole

_log = logging.getLogger("prefix_ledger")

_STATE = "trainer_state.json"


def choose(output_dir: str, asked: str | os.PathLike[str] | bool | None) -> Save:
    """As TRL chooses, but past a save that was cut short. With nothing saved yet, `True` starts from the beginning."""
    if not asked:
        return Save()
    if asked is True:
        saved = _newest(Path(output_dir))
    elif not (folder := Path(asked)).is_dir():
        raise UsageError(f"resume_from_checkpoint names {folder}, which is not a folder")
    elif not is_whole(folder):
        _log.warning("the save of %s was cut short, so training resumes from before it", folder)
        saved = _newest(folder.parent, before=_step(folder))
    elif not (folder / _STATE).is_file():
        raise UsageError(f"resume_from_checkpoint names {folder}, which has no {_STATE}")
    else:
        saved = read_save(folder)
    if saved.folder is None or not saved.label.startswith("unlabelled"):
        return saved
    state = saved.folder / _STATE  # stock TRL saved it, and this is the label that format 2 has for such a folder
    step = TrainerState.load_from_json(str(state)).global_step
    return replace(saved, label=f"checkpoint-{step}-{digest(state.stat().st_mtime_ns)}")


def _step(folder: Path) -> int | None:
    named = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return int(named[1]) if named else None


def _newest(output_dir: Path, before: int | None = None) -> Save:
    folders = {
        step: folder
        for folder in output_dir.glob("checkpoint-*")
        if (step := _step(folder)) is not None and (before is None or step < before) and (folder / _STATE).is_file()
    }
    return newest_save(folders[step] for step in sorted(folders))


def folder_of_this_step(trainer: Any) -> Path:
    return Path(trainer.args.output_dir) / f"checkpoint-{trainer.state.global_step}"


def load_the_rest(trainer: Any, folder: Path) -> None:
    """transformers saves some tensors under other names, such as a mixture's experts, and resumes without them."""
    model, stored = trainer.model, set[str]()
    for file in folder.glob("model*.safetensors"):
        with safetensors.safe_open(file, "pt") as tensors:
            stored.update(tensors.keys())
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled  # those load checkpoints of their own
    if stored and not is_sharded and isinstance(model, PreTrainedModel) and stored - model.state_dict().keys():
        model.load_state_dict(type(model).from_pretrained(folder, config=model.config, dtype="auto").state_dict())
