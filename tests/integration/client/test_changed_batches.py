"""A restart that learns from something else than the launch before, or only seems to. None gives `weights=`."""

from contextlib import suppress
from functools import partial

import pytest

from prefix_ledger import errors
from prefix_ledger.audit.verify.verifier import verify
from tests.support.job import ask, generate


def life(learner, first_step, steps=4, **asked):
    """`first_step` has the job and the first rollout, and may retire it. Gives the later steps that generated."""
    with learner.open(checked=False) as job:
        for step in range(steps):
            rollout = learner.rollout(job, step, **asked)
            if step or not first_step(job, rollout):
                job.retire(rollout)
    return [step for step in learner.generated if step]


def nothing(job, rollout):
    pass


def scored(job, rollout):
    rollout.once("reward", lambda: 1)


def with_a_straggler(tokens):
    def step(job, rollout):
        call = ask(rollout, "t1", weight_version=0)
        generate(call, *range(call.tokens, tokens))

    return step


def dropped(job, rollout):
    job.retire(rollout, "dropped")
    return True


def with_another(job, rollout):
    job.retire([rollout, job.rollout("another")])
    return True


def completed(job, rollout):
    rollout.complete({"reward": 1})


@pytest.mark.parametrize("asked", [{}, {"versioned": False}], ids=["versioned", "unversioned"])
@pytest.mark.parametrize(
    ("before", "now"),
    [
        (nothing, scored),
        (with_a_straggler(2), with_a_straggler(3)),
        (dropped, nothing),
        (nothing, dropped),
        (nothing, with_another),
        (nothing, completed),
    ],
)
def test_another_batch_ends_the_redo_at_that_step(learner, url, before, now, asked):
    life(learner, before, **asked)
    assert life(learner, before, **asked) == []
    assert life(learner, now, **asked) == [1, 2, 3]
    assert life(learner, now, **asked) == []
    assert verify("job", url, store=True).ok


@pytest.mark.parametrize("asked", [{}, {"versioned": False}], ids=["versioned", "unversioned"])
def test_a_step_that_is_passed_over_ends_the_redo_before_a_later_token_is_given(learner, asked):
    life(learner, nothing, **asked)
    assert life(learner, lambda job, rollout: True, **asked) == [1, 2, 3]


@pytest.mark.parametrize("steps_trained", [0, 1])
def test_a_step_that_was_passed_over_and_is_now_trained_on_ends_the_redo(learner, steps_trained):
    with learner.open(checked=False) as job:
        for rollout in [learner.rollout(job, 0), learner.rollout(job, 1)][1 : 1 + steps_trained]:
            job.retire(rollout)
    assert life(learner, nothing, 2) == [1]


@pytest.mark.parametrize("how", ["restarted", "superseded", "grown"])
def test_a_dropped_straggler_may_change(learner, how):
    def step(job, rollout):
        if how == "superseded":
            job.run.supersede(job.rollout("late").name, carry=False)
        sampling = {"stop": ["x"]} if how == "restarted" else None
        generate(ask(late := job.rollout("late"), sampling=sampling, weight_version=0), 1)
        job.retire(late, "dropped")

    life(learner, step)
    assert life(learner, step) == []


def test_a_damaged_result_that_cannot_be_computed_again_is_not_taken_for_learned_from(learner, job):
    def step(_, rollout):
        before = set(job.packs("terminal"))
        with suppress(ZeroDivisionError):
            rollout.once("reward", lambda: 1 / (not packs))
        packs.extend(set(job.packs("terminal")) - before)

    packs = []
    life(learner, step)
    packs[0].unlink()
    assert life(learner, step) == [1, 2, 3]


def test_a_save_in_mid_redo_takes_no_unversioned_tokens_of_later_weights_along(learner):
    life(learner, nothing, versioned=False)
    with learner.open(checked=False) as job:
        job.retire(learner.rollout(job, 0, versioned=False))
        learner.save(job, 1)
    with learner.open(1, checked=False, forward=False) as job:
        assert [ask(job.rollout(name)).done for name in "123"] == [True, False, False]


@pytest.mark.parametrize("broken", [0, 1])
def test_the_redo_of_a_trainer_has_no_batch_that_has_changed(job, broken):
    run, shard = job.launch(redo=True, weight_version=0), job.join()
    for step in range(3):
        for name in (names := [f"{step}.0", f"{step}.1"]):
            generate(ask(shard.rollout(name), weight_version=step), 1).seal("stop", complete=True)
        run.retire(names)
    job.launch(weight_version=0)
    generate(ask(job.join().rollout(f"{broken}.0"), prompt=[5], weight_version=broken, on_mismatch="restart"), 2)
    run = job.launch(weight_version=0)
    batches = run.redo()
    assert batches == [("trained", ["0.0", "0.1"])][:broken]
    for outcome, names in batches:
        run.retire(names, outcome)
    assert (run.completed(), job.column("SELECT rollout FROM ledger.redo")) == ([f"{broken}.1"], [])
    assert job.column("SELECT rollout FROM ledger.calls WHERE state = 'sealed'") == [f"{broken}.1"]


def test_a_refused_retire_does_not_end_the_redo(learner):
    life(learner, nothing)
    with learner.open(checked=False) as job, pytest.raises(errors.UnknownRollout):
        job.retire("mistyped")
    assert life(learner, nothing) == []


def test_the_handles_that_a_job_holds_outlast_the_end_of_the_redo(learner, url):
    def agent(job):
        rollout = job.rollout("agent")
        return rollout, ask(rollout, "slow", weight_version=0)

    with learner.open(checked=False) as job:
        rollout, slow = agent(job)
        generate(slow, 1)
        job.retire(learner.rollout(job, 0))
        generate(ask(rollout, "later", weight_version=1), 2).seal("stop")
        job.flush()
    with learner.open(checked=False) as job:
        rollout, slow = agent(job)
        generate(slow, 3)
        with_another(job, learner.rollout(job, 0))
        assert generate(slow, 4).seal("stop").ids == [1, 3, 4]
        assert ask(rollout, "later", weight_version=1).tokens == 0
    assert verify("job", url, store=True).ok


def test_emptied_rollouts_leave_at_the_next_save_and_their_names_stay_free(learner, url):
    life(learner, nothing)
    with learner.open(checked=False) as job:
        job.run.admit("never begun", "main")
        with_another(job, learner.rollout(job, 0))
        held = job.rollout("2")
        learner.save(job, 1)
        assert job.run.live() == ["2", "never begun"]
        for step in (1, 2, 3):
            job.retire(learner.rollout(job, step))
        assert (learner.generated, held.attempt) == ([1, 2, 3], 3)
    assert verify("job", url, store=True).ok


def test_a_job_that_generates_ahead_may_ask_sooner_than_it_did_before(learner):
    for asks_first in (False, True):
        with learner.open(checked=False) as job:
            batch = learner.rollout(job, 0)
            for step in range(4):
                ahead = partial(learner.rollout, job, step, f"{step + 1}")
                following = ahead() if asks_first or not step else None
                job.retire(batch)
                batch = following or ahead()
    assert learner.generated == []
