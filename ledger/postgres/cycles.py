"""Putting off Python's search for reference cycles while a large batch holds a run's lock.

A batch makes some hundred thousand objects and no cycle. That would set off searches of the caller's whole heap, for a
third of the batch's time, with every other writer of the run waiting.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

gc = import_module("gc")  # by name, because type checkers would take this project's folder gc/ for it
_pausing = threading.Lock()


@contextmanager
def no_cycle_search() -> Iterator[None]:
    """One thread pauses it at a time, so that overlapping batches cannot keep it off for ever."""
    if not (gc.isenabled() and _pausing.acquire(blocking=False)):
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pausing.locked():
        gc.enable()
        _pausing.release()


os.register_at_fork(after_in_child=_resume)  # the thread that would resume it is not in the child
