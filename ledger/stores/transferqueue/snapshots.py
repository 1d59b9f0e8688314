"""One run's TransferQueue snapshots on disk: a folder per checkpoint, which is whole or not there.

TransferQueue neither syncs nor checksums what it saves, and it loads pickles. So nothing is loaded unverified.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefix_ledger.core.errors import PayloadCorrupt, PayloadMissing, StoreUnreachable
from prefix_ledger.runtime.syncing import sync

_MANIFEST = "prefix-ledger.json"
_SNAPSHOT_OR_DRAFT = re.compile(r"([1-9][0-9]*)(\.[0-9a-f]{16}\.partial(\.tmp)?)?")


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    for path in folder.rglob("*"):
        if path.is_file() and path != folder / _MANIFEST:
            with path.open("rb") as file:
                digests[str(path.relative_to(folder))] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


class SnapshotFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreUnreachable(f"The snapshots in {self._folder} cannot be used: {error}") from error

    def create(self) -> None:
        with self._reachable():
            new = [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
            self._folder.mkdir(parents=True, exist_ok=True)
            for folder in new:
                sync(folder.parent)

    def path(self, checkpoint: int) -> Path:
        return self._folder / str(checkpoint)

    def has(self, checkpoint: int) -> bool:
        with self._reachable():
            self._folder.stat()  # TransferQueue would make it again, on a file system that is no longer mounted
            return self.path(checkpoint).exists()

    @contextmanager
    def draft(self, checkpoint: int) -> Iterator[Path]:
        """A place to save to, which no restore looks at."""
        draft = self._folder / f"{checkpoint}.{secrets.token_hex(8)}.partial"
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def publish(self, checkpoint: int, draft: Path, units: int) -> None:
        with self._reachable():
            (draft / _MANIFEST).write_text(json.dumps({"units": units, "sha256": _digests(draft)}))
            for path in (*draft.rglob("*"), draft):
                sync(path)
            try:
                draft.rename(self.path(checkpoint))
            except OSError:
                if not self.has(checkpoint):  # else a rival's is there, and as good
                    raise
            sync(self._folder)

    def verify(self, checkpoint: int) -> int:
        """Gives the number of storage units that it was saved from."""
        folder = self.path(checkpoint)
        if not self.has(checkpoint):
            raise PayloadMissing(f"Checkpoint {checkpoint} has no snapshot at {folder}. Restore another")
        with self._reachable():
            found = _digests(folder)
            try:
                manifest = json.loads((folder / _MANIFEST).read_bytes())
                changed, units = dict(manifest["sha256"].items() ^ found.items()), int(manifest["units"])
            except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
                changed, units = {_MANIFEST: ""}, 0
        if changed:
            raise PayloadCorrupt(
                f"Checkpoint {checkpoint}'s snapshot is damaged: {folder / min(changed)}. Restore another"
            )
        return units

    def _entries(self) -> list[tuple[int, Path]]:
        names = os.listdir(self._folder) if self._folder.exists() else []
        return [(int(match[1]), self._folder / match[0]) for match in map(_SNAPSHOT_OR_DRAFT.fullmatch, names) if match]

    def checkpoints(self) -> set[int]:
        with self._reachable():
            return {checkpoint for checkpoint, _ in self._entries()}

    def remove(self, checkpoint: int) -> None:
        """Drafts too. Another collector may be doing the same."""
        with self._reachable():
            for path in [path for number, path in self._entries() if number == checkpoint]:
                shutil.rmtree(path, ignore_errors=True)
                if path.exists():
                    raise StoreUnreachable(f"The snapshot {path} would not delete")
