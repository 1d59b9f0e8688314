"""Replacing an attribute of one of a trainer's objects for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """A method that the object had from its class is uncovered again afterwards, and not copied onto the object."""
    before, was_its_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_its_own or name not in vars(owner):
            setattr(owner, name, before)
        else:
            delattr(owner, name)
