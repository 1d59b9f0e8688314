"""Folding a run's events, against appending them in full batches, which is the ledger at its fastest."""

from __future__ import annotations

from collections import deque
from contextlib import closing

from benchmarks.harness import Bench, report_speed, timed
from benchmarks.traffic import Traffic
from prefix_ledger.audit import replay
from prefix_ledger.audit.admin.export import export
from prefix_ledger.audit.history.source import LedgerHistory


def _one_life(bench: Bench, url: str, calls: int) -> tuple[int, float, float, float]:
    """Its events, and the seconds that it takes to append them, to replay them, and to replay their export."""
    with closing(Traffic(url, bench.new_name(), bench.new_folder())) as traffic:
        traffic.open_calls(calls)
        for _ in range(2):
            traffic.flush()
        traffic.checkpoint()
        traffic.restore()
        traffic.seal()
        traffic.retire()
        traffic.send([traffic.command("finish"), {"op": "release", "run": traffic.run, "checkpoint": 1}])
        keys = [
            key for (key,) in traffic.database.rows("SELECT key FROM ledger.protection WHERE state = 'collectable'")
        ]
        for op in ("condemn", "deleted"):
            traffic.send([{"op": op, "run": traffic.run, "keys": keys}])
        history, file = LedgerHistory(traffic.database, traffic.run), bench.folder / "stores" / f"{traffic.run}.jsonl"
        export(history, file)
    from_database = timed(lambda: deque(replay(traffic.run, url=url), maxlen=0))
    return history.last, traffic.seconds, from_database, timed(lambda: deque(replay(file=file), maxlen=0))


def run(bench: Bench) -> None:
    calls, rounds = bench.size((8192, 7), (16, 1))
    with bench.database() as url:
        events, appending, from_database, from_file = zip(
            *(_one_life(bench, url, calls) for _ in range(rounds)), strict=True
        )
    report_speed(f"Replaying {events[0]:,} events, against appending them", from_database, appending, events[0])
    report_speed("Replaying them from an export, against appending them", from_file, appending, events[0])
