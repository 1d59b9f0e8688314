"""The benchmarks at a tiny size: each gives its figures, and none times work that was not done.

No time is judged here. `make test-gym` runs the benchmark that needs Gym.
"""

import json
import math
import sys
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest

from benchmarks import harness
from benchmarks.__main__ import MODULES
from benchmarks.protocol import collecting
from benchmarks.traffic import Traffic
from prefix_ledger.client.sketch import MAX_DRIFT
from prefix_ledger.postgres.embedded import binaries
from tests.support.isolation import isolated
from tests.support.processes import ROOT, run

# The first needs NeMo Gym, and the second starts a vLLM and three trainers.
NAMES = [name for name in MODULES if name not in ("sealing", "grpo_async_recovery")]
# For those that give several figures, so that none can drop out unseen.
FIGURES = {
    "ageing": 7,
    "appending": 3,
    "checkpointing": 8,
    "doors": 5,
    "first_release": 2,
    "footprint": 7,
    "forwarding": 5,
    "idling": 2,
    "replaying": 2,
    "rounding": 20,
    "sharing": 2,
    "sizing": 5,
    "soak": 5,
    "turnover": 3,
}


@pytest.fixture(scope="module")
def figures():
    """By benchmark, and then by what was measured. Those that run TRL get no network, and the others need a model."""
    binaries.find()  # which may have to download PostgreSQL
    command = [sys.executable, "-m", "benchmarks", "--tiny"]
    with_trl = [name for name in NAMES if name.startswith("grpo_")]
    found, rows = {name: {} for name in NAMES}, []
    for each in (isolated(*command, *with_trl), [*command, *(name for name in NAMES if name not in with_trl)]):
        result = run(*each, cwd=ROOT, timeout=580)
        assert result.returncode == 0, result.stderr
        rows += result.stdout.splitlines()[2:]
    for row in rows:
        name, what, median = row.strip("| ").split(" | ")[:3]
        found[name][what] = float(median.split()[0].replace(",", ""))
    return found


@pytest.mark.peers
@pytest.mark.parametrize("name", NAMES)
def test_each_benchmark_gives_all_its_figures(figures, name):
    assert len(figures[name]) >= FIGURES.get(name, 1)
    assert all(map(math.isfinite, figures[name].values()))


@pytest.mark.peers
def test_the_figures_that_no_clock_affects_are_plausible(figures):
    # A token is a 4-byte id and an 8-byte log-probability, and the store holds at least what is protected.
    assert 12 <= figures["footprint"]["Client memory per buffered token, at 16 calls"] <= 16
    assert 1 <= figures["soak"]["Store bytes against protected bytes, in steady state"] <= 5
    [cut] = figures["collecting"].values()
    assert 100 <= cut <= 1000


@pytest.mark.peers
@pytest.mark.parametrize("precision", ["fp32", "bf16 autocast", "pure bf16"])
def test_the_default_drift_tells_rounding_from_a_real_change(figures, precision):
    def drift(second_run):
        return figures["rounding"][f"Drift in {precision} at 1e-06, with {second_run}"]

    assert max(map(drift, ["the same settings", "other micro-batches", "another attention kernel"])) < MAX_DRIFT
    assert min(map(drift, ["twice the learning rate", "the loss negated"])) > MAX_DRIFT


def test_the_benchmarks_start_without_the_drivers_that_rounding_does_not_need():
    program = "import sys, benchmarks.__main__, prefix_ledger.client.sketch; print(*sys.modules)"
    imported = set(run(sys.executable, "-c", program, cwd=ROOT).stdout.split())
    assert "benchmarks.harness" in imported
    assert not imported & {"psycopg", "pydantic", "sqlalchemy"}


def test_a_ratio_is_of_each_round_and_the_right_way_up(capsys):
    ours, theirs = [1, 2, 10], [4, 4, 5]
    harness.report_speed("speed", ours, theirs, count=100)
    harness.report_cost("cost", ours, theirs)
    speed, cost = (harness.Figure(**json.loads(line)) for line in capsys.readouterr().out.splitlines())
    assert (speed.least, speed.median, speed.greatest, speed.detail) == (0.5, 2, 4, "50/s against 25/s")
    assert (cost.least, cost.median, cost.greatest, cost.samples) == (0.25, 0.5, 2, 3)


def test_contenders_take_turns_after_a_round_that_does_not_count():
    turns = iter(range(6))
    assert harness.in_turn(2, turns.__next__, turns.__next__) == [[2, 4], [3, 5]]


def test_a_refused_command_is_not_timed_as_work(url, tmp_path):
    with closing(Traffic(url, "job", tmp_path)) as traffic:
        traffic.open_calls(2)
        cuts = traffic.cuts()
        traffic.retire()
        with pytest.raises(RuntimeError, match="rollout_retired"):
            traffic.send(cuts)


def test_a_collector_that_frees_nothing_is_not_timed_as_work(url, tmp_path, monkeypatch):
    monkeypatch.setattr(Traffic, "retire", lambda _: None)
    bench = SimpleNamespace(size=lambda _, tiny: tiny, database=lambda: nullcontext(url), new_folder=lambda: tmp_path)
    with pytest.raises(RuntimeError, match="freed 0 of 64"):
        collecting.run(bench)
