"""Batch generation that survives any kill: finding the job's run, checking that it may continue, and ending it."""

from __future__ import annotations

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from prefix_ledger import Ledger, Run, Trajectory, errors
from prefix_ledger.engines import Tokenizer, open_tokenizer
from prefix_ledger.jobs.generate.launch import Launch
from prefix_ledger.jobs.generate.out_file import OutFile, Receipt, size_of
from prefix_ledger.jobs.generate.prompts import Prompts
from prefix_ledger.jobs.generate.settings import Job, require_same_settings
from prefix_ledger.jobs.generate.shards.pool import ShardPool
from prefix_ledger.jobs.generate.shards.process_pool import STOP_SIGNALS, ProcessPool
from prefix_ledger.jobs.generate.shards.supervisor import Supervisor


@dataclass(frozen=True)
class Outcome:
    """`results` and `tokens` count what is in OUT, and `tokens_generated` what this launch's engines produced."""

    run: str
    store: str | None
    out: str
    state: str  # finished, already_finished or stopped
    results: int
    total: int
    tokens: int
    tokens_generated: int = 0
    shard_restarts: int = 0
    signal: int | None = None


def generate(
    job: Job,
    url: str | None = None,
    *,
    pool: ShardPool | None = None,
    note: Callable[[str], None] = lambda text: None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Outcome:
    """Starts or continues the job. Call it from the main thread, where it takes SIGTERM and SIGINT as a stop."""
    with ExitStack() as stack:
        prompts = stack.enter_context(closing(Prompts(job.prompts)))
        out = stack.enter_context(closing(OutFile(job.out)))
        size_of(job.out)  # refuses a folder or a pipe before the slow steps
        ledger = stack.enter_context(Ledger.connect(url))
        tokenizer = stack.enter_context(open_tokenizer(job.model, job.endpoint, kind=job.server))
        terms, total = job.terms(tokenizer.identity, len(prompts), prompts.digest), len(prompts) * job.samples

        name, earlier = _find_run(ledger, job)
        if earlier is None:
            _check_new_job(job, name, prompts, tokenizer, note)
        elif _check_continuation(earlier, terms, out, total):
            wind_up(earlier)
            return Outcome(name, earlier.store, str(job.out), "already_finished", total, total, out.receipt.tokens)

        out.open()
        run = ledger.start_or_restore(name, job.shard_names, job.store, meta=terms)
        # Again, because a rival may have started the run, or committed, before it was fenced.
        require_same_settings(name, run.meta, terms)
        out.verify(Receipt.of(run.restored))
        note(_opening(run, out.receipt, total))

        pool = stack.enter_context(closing(pool or ProcessPool(url)))
        supervisor = Supervisor(job, run, pool, tokenizer.identity, partial(prompts.encode, tokenizer=tokenizer), note)
        launch = Launch(job, run, pool, supervisor, out, total, partial(_line, job, prompts, tokenizer), progress)
        with _noting_signals() as signals, _explaining_a_fence(name):
            if finished := launch.run(stop=lambda: bool(signals)):
                pool.close()
                wind_up(run)
        state, stopped_by = ("finished", None) if finished else ("stopped", signals[0])
        written = out.receipt
        counts = written.lines, total, written.tokens, supervisor.tokens, supervisor.restarts
        return Outcome(name, run.store, str(job.out), state, *counts, stopped_by)


def _attach(ledger: Ledger, name: str) -> Run | None:
    with suppress(errors.UnknownRun):
        return ledger.attach(name)
    return None


def _find_run(ledger: Ledger, job: Job) -> tuple[str, Run | None]:
    """Without --run, a path is free for a new job once its last one has finished and the file is gone."""
    if job.run is not None:
        return job.run, _attach(ledger, job.run)
    latest, numbers = None, count(2)
    name = job.name_from_out
    while (run := _attach(ledger, name)) is not None:
        latest, name = run, f"{job.name_from_out}-{next(numbers)}"
    if latest is None or (latest.is_finished() and not size_of(job.out)):
        return name, None
    return latest.name, latest


def _check_new_job(job: Job, name: str, prompts: Prompts, tokenizer: Tokenizer, note: Callable[[str], None]) -> None:
    if size_of(job.out):
        raise errors.UsageError(
            f"{job.out} exists, and this ledger has no run {name} that wrote it. To continue a job, give its --run and "
            "--url. To start one, choose another -o or remove the file"
        )
    if len(prompts) >= 10_000:
        note(f"Checking that each of the {len(prompts):,} prompts fits the model")
    # Now, because the prompts cannot be mended once the run has started.
    for index in range(len(prompts)):
        prompts.encode(index, tokenizer)


def _check_continuation(run: Run, terms: dict[str, Any], out: OutFile, total: int) -> bool:
    """Whether the job is done. It fences and writes nothing."""
    require_same_settings(run.name, run.meta, terms)
    receipt = Receipt.of(run.last_committed())
    out.verify(receipt, whole=receipt.lines == total)
    return receipt.lines == total


def _opening(run: Run, receipt: Receipt, total: int) -> str:
    if run.restored is None:
        return f"Run {run.name}: generating {total:,} results"
    return (
        f"Run {run.name}: continuing from checkpoint {run.restored.number}, past {receipt.lines:,} of {total:,} results"
    )


def _line(job: Job, prompts: Prompts, tokenizer: Tokenizer, trajectory: Trajectory) -> bytes:
    prompt, sample = divmod(job.place(trajectory.name), job.samples)
    (call,) = trajectory.calls
    fields = {
        "id": prompts[prompt].id,
        "sample": sample,
        "text": tokenizer.decode(call.ids),
        "token_ids": call.ids,
        "logprobs": call.logprobs,
        "finish_reason": call.finish_reason,
    }
    return json.dumps(fields).encode() + b"\n"


def wind_up(run: Run) -> None:
    """Finishes the run and releases its checkpoints, as far as that is not done, so that all its keys can go."""
    with suppress(errors.StaleLaunch):  # a rival is doing the same
        if not run.is_finished():
            run.finish()
        for checkpoint in run.checkpoints():
            with suppress(errors.CheckpointPinned, errors.CheckpointUnavailable):
                checkpoint.release()


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """The first signal asks for a stop. A second Ctrl-C does not wait for it."""
    signals: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        if signals and number == signal.SIGINT:
            raise KeyboardInterrupt
        signals.append(number)

    previous = {number: signal.signal(number, on_signal) for number in STOP_SIGNALS}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _explaining_a_fence(name: str) -> Iterator[None]:
    try:
        yield
    except errors.StaleLaunch as fence:
        raise errors.StaleLaunch(f"another process has taken over run {name}, or finished it", fence.details) from None
