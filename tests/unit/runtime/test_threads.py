import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefix_ledger import Retry, errors
from prefix_ledger.runtime.batching import Batching
from prefix_ledger.runtime.retry import backoff, retrying
from prefix_ledger.runtime.threads import Future, in_background, in_parallel
from tests.support.processes import wait_until


def test_what_arrives_during_a_round_shares_the_next_behind_its_leftovers():
    rounds, begun, go_on = [], threading.Event(), threading.Event()

    def handle(items):
        begun.set()
        go_on.wait(60)
        rounds.append(list(items))
        return items if len(rounds) == 1 else items[2:]

    batching = Batching(handle)
    batching.put(0)
    begun.wait(60)
    for item in (1, 2, 3):
        batching.put(item)
    go_on.set()
    wait_until(lambda: len(rounds) == 3)
    assert rounds == [[0], [0, 1, 2, 3], [2, 3]]


def test_no_item_is_lost_and_no_rounds_overlap_as_threads_come_and_go():
    inside = threading.Lock()

    def handle(futures):
        alone = inside.acquire(blocking=False)
        for future in futures:
            future.set_result(alone)
        inside.release()

    def ask(_):
        batching.put(future := Future())
        return future.result(60)

    batching = Batching(handle)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(ask, range(3000)))


def test_parallel_work_keeps_its_order_runs_on_daemon_threads_and_stops_at_a_failure():
    together, begun = threading.Barrier(3), []

    def meet(item):
        together.wait(60)
        return item, threading.current_thread().daemon

    def fail(item):
        begun.append(item)
        raise IndexError

    assert in_parallel(meet, range(6), 3) == [(item, True) for item in range(6)]
    with pytest.raises(IndexError):
        in_parallel(fail, range(100), 3)
    assert 1 <= len(begun) <= 3


def test_abandoned_work_stops_retrying():
    def fail():
        raise errors.DatabaseUnreachable("away")

    future = in_background(lambda: retrying(Retry(timeout=3600, max_delay=0.05), fail))
    with pytest.raises(TimeoutError):
        future.result(0.05)
    future.abandoned = True
    with pytest.raises(errors.DatabaseUnreachable):
        future.result(60)


def test_time_spent_waiting_for_a_silent_server_counts_towards_the_retry_period():
    assert Retry(timeout=10).pauses()(errors.DatabaseUnreachable("silent", {"waited_seconds": 9})) > 0
    with pytest.raises(errors.DatabaseUnreachable):
        Retry(timeout=10).pauses()(errors.DatabaseUnreachable("silent", {"waited_seconds": 11}))


@pytest.mark.parametrize(("failures", "longest"), [(1, 0.25), (3, 1.0), (7, 15.0), (10**6, 15.0)])
def test_the_backoff_doubles_up_to_its_limit(failures, longest):
    assert all(longest / 2 <= backoff(failures, 0.25, 15.0) <= longest for _ in range(50))
