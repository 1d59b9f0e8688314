"""What the client costs its caller: memory, stalls of the event loop, very long calls, and start-up."""

from __future__ import annotations

import asyncio
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Awaitable
from functools import partial

from benchmarks.harness import Bench, in_turn, report, report_cost, timed
from benchmarks.traffic import TOKENS
from prefix_ledger import AsyncLedger, CallRequest, Ledger

_IDS, _LOGPROBS = list(range(TOKENS)), [-0.5] * TOKENS


def _memory(bench: Bench, ledger: Ledger, count: int) -> None:
    name = bench.new_name()
    ledger.start_or_restore(name, ["w0"], bench.new_folder()).admit(map(str, range(count)), "w0")
    with ledger.join(name, "w0", flush_seconds=3600) as shard:
        tracemalloc.start()
        calls = shard.calls(CallRequest(each, "turn-0", range(128), max_tokens=4096) for each in shard.rollouts())
        used = [tracemalloc.get_traced_memory()[0]]
        for _ in range(2):
            for call in calls:
                call.append(_IDS, _LOGPROBS)
            used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        ledger.attach(name).finish()
    report(f"Client memory per buffered token, at {count:,} calls", [(used[2] - used[1]) / count / TOKENS], "bytes")
    what = f"Client memory for {count:,} calls, each of 128 prompt and {2 * TOKENS} generated tokens"
    report(what, [used[2] / 2**20], "MiB", f"{used[0] / count:,.0f} bytes a call before its first token")


async def _longest_stall(work: Awaitable[object]) -> float:
    task, longest = asyncio.ensure_future(work), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before)
    task.result()
    return longest * 1000


async def _stalls(bench: Bench, url: str) -> None:
    count, rounds = bench.size((8192, 7), (16, 1))
    flushes, contributions = [], []
    async with await AsyncLedger.connect(url) as ledger:
        job = await ledger.start_or_restore("stalls", ["w0"], bench.new_folder())
        await job.admit(map(str, range(count)), "w0")
        shard = await ledger.join("stalls", "w0", flush_seconds=3600)
        rollouts = await shard.rollouts()
        calls = await shard.calls(CallRequest(each, "turn-0", range(128), max_tokens=10**6) for each in rollouts)
        for turn in range(2 * rounds):
            for call in calls:
                call.append(_IDS, _LOGPROBS)
            if turn % 2:
                checkpoint = await job.prepare(0)
                contributions.append(await _longest_stall(shard.contribute(checkpoint)))
                await checkpoint.commit()
            else:
                flushes.append(await _longest_stall(shard.flush()))
    report(f"Longest stall of the event loop in a flush of {count:,} calls", flushes, "ms")
    report(f"Longest stall of the event loop in a checkpoint of {count:,} calls", contributions, "ms")


def _long_call(bench: Bench, ledger: Ledger, chunks: int) -> tuple[list[float], float]:
    """The seconds of each cut, and those per chunk of restoring and sealing the call."""
    name = bench.new_name()
    job = ledger.start_or_restore(name, ["w0"], bench.new_folder())
    job.admit("a", "w0")
    shard = ledger.join(name, "w0")
    call, cuts = shard.rollouts()[0].call("turn-0", range(128), max_tokens=10**6), []
    for _ in range(chunks):
        call.append(_IDS[:200], _LOGPROBS[:200])
        cuts.append(timed(shard.flush))
    checkpoint = job.prepare(0)
    shard.contribute(checkpoint)
    checkpoint.commit()
    ledger.start_or_restore(name, ["w0"])
    [rollout] = ledger.join(name, "w0").rollouts()
    return cuts, timed(lambda: rollout.call("turn-0", range(128), max_tokens=10**6).seal("stop")) / chunks


def _long_calls(bench: Bench, ledger: Ledger) -> None:
    chunks, rounds = bench.size((1000, 3), (20, 1))
    tenth = chunks // 10
    long, short = in_turn(rounds, *(partial(_long_call, bench, ledger, count) for count in (chunks, tenth)))
    last, first = ([statistics.median(cuts[part]) for cuts, _ in long] for part in (slice(-tenth, None), slice(tenth)))
    report_cost(
        f"The last cuts of a call of {200 * chunks:,} tokens in {chunks:,} chunks, against its first", last, first
    )
    what = f"Restoring and sealing that call, per chunk, against one of {tenth} chunks"
    report_cost(what, [seconds for _, seconds in long], [seconds for _, seconds in short])


def run(bench: Bench) -> None:
    command = [sys.executable, "-m", "prefix_ledger.cli", "--help"]
    [seconds] = in_turn(
        bench.size(9, 1), lambda: timed(lambda: subprocess.run(command, capture_output=True, check=True))
    )
    report("`prefix-ledger --help`", [1000 * each for each in seconds], "ms")
    with bench.database() as url, Ledger.connect(url) as ledger:
        asyncio.run(_stalls(bench, url))
        _long_calls(bench, ledger)
        for count in bench.size((8192, 65_536), (16,)):
            _memory(bench, ledger, count)
