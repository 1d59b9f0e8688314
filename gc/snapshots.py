"""Removing the snapshots of checkpoints that are released or aborted, for a store that is memory until saved."""

from __future__ import annotations

from sqlalchemy import select

from prefix_ledger.core.errors import StoreUnreachable
from prefix_ledger.gc.report import Report, add_problem
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.collector import CollectionQueries
from prefix_ledger.postgres.queries.runs import RunRecord
from prefix_ledger.postgres.tables import checkpoints
from prefix_ledger.stores.base import Store


def remove_ended_snapshots(database: Database, run: RunRecord, store: Store, min_age: float, report: Report) -> None:
    """It goes by checkpoints known to have ended, so the snapshot of one that the ledger has never heard of stays."""
    snapshots = store.snapshots(run.uid)
    if snapshots is None or not (saved := snapshots.checkpoints()):
        return
    queries = CollectionQueries(database, run.id)
    horizon = queries.horizon(min_age)
    ended = select(checkpoints.c.checkpoint).where(
        checkpoints.c.run == run.id, checkpoints.c.checkpoint.in_(saved), checkpoints.c.ended <= horizon
    )
    for (checkpoint,) in database.rows(ended):
        if queries.run_status(horizon).held:
            return
        try:
            snapshots.remove(checkpoint)
        except StoreUnreachable as error:
            add_problem(report, "delete_failed", error.message, 1)
