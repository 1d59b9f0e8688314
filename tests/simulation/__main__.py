"""python -m tests.simulation: one seed, or seeds in turn until so many steps are taken. Exits with 1 on a violation."""

import argparse
import gc
import itertools
import sys
import time
from collections import Counter
from contextlib import nullcontext

from tests.simulation.bugs import BUGS, planted
from tests.simulation.world import simulate

_STEPS_BETWEEN_LINES = 500_000


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed, or with --steps the first one")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--steps", type=int, default=1, help="go on to further seeds until this many steps are taken")
    how.add_argument("--crash-at", type=int, metavar="STEP", help="a small job whose one fault is a crash at this step")
    how.add_argument("--crash-everywhere", action="store_true", help="--crash-at, for each step in turn")
    parser.add_argument("--bug", choices=BUGS, help="plant this bug first")
    parser.add_argument("--trace", action="store_true", help="print every command, write, delete and fault")
    return parser.parse_args()


def _cases(arguments):
    """Each one's seed and the step of its crash."""
    if arguments.crash_everywhere:
        return [(arguments.seed, step) for step in range(simulate(arguments.seed, small=True).steps)]
    if arguments.crash_at is not None:
        return [(arguments.seed, arguments.crash_at)]
    return zip(itertools.count(arguments.seed), itertools.repeat(None))


def _run(arguments):
    steps, jobs, faults, seen = 0, 0, Counter(), Counter()
    for seed, crash_at in _cases(arguments):
        outcome = simulate(seed, small=crash_at is not None, crash_at=crash_at, trace=arguments.trace and print)
        if outcome.violation:
            print(outcome.failure() + (f" --bug {arguments.bug}" if arguments.bug else ""))
            return 1
        before, steps, jobs = steps, steps + outcome.steps, jobs + 1
        faults.update(outcome.faults)
        seen.update(outcome.seen)
        if before // _STEPS_BETWEEN_LINES < steps // _STEPS_BETWEEN_LINES:
            print(f"{steps:,} steps, to seed {seed}, {time.process_time():.0f} s of CPU", file=sys.stderr, flush=True)
        if crash_at is None and steps >= arguments.steps:
            break
    for title, counts in (("faults", faults), ("seen", seen)):
        print(f"{title}: {', '.join(f'{name} {count:,}' for name, count in sorted(counts.items())) or 'none'}")
    print(
        f"ok: {steps:,} steps and {faults.total():,} faults in {jobs:,} jobs; seed {seed} has digest {outcome.digest}"
    )
    return 0


if __name__ == "__main__":
    given = _arguments()
    gc.set_threshold(50_000)  # a job's log only grows, and searching it for cycles takes time
    with planted(BUGS[given.bug]) if given.bug else nullcontext():
        sys.exit(_run(given))
