"""Deleting a run's whole folder. The marker goes last, so that whoever finishes the work knows whose folder it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from prefix_ledger.core.errors import LedgerError, WrongStore
from prefix_ledger.stores.base import Entry
from prefix_ledger.stores.run_folder import MARK, RunFolder

_NAMES_AT_ONCE = 1000


def contents(folder: RunFolder, uid: str) -> list[Entry]:
    """Every object but the marker. Raises WrongStore unless they are all this run's."""
    entries = [entry for entry in folder.store.list() if entry.name != MARK]
    folder.check(uid)
    if nested := [name.removesuffix(MARK) for name, _ in entries if name.endswith(f"/{MARK}")]:
        raise WrongStore(f"{folder.store} has another run's folder inside it, {min(nested)}. Move or remove that first")
    return entries


def empty(folder: RunFolder, uid: str, progress: Callable[[int, int], None]) -> None:
    """Leaves only the marker. It lists again until it finds nothing, since a fenced process may still have written."""
    while names := sorted(name for name, _ in contents(folder, uid)):
        for first in range(0, len(names), _NAMES_AT_ONCE):
            progress(first, len(names))
            _delete(folder, uid, names[first : first + _NAMES_AT_ONCE])
        if kept := folder.store.sizes(names[:1]):
            raise LedgerError(f"{folder.store} still has {min(kept)!r} after deleting it")


def remove_marker(folder: RunFolder, uid: str) -> None:
    _delete(folder, uid, [MARK])


def _delete(folder: RunFolder, uid: str, names: Sequence[str]) -> None:
    folder.check(uid)
    if failed := folder.store.delete(names):
        name, reason = min(failed.items())
        raise LedgerError(f"{name!r} in {folder.store} would not delete: {reason}. Mend that, and run `rm` again")
