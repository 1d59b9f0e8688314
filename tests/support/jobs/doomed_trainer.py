"""`python doomed_trainer.py POINT VERSION ARGS...` runs examples/train.py, and kills it in that version's checkpoint.

At `saved`, the weights are durable and every shard has contributed. At `unanswered` no shard has.
"""

import os
import signal
import sys
from pathlib import Path


def main(point, version):
    sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "examples"))
    import train

    from prefix_ledger import Checkpoint

    def die_at(method):
        def dying(checkpoint, **options):
            if checkpoint.weight_version == version:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(checkpoint, **options)

        return dying

    def learn_without_shards(trainer, names, learn=train.Trainer.learn):
        if trainer.step + 1 == version:
            trainer.stop_shards()
        learn(trainer, names)

    if point == "saved":
        Checkpoint.commit = die_at(Checkpoint.commit)
    else:
        Checkpoint.wait, train.Trainer.learn = die_at(Checkpoint.wait), learn_without_shards
    return train.main()


if __name__ == "__main__":
    sys.exit(main(sys.argv.pop(1), int(sys.argv.pop(1))))
