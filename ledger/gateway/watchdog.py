"""Kills the gateway's command, with all its descendants, if the gateway dies first.

It runs as a process of its own, and imports nothing of the package, so it starts at once. Its input is a pipe from the
gateway, which writes its own process id and the command's, and on its way out whether the command has `ended`. A
gateway that is killed closes the pipe without that line.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress

import psutil


def _kill_tree(root: psutil.Process) -> None:
    """All are stopped first, so that none starts another, or lives to record its requests as failures."""
    stopped, found = set[psutil.Process](), {root}
    try:
        while found:
            for process in found:
                with suppress(psutil.Error):
                    process.suspend()
            stopped |= found
            found = set(root.children(recursive=True)) - stopped
    finally:
        for process in stopped:
            with suppress(psutil.Error):
                process.kill()


if __name__ == "__main__":
    # A supervisor may send these to every process, and then kill only the gateway.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if ids := sys.stdin.readline():
        gateway, command = map(int, ids.split())
        said = sys.stdin.readline()
        # The pipe closes before the gateway has quite exited. Its exit orphans the process group, and if the command
        # were stopped by then, the kernel would hang it up, and its children could no longer be found.
        while not said and os.getppid() == gateway:
            time.sleep(0.005)
        if said != "ended\n":
            _kill_tree(psutil.Process(command))
