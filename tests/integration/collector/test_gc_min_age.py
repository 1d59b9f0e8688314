"""A job's own collector beside an operator's, which has a minimum age. Both are on this one host."""

import threading
from contextlib import contextmanager

import pytest

from prefix_ledger.gc import Collector, collect
from prefix_ledger.gc.background import collecting
from tests.support.jobs.collected_job import jobs
from tests.support.operations import login, operate, select, tuples
from tests.support.processes import wait_until

DAY = 86400


@pytest.fixture
def start(url, tmp_path):
    """Starts the run "r", with one collectable key."""
    with jobs(url, tmp_path / "store") as start:

        def with_garbage():
            job = start()
            job.garbage(job.files("young"))
            return job

        yield with_garbage


@contextmanager
def operator(url, interval=2, **options):
    stop = threading.Event()
    with Collector(login(url, "collector"), for_operator=True) as collector:
        thread = threading.Thread(target=collector.watch, args=(stop, interval), kwargs={"min_age": 600, **options})
        thread.start()
        try:
            wait_until(lambda: announced(url))
            yield
        finally:
            stop.set()
            thread.join()


def announced(url):
    return tuples(url, "SELECT run, seconds FROM ledger.min_ages ORDER BY seconds")


def let_pass(url, seconds):
    select(url, "UPDATE ledger_state.min_ages SET lapses = lapses - make_interval(secs => %s)", seconds)


def jobs_own_pass(url):
    [report] = collect(login(url, "writer"), "r")
    assert report.problems == {}
    return report.keys_freed, report.kept


KEPT, FREED = (0, {"min_age": 1}), (1, {})


@pytest.mark.parametrize("run", [None, "r"])
def test_it_holds_for_a_run_that_starts_long_after_the_operators_last_pass(url, start, run):
    with operator(url, interval=DAY, run=run):
        let_pass(url, DAY)
        job = start()
        with collecting(url, "r", 0.01, last_pass=False):
            wait_until(lambda: tuples(url, "SELECT 1 FROM ledger.collectors"))
        assert (jobs_own_pass(url), job.stored()) == (KEPT, {"young"})


def test_it_outlasts_a_restart_of_the_operators_collector_and_then_lapses(url, start):
    start()
    with operator(url):
        pass
    let_pass(url, 500)
    assert jobs_own_pass(url) == KEPT
    let_pass(url, 103)
    assert (announced(url), jobs_own_pass(url)) == ([], FREED)


def test_a_watching_collector_renews_it(url, start, monkeypatch):
    monkeypatch.setattr("prefix_ledger.gc.collector._SECONDS_BETWEEN_ANNOUNCEMENTS", 0)
    start()
    with operator(url, interval=0.01):
        let_pass(url, DAY)
        wait_until(lambda: announced(url))
        assert jobs_own_pass(url) == KEPT


def test_a_single_pass_counts_for_a_day_at_most_and_what_has_lapsed_is_removed(url, start):
    start()
    assert operate(url, "gc", "--min-age", "30d").returncode == 0
    let_pass(url, DAY - 100)
    assert jobs_own_pass(url) == KEPT
    let_pass(url, 100)
    assert jobs_own_pass(url) == FREED
    operate(url, "gc", "--min-age", 1)
    assert tuples(url, "SELECT seconds FROM ledger_state.min_ages") == [(1,)]


def test_the_longest_age_counts_and_a_single_pass_does_not_shorten_a_watchers(url, start):
    with operator(url, interval=1e300):
        start()
        for min_age in (600, 200):
            operate(url, "gc", "--min-age", min_age)
        assert announced(url) == [(None, 200), (None, 600)]
        let_pass(url, 300 * DAY)
        assert (announced(url), jobs_own_pass(url)) == ([(None, 600)], KEPT)


def test_another_runs_age_and_a_dry_run_do_not_count(url, start):
    start()
    with operator(url, run="other"):
        assert operate(url, "gc", "--dry-run", "--min-age", 900).returncode == 0
        assert (announced(url), jobs_own_pass(url)) == ([("other", 600)], FREED)


def test_an_operator_can_still_free_everything_at_once(url, start):
    with operator(url, interval=DAY):
        job = start()
        assert operate(url, "gc").returncode == 0
    assert job.stored() == set()
