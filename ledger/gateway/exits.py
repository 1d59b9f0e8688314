"""How each command ended, as markers for the next start.

`ended.<launch>.<until>.<closure>` follows an exit with 0. The answers up to that launch are kept until that time.
`failed.<launch>` follows a failure, and its meta names the answers that the command had last.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from enum import IntEnum

from prefix_ledger import AsyncLedger
from prefix_ledger.gateway.records import Records, numbers_in
from prefix_ledger.gateway.settings import Settings

ENDED, FAILED = "ended.", "failed."


class Closure(IntEnum):
    CLOSED = 0
    WITHHELD = 1  # nothing is left but answers that only `--replay all` gives
    OPEN = 2


async def note_ended(records: Records, kept_seconds: float, closure: Closure) -> None:
    await records.mark(f"{ENDED}{records.run.launch}.{round(time.time() + kept_seconds)}.{closure.value}")


async def note_failed(records: Records, last_delivered: list[str]) -> None:
    await records.mark(f"{FAILED}{records.run.launch}", {"last": last_delivered})


def _endings(names: Iterable[str]) -> list[list[int]]:
    return [numbers_in(name) for name in names if re.fullmatch(r"ended(\.[0-9]+){3}", name)]


def has_ended(names: Iterable[str], launch: int) -> bool:
    return any(its_launch == launch for its_launch, _, _ in _endings(names))


def starts_afresh(names: Iterable[str], launch: int, settings: Settings) -> bool:
    """Given the live rollouts of the run's last launch."""
    for its_launch, until, closure in _endings(names):
        if its_launch == launch:
            is_wanted = closure == Closure.OPEN or (closure == Closure.WITHHELD and settings.replay == "all")
            return until <= time.time() or not (is_wanted or settings.reopen)
    return False


def expired_launch(names: Iterable[str]) -> int:
    """The newest launch whose answers have been kept for long enough, or 0."""
    return max((launch for launch, until, _ in _endings(names) if until <= time.time()), default=0)


async def finish_if_expired(ledger: AsyncLedger, name: str, marker: str) -> bool:
    """For a run that nobody has started again since its command ended. It has no process left to do this."""
    if not (launch := expired_launch([marker])):
        return False
    run = await ledger.attach(name)
    # Another gateway of the run could still be serving.
    if "serve" not in (run.meta or {}) or run.launch != launch or len(run.shards) > 1:
        return False
    await run.finish()
    await run.release_checkpoints()
    return True
