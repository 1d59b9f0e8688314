"""What the plug-in needs of a trainer: the private hooks that it stands on, and settings that a redo can repeat."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
import trl
from packaging.specifiers import SpecifierSet
from transformers import GenerationMixin, trainer_utils

from prefix_ledger.errors import UsageError

_TESTED, _TESTED_ASYNCHRONOUS = SpecifierSet(">=1.16,<1.22"), SpecifierSet(">=1.20,<1.22")

# Each private method, and how its parameters begin.
_TRAINER_HOOKS = {"_run_epoch": (), "_save_checkpoint": ("model", "trial"), "_push_from_checkpoint": ()}
_BATCH_HOOKS = {
    "_generate_and_score_completions": ("inputs",),
    "_generate_single_turn": ("prompt_ids", "images"),
    "_calculate_rewards": ("inputs", "prompts", "completions", "completion_ids_list"),
    "_get_train_sampler": (),
    "_step": None,
    "_buffered_inputs": None,
    "eos_token_ids": None,
}
_MODEL_HOOKS = {
    "_sample": ("self", "input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus"),
    "_update_model_kwargs_for_generation": ("self", "outputs", "model_kwargs", "is_encoder_decoder", "num_new_tokens"),
}
_ASYNCHRONOUS_HOOKS = dict.fromkeys(["_trained_groups", "_dropped_groups", "_epoch_stop_groups", "rollout_queue"])
_LOOP_HOOKS = {
    "_repeat_iterator": ("self",),
    "_execute_tool_calls": ("self", "tool_calls", "tool_dict"),
    "_score_group": ("self", "group"),
    "_request_model": None,
}
# Each setting, the value that cannot work, and why.
_REFUSED = {
    "save_only_model": (True, "the same weights cannot be learned again without the optimizer's state"),
    "sync_ref_model": (True, "TRL does not save the reference model, so a resumed run would learn other weights"),
    "ignore_data_skip": (True, "a resumed run would draw other prompts"),
    "dataloader_in_order": (False, "a resumed run would draw the prompts in another order"),
    "auto_find_batch_size": (True, "the batches would change in the middle of a launch"),
    "enable_jit_checkpoint": (True, "it can save in the middle of a step, and SIGTERM loses no work without it"),
}
# Settings of `generate` under which a completion is not one token drawn after another, and their harmless values.
_REFUSED_IN_GENERATION = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "token_healing": False,
    "penalty_alpha": 0,
    "dola_layers": None,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "watermarking_config": None,
    "max_time": None,
}


def is_asynchronous(trainer: Any) -> bool:
    """By name, because an older TRL has the class elsewhere and an older transformers cannot import it."""
    return any(kind.__name__ == "AsyncGRPOTrainer" for kind in type(trainer).__mro__)


def check_trainer(trainer: Any) -> None:
    if not (isinstance(trainer, trl.GRPOTrainer | trl.RLOOTrainer) or is_asynchronous(trainer)):
        kinds = "a GRPOTrainer, an RLOOTrainer or an AsyncGRPOTrainer"
        raise UsageError(f"durable takes {kinds}, not {type(trainer).__name__}")
    if refused := list(_refused_settings(trainer)):
        raise UsageError(f"durable cannot work with {'; nor with '.join(refused)}")


def why_untested(trainer: Any) -> str | None:
    """Why the plug-in must keep to public hooks with this trainer, if it must."""
    versions = f"trl {trl.__version__} with transformers {transformers.__version__}"
    tested = _TESTED_ASYNCHRONOUS if is_asynchronous(trainer) else _TESTED
    if not tested.contains(trl.__version__, prereleases=True):
        return f"prefix-ledger has not been tested on {versions}"
    needed: list[tuple[object, Mapping[str, tuple[str, ...] | None]]] = [
        (trainer, _TRAINER_HOOKS),
        (trainer_utils, {"rotate_checkpoints": ("output_dir", "save_total_limit")}),
    ]
    if is_asynchronous(trainer):
        needed += [(trainer, _ASYNCHRONOUS_HOOKS), (trainer.loop_cls, _LOOP_HOOKS)]
    else:
        needed += [(trainer, _BATCH_HOOKS), (GenerationMixin, _MODEL_HOOKS)]
        needed += [(trainer, {"_tool_call_loop": ()})] if isinstance(trainer, trl.GRPOTrainer) else []
    for owner, hooks in needed:
        for name, parameters in hooks.items():
            if not hasattr(owner, name) or (parameters and not _takes(getattr(owner, name), parameters)):
                return f"`{name}` is gone or has changed in {versions}"
    return None


def _takes(function: Any, parameters: tuple[str, ...]) -> bool:
    """A subclass's `*args` passes on whatever it gets."""
    for wanted, found in zip(parameters, [*inspect.signature(function).parameters.values(), None], strict=False):
        if found is None or found.name != wanted:
            return found is not None and found.kind is found.VAR_POSITIONAL
    return True


def _refused_settings(trainer: Any) -> Iterator[str]:
    for name, (value, reason) in _REFUSED.items():
        # The asynchronous trainer sets `ignore_data_skip` itself, and keeps its own place in the data.
        if getattr(trainer.args, name, None) == value and not (name == "ignore_data_skip" and is_asynchronous(trainer)):
            yield f"{name}={value}: {reason}"
    if is_asynchronous(trainer) or getattr(trainer, "rollout_func", None) is not None:
        return
    asked = trainer.args.generation_kwargs or {}
    if trainer.max_completion_length is None:
        yield "max_completion_length=None: each call needs a budget of tokens"
    if asked.get("n", 1) != 1:
        yield "n in generation_kwargs: num_generations says how many completions a prompt gets"
    if not trainer.use_vllm:
        settings = {**trainer.model.generation_config.to_dict(), **asked}
        for name, harmless in _REFUSED_IN_GENERATION.items():
            if settings.get(name) not in (None, harmless):
                yield f"the generation setting {name}: such a completion cannot be continued from its tokens"
