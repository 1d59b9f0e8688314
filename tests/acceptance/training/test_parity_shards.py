"""Several shards, and all that can go wrong between them and a checkpoint. docs/guides/training.md lists the cases."""

import json
import signal

import pytest

from prefix_ledger import errors
from tests.support.jobs import parity_job
from tests.support.jobs.parity_job import ROLLOUTS, everywhere, in_every_call
from tests.support.processes import wait_until

job, unbroken = parity_job.job, parity_job.unbroken

OF_A, OF_B = ROLLOUTS[::2], ROLLOUTS[1::2]


def second_checkpoint_awaiting_b(job):
    """The first holds 20 tokens of each call. Now there are 30, and only shard a has contributed."""
    job.start("ab")
    job.each("generate", 1, 20)
    job.checkpoint()
    job.each("generate", 1, 30)
    number = job.trainer.prepare()
    job.shards["a"].contribute(number)
    return number


def assert_restores_every_token(job, unbroken, checkpoint):
    assert job.crash_and_restore("ab") == checkpoint
    assert job.finish() == unbroken
    assert job.regenerated() == {}


def test_two_shards_each_get_back_their_own_agent_and_tool_state(job, unbroken):
    job.start("ab")
    job.each("watch")
    job.each("generate", 1, 20)
    saved = job.each("state")
    assert {name: list(json.loads(state)["episodes"]) for name, state in saved.items()} == {"a": OF_A, "b": OF_B}
    job.trainer.prepare()
    job.trainer.commit()
    job.crash_and_restore("ab")
    assert job.states == {name: (state, {}) for name, state in saved.items()}
    assert job.finish() == unbroken
    assert job.repeated_tool_calls() == set()
    assert {fields["call"] for _, fields, _ in job.events("consume")} == {"turn-1"}
    assert job.regenerated() == {}


def test_a_late_shard_is_waited_for(job, unbroken):
    number = second_checkpoint_awaiting_b(job)
    status = job.trainer.wait(0.1)
    assert (status.missing, list(status.contributed), status.cut) == (["b"], ["a"], len(OF_A))
    job.trainer.ask("commit")
    job.shards["b"].generate(1, 40)
    assert job.checkpoint_states()[number] == "open"
    job.shards["b"].contribute(number)
    job.trainer.answer()
    assert job.calls(1) == {**everywhere(("running", 30), OF_A), **everywhere(("running", 40), OF_B)}
    assert_restores_every_token(job, unbroken, number)


def test_a_missing_shard_is_named_and_the_last_checkpoint_stands(job, unbroken):
    number = second_checkpoint_awaiting_b(job)
    job.shards["b"].kill()
    with pytest.raises(errors.MissingFragments) as refusal:
        job.trainer.commit(0.1)
    assert refusal.value.details["shards"] == ["b"]
    assert job.checkpoint_states()[number] == "aborted"
    assert job.crash_and_restore("ab") == 1
    assert job.finish() == unbroken
    assert job.regenerated() == in_every_call(1, 20, 30)


@pytest.mark.parametrize("point", ["before fragment", "after fragment"])
def test_a_shard_that_restarts_during_a_checkpoint(job, unbroken, point):
    number = second_checkpoint_awaiting_b(job)
    job.shards["b"].dies_at(point, "contribute", number)
    assert job.trainer.wait(0).missing == (["b"] if point == "before fragment" else [])
    job.restart_shard("b").watch()
    job.trainer.commit()
    incarnations = [fields["incarnation"] for _, fields, _ in job.events("fragment")]
    assert incarnations[-1] == (2 if point == "before fragment" else 1)
    assert_restores_every_token(job, unbroken, number)


def test_a_frozen_shard_that_wakes_after_the_timeout_joins_the_next_checkpoint(job, unbroken):
    number, frozen = second_checkpoint_awaiting_b(job), job.shards["b"]
    frozen.freezes_at("before fragment", "contribute", number)
    with pytest.raises(errors.MissingFragments):
        job.trainer.commit(0.1)
    frozen.signal(signal.SIGCONT)
    with pytest.raises(errors.CheckpointUnavailable):
        frozen.answer()
    assert_restores_every_token(job, unbroken, job.checkpoint())


@pytest.mark.parametrize(("point", "tokens"), [("mid-write chunk", 20), ("before cut", 20), ("before fragment", 30)])
def test_a_frozen_shard_that_was_replaced_is_fenced_when_it_wakes(job, unbroken, point, tokens):
    number, frozen = second_checkpoint_awaiting_b(job), job.shards["b"]
    frozen.freezes_at(point, "contribute", number)
    successor = job.join("b")
    successor.generate(1, tokens + 1)
    frozen.signal(signal.SIGCONT)
    with pytest.raises(errors.Fenced):
        frozen.answer()
    assert job.trainer.wait(0).missing == ["b"]
    successor.contribute(number)
    job.trainer.commit()
    assert job.crash_and_restore("ab") == number
    assert job.finish() == unbroken
    assert job.regenerated() == ({} if tokens == 30 else in_every_call(1, 20, 30, OF_B))


def test_a_duplicate_fragment_changes_nothing(job, unbroken):
    number = second_checkpoint_awaiting_b(job)
    job.shards["a"].generate(1, 40)
    with pytest.raises(errors.DuplicateFragment):
        job.shards["a"].contribute(number)
    assert job.trainer.wait(0).missing == ["b"]
    job.shards["b"].contribute(number)
    job.trainer.commit()
    job.crash_and_restore("ab")
    assert job.calls(1) == everywhere(("offered", 30))
    assert job.finish() == unbroken
    assert job.regenerated() == in_every_call(1, 30, 40, OF_A)


@pytest.mark.parametrize(
    ("alteration", "refusal"),
    [
        ("a count", errors.FragmentDigestMismatch),
        ("a count, signed again", errors.FragmentMismatch),
        ("a call left out, signed again", errors.FragmentIncomplete),
    ],
)
def test_an_altered_fragment_is_refused_and_the_true_one_taken(job, unbroken, alteration, refusal):
    number, shard = second_checkpoint_awaiting_b(job), job.shards["b"]
    shard.alter_next_fragment(alteration)
    with pytest.raises(refusal):
        shard.contribute(number)
    assert job.refusals() == [refusal.code]
    assert job.trainer.wait(0).missing == ["b"]
    shard.contribute(number)
    job.trainer.commit()
    assert_restores_every_token(job, unbroken, number)


@pytest.mark.parametrize(
    ("before", "after", "heirs"),
    [
        pytest.param("abc", "a", {"a": "bc"}, id="fewer"),
        pytest.param("ab", "abc", {}, id="more"),
        pytest.param("ab", "xyz", {"x": "a", "y": "b"}, id="more, and all new"),
    ],
)
def test_resuming_with_other_shards(job, unbroken, before, after, heirs):
    job.start(before)
    job.each("generate", 1, 20)
    saved = job.each("state")
    job.checkpoint()
    job.crash_and_restore(after)
    assert job.states == {
        name: (saved.get(name), {gone: saved[gone] for gone in heirs.get(name, "")}) for name in after
    }
    job.each("generate", 1, 30)
    job.checkpoint()
    job.crash_and_restore(after)
    assert job.finish() == unbroken
    assert job.requests(1) == everywhere([0, 20, 30])
    assert job.repeated_tool_calls() == set()


def test_a_crash_between_the_restore_and_its_reshard(job, unbroken):
    job.start("ab")
    job.each("generate", 1, 20)
    job.checkpoint()
    job.crash()
    job.new_trainer().dies_at("before reshard", "start", ["a"])
    job.restore("a")
    assert job.finish() == unbroken
    assert job.regenerated() == {}
    assert job.repeated_tool_calls() == set()


def test_rolling_back_to_an_older_checkpoint(job, unbroken):
    job.start("ab")
    job.each("generate", 0, 20)
    saved, older = job.each("state"), job.checkpoint()
    job.each("generate", 1, 10)
    job.shards["a"].finish()
    job.trainer.retire(OF_A)
    newer = job.checkpoint()
    wait_until(lambda: job.events("deleted"))  # the retired rollouts' terminal rows
    assert job.crash_and_restore("ab", checkpoint=older) == older
    assert job.states == {name: (state, {}) for name, state in saved.items()}
    assert (job.calls(0), job.calls(1)) == (everywhere(("offered", 20)), {})
    job.each("generate", 0, 30)
    branch = job.checkpoint()
    assert job.checkpoint_states() == {older: "committed", newer: "released", branch: "committed"}
    job.crash_and_restore("ab")
    assert job.finish() == unbroken
    assert job.requests(0) == everywhere([0, 20, 30])
