"""For how long a job wants its retired rollouts kept."""

from __future__ import annotations

from prefix_ledger.postgres.database import Database


def keep_for(database: Database, run: str) -> float:
    """Gives the seconds that the run's latest launch asked for, or 0."""
    rows = database.rows("SELECT keep_for FROM ledger.runs WHERE run = :run", {"run": run})
    return float(rows[0][0]) if rows else 0.0
