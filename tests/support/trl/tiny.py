"""A tiny random Llama that often calls tools, and a GRPO job on it as a user would write one."""

import asyncio
import inspect
import json
import os
import random
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.chat_template_utils import qwen2_5_chat_template

PROMPTS = [f"count to {number} " + "please " * (number % 3) for number in range(12)]
# One token is a whole call of a tool, so that a random model makes well-formed ones.
CALLS = {
    name: "<tool_call>\n" + json.dumps({"name": name, "arguments": {"amount": 2}}) + "\n</tool_call>"
    for name in ("double", "fetch", "fail", "add")
}
current = None  # the newest trainer, for a callback that needs it


def write_model(folder, seed=0, width=32):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|pad|>")
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(list(CALLS.values()))
    tokenizer.chat_template, tokenizer.padding_side = qwen2_5_chat_template, "left"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.15, **sizes, **ends)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def unseen(name):
    """An environment variable, read so that the ledger does not take it for one of the function's settings."""
    return os.environb.get(name.encode(), b"").decode()


def note(kind):
    """Counts a call of the user's code, across processes and kills."""
    if folder := unseen("TINY_NOTES"):
        with open(Path(folder) / kind, "a") as file:
            file.write(".")


def variety(completion_ids, **_):
    note("reward")
    return [len(set(ids)) / 10 + random.random() + torch.rand(()).item() for ids in completion_ids]


def total(completion_ids, **_):
    return [sum(ids) for ids in completion_ids]


def scaled(completion_ids, **_):
    return [int(os.environ["SCALE"]) * sum(ids) for ids in completion_ids]


async def closeness(completion_ids, answer, **_):
    note("reward")
    return [None if goal == 3 else -abs(ids[0] - goal) / 100 for ids, goal in zip(completion_ids, answer, strict=True)]


def double(amount: int) -> int:
    """Doubles.

    Args:
        amount: What.
    """
    note("tool")
    return 2 * amount + random.randrange(5)


async def fetch(amount: int) -> str:
    """Fetches.

    Args:
        amount: What.
    """
    await asyncio.sleep(0.01)
    note("tool")
    return os.urandom(4).hex() if os.environ.get("TINY_FRESH_IDS") else "got"


def fail(amount: int) -> int:
    """Fails.

    Args:
        amount: What.
    """
    note("tool")
    raise ValueError("no")


class Tally:
    def reset(self, **_):
        self.total = random.randrange(10)
        return f" from {self.total}"

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: What.
        """
        note("environment")
        self.total += amount
        return os.urandom(4).hex() if os.environ.get("TINY_FRESH_IDS") else self.total

    def get_reward(self):
        return self.total / 10


def stock_turn(trainer, prompt_ids):
    """TRL 1.21 has one argument fewer."""
    takes_fields = "multimodal_fields" in inspect.signature(GRPOTrainer._generate_single_turn).parameters
    return trainer._generate_single_turn(prompt_ids, None, *[{}] * takes_fields, 1)[0]


def own_rollouts(prompts, trainer):
    note("rollout_func")
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    generated = stock_turn(trainer, prompt_ids)
    completions = [[*ids, random.randrange(256), 0] for ids in generated]
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": completions,
        "logprobs": [[-1.0] * len(ids) for ids in completions],
        "env_mask": [[1] * (len(ids) - 1) + [0] for ids in completions],
        "answer": [ids[1] for ids in completions],
    }


def bias(tokenizer, calls):
    liked = [[[tokenizer.convert_tokens_to_ids(CALLS[name])], 6.5 - len(calls) / 2] for name in calls]
    return [*liked, [[tokenizer.eos_token_id], 5.0 if calls else 1.0]]


def trainer(
    model, output_dir, *, chat=False, calls=(), prompts=PROMPTS, answers=None, extras=(), kind=GRPOTrainer, **settings
):
    """`calls` names the tools that the model is fond of. `extras` are further arguments of the trainer."""
    global current
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    if settings.get("use_vllm"):
        liking = {"logit_bias": {token: amount for [token], amount in bias(tokenizer, calls)}} if calls else {}
    else:
        liking = {"sequence_bias": bias(tokenizer, calls)}
    rows = [[{"role": "user", "content": prompt}] if chat or calls else prompt for prompt in prompts]
    data = Dataset.from_dict({"prompt": rows, "answer": answers or list(range(len(rows)))})
    defaults = {
        "max_steps": 6,
        "save_steps": 2,
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "max_completion_length": 600 if calls else 40,
        "generation_kwargs": liking,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
    }
    args = (RLOOConfig if kind is RLOOTrainer else GRPOConfig)(str(output_dir), **{**defaults, **settings})
    parts = {"reward_funcs": [variety, closeness], "train_dataset": data, "eval_dataset": data.select(range(2))}
    current = kind(model, args=args, **{"processing_class": tokenizer, **parts, **dict(extras)})
    return current
