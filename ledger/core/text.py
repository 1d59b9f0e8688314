"""Text for people: counts, and users' own text kept from acting on a terminal or a log."""

from __future__ import annotations


def printable(text: str) -> str:
    """The text with control, format and surrogate characters spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
