"""`keep_for`: every collector leaves a job's retired rollouts for that long, and `why` says so."""

import asyncio
import math
from datetime import datetime, timedelta

import pytest

from prefix_ledger import Ledger, open_async_job, open_job
from prefix_ledger.audit import read_rollouts
from prefix_ledger.errors import UsageError
from prefix_ledger.gc import collect
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.collector import CollectionQueries
from prefix_ledger.postgres.queries.keep_for import keep_for
from prefix_ledger.postgres.queries.runs import get_run
from tests.support.operations import login, operate, report, tuples
from tests.support.processes import wait_until


def train(url, store, **options):
    """One step, a save and the finish, after which nothing protects the rollout."""
    with open_job("run", url=url, store=store, fingerprint=1, keep=1, **options) as job:
        call = job.rollout("a").call("answer", [1], max_tokens=9, weight_version=0)
        call.append([2], [-1.0])
        job.flush()
        call.seal("stop", complete=True)
        job.retire("a")
        with job.checkpoint(1):
            pass
        job.finish()


def stored(url):
    return [row["token_ids"] for row in read_rollouts("run", url=url)]


def test_without_it_a_save_deletes_the_rollouts(url, tmp_path):
    train(url, tmp_path)
    assert stored(url) == []
    assert report(url, "why", "run", "a")["kept_until"] is None


def test_it_outlasts_the_job_and_binds_the_operators_collector(url, tmp_path):
    train(url, tmp_path, keep_for="12h")
    assert report(login(url, "collector"), "gc")["runs"][0]["kept"] == {"keep_for": 1}
    assert stored(url) == [[2]]
    keys = tuples(url, "SELECT kind, state, key FROM ledger.protection ORDER BY kind")
    assert [row[:2] for row in keys] == [("chunk", "deleted"), ("terminal", "collectable")]

    auditor, key = login(url, "auditor"), keys[1][2]
    for name in ("a", key, key.partition("#")[0]):
        assert "because the job has keep_for=12h." in report(auditor, "why", "run", name)["explanation"]
    [(retired,)] = tuples(url, "SELECT at FROM ledger.events WHERE type = 'retire'")
    for name in ("a", key):
        assert datetime.fromisoformat(report(auditor, "why", "run", name)["kept_until"]) == retired + timedelta(
            hours=12
        )
    with Database(url) as database:  # or the alert for a stuck collector would fire
        queries = CollectionQueries(database, get_run(database, "run").id)
        assert [queries.usage(seconds).oldest_collectable_age is None for seconds in (0, 43200)] == [False, True]
        assert [queries.usage(seconds).backlog_keys for seconds in (0, 43200)] == [1, 0]

    assert operate(url, "gc", "--ignore-keep-for").returncode == 2
    assert report(url, "gc", "run", "--ignore-keep-for")["keys_freed"] == 1
    assert (stored(url), report(url, "why", "run", "a")["kept_until"]) == ([], None)


def test_what_it_keeps_is_no_backlog_until_it_has_passed(url, sql, tmp_path):
    train(url, tmp_path, keep_for="12h")
    sql.execute("DELETE FROM ledger_state.collectors")  # as some time after the job and its collector have ended
    auditor = login(url, "auditor")
    status = report(auditor, "status", "run")
    assert [(row["state"], row["holder"], row["keys"]) for row in status["storage"]] == [("collectable", "keep_for", 1)]
    assert (status["keep_for"], status["attention"]) == (43200, [])
    assert "keep_for" in operate(auditor, "status", "run").stdout

    assert operate(url, "hold", "run", "look").returncode == 0
    assert report(url, "unhold", "run", "look", "--yes")["frees"]["keys"] == 0

    with Ledger.connect(url) as ledger:
        ledger.start_or_restore("run", ["w"], tmp_path, keep_for=0.001)
    wait_until(lambda: "the backlog is 1" in "".join(report(auditor, "status", "run")["attention"]))


def test_the_rollouts_go_once_it_has_passed(url, tmp_path):
    train(url, tmp_path, keep_for=1)
    wait_until(lambda: collect(url) and not stored(url))
    query = "SELECT max(at) - min(at) FROM ledger.events WHERE type = 'retire' OR type = 'condemn'"
    assert tuples(url, query)[0][0] >= timedelta(seconds=1)


def test_the_latest_launch_decides(url, tmp_path):
    with Ledger.connect(url) as ledger, Database(url) as database:
        for given, seconds in [(timedelta(days=2), 172800), ("90s", 90), (None, 0), (0.5, 0.5)]:
            run = ledger.start_or_restore("run", ["w"], tmp_path, meta={"own": 1}, keep_for=given)
            assert (keep_for(database, "run"), run.meta) == (seconds, {"own": 1})


@pytest.mark.parametrize("wrong", [-1, "soon", math.inf, math.nan, True, [1]])
def test_a_wrong_value_fences_nothing(url, tmp_path, wrong):
    async def reopen():
        await open_async_job("run", url=url, keep_for=wrong)

    with open_job("run", url=url, store=tmp_path, fingerprint=1, collect=False) as job:
        with pytest.raises(UsageError, match="keep_for"):
            asyncio.run(reopen())
        assert job.rollout("a").name == "a"
