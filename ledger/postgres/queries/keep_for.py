"""For how long a job wants its retired rollouts kept.

Each launch says so in the `meta` of the event that opens it. So it holds while the job is down, which is when a
post-mortem needs it, and it ends with a launch that does not say so.
"""

from __future__ import annotations

from prefix_ledger.postgres.database import Database

# It reads public views, so that an auditor may ask. OFFSET 0, or the planner might walk the log backwards.
KEEP_FOR = """
SELECT CASE json_typeof(given) WHEN 'number' THEN CAST(least(greatest(CAST(CAST(given AS text) AS numeric), 0), 1e10)
    AS float) ELSE 0 END AS seconds
FROM (
    SELECT data -> 'meta' -> 'prefix_ledger.keep_for' AS given FROM ledger.raw_events
    WHERE run = :run AND position = (
        SELECT max(position) FROM (
            SELECT position FROM ledger.raw_events
            WHERE run = :run AND code IS NULL AND op IN ('start', 'restore') OFFSET 0) AS launches)
) AS latest
"""


def keep_for(database: Database, run: str) -> float:
    """In seconds, or 0."""
    return next((float(seconds) for (seconds,) in database.rows(KEEP_FOR, {"run": run})), 0.0)
