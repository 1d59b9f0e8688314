"""A watching collector, and runs that are finished or removed."""

import threading
from collections import Counter

from prefix_ledger import Ledger
from prefix_ledger.gc import Collector
from prefix_ledger.gc.metrics import Metrics
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import all_runs
from tests.support.commands import Commands
from tests.support.operations import send


def test_a_finished_run_is_left_alone_until_its_log_grows(url, tmp_path):
    with Ledger.connect(url) as ledger:
        ledger.start_or_restore("done", ["w0"], store=tmp_path).finish()
        ledger.start_or_restore("going", ["w0"], store=tmp_path)
    passes, before_the_event, stop = Counter(), [], threading.Event()

    def passed(report):
        passes[report.run] += 1
        if passes["going"] >= 8 and passes["done"] and not before_the_event:
            before_the_event.append(passes["done"])
            send(url, {"op": "hold", "run": "done", "name": "look", "held": True})
        if passes["done"] > 1 or passes["going"] > 200:
            stop.set()

    with Collector(url) as collector:
        collector.watch(stop, 0.02, on_report=passed)
    assert (before_the_event, passes["done"] > 1) == ([1], True)


def test_runs_that_rest_are_not_read_again_until_their_logs_grow(url):
    send(url, *(Commands(name).start(["w0"]) for name in "abc"))
    with Database(url) as database:
        resting = {record.id: record.position for record in all_runs(database)[:2]}
        send(url, Commands("b").hold())
        assert [record.name for record in all_runs(database, resting)] == ["b", "c"]


def test_a_removed_runs_metrics_go_with_it(url):
    send(url, Commands("old").start(["w0"]))
    metrics, series = Metrics(), ("prefix_ledger_gc_last_pass_timestamp_seconds", {"run": "old"})
    with Database(url) as database:
        metrics.note_runs(all_runs(database), None)
    assert metrics.registry.get_sample_value(*series)
    metrics.note_runs([], None)
    assert metrics.registry.get_sample_value(*series) is None
