"""A journal on a test's database, and what SQL shows of its run."""

from contextlib import contextmanager

from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.journal import Journal


@contextmanager
def journal_on(url, retry=None):
    with Database(url, retry) as database, Journal(database) as journal:
        yield journal


def shown(sql, columns, view, run="run"):
    """The sorted rows of a public view."""
    return sorted(sql.execute(f"SELECT {columns} FROM ledger.{view} WHERE run = %s", [run]).fetchall())


def assert_whole_log(sql, length, run="run"):
    """Positions 1 to `length`, none of them a refusal: what a repeated command without an id would leave."""
    summary = "count(*), max(position), count(*) FILTER (WHERE type = 'refused')"
    assert shown(sql, summary, "events", run) == [(length, length, 0)]
