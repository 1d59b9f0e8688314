"""One launch of a job on TransferQueue, which stops where it is told to and waits to be killed.

python -m tests.support.jobs.tq_job URL STORE
"""

import json
import os
import sys
import time

from prefix_ledger import Ledger
from prefix_ledger.engines.noise import mix

ROLLOUTS = {"w0": ["a", "b"], "w1": ["c"]}
LENGTH = 40


def start_queue(units):
    import ray
    import transfer_queue
    from omegaconf import OmegaConf

    ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False)
    transfer_queue.init(OmegaConf.create({"backend": {"SimpleStorage": {"num_data_storage_units": units}}}))


def open_call(rollout):
    return rollout.call("turn-0", list(rollout.name.encode()), {}, max_tokens=LENGTH, weight_version=0)


def generate(rollout, call, until):
    """Each token depends on all before it, so that any slip shows. It gives the number generated."""
    before = call.tokens
    while call.tokens < until:
        state = 0
        for token in [*rollout.name.encode(), *call.ids]:
            state = mix(state, token)
        call.append([state % 50_000], [-(state % 1000) / 256])
    return call.tokens - before


class Job:
    def __init__(self, ledger, store, name="job", **target):
        self.run = ledger.start_or_restore(name, ROLLOUTS, store, keep=1, **target)
        self.shards = [ledger.join(name, shard, launch=self.run.launch) for shard in ROLLOUTS]
        for shard, names in ROLLOUTS.items():
            self.run.admit(names, shard)
        self.rollouts = {rollout.name: rollout for shard in self.shards for rollout in shard.rollouts()}
        self.calls = {}

    def advance(self, **lengths):
        """Gives the tokens that each call had already."""
        found = {}
        for name, length in lengths.items():
            rollout = self.rollouts[name]
            call = self.calls[name] = self.calls.get(name) or open_call(rollout)
            found[name] = call.tokens
            generate(rollout, call, length)
            if length == LENGTH:
                call.seal("length")
                rollout.complete()
        for shard in self.shards:
            shard.flush()
        return found

    def prepare(self, **options):
        checkpoint = self.run.prepare(0, **options)
        for shard in self.shards:
            shard.contribute(checkpoint, state=f"{shard.name} at {checkpoint.number}".encode())
        return checkpoint

    def outputs(self):
        done = self.run.read(self.run.completed())
        return {each.name: [list(each.calls[0].ids), list(each.calls[0].logprobs)] for each in done}


def main(url, store):
    from prefix_ledger.gc import collect

    start_queue(units=1)
    job = Job(Ledger.connect(url), store)
    if job.run.launch == 1:
        job.advance(a=10, b=12, c=14)
        job.prepare().commit()
        found = job.advance(a=15, b=LENGTH)
    else:
        # `a` is restored and in flight at the successor, `b` is sealed, and nobody has asked for `c` yet.
        found = job.advance(a=22, b=LENGTH)
        job.prepare().commit()
        job.advance(a=30)
    (report,) = collect(url, "job")
    print(json.dumps({"found": found, "problems": list(report.problems)}), flush=True)
    time.sleep(3600)


if __name__ == "__main__":
    main(*sys.argv[1:])
