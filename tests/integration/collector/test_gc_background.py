"""What a job's own collector may not do to the job."""

import logging

from prefix_ledger.core.errors import DatabaseUnreachable
from prefix_ledger.gc import Collector
from prefix_ledger.gc.background import collecting
from tests.support.outages import database_away
from tests.support.processes import wait_until


def test_an_error_in_the_last_collection_does_not_fail_a_job_that_has_succeeded(job, url, monkeypatch, caplog):
    def unreachable(*_, **__):
        raise DatabaseUnreachable("the server has gone")

    job.start()
    with collecting(url, "job"):
        monkeypatch.setattr(Collector, "collect", unreachable)
    assert "not emptied (the server has gone). To do that: prefix-ledger gc job" in caplog.text


def test_it_leaves_the_warning_of_an_outage_to_the_job(job, url, postgres_server, database, caplog):
    caplog.set_level(logging.INFO, "prefix_ledger")
    job.start()
    with database_away(postgres_server, database), collecting(url, "job", 0.01, last_pass=False):
        wait_until(lambda: "waiting" in caplog.text)
    assert {record.levelno for record in caplog.records if record.name == "prefix_ledger.gc"} == {logging.INFO}
