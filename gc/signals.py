"""Ending a collector's process promptly on SIGTERM or SIGINT, whatever it is waiting for."""

from __future__ import annotations

import os
import signal
import threading
import time

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_PATIENCE = 4.0


def stop_on_signals() -> threading.Event:
    """Gives an event that either signal sets. If the process is still there a little later, it just exits.

    That is as safe as being killed. A thread does the work, woken by a pipe, because Python runs a handler only once
    the main thread is back from whatever it is stuck in.
    """
    stop = threading.Event()
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def await_signal() -> None:
        while os.read(reading, 1)[0] not in _SIGNALS:
            pass
        stop.set()
        time.sleep(_PATIENCE)
        os._exit(0)

    signal.set_wakeup_fd(writing)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    threading.Thread(target=await_signal, name="gc-signals", daemon=True).start()
    return stop
