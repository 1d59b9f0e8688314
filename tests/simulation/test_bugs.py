"""Each planted bug is caught by the simulator's own checks."""

import functools

import pytest

from tests.simulation.bugs import BUGS, Bug, planted
from tests.simulation.world import KINDS_OF_JOB, simulate

_SPARE_SEEDS = 200  # one more round trip anywhere in the product gives every seed another history


@functools.cache
def _passes_when_sound(seed):
    return simulate(seed).violation is None


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]
    with planted(bug):
        outcomes = map(simulate, range(bug.seed, bug.seed + _SPARE_SEEDS * KINDS_OF_JOB, KINDS_OF_JOB))
        caught = next((outcome for outcome in outcomes if outcome.violation), None)
    assert caught, f"look further: python -m tests.simulation --steps 10000000 --bug {name}"
    assert _passes_when_sound(caught.seed), "this seed fails without the bug too"


def test_a_bug_whose_text_has_gone_is_not_passed_over():
    with pytest.raises(LookupError, match="no longer has"), planted(Bug("gc.packs:is_over", "gone", "")):
        pass
