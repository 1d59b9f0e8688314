"""How the drill counts the tokens that engines really produce, and keeps a job from outrunning it.

Both numbers are the sizes of files, which all of a job's processes can share and no SIGKILL can tear.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from prefix_ledger.engines.interface import Engine, Output, Progress, Request

METER_VARIABLE = "PREFIX_LEDGER_DRILL_METER"
_WAIT_SECONDS = 0.02


class Meter:
    def __init__(self, folder: Path) -> None:
        self._generated, self._allowed = folder / "generated", folder / "allowed"
        self._generated.touch()

    @property
    def generated(self) -> int:
        return self._generated.stat().st_size

    def count(self, tokens: int) -> None:
        with self._generated.open("ab", buffering=0) as file:
            file.write(bytes(tokens))

    @property
    def at_limit(self) -> bool:
        try:
            return self.generated >= self._allowed.stat().st_size
        except FileNotFoundError:
            return False

    def allow(self, tokens: int | None) -> None:
        """Engines pause once this many have been generated in all. None lifts the limit."""
        if tokens is None:
            self._allowed.unlink(missing_ok=True)
        else:
            self._allowed.touch()
            os.truncate(self._allowed, tokens)


class MeteredEngine(Engine):
    def __init__(self, engine: Engine, meter: Meter) -> None:
        super().__init__(engine.tokenizer, engine.capacity)
        self._engine, self._meter = engine, meter
        self.continues = engine.continues  # type: ignore[misc]

    def add(self, request: Request) -> None:
        super().add(request)
        if request.key in self._running:
            self._engine.add(request)

    def close(self) -> None:
        self._engine.close()

    def _start(self, progress: Progress) -> None:
        """`add` has the request itself to hand on."""

    def _generate(self) -> list[Output]:
        if self._meter.at_limit:
            time.sleep(_WAIT_SECONDS)
            return []
        outputs = self._engine.step()
        self._meter.count(sum(len(output.ids) for output in outputs))
        return outputs

    def _stop(self, progress: Progress) -> None:
        self._engine.cancel(progress.key)
