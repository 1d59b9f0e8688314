"""A stored result of `rollout.once` is a sealed call in the ledger, but no model generated it."""

from __future__ import annotations

import re

RESULT_SUFFIX = "#once-[0-9a-f]{16}$"  # the same pattern to Python and to PostgreSQL


def result_name(call: str | None) -> str | None:
    """None for a model call."""
    found = re.search(RESULT_SUFFIX, call or "")
    return None if found is None else found.string[: found.start()]
