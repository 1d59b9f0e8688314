"""Batch generation that survives any kill: finding the job's run, checking that it may continue, and ending it."""

from __future__ import annotations

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count

import prefix_ledger
from prefix_ledger import Ledger, Run, errors, open_job
from prefix_ledger.engines import Tokenizer, open_tokenizer
from prefix_ledger.gc.background import collecting
from prefix_ledger.jobs.generate import parquet_out
from prefix_ledger.jobs.generate.inputs import Inputs
from prefix_ledger.jobs.generate.lines import Lines, count_cut_off
from prefix_ledger.jobs.generate.out_file import OutFile, Receipt, set_aside, size_of
from prefix_ledger.jobs.generate.pipeline import Pipeline
from prefix_ledger.jobs.generate.plan import Plan, saved_by
from prefix_ledger.jobs.generate.progress import Status
from prefix_ledger.jobs.generate.settings import Job
from prefix_ledger.jobs.generate.shards.pool import ShardPool
from prefix_ledger.jobs.generate.shards.process_pool import STOP_SIGNALS, ProcessPool
from prefix_ledger.jobs.generate.shards.supervisor import Supervisor
from prefix_ledger.runtime.retry import Retry, retrying

_SPARE_NAMES = 4  # a lost ledger leaves its runs' folders in the store, and their names cannot be used again

Note = Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    """The counts from `results` to `cut_off` are of what is in OUT. Those after them are this launch's."""

    run: str
    store: str | None
    out: str
    state: str  # finished, already_finished or stopped
    results: int
    total: int
    tokens: int
    failed: int
    skipped: int
    cut_off: int
    tokens_generated: int = 0
    tokens_reused: int = 0
    shard_restarts: int = 0
    signal: int | None = None

    @classmethod
    def of(cls, job: Job, run: str, store: str | None, state: str, total: int, written: Receipt) -> Outcome:
        out = job.out if state == "stopped" else job.parquet or job.out
        counts = written.tokens, written.failed, written.skipped, count_cut_off(job.out, written.lines)
        return cls(run, store, str(out), state, written.lines, total, *counts)


def generate(
    job: Job,
    url: str | None = None,
    *,
    pool: ShardPool | None = None,
    note: Note = lambda text: None,
    progress: Callable[[Status], None] = lambda status: None,
) -> Outcome:
    """Starts or continues the job. Call it from the main thread, where it takes SIGTERM and SIGINT as a stop."""
    with ExitStack() as stack:
        _check_paths(job)
        job = stack.enter_context(parquet_out.working_file(job, note))
        ledger = stack.enter_context(Ledger.connect(url))
        names, earlier = _find_run(ledger, job)
        saved, receipt = (None, Receipt()) if earlier is None else saved_by(earlier)
        discards = job.restart and (saved is None or receipt.lines < saved.order.total)
        if discards:
            saved, receipt = None, Receipt()

        signals: list[int] = []
        tokenizer = stack.enter_context(_tokenizer(job, saved, signals, note))
        settings = job.fixed_settings(tokenizer.identity)
        plan = saved or Plan(settings, datetime.now().astimezone().replace(microsecond=0), tokenizer._witness)
        plan.require_same_settings(names[0], settings, job.samples)
        plan.require_same_weights(names[0], tokenizer._witness)
        inputs = stack.enter_context(closing(Inputs(job, names[0], plan, tokenizer, note)))

        takes_over = earlier is None and not discards and size_of(job.out) > 0
        if takes_over:
            receipt = inputs.take_over()
        plan, prompts = inputs.plan, inputs.prompts
        checked, plan = plan.prompts, plan.grown(len(prompts), prompts.digest, job.samples)
        out, total = stack.enter_context(closing(OutFile(job.out, job.parquet))), plan.order.total
        if not discards:
            out.verify(receipt, whole=receipt.lines == total)
        if receipt.lines == total:
            if earlier is not None:
                with collecting(url, earlier.name) if job.collect else nullcontext():
                    wind_up(earlier)
            outcome = Outcome.of(job, names[0], earlier.store if earlier else None, "already_finished", total, receipt)
            parquet_out.publish(job, note)
            return outcome
        prompts.check(checked)

        if discards and size_of(job.out):
            note(f"Discarding the job. What it had written is now in {set_aside(job.out)}")
        out.open()
        if takes_over:
            out.drop_what_follows()
        with nullcontext() if earlier is None else _without_trainers_warnings():
            opened = _open(url, job, names, plan.as_meta(receipt), from_scratch=discards and earlier is not None)
        run = stack.enter_context(opened).run
        if not discards:  # again, because a rival may have started the run, or committed, before it was fenced
            out.verify(_receipt_after_fencing(run, saved, plan))
        note(_opening(run, out.receipt, total))

        pool = stack.enter_context(closing(pool or ProcessPool(url)))
        supervisor = Supervisor(plan, run, pool, prompts)
        pipeline = Pipeline(supervisor, out, Lines(plan, prompts, inputs.parser), progress)
        with _noting_signals(signals), _explaining_a_fence(run.name):
            if finished := pipeline.run(stop=lambda: bool(signals)):
                pool.close()
                with suppress(errors.StaleLaunch):  # a rival has found the job whole, and done the same
                    opened.finish()
                    run.release_checkpoints()
        outcome = replace(
            Outcome.of(job, run.name, run.store, "finished" if finished else "stopped", total, out.receipt),
            tokens_generated=supervisor.tokens,
            tokens_reused=run.kept.tokens,
            shard_restarts=supervisor.restarts,
            signal=None if finished else signals[0],
        )
        if finished:
            parquet_out.publish(job, note)
        return outcome


def _check_paths(job: Job) -> None:
    """Before the slow steps."""
    has_results = size_of(job.out) > 0
    try:
        job.prompts.stat()
    except OSError as error:
        raise errors.UsageError(f"cannot read the prompts in {job.prompts}: {error.strerror}") from None
    if has_results and job.out.samefile(job.prompts):
        raise errors.UsageError(f"{job.out} exists, and is the file of prompts. Choose another -o")


def _attach(ledger: Ledger, name: str) -> Run | None:
    with suppress(errors.UnknownRun):
        return ledger.attach(name)
    return None


def _find_run(ledger: Ledger, job: Job) -> tuple[list[str], Run | None]:
    """The job's run, or the names to try for a new one.

    Without --run, a path is free for a new job once its last one has finished and the file is gone.
    """
    if job.run is not None:
        return [job.run], _attach(ledger, job.run)
    latest, free, numbers = None, list[str](), count(1)
    while len(free) < _SPARE_NAMES:
        name = job.name_from_out + ("" if (number := next(numbers)) == 1 else f"-{number}")
        run = _attach(ledger, name)
        latest, free = (run, []) if run else (latest, [*free, name])
    if latest is None or (latest.is_finished() and not size_of(job.out)):
        return free, None
    return [latest.name], latest


def _tokenizer(job: Job, saved: Plan | None, signals: list[int], note: Note) -> Tokenizer:
    """A new job's server that does not answer is more likely mistyped than restarting, and is not waited for."""
    is_quiet = True

    def on_wait(cause: str) -> None:
        nonlocal is_quiet
        if signals:
            raise errors.EngineUnreachable(
                "the job was stopped while its server was away. The same command continues it"
            )
        if saved and is_quiet:
            note(job.waiting_note(cause))
        is_quiet = False

    tokenizer = retrying(
        Retry(job.server_wait if saved else 0),  # a server that a saved job has used is known to exist
        lambda: open_tokenizer(job.model, job.endpoint, kind=job.server, wait=job.server_wait, on_wait=on_wait),
    )
    if saved and saved.started is None:
        tokenizer._follow_first_release()
    return tokenizer


def _open(
    url: str | None, job: Job, names: list[str], meta: dict[str, object], *, from_scratch: bool
) -> prefix_ledger.Job:
    """OUT is written from the ledger, so this job cannot go on without it. No weights learn from it."""

    def attempt(name: str) -> prefix_ledger.Job:
        return open_job(
            name,
            weight_version=None,
            fingerprint=False,
            required=True,
            shard=None,
            workers=job.shard_names,
            url=url,
            store=job.store,
            meta=meta,
            collect=job.collect,
            from_scratch=from_scratch,
        )

    for name in names[:-1]:
        with suppress(errors.WrongStore):
            return attempt(name)
    return attempt(names[-1])


@contextmanager
def _without_trainers_warnings() -> Iterator[None]:
    """A job that grows or starts over would be told that its weights roll back. `_opening` says what happens."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    (logger := logging.getLogger("prefix_ledger")).addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


def _receipt_after_fencing(run: Run, saved: Plan | None, plan: Plan) -> Receipt:
    now, receipt = saved_by(run)
    if now not in (saved, plan):
        raise errors.StaleLaunch(f"another process has just started or changed run {run.name}. Run the command again")
    return receipt


def _opening(run: Run, receipt: Receipt, total: int) -> str:
    if run.launch == 1 and not receipt.lines:
        return f"Run {run.name}: generating {total:,} results"
    reused = f", and reusing {run.kept.tokens:,} tokens of {run.kept.rollouts:,} more" * bool(run.kept.tokens)
    return f"Run {run.name}: continuing past {receipt.lines:,} of {total:,} results{reused}"


def wind_up(run: Run) -> None:
    """Finishes the run and releases its checkpoints, as far as that is not done, so that all its keys can go."""
    with suppress(errors.StaleLaunch):  # a rival is doing the same
        if not run.is_finished():
            run.finish()
        run.release_checkpoints()


@contextmanager
def _noting_signals(signals: list[int]) -> Iterator[None]:
    """The first signal asks for a stop. A second Ctrl-C does not wait for it."""

    def on_signal(number: int, frame: object) -> None:
        if signals and number == signal.SIGINT:
            raise KeyboardInterrupt
        signals.append(number)

    previous = {number: signal.signal(number, on_signal) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _explaining_a_fence(name: str) -> Iterator[None]:
    try:
        yield
    except errors.StaleLaunch as fence:
        raise errors.StaleLaunch(f"another process has taken over run {name}, or finished it", fence.details) from None
