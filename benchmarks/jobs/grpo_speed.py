"""GRPO's generation with `durable`, against stock TRL's."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from benchmarks.harness import Bench, in_turn, report_speed
from benchmarks.jobs._grpo import ROWS, completion_length, in_a_process, make_trainer


def _seconds(trainer: Any) -> float:
    """Of one batch, from its prompts to its rewards. With the ledger, all its writes fall in that time."""
    import torch

    seconds = []

    def step_without_learning(model: Any, inputs: Any, _: Any) -> Any:
        model.train()
        started = time.perf_counter()
        trainer._prepare_inputs(inputs)
        seconds.append(time.perf_counter() - started)
        trainer._step += 1
        return torch.zeros((), device=trainer.args.device)

    trainer.training_step = step_without_learning
    trainer.train()
    return seconds[0]


def _compare(answer: Any, bench: Bench, url: str) -> None:
    trainers = [make_trainer(bench, bench.new_folder(), each, max_steps=1, save_strategy="no") for each in (url, None)]
    answer.send(in_turn(bench.size(5, 1), *(partial(_seconds, trainer) for trainer in trainers)))


def run(bench: Bench) -> None:
    with bench.database() as url:
        ours, theirs = in_a_process(_compare, bench, url)
    report_speed("GRPO's generation with `durable`, against stock TRL", ours, theirs, ROWS * completion_length(bench))
