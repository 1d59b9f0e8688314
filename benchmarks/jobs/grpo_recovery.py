"""The time that a killed GRPO job needs to get back to where it was, with `durable` and in stock TRL."""

from __future__ import annotations

import functools
import os
import signal
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, report
from benchmarks.jobs._grpo import ROWS, completion_length, in_a_process, make_trainer

_SAVE_STEPS, _STEPS_PAST_THE_SAVE = 3, 2


def _to_the_crash_point(answer: Any, bench: Bench, folder: Path, url: str | None) -> None:
    """That is half-way through a step's generation. There it kills itself, and waits for no flush."""
    trainer = make_trainer(bench, folder, url, save_steps=_SAVE_STEPS)
    prepare, tokenize = trainer.model.prepare_inputs_for_generation, trainer._tokenize_prompts
    passes = prompt_tokens = 0

    def tokenized(prompts: Any) -> Any:
        nonlocal prompt_tokens
        output = tokenize(prompts)
        prompt_tokens = len(output[0][0])
        return output

    @functools.wraps(prepare)
    def prepared(input_ids: Any, **options: Any) -> Any:
        nonlocal passes
        half_way = input_ids.shape[1] - prompt_tokens >= completion_length(bench) // 2
        if trainer.state.global_step == _SAVE_STEPS + _STEPS_PAST_THE_SAVE and half_way:
            answer.send((time.perf_counter() - started, time.process_time() - cpu, passes * ROWS))
            os.kill(os.getpid(), signal.SIGKILL)
        passes += 1
        return prepare(input_ids, **options)

    trainer.model.prepare_inputs_for_generation, trainer._tokenize_prompts = prepared, tokenized
    started, cpu = time.perf_counter(), time.process_time()
    trainer.train(resume_from_checkpoint=True)


def run(bench: Bench) -> None:
    """Both restart from the same checkpoint, and neither gets as far as another save."""
    folder = bench.new_folder()
    with bench.database() as url:
        in_a_process(_to_the_crash_point, bench, folder, url)
        for name, ledger in ("with `durable`", url), ("in stock TRL", None):
            seconds, cpu, tokens = in_a_process(_to_the_crash_point, bench, folder, ledger)
            detail = f"{cpu:.1f} s of CPU, {tokens} tokens generated again"
            report(f"From `train` back to the crash point, {name}", [seconds], "s", detail)
