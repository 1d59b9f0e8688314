"""Concurrent asyncio callers that each seal durably, against NeMo Gym's file ledger. It needs Gym's Python."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Iterable

from nemo_gym.token_id_capture.lineage import FileLineageStore
from nemo_gym.token_id_capture.staging.records import CallRecord, CaptureLedgerCommit

from benchmarks.harness import Bench, report_speed
from benchmarks.traffic import TOKENS
from prefix_ledger import AsyncLedger


def _commit(rollout: str) -> CaptureLedgerCommit:
    digests = dict.fromkeys(("digest", "extras_digest", "chain_hash", "cumulative_hash"), "a" * 64)
    lengths = {"prev_len": 0, "delta_len": TOKENS, "cum_len": TOKENS}
    names = {"model_call_id": "turn-0", "staging_key": f"{rollout}/turn-0", "response_id": "response"}
    return CaptureLedgerCommit(
        rollout_id=rollout,
        record=CallRecord(**names, **lengths, **digests, weight_version=0, mode="text"),
        request_items=[{"role": "user", "content": "question"}],
        response_items=[{"role": "assistant", "content": "answer"}],
    )


async def _timed_together(callers: Iterable[Awaitable[object]]) -> float:
    started = time.perf_counter()
    await asyncio.gather(*callers)
    return time.perf_counter() - started


async def _compare(bench: Bench, url: str) -> None:
    count, rounds = bench.size((1000, 9), (20, 1))
    gym = FileLineageStore(bench.new_folder())
    ours, theirs = [], []
    async with await AsyncLedger.connect(url) as ledger:
        job = await ledger.start_or_restore("job", ["w0"], bench.new_folder())
        shard = await ledger.join("job", "w0", flush_seconds=3600)
        for turn in range(rounds + 1):
            names = await job.admit([f"step{turn}-{number}" for number in range(count)], "w0")
            rollouts = await shard.rollouts(only_new=True)
            calls = await asyncio.gather(*(each.call("turn-0", range(64), max_tokens=TOKENS) for each in rollouts))
            for call in calls:
                call.append(range(TOKENS), [-0.5] * TOKENS)
            ours.append(await _timed_together(call.seal("length") for call in calls))
            commits = [_commit(name) for name in names]
            theirs.append(await _timed_together(map(gym.record, commits)))
    report_speed(f"{count:,} concurrent seals, against Gym's FileLineageStore.record", ours[1:], theirs[1:], count)


def run(bench: Bench) -> None:
    with bench.database() as url:
        asyncio.run(_compare(bench, url))
