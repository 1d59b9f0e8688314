"""Saves that end later, a job that has changed, and jobs that must not train."""

import pytest

from prefix_ledger import Ledger
from prefix_ledger.audit import read_rollouts
from prefix_ledger.integrations.housekeeping import run_name_for
from tests.support.verl.jobs import ACTOR, PLUG_IN, SWITCH, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]


def states(job):
    rows = job.sql("SELECT weight_version, state FROM ledger.checkpoints ORDER BY checkpoint")
    return [tuple(each) for each in rows if each.weight_version]


def test_an_asynchronous_save_counts_once_it_has_ended_and_a_changed_job_rolls_back(tmp_path, model, url):
    saving = {f"{ACTOR}.checkpoint.async_save": True, "trainer.save_freq": 2, "trainer.total_training_steps": 5}
    job = Job(tmp_path, model, url, saving)

    # The save of step 2 is still under way, so verl starts again from the first weights.
    first = job.killed(version=3, held=4, holds=[{"versions": [3], "at": 20}], save_takes=2)
    assert states(job) == [(2, "open")]
    # Now it ends in step 4, and that of step 4 is under way.
    second = job.killed(version=4, held=4, holds=[{"versions": [4], "at": 20}], save_takes=2)
    assert second.learned(1, 3) == first.learned()
    assert first.answered().isdisjoint(second.generated())
    assert states(job) == [(2, "aborted"), (2, "committed"), (4, "open")]

    third = job.run(save_takes=2)
    assert third.learned(3, 4) == second.learned(3, 4)
    assert [each["update"] for each in third.learned()] == [3] * 8 + [4] * 8 + [5] * 8
    assert {version for _, version, _ in third.generated()} == {4}
    assert second.answered().isdisjoint(third.generated())
    assert "the save of step 4 has not ended by step 5" in third.output
    assert "stays open, because verl's last save has not ended" in third.output

    changed = job.run({f"{ACTOR}.optim.lr": 0.02, "trainer.total_training_steps": 4})
    assert f"{ACTOR}.optim.lr was 0.01 and is 0.02" in changed.output
    trained = {
        (each["sample"], each["update"] - 1, place)
        for each in changed.learned()
        for place, is_own in enumerate(each["mask"], each["start"])
        if is_own
    }
    assert len(changed.learned()) == 2 * 8 and trained <= changed.answered()


def test_the_one_setting_is_enough(tmp_path, model):
    job = Job(tmp_path, model, None, {SWITCH: PLUG_IN[SWITCH], "trainer.total_training_steps": 1})
    assert len(job.run().learned()) == 8
    with Ledger.connect() as embedded:
        assert embedded.attach(run_name_for(tmp_path / "saves", "verl")).is_finished()


def test_a_job_that_cannot_have_the_ledger_stops(tmp_path, model):
    job = Job(tmp_path, model, f"postgresql:///nothing?host={tmp_path}")
    launch = job.run(fails=True)
    assert "DatabaseUnreachable" in launch.output
    assert launch.generated() == []


def test_a_job_that_only_validates_opens_no_launch(tmp_path, model, url):
    job = Job(tmp_path, model, url, {"trainer.val_only": True, "trainer.val_before_train": True})
    assert len(job.run()["rewarded"]) == 2
    assert job.sql("SELECT 1 FROM ledger.events") == []


def test_keep_for_leaves_the_trained_samples_to_be_read(tmp_path, model, url):
    steps = {"trainer.total_training_steps": 2, "trainer.save_freq": 1}
    job = Job(tmp_path, model, url, {**steps, "+prefix_ledger.run": "kept", "+prefix_ledger.keep_for": "1h"})
    learned = job.run({}).learned()
    trained = {row["rollout"] for row in read_rollouts("kept", url=url, outcome="trained") if row["call"]}
    assert len(trained) == len(learned) == 2 * 8
