"""A note that says that answers were delivered which the ledger has not heard of.

In an outage the gateway cannot record a delivery. Were it to die then, the next start would take the samples that
were under way for undelivered ones, and give a program its old answers as new. So the note goes in the store, where a
start on any machine finds it, and also on this machine's disk, since the store may be away as well.
"""

from __future__ import annotations

import asyncio
import logging
from functools import partial
from pathlib import Path

from prefix_ledger import errors
from prefix_ledger.gateway.records import Records
from prefix_ledger.runtime.threads import in_background

_log = logging.getLogger("prefix_ledger")
_PATIENCE_SECONDS = 5.0  # a store that is away may not answer at all


class Doubt:
    exists = False

    def __init__(self, records: Records, home: Path) -> None:
        name = records.digest(records.shard.name)
        self._file, self._mark = home / "unprotected" / name, f"unprotected-{name}"
        self._worker, self._folder = records.worker, records.run._link.folder
        self._changing = asyncio.Lock()  # so that no delivery goes ahead of the note

    async def load(self) -> None:
        look = partial(asyncio.to_thread, lambda: self._mark in self._folder().high_water_marks())
        self.exists = self._file.exists() or await self._worker.attempt(look, True)

    async def set(self, exists: bool) -> None:
        async with self._changing:
            if exists == self.exists:
                return
            self.exists = exists
            for write in (self._write_on_disk, self._write_in_store):
                try:
                    await asyncio.to_thread(in_background(partial(write, exists)).result, _PATIENCE_SECONDS)
                except (OSError, errors.LedgerError) as error:
                    _log.warning("Cannot note the outage for the next start: %s", str(error) or "no answer")

    def _write_on_disk(self, exists: bool) -> None:
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file.touch() if exists else self._file.unlink(missing_ok=True)

    def _write_in_store(self, exists: bool) -> None:
        """It lies among the high-water marks, which also say that the log lacks something, and are no payloads."""
        folder = self._folder()
        folder.put_high_water_mark(self._mark) if exists else folder.delete_high_water_marks([self._mark])
