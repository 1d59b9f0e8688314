"""What lingers: the packs that one long call keeps, and an idle collector's work for runs that are finished."""

from __future__ import annotations

import threading
import time

from benchmarks.harness import Bench, report
from prefix_ledger import CallRequest, Ledger
from prefix_ledger.gc import Collector, collect

_TOKENS, _TOKEN_BYTES = 500, 12


def _one_long_call(bench: Bench) -> None:
    store = bench.new_folder()
    with bench.database() as url, Ledger.connect(url) as ledger:
        job = ledger.start_or_restore("job", ["w0"], store)
        shard = ledger.join("job", "w0")
        [long] = shard.calls([CallRequest("long", "turn-0", [1], max_tokens=10**6)])
        for step in range(5):
            short = shard.rollouts([f"{step}.{n}" for n in range(255)])
            calls = shard.calls(CallRequest(each, "turn-0", [1], max_tokens=_TOKENS) for each in short)
            for call in (*calls, long):
                call.append([1] * _TOKENS, [0.0] * _TOKENS)
            shard.flush()
            shard.seal(dict.fromkeys(calls, "length"))
            shard.complete(short)
            job.retire(job.completed())
        collect(url)
        stored = sum(pack.stat().st_size for pack in store.glob("job/.packs/*"))
        report(
            "Store bytes against needed bytes, with one long call among short ones",
            [stored / long.tokens / _TOKEN_BYTES],
            "x",
        )


def _idle_cpu(url: str, interval: float) -> float:
    """The share of a core, over ten intervals once it has seen every run."""
    stop, last_pass = threading.Event(), [time.monotonic()]
    with Collector(url) as collector:
        options = {"interval": interval, "on_report": lambda _: last_pass.append(time.monotonic())}
        thread = threading.Thread(target=collector.watch, args=[stop], kwargs=options)
        thread.start()
        while len(last_pass) == 1 or time.monotonic() < last_pass[-1] + 2 * interval:
            time.sleep(interval)
        before = time.process_time()
        time.sleep(10 * interval)
        spent = time.process_time() - before
        stop.set()
        thread.join()
    return spent / (10 * interval)


def run(bench: Bench) -> None:
    _one_long_call(bench)
    few, many, interval = bench.size((10, 200, 2), (1, 2, 0.05))
    costs = []
    with bench.database() as url, Ledger.connect(url) as ledger:
        for more in (few, many - few):
            for _ in range(more):
                ledger.start_or_restore(bench.new_name(), ["w0"], bench.folder / "stores").finish()
            collect(url)
            costs.append(_idle_cpu(url, interval))
    detail = f"{costs[1]:.2%} of a core against {costs[0]:.2%}"
    report(f"An idle collector with {many} finished runs, against {few}", [costs[1] / costs[0]], "x the CPU", detail)
