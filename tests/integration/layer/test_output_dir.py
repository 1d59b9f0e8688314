"""Which run a trainer's job carries on, and what becomes of the others."""

import multiprocessing
import shutil
from contextlib import contextmanager

import pytest

from prefix_ledger import Save, errors, open_job, read_save
from prefix_ledger.layer.output_dir import OutputDir, _name_for
from tests.support.job import ask, generate


def step(job, name):
    """Gives whether the step's tokens were stored."""
    rollout = job.rollout(name)
    call = ask(rollout, weight_version=job.weight_version)
    if not (was_stored := call.done):
        generate(call, 5, 6).seal("stop")
    rollout.complete()
    job.retire(name)
    return was_stored


def save(job, folder):
    with job.save(folder):
        (folder / "weights").write_text("w")
    return folder


@contextmanager
def launched(url, out, folder=None, **options):
    with OutputDir(out, read_save(folder) if folder else Save(), trainer="toy", url=url, **options) as place:
        yield place, place.open_job(weights=[1.0], fingerprint="same")


@pytest.fixture
def crashed(url, tmp_path):
    """A job in `a` that has saved after step 1 and after step 2, and has made step 3."""
    with launched(url, tmp_path / "a") as (place, job):
        for name in "12":
            step(job, name)
            save(job, tmp_path / "a" / name)
        step(job, "3")
    return place.name


def test_a_save_names_its_run_wherever_it_is_copied(url, tmp_path, crashed):
    with launched(url, tmp_path / "b", shutil.copytree(tmp_path / "a/2", tmp_path / "copy")) as (place, job):
        assert (place.name, step(job, "3")) == (crashed, True)


def test_older_weights_roll_back_their_own_job_and_no_other(url, tmp_path, crashed):
    with launched(url, tmp_path / "b", tmp_path / "a/1") as (place, job):
        assert place.name != crashed
    with launched(url, tmp_path / "a", tmp_path / "a/2") as (place, job):
        assert step(job, "3")
    with launched(url, tmp_path / "a", tmp_path / "a/1") as (place, job):
        assert (place.name, step(job, "2")) == (crashed, False)


@pytest.mark.parametrize("how", ["deleted", "not resumed"])
def test_a_new_job_reuses_nothing_and_frees_the_old_run_in_the_end(url, tmp_path, sql, how):
    out, store = tmp_path / "out", tmp_path / "store"
    with launched(url, out, store=store) as (old, job):
        step(job, "1")
    if how == "deleted":
        shutil.rmtree(out)
    with launched(url, out, store=store, resume=how == "deleted") as (place, job):
        assert not step(job, "1")
        assert list(store.glob(f"{old.name}/.packs/*"))
        place.finish(job)
    assert sql.execute("SELECT finished FROM ledger.runs").fetchall() == [(True,), (True,)]
    assert list(store.glob("*/.packs/*")) == []


def test_a_start_without_resume_that_trains_nothing_costs_nothing(url, tmp_path):
    with launched(url, tmp_path) as (_, job):
        step(job, "1")
    with launched(url, tmp_path, resume=False) as (_, job):
        generate(ask(job.rollout("1")), 7).seal("stop")
    with launched(url, tmp_path) as (_, job):
        assert step(job, "1")


def _second_job(url, out, folder):
    with launched(url, out, folder) as (place, job):
        assert not step(job, "3")
        place.finish(job)


@pytest.mark.slow
@pytest.mark.parametrize(("out", "folder"), [("b", "a/2"), ("c", "a/2"), ("a", None)])
def test_a_second_job_does_not_end_one_that_is_alive(url, tmp_path, crashed, out, folder):
    with launched(url, tmp_path / "b", tmp_path / "a/2") as (_, job):
        arguments = url, tmp_path / out, folder and tmp_path / folder
        second = multiprocessing.get_context("spawn").Process(target=_second_job, args=arguments)
        second.start()
        second.join()
        assert (second.exitcode, step(job, "3"), job.run.is_finished()) == (0, True, False)


@pytest.mark.parametrize("run", [None, "named"])
def test_a_lost_default_store_starts_a_new_run_that_is_found_again(url, tmp_path, caplog, run):
    with launched(url, tmp_path / "a", run=run) as (_, job):
        step(job, "1")
        copy = shutil.copytree(save(job, tmp_path / "a/1"), tmp_path / "copy")
    assert list(tmp_path.glob("a/_prefix_ledger/store/*"))
    shutil.rmtree(tmp_path / "a")
    for was_stored in (False, True):
        with launched(url, tmp_path / "b", copy, run=run) as (_, job):
            assert step(job, "2") == was_stored
    assert "has lost its store" in caplog.text


def test_a_lost_store_that_was_named_is_an_error(url, tmp_path):
    with launched(url, tmp_path / "a", store=tmp_path / "store") as (_, job):
        step(job, "1")
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(errors.WrongStore), launched(url, tmp_path / "a", store=tmp_path / "store"):
        pass


@pytest.mark.parametrize(("out", "has_saved"), [("a", False), ("a", True), ("b", True)])
def test_a_run_that_is_named_after_its_folder_alone_is_found(url, tmp_path, out, has_saved):
    """As release 0.2.0 named it. Its saves have only a label."""
    name, folder = _name_for(tmp_path / "a", "toy"), tmp_path / "a/1"
    with open_job(name, url=url, store=tmp_path / "store", label="start", fingerprint="same") as job:
        if has_saved:
            step(job, "1")
            folder.mkdir(parents=True)
            with job.checkpoint(1, label="one"):
                (folder / "prefix_ledger.label").write_text("one")
        step(job, "2")
    with launched(url, tmp_path / out, folder if has_saved else None) as (place, job):
        job.weight_version = int(has_saved)
        assert (place.name, place.is_of_format_2, step(job, "2")) == (name, True, True)
