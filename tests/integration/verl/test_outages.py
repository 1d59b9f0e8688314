"""verl while the database or the store is away for a save and a whole step."""

import pytest

from tests.support.outages import database_away, store_away
from tests.support.verl.jobs import ASYNCHRONOUS, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]

STEPS = {"trainer.save_freq": 2, "trainer.total_training_steps": 7}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model, module_url):
    return Job(tmp_path_factory.mktemp("unbroken"), model, module_url, STEPS).run()


def through(outage, job):
    with job.started(stalls=["update 2", "update 4"], patience=5) as (launch, driver):
        job.wait_until(launch, driver, lambda: launch["stalled"])
        with outage:
            launch.go_on("update 2")
            job.wait_until(launch, driver, lambda: len(launch["stalled"]) == 2)
        job.wait_until(launch, driver, lambda: len(job.sql("SELECT 1 FROM ledger.events WHERE type = 'retire'")) >= 24)
        launch.go_on("update 4")
        assert driver.wait(600) == 0, (launch.folder / "driver.log").read_text()[-6000:]
    protected = launch.metric("ledger/protected")
    assert [protected[step] for step in (1, 3, 7)] == [1, 0, 1] and "carries on unprotected" in launch.output
    assert job.sql("SELECT finished FROM ledger.runs") == [(True,)]
    return launch


@pytest.mark.parametrize("part", ["database", "store"])
def test_an_outage_changes_no_batch_and_no_weight(part, tmp_path, model, url, postgres_server, database, unbroken):
    outage = database_away(postgres_server, database) if part == "database" else store_away(tmp_path / "store")
    launch = through(outage, Job(tmp_path, model, url, STEPS))
    assert launch.learned() == unbroken.learned() and launch["published"] == unbroken["published"]


def test_an_asynchronous_trainer_trains_on_each_prompt_once(tmp_path, model, url, postgres_server, database):
    job = Job(tmp_path, model, url, {**STEPS, **ASYNCHRONOUS["colocate_async"]}, rows=64)
    samples = [each["sample"] for each in through(database_away(postgres_server, database), job).learned()]
    assert len(samples) == len(set(samples)) == 7 * 8


def test_a_job_that_requires_the_ledger_stops(tmp_path, model, url, postgres_server, database):
    job = Job(tmp_path, model, url, {**STEPS, "+prefix_ledger.required": True})
    with job.started(stalls=["update 2"], patience=5) as (launch, driver):
        job.wait_until(launch, driver, lambda: launch["stalled"])
        with database_away(postgres_server, database):
            launch.go_on("update 2")
            assert driver.wait(600) != 0
    assert "Database" in launch.output and launch.learned(3) == []
