"""Digests of what decides a job's tokens and its rewards, which hold none of the user's text.

The weights show whether the learning is the same. So the whole of `learning` is compared only where they cannot: for
a run that format 2 recorded without them, and for a batch that a checkpoint holds half learned.
"""

from __future__ import annotations

import re
from typing import Any

import transformers
import trl

from prefix_ledger.layer.identity import digest, of_code, of_data, of_function, of_model

# A setting that is not known to be harmless counts, so that one of a newer TRL does.
_HARMLESS = re.compile(
    r"_.*|(logging|log|eval|save|hub|trackio|ddp|do|vllm_server|gradient_checkpointing|activation_checkpointing)(_.*)?"
    r"|.*_eval|per_device_eval_batch_size|batch_eval_metrics|include_.*|prediction_loss_only|greater_is_better"
    r"|metric_for_best_model|load_best_model_at_end|output_dir|resume_from_checkpoint|push_to_hub|report_to|run_name"
    r"|project|disable_tqdm|debug|skip_memory_metrics|local_rank|num_completions_to_print|torch_empty_cache_steps"
    r"|dataloader_(num_workers|pin_memory|persistent_workers|prefetch_factor|multiprocessing_context)"
    r"|vllm_(group_port|gpu_memory_utilization|enable_sleep_mode)|model_init_kwargs"
)
_GENERATION = re.compile(
    r"model|tokenizer|fingerprint|rollout_func|(tool|environment) \d+|seed|temperature|top_[pk]|min_p"
    r"|repetition_penalty|chat_template_kwargs"
    r"|generation_kwargs|max_completion_length|max_tool_calling_iterations|use_vllm|vllm_structured_outputs_regex"
)
_SCHEDULES_WITHOUT_AN_END = ("constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau")


def learning(trainer: Any, own: object = None) -> dict[str, Any]:
    """It must be taken before a checkpoint is loaded, because it describes the weights that the run began with."""
    args, tokenizer = trainer.args, trainer.processing_class
    optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
    groups = [{**group, "params": len(group["params"])} for group in optimizer.param_groups] if optimizer else None
    functions = functions_of(trainer).items()
    return {
        **_settings(args),
        "processes": args.world_size,
        "model": of_model(trainer.model),
        "tokenizer": digest(len(getattr(tokenizer, "tokenizer", tokenizer)), tokenizer.chat_template),
        "train_dataset": of_data(trainer.train_dataset),
        "optimizers": digest(type(optimizer), groups, scheduler and (type(scheduler), scheduler.state_dict())),
        "rollout_func": of_code(getattr(trainer, "rollout_func", None)),
        **{f"{kind} {number}": of_code(each) for kind, listed in functions for number, each in enumerate(listed, 1)},
        **({} if own is None else {"fingerprint": digest(own)}),
    }


def generation(trainer: Any, learning: dict[str, Any]) -> str:
    """What decides a batch's tokens besides its prompts and the trainable weights. A callback may change it."""
    config = getattr(trainer, "generation_config", None)
    sampling = {} if config is None else {**config.to_diff_dict(), "transformers_version": None}
    return digest({name: value for name, value in learning.items() if _GENERATION.fullmatch(name)}, sampling)


def of_rewards(trainer: Any) -> str:
    """Of the reward functions, with the globals that they name."""
    return digest(list(map(of_function, functions_of(trainer)["reward function"])))


def of_stored_tables(trainer: Any) -> dict[str, str]:
    """With environments, a complete rollout holds all its rewards. The ledger opens it again when this changes."""
    return {"rewards": of_rewards(trainer)} if functions_of(trainer)["environment"] else {}


def _settings(args: Any) -> dict[str, Any]:
    found = {name: value for name, value in args.to_dict().items() if not _HARMLESS.fullmatch(name)}
    if args.lr_scheduler_type in _SCHEDULES_WITHOUT_AN_END and not 0 < args.warmup_steps < 1:
        del found["max_steps"], found["num_train_epochs"]
    return {
        **{name: value if _is_number(value) else digest(value) for name, value in found.items() if value is not None},
        "trl": trl.__version__,
        "transformers": transformers.__version__,
    }


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**53


def functions_of(trainer: Any) -> dict[str, list[Any]]:
    """The asynchronous trainer hands them to its rollout loop, and keeps none."""
    given = getattr(getattr(trainer, "rollout_worker", None), "_loop_kwargs", {})
    factories = getattr(trainer, "environment_factories", given.get("environment_factory")) or {}
    return {
        "reward function": getattr(trainer, "reward_funcs", given.get("reward_funcs")) or [],
        "tool": getattr(trainer, "_standalone_tools", given.get("tools")) or [],
        "environment": list(factories.values()) if isinstance(factories, dict) else [factories],
    }
