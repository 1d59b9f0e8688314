"""Stages the incident that docs/operations/post-mortem.md looks into: `python examples/incident.py STORE_FOLDER`.

One process plays a trainer and two shards. A "crash" drops the handles and starts again, which is all that the
ledger sees of a real one.
"""

from __future__ import annotations

import sys
import time

from prefix_ledger import Ledger, Run, Shard
from prefix_ledger.gc import collect

RUN = "incident"
SHARDS = ("w0", "w1")
TOKENS = 200
TOKENS_A_FLUSH = 20


def launch(ledger: Ledger, weights: int, learning_rate: float) -> tuple[Run, list[Shard]]:
    run = ledger.start_or_restore(
        RUN, SHARDS, sys.argv[1], redo=True, weight_version=weights, fingerprint={"learning_rate": learning_rate}
    )
    return run, [join(ledger, run, name) for name in SHARDS]


def join(ledger: Ledger, run: Run, name: str) -> Shard:
    return ledger.join(RUN, name, launch=run.launch, flush_seconds=3600)


def batch(step: int, shard: Shard) -> list[str]:
    return [f"step{step}.{shard.name}.{number}" for number in range(4)]


def generate(shards: list[Shard], step: int, until: int = TOKENS) -> None:
    """Takes each of the step's calls to `until` tokens, from wherever it stands."""
    calls = [
        rollout.call("answer", [1, 2, 3], max_tokens=TOKENS, weight_version=step)
        for shard in shards
        for rollout in shard.rollouts(batch(step, shard))
    ]
    while going := [call for call in calls if len(call.ids) < until]:
        time.sleep(0.03)
        for call in going:
            call.append([7] * TOKENS_A_FLUSH, [-0.5] * TOKENS_A_FLUSH)
        for shard in shards:
            shard.flush()
    for call in calls:
        if not (call.done or call.remaining):
            call.seal("length", complete=True)


def train(run: Run, shards: list[Shard], step: int) -> None:
    generate(shards, step)
    run.retire([name for shard in shards for name in batch(step, shard)])
    collect(run=RUN)


def main() -> None:
    with Ledger.connect() as ledger:
        run, shards = launch(ledger, weights=0, learning_rate=1e-5)
        train(run, shards, 0)
        train(run, shards, 1)
        generate(shards, 2, until=100)

        run, shards = launch(ledger, weights=0, learning_rate=1e-5)  # the first crash
        for step in range(3):
            train(run, shards, step)
        generate(shards, 3, until=40)
        checkpoint = run.prepare(3)
        shards[0].contribute(checkpoint)
        generate(shards[:1], 3, until=180)  # w1 has died, and w0 works on
        time.sleep(1)
        shards[1] = join(ledger, run, "w1")
        shards[1].contribute(checkpoint)
        checkpoint.commit()
        generate(shards[1:], 3, until=60)

        run, shards = launch(ledger, weights=3, learning_rate=5e-6)  # the second crash
        train(run, shards, 3)
        generate(shards, 4, until=60)


if __name__ == "__main__":
    main()
