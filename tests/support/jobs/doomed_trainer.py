"""`python doomed_trainer.py POINT VERSION ARGS...` runs examples/train.py, and kills it at that weight version.

At `saved` the weights are durable and their checkpoint is not committed. At `learned` they are only in memory.
"""

import os
import signal
import sys
from pathlib import Path


def main(point, version):
    sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "examples"))
    import train

    def dying_after(method, reached):
        def dying(owner, *args):
            method(owner, *args)
            if reached(owner, *args) == version:
                os.kill(os.getpid(), signal.SIGKILL)

        return dying

    if point == "saved":
        train.Weights.save = dying_after(train.Weights.save, lambda weights, saved, state: saved)
    else:
        train.Trainer.learn = dying_after(train.Trainer.learn, lambda trainer, names: trainer.step)
    return train.main()


if __name__ == "__main__":
    sys.exit(main(sys.argv.pop(1), int(sys.argv.pop(1))))
