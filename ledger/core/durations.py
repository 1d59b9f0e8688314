"""Lengths of time as people write them."""

from __future__ import annotations

import re

from prefix_ledger.core.errors import UsageError

_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?(?:e[0-9])?|\.[0-9]+) ?(ms|s|m|h|d|)")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1, "ms": 0.001}


def seconds_in(name: str, text: str) -> float:
    """`name` is the option or argument that the text was given for."""
    if match := _DURATION.fullmatch(text.strip()):
        return float(match[1]) * _SECONDS[match[2]]
    raise UsageError(f"{name} takes a time such as 0.5, 90s, 10m, 12h or 2d, not {text!r}")


def as_written(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds % _SECONDS[unit] == 0), "s")
    return f"{seconds / _SECONDS[unit]:.12g}{unit}"
