"""What a store that is memory until saved needs around a commit and a restore. Other stores need none of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import high_water
from prefix_ledger.core.commands import Command
from prefix_ledger.core.errors import HistoryRewound, StoreUnreachable
from prefix_ledger.runtime.retry import retrying
from prefix_ledger.stores.base import Snapshots
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import MARK, RunFolder


class _Opened(NamedTuple):
    folder: RunFolder
    uid: str
    snapshots: Snapshots


@contextmanager
def _opened(run: RunLink) -> Iterator[_Opened | None]:
    """Not `run.folder()`, which insists on the mark: that vanishes with the store's memory."""
    if run.store is None:
        yield None
        return
    with closing(RunFolder(open_store(run.store, run.name))) as folder:
        uid = run.record().uid
        snapshots = folder.store.snapshots(uid)
        yield None if snapshots is None else _Opened(folder, uid, snapshots)


def is_needed(run: RunLink) -> bool:
    with _opened(run) as opened:
        return opened is not None


def save(run: RunLink, checkpoint: int) -> None:
    """Only for a checkpoint that has all its fragments: until then it may capture payloads that are not yet written."""
    with _opened(run) as opened:
        if opened is not None:
            opened.snapshots.save(checkpoint, run.launch)


def require_whole_history(run: RunLink) -> None:
    """The high-water marks go with the store's memory. A snapshot of a checkpoint that the log lacks outlasts it."""
    with _opened(run) as opened:
        if opened is None:
            return
        folder, uid, snapshots = opened
        saved = snapshots.checkpoints()
        if lost := saved - {row.checkpoint for row in run.queries.checkpoints(saved)}:
            raise HistoryRewound(f"the store has a snapshot of checkpoint {max(lost)}, which the run's log lacks")
        if folder.store.sizes([MARK]):
            folder.check(uid)
            high_water.require_whole_history(run, folder)


def check(run: RunLink, head: int | None, restore: Command) -> None:
    """Raises if the load that follows this `restore` could not work. What the ledger will refuse is left to it."""
    committed = [row for row in run.queries.retained_checkpoints() if row.state == "committed"]
    if "label" in restore:
        chosen = [row.checkpoint for row in committed if row.label == restore["label"]]
    else:
        wanted = None if restore.get("from_scratch") else restore.get("checkpoint", head)
        chosen = [row.checkpoint for row in committed if row.checkpoint == wanted]
    with _opened(run) as opened:
        if opened is not None:
            folder, uid, snapshots = opened
            if folder.store.sizes([MARK]):
                folder.check(uid)
            snapshots.check(max(chosen, default=None))


def load(run: RunLink, checkpoint: int | None) -> None:
    with _opened(run) as opened:
        if opened is not None:
            folder, uid, snapshots = opened
            snapshots.load(checkpoint, run.launch)
            # A snapshot has the mark in it. A launch from scratch needs no payload, so it may mark an empty store.
            folder.claim(uid, may_mark=checkpoint is None, must_hold_data=False)


def await_load(run: RunLink) -> None:
    """A shard may hear of a launch before its snapshot is in. It would read too little, and its writes be undone."""
    with _opened(run) as opened:
        if opened is None:
            return

        def require_loaded() -> None:
            run.require_current()
            if opened.snapshots.loaded() != run.launch:
                raise StoreUnreachable(f"start_or_restore has not loaded the store for launch {run.launch}")

        retrying(run.link.retry, require_loaded)
