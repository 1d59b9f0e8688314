"""What a job's own collector may not do to the job."""

from prefix_ledger.core.errors import DatabaseUnreachable
from prefix_ledger.gc import Collector
from prefix_ledger.gc.background import collecting


def test_an_error_in_the_last_collection_does_not_fail_a_job_that_has_succeeded(job, url, monkeypatch, caplog):
    def unreachable(*_, **__):
        raise DatabaseUnreachable("the server has gone")

    job.start()
    with collecting(url, "job"):
        monkeypatch.setattr(Collector, "collect", unreachable)
    assert "not emptied (the server has gone). To do that: prefix-ledger gc job" in caplog.text
