"""Writing payloads to the store. It runs on background threads, and touches nothing of the shard's state."""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field

from prefix_ledger.client.link import RunLink
from prefix_ledger.core.errors import StoreUnreachable
from prefix_ledger.stores.pack import PackKind, Writer


@dataclass(slots=True)
class Upload:
    """The keys and sizes of the members that are stored. After a failure those are the first so many."""

    keys: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    error: Exception | None = None
    unconfirmed: tuple[str, int] | None = None  # the pack that failed but may be there, and how many members it has

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error


def upload(run: RunLink, identity: Writer, kind: PackKind, groups: Iterable[Iterable[bytes]]) -> Upload:
    """Takes a pack's worth of members at a time. What was stored before a failure can still be recorded."""
    done = Upload()
    try:
        for members in groups:
            _write(run, identity, kind, members, done)
    except Exception as error:
        forget_variables(error)
        done.error = error
    return done


def _write(run: RunLink, identity: Writer, kind: PackKind, members: Iterable[bytes], done: Upload) -> None:
    folder = run.folder()
    for group in folder.in_packs(members):
        try:
            done.keys += folder.write(kind, identity, group)
        except StoreUnreachable as error:
            if pack := error.details.get("pack"):
                done.unconfirmed = pack, len(group)
            raise
        done.sizes += map(len, group)


def forget_variables(error: BaseException | None) -> None:
    """An error in a future is part of a reference cycle, so its frames would keep a pack for each failed try."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
