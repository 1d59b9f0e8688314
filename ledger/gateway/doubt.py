"""A file that says that answers were delivered which the ledger has not heard of.

In an outage the gateway cannot record a delivery. Were it to die then, the next start would take the samples that
were under way for undelivered ones, and give a program its old answers as new.
"""

from __future__ import annotations

import logging
from pathlib import Path

_log = logging.getLogger("prefix_ledger")


class Doubt:
    def __init__(self, file: Path) -> None:
        self._file, self.exists = file, file.exists()

    def set(self, exists: bool) -> None:
        if exists == self.exists:
            return
        self.exists = exists
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.touch() if exists else self._file.unlink()
        except OSError as error:
            _log.warning("Cannot note the outage in %s: %s.", self._file.parent, error.strerror)
