"""A job whose database or store goes away trains on to the same weights, and says that it is unprotected."""

import pytest

from tests.support.trl import tiny
from tests.support.trl.launches import Kill, Outage

pytestmark = pytest.mark.isolated

SHORT = {"max_completion_length": 20, "max_steps": 5, "save_steps": 2}
ENVIRONMENT = {"calls": ["add"], "extras": {"environment_factory": tiny.Tally}, "max_tool_calling_iterations": 2}


@pytest.mark.parametrize("what", ["database", "store"])
def test_an_outage_in_mid_call_lasts_until_the_save_after_it(new_job, what):
    options = {**SHORT, "max_steps": 6}
    job = new_job(**options)
    ended = job.launch(outage=Outage(what, Kill("forward", 1, 10), until=3))
    assert ended.weights == new_job(**options).launch().weights
    assert list(ended.metric("ledger/protected").values()) == [1, 0, 0, 0, 1, 1]
    assert "carries on unprotected" in ended.log
    assert job.query("SELECT * FROM ledger.violations WHERE run = %s") == []


def test_a_restart_from_a_save_that_fell_in_an_outage_starts_from_it(new_job):
    job = new_job(**SHORT)
    job.launch(Kill("learn", 3), outage=Outage("connection", Kill("learn", 1)))
    last = job.launch()
    assert last.weights == new_job(**SHORT).launch().weights
    assert "so it starts from these weights" in last.log


@pytest.mark.parametrize(
    ("options", "outage"),
    [
        pytest.param(ENVIRONMENT, Outage("database", Kill("tool-answer", 1)), id="between an environment's turns"),
        pytest.param({**SHORT, "processes": 2}, Outage("connection", Kill("learn", 1)), id="the first of two"),
        pytest.param({**SHORT, "processes": 2}, Outage("connection", Kill("learn", 1, rank=1)), id="the second"),
    ],
)
def test_an_outage_in_mid_redo(new_job, options, outage):
    options = {**options, "max_steps": 4, "save_steps": 3}
    job = new_job(**options)
    job.launch(Kill("mid-save", 3))
    last = job.launch(outage=outage)
    assert last.weights == new_job(**options).launch().weights, last.log
    assert [last.metric("ledger/generated_tokens")[step] > 0 for step in (1, 2, 3)] == [False, False, True]
    assert [last.metric("ledger/protected")[step] for step in (1, 3, 4)] == [1, 0, 0]


def test_a_job_that_requires_the_ledger_stops(new_job):
    failed = new_job(**SHORT).launch(outage=Outage("store", Kill("learn", 1)), durable={"required": True}, fails=True)
    assert "prefix_ledger.core.errors.StoreUnreachable" in failed.log
