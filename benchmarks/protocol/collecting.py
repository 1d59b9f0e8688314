"""Collecting a million keys, against appending them."""

from __future__ import annotations

from contextlib import closing
from functools import partial

from benchmarks.harness import Bench, report, report_speed, table_bytes, timed
from benchmarks.traffic import Traffic
from prefix_ledger.gc import collect


def run(bench: Bench) -> None:
    """The million are freed and collected in five parts, to show a spread. All are in the ledger from the start."""
    calls, batches, parts = bench.size((8192, 25, 5), (32, 2, 1))
    appending, collecting, freed_in_turn = [], [], []
    with bench.database() as url, closing(Traffic(url, "job", bench.new_folder())) as traffic:
        for _ in range(parts):
            traffic.open_calls(calls)
            appending.append(sum(timed(partial(traffic.send, traffic.cuts())) for _ in range(batches)))
            freed_in_turn.append(traffic.rollouts)
        for traffic.rollouts in freed_in_turn:
            traffic.retire()
            collecting.append(timed(partial(_collect, url, calls * batches)))
        log, rest = (
            table_bytes(url, *tables) / (calls * batches * parts)
            for tables in (["events"], ["tombstones", "deletions"])
        )
    report_speed(
        f"Collecting {calls * batches * parts:,} keys, against appending them", collecting, appending, calls * batches
    )
    detail = f"{log:.0f} in the log, {rest:.0f} for its tombstone"
    report("PostgreSQL per cut once it is collected, with indexes", [log + rest], "bytes", detail)


def _collect(url: str, keys: int) -> None:
    [done] = collect(url)
    if done.keys_freed != keys:
        raise RuntimeError(f"the collector freed {done.keys_freed} of {keys} keys")
