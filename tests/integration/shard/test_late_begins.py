"""A new call's `begin` waits for the shard's next command, which saves an agent a transaction in each turn."""

import pytest

from prefix_ledger import CallRequest, errors, open_job
from tests.support.job import PROMPT, ask, generate
from tests.support.processes import wait_until

TRANSACTIONS = """
SELECT array_agg(op ORDER BY position) FROM ledger_state.events WHERE rollout IS NOT NULL
GROUP BY xmin::text ORDER BY min(position)
"""


def test_four_turns_take_ten_transactions(job):
    _, rollout = job.start()
    for turn in range(4):
        generate(ask(rollout, f"turn-{turn}"), 1).seal("stop")
        rollout.once(f"tool-{turn}", lambda: 7)
    rollout.complete()
    assert job.column(TRANSACTIONS) == [["admit"], *[["begin", "seal"]] * 8, ["complete"]]


def test_a_checkpoint_has_a_call_whose_begin_was_waiting(job):
    shard, rollout = job.start()
    call = ask(rollout)
    assert job.events("begin") == []
    job.save(shard)
    assert job.column("SELECT state FROM ledger.calls") == ["running"]
    assert generate(call, 1).seal("stop").ids == [1]
    assert job.column("SELECT code FROM ledger.refusals") == []


def test_a_timed_flush_shows_a_call_that_has_no_tokens_yet(job):
    job.launch(["w0"])
    shard = job.join(flush_seconds=0.05)
    ask(shard.rollout("a"))
    assert wait_until(lambda: job.column("SELECT state FROM ledger.calls")) == ["running"]


def test_many_calls_begin_at_once(job):
    shard, *rollouts = job.start(*(f"r{n}" for n in range(300)))
    shard.calls(CallRequest(each, "t0", PROMPT, max_tokens=10) for each in rollouts)
    assert len(job.events("begin")) == 300


def test_the_seal_raises_what_would_have_refused_the_begin(job):
    _, dropped, kept = job.start("a", "b")
    job.run.retire("a", "dropped")
    calls = [generate(ask(rollout), 1) for rollout in (dropped, kept)]
    with pytest.raises(errors.RolloutRetired):
        calls[0].seal("stop")
    assert calls[1].seal("stop").ids == [1]
    assert job.column("SELECT state FROM ledger.protection ORDER BY state") == ["condemned", "protected"]


def test_a_redo_knows_under_which_weights_a_late_begin_was_made(tmp_path, url):
    """The log has the `begin` after the step, and all its tokens are from the next weights."""

    def life():
        return open_job("late", url=url, store=tmp_path, weight_version=0, flush_seconds=3600, collect=False)

    def step(job):
        short = job.rollout("short")
        if not (call := ask(short, weight_version=0)).done:
            generate(call, 1).seal("stop", complete=True)
        return ask(job.rollout("long"), weight_version=0)

    with life() as job:
        long = step(job)
        job.run.retire("short")
        long.append([5], [0.0], weight_version=1)
    with life() as job:
        assert list(step(job).ids) == []
        job.run.retire("short")
        assert list(ask(job.rollout("long"), weight_version=1).ids) == [5]
