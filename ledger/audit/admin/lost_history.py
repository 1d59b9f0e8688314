"""Events that the store shows the database to have lost, and an operator's decision to go on without them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from prefix_ledger.audit.admin.retention import send
from prefix_ledger.audit.live.public_views import read_run
from prefix_ledger.core.errors import StoreUnreachable
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import RunRecord, event_stamps
from prefix_ledger.stores.high_water import HighWater
from prefix_ledger.stores.registry import open_folder
from prefix_ledger.stores.run_folder import MARK, RunFolder

HOLD = "lost-history"


@dataclass(frozen=True)
class Loss:
    reached: int | None  # the furthest lost position that the store has a marker for
    position: int  # where the log ends
    snapshots: list[int]  # of checkpoints that the log does not have as committed


def _high_water(database: Database, run: str, folder: RunFolder) -> HighWater:
    return HighWater(folder, partial(event_stamps, database, run))


def require_whole_history(database: Database, run: str, folder: RunFolder) -> None:
    """Only reads, and needs only the auditor's role. A standby that is merely behind has lost nothing."""
    markers = _high_water(database, run, folder)
    only_ahead = markers.lost and markers.lost[0].position > markers.last.position
    if not (only_ahead and database.rows("SELECT pg_is_in_recovery()")[0][0]):
        markers.check()


def find_loss(database: Database, run: RunRecord) -> Loss | None:
    if run.store is None or run.mode != "live":
        return None
    with open_folder(run.store, run.name) as folder:
        snapshots = folder.store.snapshots(run.uid)
        saved = set() if snapshots is None else snapshots.checkpoints()
        lost = _high_water(database, run.name, folder).lost if _is_marked(folder, run) else []
    known = read_run(database, run.name, lambda views: views.checkpoints(retained_only=False))
    unknown = saved - {row["checkpoint"] for row in known}
    if not (lost or unknown):
        return None
    # An open checkpoint's snapshot was taken after the backup, and loading it would bring the lost markers back.
    stale = unknown | (saved & {run.open})
    return Loss(lost[-1].position if lost else None, run.position, sorted(filter(None, stale)))


def _is_marked(folder: RunFolder, run: RunRecord) -> bool:
    """A store that is memory until saved loses its marker file with the rest. Any other is then not mounted."""
    expected = run.store_marked and folder.store.snapshots(run.uid) is None
    if expected or folder.store.sizes([MARK]):
        folder.check(run.uid)
        return True
    return False


def accept_loss(database: Database, run: RunRecord, loss: Loss) -> None:
    """Safe to repeat. The hold comes first: it puts the loss on record, and keeps what now looks like orphans."""
    reached = "" if loss.reached is None else f", and had reached {loss.reached}"
    reason = f"events were lost: the log ended at position {loss.position}{reached}"
    send(database, {"op": "hold", "run": run.name, "name": HOLD, "held": True, "reason": reason})
    with open_folder(run.store or "", run.name) as folder:
        if snapshots := folder.store.snapshots(run.uid):
            for checkpoint in loss.snapshots:  # their numbers are about to be used again
                snapshots.remove(checkpoint)
        if _is_marked(folder, run) and (failed := _high_water(database, run.name, folder).accept_loss()):
            raise StoreUnreachable(f"A high-water marker in {folder.store} would not delete: {min(failed.values())}")
