"""Try a bucket before giving it to a job: cut a call, restore it from the bucket, and collect it.

python examples/s3_store.py s3://my-bucket/prefixes
"""

import sys
import uuid

from prefix_ledger import Ledger, LedgerError
from prefix_ledger.gc import collect

TOKENS = list(range(256))


def open_call(ledger, name, store):
    """The same before and after a crash."""
    run = ledger.start_or_restore(name, ["w0"], store)
    run.admit("trial", shard="w0")
    shard = ledger.join(name, "w0", launch=run.launch)
    [rollout] = shard.rollouts()
    return run, shard, rollout.call("turn-0", [1, 2, 3], max_tokens=1024)


def main(store):
    name = f"trial-{uuid.uuid4().hex[:12]}"
    with Ledger.connect() as ledger:
        run, shard, call = open_call(ledger, name, store)
        call.append(TOKENS, [-0.5] * len(TOKENS))
        checkpoint = run.prepare(weight_version=0)
        shard.contribute(checkpoint)
        checkpoint.commit()

        run, shard, call = open_call(ledger, name, store)
        if call.ids != TOKENS:
            sys.exit("The prefix did not come back")
        print(f"Run {name} restored {call.tokens} tokens from the bucket")
        run.finish()
        run.restored.release()

    [report] = collect(run=name)
    if report.problems:
        sys.exit(f"The collector met problems: {report.problems}")
    print(f"Collected {report.bytes_freed} bytes. A job can use store={store!r}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(sys.argv[1])
    except LedgerError as error:
        sys.exit(str(error))
