"""How the drill counts the tokens that engines really produce, and keeps a job from outrunning it.

Both numbers are the sizes of files, which all of a job's processes can share and no SIGKILL can tear.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

from prefix_ledger.engines import Engine, Output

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


def metered(engine: Engine, meter: Meter) -> Engine:
    """The same engine, with a `step` that counts."""
    step = engine.step

    def counting_step() -> list[Output]:
        if meter.at_limit:
            time.sleep(_WAIT_SECONDS)
            return []
        outputs = step()
        meter.count(sum(len(output.ids) for output in outputs))
        return outputs

    engine.step = counting_step  # type: ignore[method-assign]
    return engine
