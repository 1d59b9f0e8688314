"""A restart that gives `weights=`, and has learned or loaded the same weights or others."""

import asyncio
import logging
import pickle

import numpy as np
import pytest

from prefix_ledger import errors, open_async_job
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.client.restore import target
from prefix_ledger.gc import collect
from tests.support.job import ask, generate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "options", "generated"),
    [
        ({}, {}, []),
        ({"noise": 0.05}, {}, []),
        ({"noise": 0.05}, {"max_drift": 0.01}, [1, 2, 3]),
        ({"rate": 2e-3}, {}, [1, 2, 3]),
        ({"rate": -1e-3}, {}, [1, 2, 3]),
        ({"rate": 0.0}, {}, [1, 2, 3]),
        ({"rate": np.nan}, {}, None),
    ],
)
def test_rounding_keeps_the_work_and_other_learning_ends_the_redo(learner, url, job, training, options, generated):
    learner.life()
    if generated is None:
        learner.life(1, training=training)
        assert job.column("SELECT rollout FROM ledger.calls WHERE tokens > 0") == []
    else:
        assert learner.life(training=training, **options) == generated
        assert learner.life(training=training, **options) == []
    assert verify("job", url, store=True).ok


def test_the_drift_is_logged_and_recorded(learner, job, caplog):
    caplog.set_level(logging.INFO, "prefix_ledger")
    learner.life()
    with learner.open() as again:
        learner.train(again, [0])
        learner.train(again, [1], rate=3e-3)
    assert "has redone a step, with a drift of 0\n" in caplog.text
    assert "ends its redo at weight version 1, because this step gave other weights (drift 1." in caplog.text
    [first, *_, last] = job.column("SELECT drift FROM ledger.drift ORDER BY position")
    assert (first, last) == (0, pytest.approx(2**0.5, rel=0.2))


def test_other_weights_before_any_save_are_a_new_experiment(learner, caplog):
    learner.life()
    assert learner.life(shift=0.01) == [0, 1, 2, 3]
    assert "new experiment" in caplog.text
    assert learner.life(shift=0.01) == []


@pytest.mark.parametrize("options", [{}, {"label": "start"}, {"workers": ["other"]}])
def test_mistyped_first_weights_cost_nothing(learner, url, options):
    learner.life(**options)
    reached = learner.weights
    assert learner.life(2, shift=0.01, **options) == [0, 1]
    with learner.open(shift=0.02, **options) as untrained:
        assert [each.weight_version for each in untrained.run.checkpoints()] == [0]
    collect(url)
    assert learner.life(**options) == [0, 1, 2, 3]  # the first slip had trained, and so was the one to be set aside
    for shift in (0.01, 0.02, 0.03):
        with learner.open(shift=shift + 1, **options) as slip:
            learner.rollout(slip, 0)
        collect(url)
    assert learner.life(**options) == learner.life(**options) == []
    assert np.array_equal(learner.weights, reached)
    learner.life(0, shift=0.04, **options)
    assert learner.life(5, **options) == [4]
    assert verify("job", url, store=True).ok


def test_setting_work_aside_and_taking_it_back_are_announced(learner, caplog):
    learner.life(1)
    learner.life(1, shift=0.01)
    assert ("sets its work aside" in caplog.text, "takes back" in caplog.text) == (True, False)
    assert learner.life(1) == []
    assert "takes back the work of these weights, and gives up what it did with other ones" in caplog.text


def test_work_that_is_taken_back_is_checked_like_any_other(learner):
    learner.life()
    learner.life(1, shift=0.01)
    with learner.open() as again:
        learner.train(again, [0])
        learner.train(again, range(1, 4), rate=3e-3)
    assert learner.generated == [2, 3]


def test_calls_without_a_version_are_not_taken_back_ahead_of_their_weights(learner):
    def life(steps, **options):
        with learner.open(**options) as job:
            for step in range(steps):
                rollout = learner.rollout(job, step, versioned=False)
                learner.update(step)
                job.retire(rollout)
        return learner.generated

    life(3), life(0, shift=0.01), life(0)
    assert life(3, forward=False) == [1, 2]


def test_what_was_set_aside_goes_when_the_run_finishes(learner, job):
    learner.life(keep=None)
    learner.life(shift=0.02, keep=None)
    with learner.open(shift=0.01, keep=None) as new:
        new.finish()
        for checkpoint in new.run.checkpoints():
            checkpoint.release()
    assert job.column("SELECT label FROM ledger.checkpoints WHERE state = 'committed'") == []


def test_what_was_set_aside_goes_with_the_new_experiments_first_save(learner, job):
    learner.life()
    with learner.open(shift=0.01) as new:
        learner.train(new, range(3))
        learner.save(new, 3)
    assert job.column("SELECT label FROM ledger.checkpoints WHERE state = 'committed'") == [None, None]
    with learner.open(3) as again:
        assert again.went_forward


def test_a_new_experiment_that_dies_before_its_first_checkpoint_can_start_again(learner, job):
    learner.life()
    job.ledger.apply([{"op": "restore", "run": "job", "from_scratch": True}])
    assert learner.life(shift=0.01) == [0, 1, 2, 3]


@pytest.mark.parametrize("block_raises", [False, True])
def test_other_weights_than_were_saved_are_refused_and_nothing_changes(learner, job, block_raises):
    with learner.open() as first:
        learner.train(first, range(2))
        try:
            with first.checkpoint(2):
                learner.saved[2] = learner.weights
                if block_raises:
                    raise OSError
        except OSError:
            pass
        learner.train(first, range(2, 4))
        events = job.column("SELECT count(*) FROM ledger.events")
        with pytest.raises(errors.WrongWeights, match="forward=False"):
            learner.open(2, shift=np.eye(1, len(learner.weights))[0] * 1e-4)
        assert job.column("SELECT count(*) FROM ledger.events") == events
    with learner.open(2) as again:
        learner.train(again, range(2, 4))
    assert learner.generated == []


def test_weights_that_forward_false_has_accepted_are_what_the_later_work_belongs_to(learner):
    with learner.open() as first:
        learner.train(first, [0])
        learner.save(first, 1)
        learner.train(first, [1])
    for options, generated in [({"shift": 0.1, "forward": False}, [1, 2]), ({"shift": 0.1}, []), ({}, [1, 2])]:
        with learner.open(1, **options) as again:
            learner.train(again, [1, 2])
        assert learner.generated == generated


def test_the_rounding_in_weights_saved_in_mid_redo_does_not_end_the_next(learner):
    learner.life(42)
    with learner.open() as again:
        learner.train(again, range(40), noise=0.1)
        learner.save(again, 40)
    with learner.open(40) as again:
        learner.train(again, range(40, 42), noise=0.1)
    assert learner.generated == []


def test_a_changed_fingerprint_costs_only_the_rewards_while_they_come_out_the_same(learner):
    def life(judge, reward=1, steps=4):
        scored = []
        training = {"reward": lambda step: scored.append(step) or reward}
        return learner.life(steps, training=training, fingerprint={"judge": judge}), scored

    life("first")
    assert life("mistyped", steps=0) == life("first") == ([], [])
    assert life("tidied") == ([], [0, 1, 2, 3])
    assert life("tidied") == ([], [])
    assert life("fixed", reward=2) == ([1, 2, 3], [0, 1, 2, 3])


def test_a_changed_fingerprint_is_not_excused_by_weights_that_were_never_recorded(learner):
    learner.life(checked=False, fingerprint=1)
    assert learner.life(0, fingerprint=1) == []
    assert learner.life(fingerprint=2) == [1, 2, 3]
    assert learner.life(checked=False, fingerprint=3) == [0, 1, 2, 3]
    assert learner.life(fingerprint=4) == [0, 1, 2, 3]


def test_the_loop_over_a_trainers_redo_stops_where_the_weights_differ(job):
    weights = np.zeros(3)
    run, shard = job.launch(redo=True, weight_version=0, weights=weights), job.join()
    for step in range(4):
        generate(ask(shard.rollout(str(step)), weight_version=step), 1).seal("stop", complete=True)
        weights += 1
        run.retire(str(step))
    generate(ask(shard.rollout("waiting"), weight_version=4), 1).seal("stop", complete=True)
    weights[:], trained = 0, []
    run = job.launch(redo=True, weight_version=0, weights=weights)
    assert run.completed() == []
    for outcome, names in run.redo():
        trained += run.read(names)
        weights += len(trained)
        run.retire(names, outcome)
    assert ([each.name for each in trained], run.redo(), run.completed()) == (["0", "1"], [], [])
    assert [rollout.name for rollout in job.join().rollouts()] == ["2", "3", "waiting"]


def test_a_pickled_run_leaves_the_model_behind_and_says_so(learner, caplog):
    learner.life()
    with learner.open() as again:
        pickle.loads(pickle.dumps(again.run)).retire("0")
    assert "this handle has no weights=" in caplog.text


def test_an_async_job_checks_its_weights(learner):
    async def life(rate):
        weights, stored = np.ones(3), []
        async with open_async_job("job", weights=weights, **learner.options) as job:
            for step in range(3):
                call = await ask(await job.rollout(str(step)), weight_version=step)
                stored.append(call.done)
                if not call.done:
                    await generate(call, 1).seal("stop")
                weights += rate
                await job.retire(call.rollout)
        return stored

    assert [asyncio.run(life(rate)) for rate in (1, 1, 2)] == [[False] * 3, [True] * 3, [True, False, False]]


@pytest.mark.parametrize("options", [{"weights": "model.pt"}, {"weights": {}}, {"max_drift": -1}, {"max_drift": "x"}])
def test_bad_weights_fence_nothing(learner, options):
    with learner.open() as job:
        with pytest.raises(errors.UsageError):
            learner.open(**options)
        learner.train(job, [0])


def test_a_head_that_a_rival_commits_after_the_weights_were_checked_is_checked_too(learner, job, monkeypatch):
    why_not_forward = target.why_not_forward
    with learner.open() as rival:
        learner.train(rival, range(2))

        def after_a_save(*arguments):
            learner.save(rival, 2)
            return why_not_forward(*arguments)

        monkeypatch.setattr(target, "why_not_forward", after_a_save)
        with pytest.raises(errors.WrongWeights):
            job.launch(["main"], weights={"w": learner.saved[0]})
        learner.train(rival, [2])


@pytest.mark.parametrize("checked", [True, False])
def test_after_a_mistyped_path_has_saved_the_same_version_the_right_weights_get_none_of_its_work(learner, checked):
    def life(first, rate, last):
        with learner.open(first, checked=checked) as job:
            for step in range(first, last):
                learner.train(job, [step], rate=rate)
                if step + 1 == 2:
                    learner.save(job, 2)
        return learner.generated

    life(0, 1e-3, 3)
    right = learner.saved[2]
    life(0, 1.0, 3)
    learner.saved[2] = right
    assert life(2, 1e-3, 4) == [2, 3]
    assert life(2, 1e-3, 4) == ([] if checked else [2, 3])
