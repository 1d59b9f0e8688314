"""The fixed set of seeds. `make soak` goes on from here."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.faults import KINDS
from tests.simulation.world import simulate

pytestmark = pytest.mark.slow

_FEWEST_SEEDS, _MOST_SEEDS = 12, 400
_STEPS_BETWEEN_CRASHES = 41  # `--crash-everywhere` leaves out none
_MUST_HAPPEN = (
    *("consume resumed", "consume exhausted", "consume sealed", "call across weights", "reshard", "supersede", "hold"),
    *("stale_launch", "stale_attempt", "checkpoint_due", "missing_fragments", "delete"),
    *("forward restore", "commit in mid-redo", "end_redo", "unbroken weights"),
    *("rounded step kept", "wrong weights refused", "withdraw", "timed step redone", "unprotected step"),
)


def _passed(outcome):
    if outcome.violation:
        pytest.fail(outcome.failure(), pytrace=False)
    return outcome


def _command(*arguments, hash_seed):
    return subprocess.run(
        [sys.executable, "-m", "tests.simulation", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
        capture_output=True,
        text=True,
    )


def test_every_promise_holds_through_every_kind_of_fault():
    faults, unseen = set(KINDS), set(_MUST_HAPPEN)
    for seed in range(_MOST_SEEDS):
        outcome = _passed(simulate(seed))
        faults -= outcome.faults.keys()
        unseen -= outcome.seen.keys()
        if seed + 1 >= _FEWEST_SEEDS and not faults and not unseen:
            break
    assert (faults, unseen) == (set(), set()), "these never happened"


@pytest.mark.parametrize("seed", [0, 1, 2, 3], ids=["plain", "redo", "timed", "loop"])
def test_a_job_survives_a_crash_wherever_it_falls(seed):
    unbroken, crashes = _passed(simulate(seed, small=True)), Counter()
    assert not unbroken.faults
    for step in range(0, unbroken.steps, _STEPS_BETWEEN_CRASHES):
        crashes.update(_passed(simulate(seed, small=True, crash_at=step)).faults)
    assert crashes.keys() == {"trainer crash", "collector crash", *(["worker crash"] if seed != 3 else [])}


@pytest.mark.parametrize("seed", [1, 2, 3], ids=["shards", "timed", "loop"])
def test_a_seed_replays_exactly_in_other_processes(seed):
    here = simulate(seed)
    first, second = (_command("--seed", str(seed), "--trace", hash_seed=each) for each in (1, 2))
    assert (first.returncode, first.stderr) == (0, "")
    assert first.stdout.splitlines() == second.stdout.splitlines()
    assert first.stdout.endswith(f"seed {seed} has digest {here.digest}\n")


def test_a_failure_prints_the_command_that_replays_it():
    failed = _command("--steps", "1000000", "--bug", "failed-delete-counts-as-done", hash_seed=1)
    assert failed.returncode == 1
    again = _command(*failed.stdout.partition("replay: python -m tests.simulation")[2].split(), hash_seed=2)
    assert again.returncode == 1
    assert "FAULT" in again.stdout
    assert again.stdout.endswith(failed.stdout)
