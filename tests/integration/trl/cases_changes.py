"""A job that has changed since it was killed never learns from the past that it would not have had."""

import shutil

import pytest

from tests.support.trl import tiny
from tests.support.trl.launches import Kill

LATE = Kill("learn", 3)


def brevity(completion_ids, **_):
    return [-len(ids) for ids in completion_ids]


def reused(launch):
    return {step for step, tokens in launch.metric("ledger/reused_tokens").items() if tokens}


@pytest.mark.parametrize(
    ("change", "said"),
    [({"learning_rate": 0.02}, "learning_rate"), ({"extras": {"reward_funcs": [brevity]}}, "reward function 1")],
)
def test_a_change_in_the_learning_rolls_back_and_is_named(new_job, change, said):
    job = new_job()
    job.launch(LATE)
    last = job.launch(**change)
    assert reused(last) == set()
    assert said in last.log


def test_more_steps_on_a_constant_schedule_go_forward(new_job):
    job = new_job(lr_scheduler_type="constant")
    job.launch(LATE)
    assert reused(job.launch(max_steps=7, logging_first_step=True, save_steps=3)) == {3, 4}


@pytest.mark.parametrize("resume", ["checkpoint-2", None])
def test_older_weights_roll_back(new_job, resume):
    job = new_job()
    job.launch(Kill("learn", 5))
    last = job.launch(resume=resume and job.folder / "out" / resume)
    assert reused(last) == set()
    assert last.weights == new_job().launch().weights


def test_a_checkpoint_that_the_ledger_does_not_know_is_a_new_beginning(new_job):
    other, job = new_job(), new_job()
    other.launch(LATE)
    shutil.copytree(other.folder / "out", job.folder / "out")
    for file in (job.folder / "out").glob("*/prefix_ledger*"):
        file.unlink()
    job.launch(LATE)
    assert reused(job.launch()) == {3, 4}


@pytest.mark.parametrize("processes", [1, 2])
def test_a_row_that_differs_in_mid_redo_drops_all_later_work(new_job, processes):
    """The fingerprint samples every second row of so many, and misses the change."""
    rows, changed = 1100, 4 * processes - 1
    options = {"prompts": [f"say {row}" for row in range(rows)], "shuffle_dataset": False, "save_steps": 10}
    answers = [200 if row == changed else row for row in range(rows)]
    job = new_job(processes=processes, **options)
    job.launch(LATE)
    last = job.launch(answers=answers)
    assert reused(last) == {1}
    assert f"rollout 1.{4 * processes - 2} is not the one stored" in last.log
    assert last.weights == new_job(processes=processes, answers=answers, **options).launch().weights


def test_a_damaged_store_ends_the_redo_and_not_the_job(new_job):
    job = new_job()
    job.launch(LATE)
    for pack in (job.folder / "store").glob("*/.packs/t-*"):
        pack.write_bytes(bytes(pack.stat().st_size))
    assert job.launch().weights == new_job().launch().weights


def test_another_model_rolls_back(new_job, tmp_path):
    job = new_job()
    job.launch(Kill("learn", 1))
    last = job.launch(model=tiny.write_model(tmp_path, seed=1))
    assert reused(last) == set()
    assert "model" in last.log.partition("roll")[2].splitlines()[0]
