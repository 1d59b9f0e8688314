"""The job of examples/trl_grpo.py, in processes of its own, since a benchmark may print nothing but figures."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench

ROWS = 4  # the example's batch


def completion_length(bench: Bench) -> int:
    return bench.size(128, 16)


def make_trainer(bench: Bench, folder: Path, url: str | None, **settings: Any) -> Any:
    """Stock TRL's without a `url`. Every completion runs to its limit, so that both do the same work."""
    from examples import trl_grpo
    from prefix_ledger.integrations.trl import durable
    from tests.support.trl.tiny import write_model

    model = write_model(bench.folder / "tiny-model") if bench.tiny else trl_grpo.MODEL
    tokens = completion_length(bench)
    lengths = {"max_completion_length": tokens, "generation_kwargs": {"min_new_tokens": tokens}}
    trainer = trl_grpo.make_trainer(model, str(folder), disable_tqdm=True, **lengths, **settings)
    return trainer if url is None else durable(trainer, url=url, store=f"{folder}-store")


def _quietly(work: Callable[..., None], *args: Any) -> None:
    sys.stdout = sys.stderr
    work(*args)


def in_a_process(work: Callable[..., None], *args: Any) -> Any:
    """What `work` sends through the pipe that it gets first."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["examples.trl_grpo"])
    ours, theirs = forks.Pipe()
    process = forks.Process(target=_quietly, args=(work, theirs, *args))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()
