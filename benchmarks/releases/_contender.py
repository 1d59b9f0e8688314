"""Does timed work on request, with whichever release and `benchmarks.traffic` its path leads to.

It reads a method's name and arguments from each line of its input, and prints the result as a line of JSON.
"""

from __future__ import annotations

import json
import sys
from array import array
from pathlib import Path

from benchmarks.harness import timed
from benchmarks.traffic import TOKENS, Traffic
from prefix_ledger import CallRequest, Ledger
from prefix_ledger.gc import collect
from prefix_ledger.postgres import schema

_IDS, _LOGPROBS = array("I", range(TOKENS)), array("d", [-0.5] * TOKENS)


class Contender:
    def __init__(self, url: str, store: str) -> None:
        schema.migrate(url)
        self._url, self._store, self._ledger = url, Path(store), Ledger.connect(url)
        self._traffic = Traffic(url, "job", self._store)

    def open_shard(self, calls: int) -> None:
        run = self._ledger.start_or_restore("shard", ["w0"], self._store)
        run.admit([f"pass0.prompt{n // 8}.{n % 8}" for n in range(calls)], "w0")
        self._shard = self._ledger.join("shard", "w0", flush_seconds=3600)
        requests = (CallRequest(each, "turn-0", range(128), max_tokens=10**6) for each in self._shard.rollouts())
        self._calls = self._shard.calls(requests)

    def flush(self) -> float:
        for call in self._calls:
            call.append(_IDS, _LOGPROBS)
        return timed(self._shard.flush)

    def close_shard(self) -> None:
        self._shard.close()
        del self._shard, self._calls

    def collect(self, calls: int, flushes: int) -> float:
        traffic = self._traffic
        traffic.open_calls(calls)
        for _ in range(flushes):
            getattr(traffic, "flush", traffic.send)(traffic.cuts())  # the first release has only `send`
        traffic.retire()
        reports = []
        seconds = timed(lambda: reports.extend(collect(self._url, "job")))
        if reports[0].keys_freed != calls * flushes:
            raise RuntimeError(f"the collector freed {reports[0].keys_freed} of {calls * flushes} keys")
        return seconds


if __name__ == "__main__":
    contender = Contender(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(contender, method)(*arguments)), flush=True)
