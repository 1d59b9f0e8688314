"""Keep a call's tokens in TransferQueue. Run it twice: the queue dies with each run, and the prefix comes back.

python examples/transferqueue_store.py /tmp/tq-snapshots
"""

import os
import sys
from pathlib import Path

import ray
import transfer_queue

from prefix_ledger import Ledger
from prefix_ledger.gc import collect


def main(snapshots):
    if "RAY_ADDRESS" in os.environ:
        ray.init()
    else:
        ray.init(num_cpus=4, include_dashboard=False)  # TransferQueue's three actors each reserve a CPU
    transfer_queue.init()

    with Ledger.connect() as ledger:
        run = ledger.start_or_restore("tq-example", ["w0"], store=f"tq://{snapshots}")  # loads the head's snapshot
        run.admit("story", "w0")
        shard = ledger.join(run.name, "w0", launch=run.launch)
        (rollout,) = shard.rollouts()
        call = rollout.call("turn-0", [1, 2, 3], {}, max_tokens=1_000_000, weight_version=0)
        print(f"Launch {run.launch} found {call.tokens} tokens")
        call.append(list(range(call.tokens, call.tokens + 8)), [-0.5] * 8)

        checkpoint = run.prepare(weight_version=0)
        shard.contribute(checkpoint)
        checkpoint.commit()  # takes the snapshot first
        print(f"Checkpoint {checkpoint.number} holds {call.tokens}")
    collect(run=run.name)  # removes the snapshots of released checkpoints, too


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute())
