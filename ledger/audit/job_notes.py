"""Reading what a job notes with its commands. A writer can send any JSON there, so no shape is sure."""

from __future__ import annotations

from prefix_ledger.core.commands import Command

_LARGEST = 1e308  # JSON has integers that no float can hold
_WORDS = {
    "asked": "forward=False was given",
    "code": "the program's code had changed",
    "fingerprint": "the job's fingerprint had changed",
    "finished": "the run had finished",
    "from_scratch": "it started from scratch, on request or from weights of which the ledger held no checkpoint",
    "new_experiment": "it started from other weights, and so was a new experiment",
    "no_redo": "the run was started without a redo log",
    "not_durable": "its store is memory until it is saved, and so keeps no redo log",
    "not_head": "it had loaded the weights of another checkpoint than the head",
    "other_save": "its weights were those of an earlier save of their version",
    "saved_twice": "it had saved that weight version twice, and gave no weights to show which it had loaded",
    "other_weights": "its weights were not those that the launch before began with",
}


def why_rolled_back(meta: object) -> str | None:
    """In words, from the `meta` of a `restore`. None if it noted no reason."""
    noted = meta.get("prefix_ledger.rollback") if isinstance(meta, dict) else None
    if not isinstance(noted, dict) or (words := _WORDS.get(str(noted.get("kind")))) is None:
        return None
    modules = noted.get("modules")
    return f"{words} in {', '.join(map(str, modules))}" if modules and isinstance(modules, list) else words


def drift_in(event_type: str, command: Command) -> float | None:
    """The drift that an event recorded, where the view `ledger.drift` has one."""
    drift = command.get("evidence", {}).get("drift") if event_type in ("retire", "end_redo") else None
    if isinstance(drift, bool) or not isinstance(drift, int | float):
        return None
    return float(max(-_LARGEST, min(drift, _LARGEST)))
