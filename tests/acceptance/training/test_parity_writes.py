"""Kills between one write and the next, and deletes that fail. docs/guides/training.md lists the cases."""

import pytest

from prefix_ledger import errors
from tests.support.jobs import parity_engine as engine
from tests.support.jobs import parity_job
from tests.support.jobs.parity_job import ROLLOUTS, everywhere, in_every_call
from tests.support.processes import wait_until

job, unbroken = parity_job.job, parity_job.unbroken

FIRST = ROLLOUTS[0]


@pytest.fixture(params=["job", "shard"])
def recover(request, job):
    """Brings back the whole job from its checkpoint, or else the dead shard alone."""
    return job.crash_and_restore if request.param == "job" else job.restart_shard


def checkpointed_at_20(job):
    shard = job.start()
    shard.generate(1, 20)
    job.checkpoint()
    return shard


def assert_one_stray_file(job, point):
    [stray] = job.unrecorded_files()
    assert stray.endswith(".partial") == point.startswith("mid-write")
    assert (job.store / job.name / ".packs" / stray).stat().st_size > 0
    return stray


@pytest.mark.parametrize("point", ["mid-write chunk", "before cut"])
def test_a_kill_before_the_cut_falls_back_to_the_last_prefix(job, unbroken, recover, point):
    shard = checkpointed_at_20(job)
    shard.generate(1, 30)
    shard.dies_at(point, "flush")
    stray = assert_one_stray_file(job, point)
    recover()
    wait_until(lambda: stray not in job.files())
    assert job.calls(1) == everywhere(("offered", 20))
    assert job.finish() == unbroken
    assert job.regenerated() == in_every_call(1, 20, 30)


@pytest.mark.parametrize("point", ["mid-write terminal", "before seal"])
def test_a_kill_before_the_seal_keeps_the_prefix(job, unbroken, recover, point):
    checkpointed_at_20(job).dies_at(point, "finish")
    stray = assert_one_stray_file(job, point)
    recover()
    wait_until(lambda: stray not in job.files())
    assert job.calls(1) == everywhere(("offered", 20))
    assert job.finish() == unbroken
    assert job.regenerated() == in_every_call(1, 20, rollouts=[FIRST])


def test_a_cut_whose_answer_was_never_heard_counts(job, unbroken):
    shard = checkpointed_at_20(job)
    shard.generate(1, 30)
    shard.dies_at("after cut", "flush")
    job.restart_shard()
    assert job.calls(1) == everywhere(("offered", 30))
    assert job.finish() == unbroken
    assert job.regenerated() == {}


def test_a_seal_whose_answer_was_never_heard_counts(job, unbroken):
    checkpointed_at_20(job).dies_at("after seal", "finish")
    job.restart_shard()
    assert job.calls(1)[FIRST] == ("sealed", engine.kind_of(FIRST).tokens)
    assert job.finish() == unbroken
    assert job.requests(1)[FIRST] == [0]
    assert job.regenerated() == {}


@pytest.mark.parametrize(
    ("point", "target", "state", "tokens"),
    [
        pytest.param("before commit", {}, "aborted", 20, id="the head"),
        pytest.param("before commit", {"label": "saved"}, "committed", 30, id="by label"),
        pytest.param("after commit", {}, "committed", 30, id="unheard"),
    ],
)
def test_a_kill_between_the_last_fragment_and_commit(job, unbroken, point, target, state, tokens):
    shard = checkpointed_at_20(job)
    shard.generate(1, 30)
    second = job.trainer.prepare(label="saved")
    shard.contribute(second)
    assert job.trainer.wait(0).ready
    job.trainer.dies_at(point, "commit")
    job.crash_and_restore(**target)
    assert job.checkpoint_states()[second] == state
    assert job.calls(1) == everywhere(("offered", tokens))
    assert job.finish() == unbroken
    assert job.regenerated() == ({} if tokens == 30 else in_every_call(1, 20, 30))


def test_a_kill_in_mid_write_of_a_shards_state_leaves_no_checkpoint_to_restore(job, unbroken):
    shard = checkpointed_at_20(job)
    shard.generate(1, 30)
    shard.dies_at("mid-write state", "contribute", job.trainer.prepare(label="saved"))
    assert_one_stray_file(job, "mid-write state")
    job.crash()
    with pytest.raises(errors.CheckpointUnavailable):
        job.new_trainer().start(["a"], label="saved")
    assert job.restore() == 1
    assert job.finish() == unbroken
    assert job.regenerated() == in_every_call(1, 20, 30)


def test_a_failed_delete_never_fails_a_completion(job, unbroken):
    job.jam.touch()
    shard = job.start()
    shard.generate(0, 20)
    shard.flush()
    [pack] = job.files()
    shard.generate(1, 20)
    wait_until(lambda: "delete_failed" in job.collector_log.read_text())
    job.checkpoint()
    job.crash_and_restore()
    job.each("finish")
    assert job.trainer.read() == unbroken
    assert pack in job.files()
    assert job.refusals() == []
    assert job.finish() == unbroken
    assert job.regenerated() == {}
