"""What decides the learning, what decides the tokens, and what decides a reward.

A fingerprint goes into the ledger's log, so it has numbers and digests, and no text of the user's.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
import sysconfig
from typing import Any

import torch
import transformers
import trl
from datasets.fingerprint import Hasher

from prefix_ledger.integrations.digests import data_digest, digest

_SAMPLED_WEIGHTS = 1024  # of each tensor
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
    r"|repetition_penalty"
    r"|generation_kwargs|max_completion_length|max_tool_calling_iterations|use_vllm|vllm_structured_outputs_regex"
)
_SCHEDULES_WITHOUT_AN_END = ("constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau")


def learning(trainer: Any, own: object = None) -> dict[str, Any]:
    """It must be taken before a checkpoint is loaded, because it describes the weights that the run began with."""
    args, tokenizer = trainer.args, trainer.processing_class
    optimizer, scheduler = trainer.optimizer, trainer.lr_scheduler
    groups = [{**group, "params": len(group["params"])} for group in optimizer.param_groups] if optimizer else None
    return {
        **settings(args),
        "processes": args.world_size,
        "model": _model(trainer.model),
        "tokenizer": digest(len(getattr(tokenizer, "tokenizer", tokenizer)), tokenizer.chat_template),
        "train_dataset": data_digest(trainer.train_dataset),
        "optimizers": digest(type(optimizer), groups, scheduler and (type(scheduler), scheduler.state_dict())),
        "rollout_func": digest(_describe(getattr(trainer, "rollout_func", None), set())),
        **functions(trainer),
        **({} if own is None else {"fingerprint": digest(own)}),
    }


def generation(trainer: Any, learning: dict[str, Any]) -> str:
    """What decides a batch's tokens besides its prompts and the trainable weights. A callback may change it."""
    config = getattr(trainer, "generation_config", None)
    sampling = {} if config is None else {**config.to_diff_dict(), "transformers_version": None}
    return digest({name: value for name, value in learning.items() if _GENERATION.fullmatch(name)}, sampling)


def identity(function: Any) -> str:
    """Of a reward function as it is now, with the globals that it names and whatever state it has."""
    return digest(_describe(function, set(), whole=True))


def settings(args: Any) -> dict[str, Any]:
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


def _model(model: Any) -> str:
    hashed = hashlib.sha256()
    for name, parameter in model.named_parameters():
        hashed.update(f"{name} {tuple(parameter.shape)} {parameter.dtype} {parameter.requires_grad}".encode())
        # DeepSpeed and FSDP leave each process only its own part of a parameter.
        part = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter)).detach().flatten()
        if not part.is_meta:
            hashed.update(part[:: len(part) // _SAMPLED_WEIGHTS + 1].float().cpu().numpy().tobytes())
    adapters = [config.to_dict() for config in getattr(model, "peft_config", {}).values()]
    config = (
        model.config.to_dict() if hasattr(getattr(model, "config", None), "to_dict") else {}
    )  # DeepSpeed's is a dict
    # Training changes these, and where the files lie says nothing about the model.
    kept = {name: value for name, value in config.items() if not re.match(r"_|use_cache|.*_token_id|architec", name)}
    return digest(hashed.hexdigest(), kept, [{**each, "base_model_name_or_path": None} for each in adapters])


def functions(owner: Any) -> dict[str, str]:
    """Of a trainer or a rollout loop."""
    kinds = {
        "reward function": owner.reward_funcs,
        "tool": getattr(owner, "_standalone_tools", ()),
        "environment": (getattr(owner, "environment_factories", None) or {}).values(),
    }
    return {
        f"{kind} {number}": digest(_describe(function, set()))
        for kind, listed in kinds.items()
        for number, function in enumerate(listed, 1)
    }


def _describe(value: Any, seen: set[int], whole: bool = False) -> object:
    """A callable's source, the plain values that it was made with, and the functions of its module that it names.

    With `whole`, also any other values, and all that it names in the program's own modules.
    """
    again = functools.partial(_describe, seen=seen, whole=whole)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(again, value))
    if isinstance(value, dict):
        return [(key, again(item)) for key, item in value.items()]
    if not callable(value):
        return _hashed(value) if whole and not inspect.ismodule(value) else None
    if id(value) in seen:
        return None
    seen.add(id(value))
    if isinstance(value, torch.nn.Module):
        return _model(value)
    if isinstance(value, functools.partial):
        return again([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return again([value.__func__, type(value.__self__), getattr(value.__self__, "__dict__", None)])
    if inspect.isclass(value):
        return again([method for _, method in inspect.getmembers(value, inspect.isfunction)])
    if not inspect.isfunction(value):
        return again([type(value), getattr(value, "__dict__", None)])
    names = _names(value.__code__)
    named = [value.__globals__.get(name) for name in names]
    if whole and _is_own(value.__code__.co_filename):
        modules = [each for each in named if inspect.ismodule(each) and _is_own(vars(each).get("__file__"))]
        named += [vars(module).get(name) for module in modules for name in names]
    else:
        named = [each for each in named if callable(each) and getattr(each, "__module__", None) == value.__module__]
    made_with = [inspect.getclosurevars(value).nonlocals, value.__defaults__, value.__kwdefaults__]
    return _source(value.__code__), again([*made_with, named])


def _is_own(file: str | None) -> bool:
    return file is not None and not file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file


def _hashed(value: object) -> str:
    try:
        return str(Hasher.hash(value))
    except Exception:  # a connection or a lock, say, which pickling refuses in any number of ways
        return type(value).__qualname__


def _inner(code: Any) -> list[Any]:
    return [each for each in code.co_consts if inspect.iscode(each)]


def _names(code: Any) -> list[str]:
    return [*code.co_names, *(name for inner in _inner(code) for name in _names(inner))]


def _source(code: Any) -> object:
    try:
        return inspect.getsource(code)
    except OSError:  # typed at a prompt, or made by `exec`
        constants = [each for each in code.co_consts if not inspect.iscode(each)]
        return code.co_code, code.co_names, constants, [_source(inner) for inner in _inner(code)]
