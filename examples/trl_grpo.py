"""GRPO with TRL teaches SmolLM2-135M to answer in a given number of words. Kill it at any time, and run it again.

pip install "prefix-ledger[embedded,trl]"
python examples/trl_grpo.py          # or: torchrun --nproc-per-node 2 examples/trl_grpo.py
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from prefix_ledger.integrations.trl import durable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the tides", "bread", "a rainbow", "chess", "sleep", "volcanoes", "the postal service", "bicycles"]


def right_length(completions, words, **_):
    written = [len(completion[0]["content"].split()) for completion in completions]
    return [-abs(count - wanted) / wanted for count, wanted in zip(written, words, strict=True)]


def make_trainer(model, output_dir, **settings):
    rows = [
        {"prompt": [{"role": "user", "content": f"Explain {topic} in {words} words."}], "words": words}
        for topic in TOPICS
        for words in (40, 60, 80, 100)
    ]
    on_gpu = torch.cuda.is_available()
    defaults = {
        "max_steps": 20,
        "save_steps": 5,
        "save_total_limit": 2,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 128,
        "learning_rate": 1e-5,
        "logging_steps": 1,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
    }
    config = GRPOConfig(output_dir, **{**defaults, **settings})
    return GRPOTrainer(model, reward_funcs=right_length, args=config, train_dataset=Dataset.from_list(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--output-dir", default="smollm2-grpo")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    trainer = durable(make_trainer(options.model, options.output_dir, max_steps=options.steps))
    trainer.train(resume_from_checkpoint=True)
