"""Two shards as Ray actors. One crashes in mid-call, Ray restarts it, and it continues from its prefix.

python examples/ray_shards.py /tmp/ray-example-store
"""

import os
import sys
import uuid

import ray

from prefix_ledger import Ledger
from prefix_ledger.integrations.ray import ShardActors


def work(shard):
    """The same code runs in each life of the actor."""
    (rollout,) = shard.rollouts()
    call = rollout.call("turn-0", [1, 2, 3], {}, max_tokens=64, weight_version=0)
    found = call.tokens
    while call.remaining:
        call.append([call.tokens], [-0.5])
        if (shard.name, shard.incarnation, call.tokens) == ("w0", 1, 32):
            shard.flush()
            os._exit(1)
    call.seal("length")
    rollout.complete()
    return f"{shard.name}, life {shard.incarnation}: continued from {found} tokens"


def main(store):
    if "RAY_ADDRESS" in os.environ:
        ray.init()
    else:
        ray.init(num_cpus=2, include_dashboard=False)
    with Ledger.connect() as ledger:
        run = ledger.start_or_restore(f"ray-example-{uuid.uuid4().hex[:8]}", ["w0", "w1"], store)
        for shard in run.shards:
            run.admit(f"story-{shard}", shard)
        with ShardActors(ledger, run, work) as actors:
            print(*sorted(actors.results().values()), sep="\n")
        for trajectory in run.read(run.completed()):
            print(f"{trajectory.name} has {trajectory.calls[0].tokens} tokens")
        run.finish()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
