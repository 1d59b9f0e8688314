"""Times as people read them in a table."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta


def moment(at: datetime | None) -> str | None:
    """In UTC, like `why` and `replay`, so that a time copied into `replay --at` means the same."""
    return None if at is None else f"{at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def ago(at: datetime | None, now: datetime) -> str:
    """`now` is the database's, whose clock gave `at`."""
    return "never" if at is None else f"{duration(now - at)} ago"


def duration(span: timedelta) -> str:
    seconds = max(0, int(span.total_seconds()))
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length} {unit}"
    return f"{seconds} s"
