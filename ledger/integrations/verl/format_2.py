"""Going forward in a run that release 0.2.0 left unfinished. Nothing here is used for any other run.

That release recorded no weights. It judged a restart by this list of settings, and put the list's digest into every
call. So the list must come out exactly as it did, and must never be edited.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from omegaconf import OmegaConf
from verl.utils.import_utils import resolve_config_path

from prefix_ledger import AsyncEpisode, Job
from prefix_ledger.integrations.verl.rewards import details_of
from prefix_ledger.layer.identity import digest, of_data, of_file

_HARMLESS = re.compile(
    r"prefix_ledger|ray_kwargs|transfer_queue|global_profiler|skip"
    r"|trainer\.(?!(nnodes|n_gpus_per_node|critic_warmup|balance_batch|v1)\b).*"
    r"|data\.(train_files|val_.*|validation_shuffle|cache_dir|.*_workers|(function_tool|tool_config)_path)"
    r"|actor_rollout_ref\.(nccl_timeout|rollout\.(val_kwargs|trace|prometheus|disable_log_stats|gpu_memory_utilization"
    r"|free_cache_engine|max_num_seqs|max_num_batched_tokens|checkpoint_engine|agent\.(num_workers|.*manager_class)))"
    r"|.*\.(_target_|profiler|checkpoint|use_shm|(param|optimizer|grad)_offload)|reward\.num_workers"
)
_WHOLE = re.compile(
    r"critic|distillation|actor_rollout_ref\.ref|reward\.reward_model|trainer\.v1\..*"
    r"|.*\.(fsdp_config|megatron|veomni|torchtitan|lora|mtp|qat|disaggregation|engine_kwargs)"
)
_TOOL_CLASSES = "actor_rollout_ref.rollout.multi_turn.tool_config_path"
_LOOP_CLASSES = "actor_rollout_ref.rollout.agent.agent_loop_config_path"


def open_job(trainer: Any, open_with: Callable[..., Job]) -> tuple[Job, dict[str, str]]:
    """Gives the job, and for each rollout that it has found the digest that the rollout's calls were made with."""
    fingerprint = _fingerprint(trainer)
    job = open_with(fingerprint=fingerprint)
    if trainer.trainer_mode != "sync" and any(outcome == "trained" for outcome, _ in job.run.redo()):
        job.close()  # the order within those batches was not recorded, so no redo can rebuild the weights
        job = open_with(fingerprint=fingerprint, forward=False)
    return job, dict.fromkeys(job.run.live(), digest(fingerprint))


async def score(episode: AsyncEpisode, outputs: list[Any], stock: Callable[[], Awaitable[object]]) -> None:
    last, tokens = outputs[-1], digest([(each.prompt_ids, each.response_ids, each.response_mask) for each in outputs])

    async def call() -> object:
        await stock()
        return last.reward_score, details_of(last)

    last.reward_score, details = await episode.once(f"reward-{tokens}", call)
    if details is not None:
        last.extra_fields["reward_extra_info"] = details


def _fingerprint(trainer: Any) -> dict[str, Any]:
    config = OmegaConf.to_container(trainer.config, resolve=True)
    dataset = trainer.train_dataset
    return {
        **_settings("", config),
        "train_dataset": digest(len(dataset), of_data(getattr(dataset, "dataframe", None))),
        "tool classes": _modules(trainer.config, _TOOL_CLASSES),
        "agent loop classes": _modules(trainer.config, _LOOP_CLASSES),
        "verl": version("verl"),
        "transformers": version("transformers"),
    }


def _settings(prefix: str, section: dict[str, Any]) -> dict[str, Any]:
    return dict(each for key, value in section.items() for each in _setting(f"{prefix}{key}", value, section))


def _setting(name: str, value: Any, section: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if value is None or _HARMLESS.fullmatch(name):
        return
    if isinstance(value, dict):
        inner = _settings(f"{name}.", value)
        yield from [(name, digest(sorted(inner.items())))] if _WHOLE.fullmatch(name) else inner.items()
    elif name.endswith("path") and isinstance(value, str):
        yield name, _contents(value)
    elif not name.endswith("optim.total_training_steps") or _depends_on_the_end(section):
        yield name, value if isinstance(value, int | float) else digest(value)


def _depends_on_the_end(optimizer: dict[str, Any]) -> bool:
    schedules = {optimizer.get(name, "constant") for name in ("lr_scheduler_type", "lr_decay_style", "warmup_style")}
    decays = optimizer.get("weight_decay_incr_style", "constant") != "constant"
    return bool(schedules - {"constant", None} or decays or optimizer.get("lr_warmup_steps_ratio"))


def _contents(location: str) -> str:
    """Of a file, a model's folder, a module or a model from the hub."""
    if location.startswith("pkg://"):
        return _module(location.removeprefix("pkg://").replace("/", "."))
    if (path := Path(location.removeprefix("file://")).expanduser()).exists():
        return of_file(path)
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*\w", location):
        return digest(location, re.findall(r"[0-9a-f]{40}", str(try_to_load_from_cache(location, "config.json"))))
    return digest(location)


def _module(name: str) -> str:
    spec = find_spec(name)
    return of_file(Path(spec.origin)) if spec and spec.origin and spec.has_location else digest(name)


def _modules(config: Any, setting: str) -> list[str]:
    """Those of the classes that a file of tools or of agent loops names."""
    if not (path := OmegaConf.select(config, setting)):
        return []
    listed = OmegaConf.load(resolve_config_path(path))
    classes = [each.class_name for each in listed.tools] if setting == _TOOL_CLASSES else [e._target_ for e in listed]
    return [_module(name.rpartition(".")[0]) for name in classes]
