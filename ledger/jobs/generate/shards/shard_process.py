"""The program that `ProcessPool` runs for each shard. Its arguments only label it in a list of processes."""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path

from prefix_ledger.engines import Engine
from prefix_ledger.jobs.generate.meter import METER_VARIABLE, Meter, metered
from prefix_ledger.jobs.generate.shards.pool import News, Orders, Work
from prefix_ledger.jobs.generate.shards.worker import OnWait, engine_for, work
from prefix_ledger.runtime.cycle_collector import allow_pauses


def _listen(inbox: queue.SimpleQueue[Work]) -> None:
    """The pipe closes when the job's process ends, however it ends."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    os._exit(1)


def _engine(orders: Orders, on_wait: OnWait) -> Engine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shares = orders.job.shards > 1 and "OMP_NUM_THREADS" not in os.environ
    engine = engine_for(orders, on_wait, max(cores // orders.job.shards, 1) if shares else None)
    folder = os.environ.get(METER_VARIABLE)
    return metered(engine, Meter(Path(folder))) if folder else engine


def main() -> None:
    allow_pauses()
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the pipe

    def tell(news: News) -> None:
        pipe.write(pickle.dumps(news))  # in one call, so that two threads' news cannot mix
        pipe.flush()

    inbox: queue.SimpleQueue[Work] = queue.SimpleQueue()
    with suppress(EOFError, BrokenPipeError):
        orders = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_listen, args=[inbox], daemon=True).start()
        work(orders, None, inbox, tell, _engine)
    os._exit(0)  # the listener holds standard input, which a normal exit would wait for


if __name__ == "__main__":
    main()
