"""Kills the gateway's command, with all its descendants, if the gateway dies first.

It runs as a process of its own, and imports nothing of the package, so it starts at once. Its input is a pipe from the
gateway, which writes the command's process id, and one more line once the command has ended. A gateway that is killed
closes the pipe without that line.
"""

from __future__ import annotations

import sys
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
    if (command := sys.stdin.readline()) and not sys.stdin.readline():
        _kill_tree(psutil.Process(int(command)))
