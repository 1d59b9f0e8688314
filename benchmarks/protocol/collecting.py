"""What a cut leaves in the database once it is collected. `first_release` has the speed of collecting."""

from __future__ import annotations

from contextlib import closing

import psycopg

from benchmarks.harness import Bench, report, table_bytes
from benchmarks.traffic import Traffic
from prefix_ledger.gc import collect
from prefix_ledger.postgres.tables import metadata

_LOG = ("events", "flushes")


def _left_by(bench: Bench, calls: int, flushes: int) -> tuple[int, int]:
    """The bytes of the log, and of all tables."""
    with bench.database() as url, closing(Traffic(url, "job", bench.new_folder())) as traffic:
        traffic.open_calls(calls)
        for _ in range(flushes):
            traffic.flush()
        traffic.retire()
        [done] = collect(url)
        if done.keys_freed != calls * flushes:
            raise RuntimeError(f"the collector freed {done.keys_freed} of {calls * flushes} keys")
        with psycopg.connect(url, autocommit=True) as sql:
            sql.execute(f"VACUUM FULL {', '.join(metadata.tables)}")
        return table_bytes(url, *_LOG), table_bytes(url, *(table.name for table in metadata.tables.values()))


def run(bench: Bench) -> None:
    calls, few, many = bench.size((8192, 5, 30), (32, 2, 42))
    before, after = _left_by(bench, calls, few), _left_by(bench, calls, many)
    log, total = ((more - less) / calls / (many - few) for less, more in zip(before, after, strict=True))
    what = "PostgreSQL for each further collected cut, with indexes, after VACUUM FULL"
    report(what, [total], "bytes", f"{log:.0f} in the log")
