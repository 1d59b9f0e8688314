"""A preemption notice loses no token: the engine generates none of them twice."""

import signal
from collections import Counter

import pytest

from tests.support.jobs import parity_job
from tests.support.jobs.parity_job import ROLLOUTS, everywhere
from tests.support.processes import wait_until

job, unbroken = parity_job.job, parity_job.unbroken


def generated(job, turn):
    return Counter(rollout for rollout, its_turn, _ in job.work("token") if its_turn == turn)


def generating(job, shards, **options):
    """Returns with every call in mid-generation, and none of its tokens cut."""
    job.start(shards)
    job.each("heed_sigterm")
    job.each("watch")
    for shard in job.shards.values():
        shard.ask("generate_until_told", 1, 45, **options)
    wait_until(lambda: all(generated(job, 1)[name] >= 3 for name in ROLLOUTS))
    assert set(job.calls(1).values()) <= {("running", 0)}  # a `begin` may still wait in its shard


@pytest.mark.parametrize("noticed", ["ab", "b", ""], ids=["every shard", "one shard", "only the trainer"])
def test_the_last_checkpoint_holds_every_token(job, unbroken, noticed):
    generating(job, "ab")
    for name in noticed:
        job.shards[name].signal(signal.SIGTERM)
    job.trainer.prepare(last=True)
    status = job.trainer.wait(60)
    job.trainer.commit()
    assert (status.missing, status.cut, status.fell_back) == ([], len(ROLLOUTS), 0)
    assert [shard.answer() for shard in job.shards.values()] == [True, True]
    job.crash_and_restore("ab")
    assert job.calls(1) == {name: ("offered", tokens) for name, tokens in generated(job, 1).items()}
    assert job.finish() == unbroken
    assert job.regenerated() == {}
    assert job.repeated_tool_calls() == set()


def test_a_shard_preempted_alone_gives_up_at_its_deadline_and_loses_no_token(job, unbroken):
    generating(job, "a", drain_timeout=0.2)
    job.shards["a"].signal(signal.SIGTERM)
    assert job.shards["a"].answer() is False
    job.restart_shard()
    assert job.calls(1) == {name: ("offered", tokens) for name, tokens in generated(job, 1).items()}
    assert job.finish() == unbroken
    assert job.regenerated() == {}


def test_the_notice_flushes_a_shard_that_never_gets_to_drain(job, unbroken):
    shard = job.start()
    shard.heed_sigterm()
    shard.generate(1, 20)
    shard.signal(signal.SIGTERM)
    wait_until(lambda: job.calls(1) == everywhere(("running", 20)))
    job.restart_shard()
    assert job.finish() == unbroken
    assert job.regenerated() == {}
