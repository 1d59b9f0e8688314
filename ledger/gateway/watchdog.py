"""Kills the gateway's command, with all its descendants, if the gateway dies first.

It runs as a process of its own, and imports nothing of the package, so it starts at once. Its input is a pipe from the
gateway, which writes the command's process id, and one more line once the command has ended. A gateway that is killed
closes the pipe without that line.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def _parents() -> dict[int, int]:
    if not Path("/proc/self/stat").exists():
        listed = subprocess.run(["ps", "-A", "-o", "pid=", "-o", "ppid="], capture_output=True, text=True).stdout
        return {int(line.split()[0]): int(line.split()[1]) for line in listed.splitlines()}
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_bytes().rpartition(b")")[2].split()[1])
    return parents


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _kill_tree(root: int) -> None:
    """All are stopped first, so that none starts another, or lives to record its requests as failures."""
    stopped, found = set[int](), {root}
    try:
        while found:
            _signal(found, signal.SIGSTOP)
            stopped |= found
            found = {pid for pid, parent in _parents().items() if parent in stopped} - stopped
    finally:
        _signal(stopped, signal.SIGKILL)


if __name__ == "__main__":
    if (command := sys.stdin.readline()) and not sys.stdin.readline():
        _kill_tree(int(command))
