"""Folders of saved weights: which one a restart loads, and what it then finds."""

import shutil
from contextlib import suppress

import pytest

from prefix_ledger import Save, errors, newest_save, read_save


@pytest.fixture
def folders(tmp_path):
    return [tmp_path / f"step-{step}" for step in (1, 2)]


def save(job, folder, then=lambda: None):
    with job.save(folder):
        (folder / "weights").write_text("whole")
        then()


def crash():
    raise KeyboardInterrupt


def two_steps(learner, folders, in_the_second_save):
    with learner.open(checked=False, saved=Save()) as job, suppress(KeyboardInterrupt):
        for folder, then in zip(folders, (lambda: None, in_the_second_save), strict=True):
            trained, _ = job.draw(2)
            learner.rollout(job, job.weight_version, trained)
            job.retire(trained)
            save(job, folder, then)


def test_a_save_that_was_cut_short_is_passed_over(learner, folders):
    two_steps(learner, folders, crash)
    saved = newest_save(folders)
    assert (saved.folder, saved.run, saved.weight_version) == (folders[0], "job", 1)
    with learner.open(checked=False, saved=saved) as job:
        assert (job.went_forward, job.weight_version, job.pending, job.draw()) == (True, 1, ["1"], ["2"])
        assert job.next_batch() == ("trained", ["2"])


def test_a_save_is_whole_once_the_trainer_has_begun_to_delete_the_one_before(learner, folders):
    two_steps(learner, folders, lambda: (folders[0] / "weights").unlink() or crash())
    with learner.open(checked=False, saved=newest_save(folders)) as job:
        assert (job.went_forward, job.weight_version, job.pending, job.next_batch()) == (True, 2, ["1", "3"], None)


def test_weights_that_were_saved_without_the_ledger_are_started_from(learner, folders, caplog):
    two_steps(learner, folders, lambda: None)
    shutil.rmtree(folders[1])
    folders[1].mkdir()
    (folders[1] / "weights").write_text("another tool's")
    learner.saved[7] = learner.weights
    for went_forward in False, True:
        with learner.open(7, checked=False, saved=read_save(folders[1])) as job:
            assert (job.went_forward, job.run.restored.weight_version, job.run.live()) == (went_forward, 7, [])
    assert caplog.text.count("starts from these weights") == 1


def test_a_wrong_folder_is_named(tmp_path):
    (tmp_path / "prefix_ledger.json").write_text("{")
    mistakes = {
        "no folder": (read_save, tmp_path / "typo"),
        "damaged": (read_save, tmp_path),
        "list": (newest_save, "x"),
    }
    for words, (function, folder) in mistakes.items():
        with pytest.raises(errors.UsageError, match=words):
            function(folder)
