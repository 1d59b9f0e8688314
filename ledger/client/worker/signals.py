"""Signals as notices of preemption. A handler acts only in its own process, and only while it has a shard to flush."""

from __future__ import annotations

import functools
import os
import signal
import threading
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any

from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core.errors import UsageError

_forking = threading.local()


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = signal.SIG_DFL if previous is None else previous  # None was set outside Python
        self._writers: list[weakref.ref[ShardWriter]] = []

    def add(self, writer: ShardWriter) -> None:
        self._writers = [weakref.ref(each) for each in {*self.writers(), writer}]

    def writers(self) -> list[ShardWriter]:
        """Those that can still flush. In a forked child none can."""
        return [writer for ref in self._writers if (writer := ref()) and writer.poller.stopped is None]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        writers, previous = self.writers(), self.previous
        for writer in writers:
            writer.start_draining()
        if writers and previous is signal.default_int_handler:
            return  # like the system's default, it would end the process
        if callable(previous):
            previous(number, frame)
        elif not writers and signal.getsignal(number) is self:  # else the application's handler called this one
            signal.signal(number, previous)
            signal.raise_signal(number)


def listen(writer: ShardWriter, numbers: list[int]) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise UsageError(
            "only the main thread can handle signals. In another, call start_draining when the notice comes"
        )
    if not set(numbers) <= signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        raise UsageError("each signal must be one that a process can handle, such as signal.SIGUSR1")
    _guard_forks()
    for number in numbers:
        current = signal.getsignal(number)
        handler = current if isinstance(current, _Handler) else _Handler(current)
        handler.add(writer)
        signal.signal(number, handler)


def _handlers() -> dict[int, _Handler]:
    return {
        number: found for number in signal.valid_signals() if isinstance(found := signal.getsignal(number), _Handler)
    }


def remove_idle_handlers() -> None:
    """Only the main thread can. A handler that stays passes its signal on."""
    with suppress(ValueError):
        for number, handler in _handlers().items():
            if not handler.writers():
                signal.signal(number, handler.previous)


@functools.cache
def _guard_forks() -> None:
    """Python forgets a signal that reaches a child as it starts, so ours are blocked until the child has none."""

    def before() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handlers())

    def in_parent() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def in_child() -> None:
        remove_idle_handlers()
        in_parent()

    os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
