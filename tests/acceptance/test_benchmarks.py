"""The benchmarks at a tiny size, only so that they keep working. `make test-gym` runs the one that needs Gym."""

import sys

import pytest

from benchmarks.__main__ import NAMES
from tests.support.processes import ROOT, run

pytestmark = pytest.mark.peers


def test_each_benchmark_gives_its_figures():
    names = [name for name in NAMES if name != "sealing"]
    result = run(sys.executable, "-m", "benchmarks", "--tiny", *names, cwd=ROOT, timeout=580)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) > 2 + len(names)
