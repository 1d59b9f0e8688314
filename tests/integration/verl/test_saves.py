"""Which run a job finds, jobs that have changed, and jobs that must not train."""

import shutil
import subprocess

import pytest

from prefix_ledger.audit import read_rollouts
from tests.support.processes import ROOT, run_cli
from tests.support.verl.jobs import ACTOR, PLUG_IN, SWITCH, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]

STORE = "+prefix_ledger.store"


def killed_in_step(job, step, changes=()):
    return job.killed(changes, version=step - 1, held=4, holds=[{"versions": [step - 1], "at": 20}])


def runs(job):
    """Whether each has finished, oldest first."""
    return [each.finished for each in job.sql("SELECT finished FROM ledger.runs ORDER BY started_at")]


def test_a_harmless_change_in_another_folder_keeps_the_work_and_another_loss_ends_the_redo(tmp_path, model, url):
    job = Job(tmp_path, model, url, {"trainer.save_freq": 2, "trainer.total_training_steps": 6})
    del job.settings[STORE]
    first = killed_in_step(job, 4)
    assert any((tmp_path / "saves/_prefix_ledger/store").rglob(".packs/*"))

    requeued = {
        "trainer.default_local_dir": tmp_path / "requeued",
        "trainer.resume_mode": "resume_path",
        "trainer.resume_from_path": tmp_path / "saves/global_step_2",
        "trainer.save_freq": 100,
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2,
    }
    second = killed_in_step(job, 6, requeued)
    assert second.learned(3, 3) == first.learned(3, 3) and second.metric("ledger/drift")[3] == 0
    assert first.answered().isdisjoint(second.generated())

    changed = job.run({**requeued, f"{ACTOR}.entropy_coeff": 5})
    assert "this step gave other weights" in changed.output and changed.metric("ledger/drift")[3] > 0.25
    assert trained_tokens(changed, 4) <= changed.answered()
    assert runs(job) == [True]


def trained_tokens(launch, first_step=1):
    return {
        (each["sample"], each["update"] - 1, place)
        for each in launch.learned(first_step)
        for place, is_own in enumerate(each["mask"], each["start"])
        if is_own
    }


def test_a_new_fingerprint_has_the_rewards_computed_again_and_not_going_forward_everything(tmp_path, model, url):
    job = Job(tmp_path, model, url, {"trainer.total_training_steps": 2, "+prefix_ledger.fingerprint": "judge-1"})
    first = killed_in_step(job, 2)
    job.settings["+prefix_ledger.fingerprint"] = "judge-2"
    second = killed_in_step(job, 2)
    assert len(second["rewarded"]) == len(first["rewarded"]) and second.learned() == first.learned()
    assert first.answered().isdisjoint(second.generated())
    last = job.run({"+prefix_ledger.forward": False})
    assert trained_tokens(last) <= last.answered()


def test_a_deleted_folder_is_a_new_job_which_finishes_the_old_run(tmp_path, model, url):
    job = Job(tmp_path, model, url, {"trainer.total_training_steps": 2})
    killed_in_step(job, 2)
    shutil.rmtree(tmp_path / "saves")
    again = job.run()
    assert trained_tokens(again) <= again.answered() and len(again["rewarded"]) == 2 * 8
    assert runs(job) == [True, True]


def the_last_release(folder):
    """Unpacks 0.2.0 from the project's history, and gives the environment in which it is the one imported."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", "401f37d"], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    package = shutil.copytree(folder / "ledger", folder / "path/prefix_ledger")
    for part in ("cli", "gc", "migrations"):
        shutil.copytree(folder / part, package / part)
    return {"PYTHONPATH": str(package.parent)}


@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_an_unfinished_run_of_the_last_release_goes_forward_as_it_did(mode, tmp_path, model, empty_url, monkeypatch):
    steps = {"trainer.save_freq": 2, "trainer.total_training_steps": 5, "trainer.v1.trainer_mode": mode}
    job = Job(tmp_path, model, empty_url, {**steps, "data.shuffle": False}, rows=32)
    ledger, old = {"PREFIX_LEDGER_URL": empty_url}, the_last_release(tmp_path / "old")
    assert run_cli("migrate", env=ledger | old).returncode == 0
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", old["PYTHONPATH"])
        holds = [{"versions": [0, 1, 2], "at": 20, "samples": ["row0.1"]}] if mode != "sync" else []
        first = job.killed(version=3, held=1, holds=[*holds, {"versions": [3], "at": 30}])
    assert first.metric("ledger/reused_tokens") and not first.metric("ledger/protected")
    assert run_cli("migrate", env=ledger).returncode == 0
    resumed = job.run()

    if mode == "sync":
        assert resumed.learned(3, 3) == first.learned(3, 3) and first.answered().isdisjoint(resumed.generated())
        assert len(first["rewarded"]) + len(resumed["rewarded"]) == 5 * 8
    else:
        assert "rolls back to weight version 2" in resumed.output
        assert min(place for sample, _, place in resumed.generated() if sample == "row0.1") > 6
    assert runs(job) == [True]


def test_the_one_setting_is_enough(tmp_path, model):
    job = Job(tmp_path, model, None, {SWITCH: PLUG_IN[SWITCH], "trainer.total_training_steps": 1})
    assert job.run().metric("ledger/protected") == {1: 1}
    assert "saves-" in run_cli("runs").stdout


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
