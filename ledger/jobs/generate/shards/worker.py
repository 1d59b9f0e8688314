"""One life of one shard: an engine's loop, with the ledger's client around it."""

from __future__ import annotations

import queue
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from prefix_ledger import Call, CallRequest, Ending, Invitation, Retry, Rollout, Shard, errors, join_job
from prefix_ledger.engines import Engine, Output, Request, noise_seed, open_engine
from prefix_ledger.engines.servers import witness
from prefix_ledger.engines.tokenizer import stop_at_end
from prefix_ledger.jobs.generate.settings import SHAPING
from prefix_ledger.jobs.generate.shards.finisher import Finisher
from prefix_ledger.jobs.generate.shards.pool import Advanced, Ended, Failed, News, Orders, Ready, Task, Waiting, Work
from prefix_ledger.runtime.retry import retrying
from prefix_ledger.runtime.threads import all_waiting

OnWait = Callable[[str], None]

DRAIN_SECONDS = 30.0
MOST_FAILURES_IN_A_ROW = 100  # prompts, with no token between them: then the fault is the job's, and not a row's
_POLL_SECONDS = 0.1  # how soon a shard sees a checkpoint, or that it is fenced
_CALL = "completion"


def engine_for(orders: Orders, on_wait: OnWait, threads: int | None = None) -> Engine:
    job = orders.job
    options: dict[str, Any] = {"kind": job.server, "capacity": job.concurrency, "threads": threads}
    # An engine soon gives up a first contact, but this server is known to exist.
    connect = partial(open_engine, job.model, job.endpoint, wait=job.server_wait, on_wait=on_wait, **options)
    engine = retrying(Retry(job.server_wait), connect)
    if orders.first_release:
        engine.tokenizer._follow_first_release()
    return engine


def work(
    orders: Orders,
    url: str | None,
    inbox: queue.SimpleQueue[Work],
    tell: Callable[[News], None],
    make_engine: Callable[[Orders, OnWait], Engine] = engine_for,
) -> None:
    """Generates until the job's last checkpoint. The last thing told is `Failed` or `Ended`.

    A served engine has news too, so `tell` is also called from that engine's thread.
    """
    try:
        invitation = Invitation(orders.run, orders.launch, url, required=True, poll_seconds=_POLL_SECONDS)
        # It joins before it loads a model, which would otherwise hold up a checkpoint.
        with retrying(Retry(), lambda: join_job(invitation, orders.shard)) as worker:
            shard = worker.shard
            with make_engine(orders, lambda cause: tell(Waiting(cause))) as engine:
                if engine.identity != orders.model_identity:
                    raise errors.UsageError(f"the model was {orders.model_identity}, and is now {engine.identity}")
                if not witness.agree(orders.witness, engine.tokenizer._witness):
                    raise errors.UsageError("the server now has other weights under the same name")
                _promise_to_drain(shard)
                tell(Ready(engine.capacity))
                _Loop(orders, shard, engine, inbox, tell).run()
                shard.drain(DRAIN_SECONDS)
        tell(Ended("was told to stop"))
    except errors.LedgerError as error:
        tell(Failed(error))
    except Exception as error:  # another library's text may quote a prompt
        place = traceback.extract_tb(error.__traceback__)[-1]
        tell(Ended(f"raised {type(error).__name__} at {place.filename}:{place.lineno}"))


def _promise_to_drain(shard: Shard) -> None:
    """From now on `watch` leaves a last checkpoint to `drain`, which comes after the last token."""
    if threading.current_thread() is threading.main_thread():
        shard.flush_on_sigterm()
    else:  # only the main thread may take a signal, and a drain with no wait is the same promise
        shard.drain(0)


class _Loop:
    def __init__(
        self, orders: Orders, shard: Shard, engine: Engine, inbox: queue.SimpleQueue[Work], tell: Callable[[News], None]
    ) -> None:
        self._job, self._shard, self._engine, self._inbox, self._tell = orders.job, shard, engine, inbox, tell
        self._waiting: Work = {}
        self._rollouts: dict[str, Rollout] = {}
        self._calls: dict[str, Call] = {}
        self._failing: set[str] = set()  # the prompts that have failed since the last token
        self._finisher = Finisher(shard, tell)

    def run(self) -> None:
        with self._finisher:
            self._generate()

    def _generate(self) -> None:
        while not self._shard.draining:
            self._finisher.raise_failure()
            _ = self._shard.checkpoint_due  # raises once this shard is fenced, even if it is idle
            self._receive(wait=not (self._engine.active or self._waiting))
            self._start_calls()
            try:
                outputs = self._engine.step()
            except errors.LedgerError as error:
                if not self._fail_alone(error):
                    self._tell(Failed(error, draining=True))
                    return
            else:
                self._record(outputs)

    def _fail_alone(self, error: errors.LedgerError) -> bool:
        """False if the whole job has to stop."""
        if (name := error.details.get("request")) is None:
            return False
        self._failing.add(name.partition(".")[0])
        if len(self._failing) >= MOST_FAILURES_IN_A_ROW:
            return False
        self._give_up(self._calls.pop(name).rollout, "error", error.message)
        return True

    def _give_up(self, rollout: Rollout, finish_reason: str, cause: str) -> None:
        rollout.complete({"finish_reason": finish_reason, "error": cause}, calls=[])
        self._tell(Advanced(0, [rollout.name]))

    def _receive(self, *, wait: bool) -> None:
        arrived = {name: task for work in all_waiting(self._inbox, _POLL_SECONDS * wait) for name, task in work.items()}
        if arrived:
            self._waiting.update(arrived)
            self._rollouts.update((rollout.name, rollout) for rollout in self._shard.rollouts(only_new=True))

    def _start_calls(self) -> None:
        """Oldest first, which puts restored prefixes first and lets OUT grow."""
        if not (self._engine.free and self._waiting):
            return
        names = sorted(self._waiting, key=lambda name: self._waiting[name].place)[: self._engine.free]
        tasks = {}
        for name in names:
            if (task := self._waiting.pop(name)).skipped:
                self._give_up(self._rollouts.pop(name), "skipped", task.skipped)
            else:
                tasks[name] = task
        for (name, task), call in zip(tasks.items(), self._open_calls(tasks), strict=True):
            if call.done:
                self._finisher.add({call: None})
                continue
            self._calls[name] = call
            settings = self._job.sampling(task.settings)
            seed, shaping = noise_seed(settings["seed"], name), {each: settings[each] for each in SHAPING}
            self._engine.add(
                Request(name, task.prompt, call.ids, call.remaining, settings["temperature"], seed, **shaping)
            )

    def _open_calls(self, tasks: Work) -> list[Call]:
        requests = [self._request(name, task) for name, task in tasks.items()]
        try:
            return self._shard.calls(requests)
        except errors.AdmissionMismatch:
            # The job's settings were checked, so a chat template has printed a date that could not be held still.
            return self._shard.calls(replace(request, on_mismatch="restart") for request in requests)

    def _request(self, name: str, task: Task) -> CallRequest:
        engine, sampling = self._engine, self._job.sampling(task.settings)
        # With the end-of-sequence ids, a restored prefix whose budget ends on one is sealed as `stop`, not `length`.
        sampling["eos_token_id"] = sorted(engine.tokenizer.eos_ids)
        if self._job.endpoint:  # whether a server continues a seed can change with its next start
            del sampling["seed"]

        def ending(ids: list[int]) -> Ending | None:
            stop = stop_at_end(engine.tokenizer, [*task.prompt, *ids], len(ids), sampling["stop"])
            return None if stop is None else Ending("stop")

        return CallRequest(
            self._rollouts.pop(name),
            _CALL,
            task.prompt,
            sampling,
            max_tokens=sampling.pop("max_tokens"),
            weight_version=0,
            continues=engine.continues,
            ending=ending if sampling["stop"] else None,
        )

    def _record(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._calls[output.key].append(
                output.ids, output.logprobs, last=output.finish_reason not in (None, "length")
            )
        if outputs:
            self._failing.clear()
            self._tell(Advanced(sum(len(output.ids) for output in outputs), []))
        self._finisher.add({self._calls.pop(each.key): each.finish_reason for each in outputs if each.finish_reason})
