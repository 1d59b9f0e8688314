"""One life of one shard: an engine's loop, with the ledger's client around it."""

from __future__ import annotations

import queue
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from prefix_ledger import Call, CallRequest, Ledger, Retry, Rollout, Shard, errors
from prefix_ledger.engines import Engine, Output, Request, noise_seed, open_engine
from prefix_ledger.jobs.generate.shards.pool import Advanced, Ended, Failed, News, Orders, Ready, Work

T = TypeVar("T")

DRAIN_SECONDS = 30.0
_POLL_SECONDS = 0.1  # how soon a shard sees a checkpoint, or that it is fenced
_CALL = "completion"


def engine_for(orders: Orders, threads: int | None = None) -> Engine:
    job = orders.job
    return open_engine(job.model, job.endpoint, kind=job.server, capacity=job.concurrency, threads=threads)


def work(
    orders: Orders,
    url: str | None,
    inbox: queue.SimpleQueue[Work],
    tell: Callable[[News], None],
    make_engine: Callable[[Orders], Engine] = engine_for,
) -> None:
    """Generates until the job's last checkpoint. The last thing told is `Failed` or `Ended`."""
    try:
        with patiently(lambda: Ledger.connect(url, poll_seconds=_POLL_SECONDS)) as ledger:
            shard = patiently(lambda: ledger.join(orders.run, orders.shard, launch=orders.launch))
            shard.watch()  # already, so that loading a model holds up no checkpoint
            with make_engine(orders) as engine:
                if engine.identity != orders.model_identity:
                    raise errors.UsageError(f"the model was {orders.model_identity}, and is now {engine.identity}")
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


def patiently(action: Callable[[], T]) -> T:
    """For a first contact, which the client does not retry, with a database or store that is known to exist."""
    pause_after = Retry().pauses()
    while True:
        try:
            return action()
        except (errors.DatabaseUnreachable, errors.StoreUnreachable) as error:
            time.sleep(pause_after(error))


class _Loop:
    def __init__(
        self, orders: Orders, shard: Shard, engine: Engine, inbox: queue.SimpleQueue[Work], tell: Callable[[News], None]
    ) -> None:
        self._job, self._shard, self._engine, self._inbox, self._tell = orders.job, shard, engine, inbox, tell
        self._waiting: Work = {}
        self._rollouts: dict[str, Rollout] = {}
        self._calls: dict[str, Call] = {}

    def run(self) -> None:
        while not self._shard.draining:
            _ = self._shard.checkpoint_due  # raises once this shard is fenced, even if it is idle
            self._receive(wait=not (self._engine.active or self._waiting))
            self._start_calls()
            try:
                outputs = self._engine.step()
            except errors.LedgerError as error:
                self._tell(Failed(error, draining=True))
                return
            self._record(outputs)

    def _receive(self, *, wait: bool) -> None:
        arrived: Work = {}
        with suppress(queue.Empty):
            while True:
                arrived.update(self._inbox.get(wait and not arrived, _POLL_SECONDS))
        if arrived:
            self._waiting.update(arrived)
            self._rollouts.update((rollout.name, rollout) for rollout in self._shard.rollouts(only_new=True))

    def _start_calls(self) -> None:
        """Oldest first, which puts restored prefixes first and lets OUT grow."""
        if not (self._engine.free and self._waiting):
            return
        names = sorted(self._waiting, key=self._job.place)[: self._engine.free]
        prompts = {name: self._waiting.pop(name) for name in names}
        sealed = []
        for name, call in zip(names, self._shard.calls(map(self._request, names, prompts.values())), strict=True):
            if call.done:
                sealed.append(name)
                continue
            self._calls[name] = call
            seed = noise_seed(self._job.seed, name)
            self._engine.add(Request(name, prompts[name], call.ids, call.remaining, self._job.temperature, seed))
        self._complete(sealed, tokens=0)

    def _request(self, name: str, prompt: list[int]) -> CallRequest:
        job, engine = self._job, self._engine
        # With the end-of-sequence ids, a restored prefix whose budget ends on one is sealed as `stop`, not `length`.
        sampling = {"temperature": job.temperature, "eos_token_id": sorted(engine.tokenizer.eos_ids)}
        if "seed" in engine.continues:
            sampling["seed"] = job.seed
        return CallRequest(
            self._rollouts[name], _CALL, prompt, sampling, max_tokens=job.max_tokens, continues=engine.continues
        )

    def _record(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._calls[output.key].append(output.ids, output.logprobs)
        ended = {output.key: output.finish_reason for output in outputs if output.finish_reason}
        if ended:
            self._shard.seal({self._calls.pop(name): reason for name, reason in ended.items()})
        self._complete(list(ended), tokens=sum(len(output.ids) for output in outputs))

    def _complete(self, names: list[str], tokens: int) -> None:
        if names:
            self._shard.complete([self._rollouts.pop(name) for name in names])
        if names or tokens:
            self._tell(Advanced(tokens, names))
