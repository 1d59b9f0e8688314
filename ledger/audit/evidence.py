"""Reading the evidence that a job records with a command. It can be any JSON object, so nothing in it is sure."""

from __future__ import annotations

from prefix_ledger.core.commands import Command

_LARGEST = 1e308  # JSON has integers that no float can hold


def drift_in(event_type: str, command: Command) -> float | None:
    """The drift that an event recorded, where the view `ledger.drift` has one."""
    drift = command.get("evidence", {}).get("drift") if event_type in ("retire", "end_redo") else None
    if isinstance(drift, bool) or not isinstance(drift, int | float):
        return None
    return float(max(-_LARGEST, min(drift, _LARGEST)))
