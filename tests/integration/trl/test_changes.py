"""A job that has changed since it was killed never learns from the past that it would not have had."""

import shutil

import pytest
from trl import GRPOTrainer

from tests.support.trl import tiny
from tests.support.trl.launches import Kill

pytestmark = pytest.mark.isolated

LATE = Kill("learn", 3)


def brevity(completion_ids, **_):
    return [-len(ids) for ids in completion_ids]


def reused(launch):
    return {step for step, tokens in launch.metric("ledger/reused_tokens").items() if tokens}


class Negated(GRPOTrainer):
    def compute_loss(self, *args, **options):
        return -super().compute_loss(*args, **options)


ROLLOUT_FUNC = {"extras": {"rollout_func": tiny.own_rollouts}}


@pytest.mark.parametrize(
    ("options", "change", "kept", "said"),
    [
        ({}, {"kind": Negated}, {1}, "ends its redo at weight version 0, because this step gave other weights"),
        (ROLLOUT_FUNC, {"kind": Negated}, {1}, "this step gave other weights"),
        ({}, {"learning_rate": 0.02}, {1}, "this step gave other weights"),
        ({}, {"extras": {"reward_funcs": [brevity]}}, {1}, "this step gave other weights"),
        ({}, {"top_p": 0.5}, set(), "a setting of generation has changed"),
        ({}, {"durable": {"forward": False}}, set(), "forward=False"),
    ],
    ids=["loss", "loss with rollout_func", "rate", "reward", "sampling", "on purpose"],
)
def test_after_a_change_it_ends_with_the_weights_of_a_job_that_never_had_the_old_setting(
    new_job, options, change, kept, said
):
    options = {"max_steps": 3, "save_steps": 10, "max_completion_length": 12, **options}
    job = new_job(**options)
    job.launch(Kill("learn", 2))
    last = job.launch(**change)
    assert (reused(last), said in last.log) == (kept, True), last.log
    assert last.weights == new_job(**{**options, **change}).launch().weights


@pytest.mark.parametrize(
    ("processes", "change"),
    [
        (1, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        (2, {"per_device_train_batch_size": 2}),
    ],
    ids=["micro-batches", "processes"],
)
def test_the_same_update_made_in_another_way_keeps_the_work(new_job, processes, change):
    job = new_job(max_steps=4, extras={"reward_funcs": [tiny.closeness]})
    job.launch(LATE)
    job.processes = processes
    last = job.launch(**change)
    assert (reused(last), last.counts["token"]) == ({3, 4}, 0), last.log


def test_a_mistaken_restart_that_is_stopped_before_it_trains_costs_nothing(new_job):
    job = new_job(max_steps=4)
    job.launch(LATE)
    job.launch(Kill("step", 0), resume=None)
    job.launch(Kill("learn", 2), epsilon=0.1)
    assert job.launch().counts["token"] == 0


def test_another_number_of_iterations_gives_no_batch_the_name_of_a_retired_one(new_job):
    job = new_job(max_steps=4)
    job.launch(LATE)
    assert list(job.launch(num_iterations=2).metric("loss")) == [1, 2, 3, 4]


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
    assert "new experiment" in last.log


def test_a_requeue_into_another_folder_keeps_the_work_though_its_machine_is_gone(new_job, tmp_path):
    job = new_job(max_steps=4, max_completion_length=12, durable={"store": None})
    job.launch(LATE, environment={"PREFIX_LEDGER_HOME": str(tmp_path / "a")})
    moved = {"out": "other", "environment": {"PREFIX_LEDGER_HOME": str(tmp_path / "b")}}
    assert job.launch(resume=job.folder / "out/checkpoint-2", **moved).counts["token"] == 0


def test_a_start_without_resume_is_a_new_job_which_finishes_the_old_run(new_job, sql):
    job = new_job(max_steps=2, save_steps=10, max_completion_length=12)
    job.launch(Kill("learn", 1))
    assert reused(job.launch(resume=False)) == set()
    assert sql.execute("SELECT finished FROM ledger.runs").fetchall() == [(True,), (True,)]


class WithAnotherSuffix(GRPOTrainer):
    def _get_tool_suffix_ids(self, *args, **options):
        return [*super()._get_tool_suffix_ids(*args, **options), 5]


def test_a_complete_batch_whose_later_turns_have_other_prompts_is_generated_again(new_job):
    options = {"calls": ["double"], "extras": {"tools": [tiny.double]}, "max_tool_calling_iterations": 1}
    job = new_job(**options, max_steps=2, save_steps=10)
    job.launch(Kill("learn", 1))
    last = job.launch(kind=WithAnotherSuffix)
    assert (reused(last), "does not go the way that is stored" in last.log) == (set(), True)
    assert last.weights == new_job(**options, max_steps=2, save_steps=10, kind=WithAnotherSuffix).launch().weights
