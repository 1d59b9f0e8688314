"""Putting off Python's search for reference cycles during bulk work.

A large batch makes some hundred thousand short-lived objects and no cycle. That would set off searches of the caller's
whole heap, for a third of the batch's time, while its event loop and every other writer of the run wait.

The switch belongs to whoever owns the process, so nothing is paused unless one of our own programs has allowed it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module

gc = import_module("gc")  # by name, because type checkers would take this project's folder gc/ for it

_MANY_ITEMS = 256
_LONGEST_PAUSE_SECONDS = 2.0  # the work may have to wait out an outage, and the caller's garbage must not
_pausing = threading.Lock()
_allowed = False


def allow_pauses() -> None:
    global _allowed
    _allowed = True
    os.register_at_fork(after_in_child=_resume)  # the thread that would resume it is not in the child


def no_cycle_search(items: int = _MANY_ITEMS) -> AbstractContextManager[None]:
    """For work on that many items. One thread pauses it at a time, so overlapping work cannot keep it off for ever."""
    return _paused() if _allowed and items >= _MANY_ITEMS else nullcontext()


@contextmanager
def _paused() -> Iterator[None]:
    if not (gc.isenabled() and _pausing.acquire(blocking=False)):
        yield
        return
    pid, once = os.getpid(), threading.Lock()

    def end() -> None:
        if once.acquire(blocking=False) and os.getpid() == pid:
            _resume()

    timer = threading.Timer(_LONGEST_PAUSE_SECONDS, end)
    timer.daemon = True
    try:
        gc.disable()
        timer.start()
        yield
    finally:
        end()
        timer.cancel()


def _resume() -> None:
    if _pausing.locked():
        gc.enable()
        _pausing.release()
