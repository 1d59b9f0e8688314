import pytest
from sqlalchemy import text

from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.client import JobQueries

ROLLOUTS = 600
ROWS_READ = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relnamespace = 'ledger_state'::regnamespace
"""


def test_a_join_reads_each_capture_once_under_statistics_from_before_its_checkpoint(job, url, sql, monkeypatch):
    shard, *_ = job.start(*(f"r{n}" for n in range(ROLLOUTS)))
    job.save(shard)
    sql.execute("ALTER TABLE ledger_state.captures SET (autovacuum_enabled = false)")
    sql.execute("ANALYZE")
    job.save(shard)
    with Database(url) as database, database.snapshot() as snapshot:
        monkeypatch.setattr(database, "rows", lambda query, parameters: snapshot.execute(query, parameters).all())
        assert JobQueries(database, 1).former_homes(2, "w0") == {"w0"}
        assert snapshot.execute(text(ROWS_READ)).scalar() < 10 * ROLLOUTS


@pytest.mark.parametrize("analysed", [False, True])
def test_finding_a_rollout_reads_no_other(job, url, sql, monkeypatch, analysed):
    shard, *rollouts = job.start(*(f"r{n}" for n in range(ROLLOUTS)))
    shard.once("task", rollouts, lambda missing: [0] * len(missing))
    if analysed:
        sql.execute("ANALYZE")
    with Database(url) as database, database.snapshot() as snapshot:
        monkeypatch.setattr(database, "read", lambda reader: reader(snapshot))
        for query in (JobQueries.rollouts_and_calls, JobQueries.rollouts_and_terminal_rows):
            assert list(map(len, query(JobQueries(database, 1), ["r7"]))) == [1, 1]
        assert snapshot.execute(text(ROWS_READ)).scalar() < ROLLOUTS / 10
