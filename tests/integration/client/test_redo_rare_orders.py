"""A redo in which events fall in a rare order. The simulator found each of these."""

import pytest

from prefix_ledger import errors, open_job
from prefix_ledger.client.restore import unfinished_save
from tests.support.job import NO_TIMED_FLUSH, PROMPT, ask, generate


@pytest.fixture
def launch(url, tmp_path):
    options = {"url": url, "store": tmp_path / "store", "collect": False, "flush_seconds": NO_TIMED_FLUSH}
    return lambda **more: open_job("job", **{"fingerprint": "first", **options, **more})


def answer(rollout, name="t0", prompt=PROMPT, **options):
    call = ask(rollout, name, prompt, **options)
    return call.result if call.done else generate(call, 1, 2).seal("stop")


def test_a_straggler_without_a_version_that_grew_in_one_redo_does_not_end_the_next(launch, job):
    for number in range(3):
        with launch() as loop:
            answer(first := loop.rollout("first"))
            straggler = generate(ask(loop.rollout("straggler")), 7)
            assert straggler.tokens == number + 1
            loop.retire(straggler.rollout, "dropped")
            loop.retire(first)
            second = loop.rollout("second")
            assert ask(second).done == (number > 0)
            answer(second)
    assert job.events("end_redo") == []


def test_a_call_without_a_version_that_began_after_a_redone_step_is_still_from_later_weights(launch, job):
    for begins_another in (False, True):
        with launch() as loop:
            answer(first := loop.rollout("first"))
            loop.retire(first)
            if begins_another:
                answer(loop.rollout("second"))
    with launch() as loop:
        assert ask(loop.rollout("second")).tokens == 0
    assert len(job.events("end_redo")) == 1


@pytest.mark.parametrize("watches", [False, True])
def test_a_row_that_is_newer_than_the_open_checkpoint_is_not_given_up_to_mend_its_prompt(job, watches):
    def play():
        job.launch(redo=True, fingerprint="same")
        shard = job.join()
        rollout = shard.rollout("a")
        aside = answer(rollout, "aside", weight_version=1)
        answer(rollout, "kept", [*PROMPT, *aside.ids], weight_version=1)
        return shard, rollout

    play()
    shard, rollout = play()
    checkpoint = job.run.prepare(0)
    if watches:
        shard.watch()
        rollout.complete(calls=["kept"])
    else:
        with pytest.raises(errors.CheckpointDue):
            rollout.complete(calls=["kept"])
        assert job.column("SELECT state FROM ledger.calls") == ["sealed", "sealed"]
        shard.contribute(checkpoint)
        rollout.complete(calls=["kept"])
    checkpoint.commit(timeout=10)
    assert [(call.prompt_ids, call.ids) for call in job.run.read("a")[0].calls] == [([*PROMPT, 1, 2], [1, 2])]


@pytest.mark.parametrize("completes", [False, True])
def test_an_old_reward_is_not_given_although_its_call_was_generated_again_after_it(launch, completes):
    with launch(weights=[1.0]) as loop:
        answer(rollout := loop.rollout("a"), weight_version=1)
        rollout.once("reward", lambda: "old")
    with launch(weights=[1.0]) as loop:
        loop.run.end_redo(0)
        answer(rollout := loop.rollout("a"), weight_version=0)
        assert rollout.once("reward", lambda: "needless") == "old"
        if completes:
            rollout.complete()
    with launch(weights=[1.0], fingerprint="second") as loop:
        rollout = loop.rollout("a")
        assert ask(rollout, weight_version=0).done
        assert rollout.once("reward", lambda: "new") == "new"


def test_a_save_that_raised_is_still_taken_after_a_crash_while_it_was_being_made_again(launch, monkeypatch):
    def fail(*_):
        raise OSError("the machine is gone")

    with launch() as loop:
        for step in range(2):
            answer(rollout := loop.rollout(f"step-{step}"), weight_version=step)
            loop.retire(rollout)
            with pytest.raises(OSError, match="gone"), loop.checkpoint(step + 1):
                fail()
    with monkeypatch.context() as patched:
        patched.setattr(unfinished_save, "contribute_nothing", fail)
        with pytest.raises(OSError, match="gone"):
            launch(weight_version=1)
    with launch(weight_version=1) as loop:
        assert (loop.run.restored.weight_version, loop.run.redo()) == (1, [("trained", ["step-1"])])
