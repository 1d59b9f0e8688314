"""How collectors tell each other their minimum ages. Times are the database's, so no two hosts' clocks must agree."""

from __future__ import annotations

import socket
from datetime import timedelta

from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert

from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.tables import min_ages

_EVERY_RUN = ""
_LONGEST_LIFE = 100 * 365 * 86400.0  # an interval can be any float, and a timestamp cannot


def announce_min_age(database: Database, run: str | None, seconds: float, lasts: float) -> None:
    """For `lasts` seconds from now, or for as long as the same age was announced for already."""
    now = func.statement_timestamp()
    lapses = now + timedelta(seconds=min(lasts, _LONGEST_LIFE))
    row = insert(min_ages).values(run_name=run or _EVERY_RUN, seconds=seconds, host=socket.gethostname(), lapses=lapses)
    renewed = {"host": row.excluded.host, "lapses": func.greatest(min_ages.c.lapses, row.excluded.lapses)}
    database.rows(row.on_conflict_do_update(index_elements=["run_name", "seconds"], set_=renewed))
    database.rows(delete(min_ages).where(min_ages.c.lapses <= now))


def announced_min_age(database: Database, run: str) -> float:
    """The longest that stands for this run, or 0."""
    standing = min_ages.c.run_name.in_([run, _EVERY_RUN]), min_ages.c.lapses > func.statement_timestamp()
    return float(database.rows(select(func.max(min_ages.c.seconds)).where(*standing))[0][0] or 0)
