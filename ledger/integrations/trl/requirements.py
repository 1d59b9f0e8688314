"""What the plug-in needs of a trainer: the private hooks that it stands on, and settings that a redo can repeat."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
import trl
from transformers import GenerationMixin, trainer_utils

from prefix_ledger.errors import UsageError

TESTED = "trl 1.16, 1.20 and 1.21 with transformers 5.27"

# Each private method, and how its parameters begin.
_TRAINER_HOOKS = {
    "_generate_and_score_completions": ("inputs",),
    "_generate_single_turn": ("prompt_ids", "images"),
    "_calculate_rewards": ("inputs", "prompts", "completions", "completion_ids_list"),
    "_get_train_sampler": (),
    "_run_epoch": (),
    "_save_checkpoint": ("model", "trial"),
    "_step": None,
    "_buffered_inputs": None,
    "_metrics": None,
    "eos_token_ids": None,
}
_MODEL_HOOKS = {
    "_sample": ("self", "input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus"),
    "_update_model_kwargs_for_generation": ("self", "outputs", "model_kwargs", "is_encoder_decoder", "num_new_tokens"),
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


def check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, trl.GRPOTrainer | trl.RLOOTrainer):
        raise UsageError(f"durable takes a GRPOTrainer or an RLOOTrainer, not {type(trainer).__name__}")
    check_hooks(trainer, _TRAINER_HOOKS)
    if isinstance(trainer, trl.GRPOTrainer):
        check_hooks(trainer, {"_tool_call_loop": ()})
    check_hooks(GenerationMixin, _MODEL_HOOKS)
    check_hooks(trainer_utils, {"rotate_checkpoints": ("output_dir", "save_total_limit")})
    if refused := list(_refused_settings(trainer)):
        raise UsageError(f"durable cannot work with {'; nor with '.join(refused)}")


def check_hooks(owner: object, hooks: Mapping[str, tuple[str, ...] | None]) -> None:
    for name, parameters in hooks.items():
        if not hasattr(owner, name) or (parameters and not _takes(getattr(owner, name), parameters)):
            raise UsageError(
                f"`{name}` is gone or has changed in trl {trl.__version__} with transformers "
                f"{transformers.__version__}. prefix-ledger was tested on {TESTED}"
            )


def _takes(function: Any, parameters: tuple[str, ...]) -> bool:
    """A subclass's `*args` passes on whatever it gets."""
    for wanted, found in zip(parameters, [*inspect.signature(function).parameters.values(), None], strict=False):
        if found is None or found.name != wanted:
            return found is not None and found.kind is found.VAR_POSITIONAL
    return True


def _refused_settings(trainer: Any) -> Iterator[str]:
    for name, (value, reason) in _REFUSED.items():
        if getattr(trainer.args, name, None) == value:
            yield f"{name}={value}: {reason}"
    if getattr(trainer, "rollout_func", None) is not None:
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
