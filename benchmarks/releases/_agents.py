"""Plays agents with whichever release its path leads to, and prints their turns a second and transactions a turn.

A turn is a call, its seal and a tool's stored result, and four turns make a rollout. No time goes on generating.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import secrets
import sys
import time

import psycopg

from prefix_ledger import AsyncLedger, AsyncShard
from prefix_ledger.postgres import schema

_WARM_UP_SECONDS = 1.0
_TOKENS = 64
# The server's own counter would add those of autovacuum.
_TRANSACTIONS = "SELECT count(DISTINCT xmin::text) FROM ledger_state.events"


class Agents:
    def __init__(self) -> None:
        self.turns = 0

    async def play(self, shard: AsyncShard, agent: int) -> None:
        for number in itertools.count():
            rollout, prompt = await shard.rollout(f"{shard.name}.{agent}.{number}"), list(range(16))
            for turn in range(4):
                call = await rollout.call(f"turn-{turn}", prompt, max_tokens=_TOKENS, weight_version=0)
                call.append(range(_TOKENS), [-0.5] * _TOKENS)
                prompt += (await call.seal("length")).ids
                prompt += await rollout.once(f"tool-{turn}", lambda: [1, 2, 3])
                self.turns += 1
            await rollout.complete()


async def measure(url: str, store: str, shards: int, runs: int, agents_a_shard: int, seconds: float) -> list[float]:
    """Each shard has a connection of its own, as it would on its own node."""
    schema.migrate(url)
    joined, names = [], [f"w{n}" for n in range(shards // runs)]
    for run in [secrets.token_hex(4) for _ in range(runs)]:
        ledgers = [await AsyncLedger.connect(url) for _ in names]
        await ledgers[0].start_or_restore(run, names, store, redo=True, weight_version=0)
        joined += [await each.join(run, name, flush_seconds="auto") for each, name in zip(ledgers, names, strict=True)]
    agents = Agents()
    tasks = [asyncio.create_task(agents.play(shard, n)) for shard in joined for n in range(agents_a_shard)]
    with psycopg.connect(url, autocommit=True) as sql:

        async def counts_after(pause: float) -> tuple[float, int, int]:
            for task in (await asyncio.wait(tasks, timeout=pause, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
            now, turns = time.monotonic(), agents.turns
            [(transactions,)] = sql.execute(_TRANSACTIONS)
            return now, turns, transactions

        before, after = await counts_after(_WARM_UP_SECONDS), await counts_after(seconds)
    elapsed, turns, transactions = (b - a for a, b in zip(before, after, strict=True))
    return [turns / elapsed, transactions / turns]


async def main() -> None:
    print(json.dumps(await measure(*json.loads(sys.argv[1]))), flush=True)
    os._exit(0)  # as in a crash, since winding down is not what is measured


if __name__ == "__main__":
    asyncio.run(main())
