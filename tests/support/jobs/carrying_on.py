"""The README's loop with its defaults, in a process of its own. It does one step for each line of its input."""

import json
import sys
import time

import numpy as np

from prefix_ledger import open_job

weights = np.ones(300)
with open_job("job", weights={"w": weights}, store=sys.argv[1]) as job:
    for step, _ in enumerate(sys.stdin):
        started, batch = time.monotonic(), job.rollouts(f"{step}.{i}" for i in range(2))
        for rollout in batch:
            call = rollout.call("turn-0", [1, 2], max_tokens=4, weight_version=step)
            call.append([int(weights.sum())] * 4, [-1.0] * 4)
            weights += rollout.once("reward", lambda call=call: call.seal("length").ids[0] % 7 + 1)
        job.retire(batch)
        if step % 2:
            with job.checkpoint(step + 1):
                pass
        print(json.dumps({"sum": weights.sum(), "seconds": time.monotonic() - started, **job.metrics()}), flush=True)
    job.finish()
