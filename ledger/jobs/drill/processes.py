"""The drill's children: real `prefix-ledger` commands, each in a process group that cannot outlive the drill."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from prefix_ledger.jobs.generate.shards.process_pool import exit_described, python_module

_LAST_WORDS = 2000
_EXIT_UNREACHABLE = 3


class Command:
    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], log: Path, note: Callable[[str], None]
    ) -> None:
        self._log, self._note, self._relayed = log, note, 0
        # The group's leader waits for this process's end of a pipe to close, which even SIGKILL brings about.
        self._leader = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0)
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                [*python_module("prefix_ledger.cli"), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env={**os.environ, **environment},
                process_group=self._leader.pid,
            )

    @property
    def status(self) -> int | None:
        return self._process.poll()

    @property
    def found_unreachable(self) -> bool:
        return self.status == _EXIT_UNREACHABLE

    @property
    def last_words(self) -> str:
        lines = self._log.read_text(errors="replace").strip().splitlines()
        said = [line for line in lines if line.startswith("error (")] or lines
        return said[-1][:_LAST_WORDS] if said else "it said nothing"

    @property
    def ending(self) -> str:
        return f"{exit_described(self._process.wait())}: {self.last_words}"

    def relay_waiting(self) -> None:
        """Repeats what the job has said about waiting for its server."""
        said = [line for line in self._log.read_text(errors="replace").splitlines() if line.endswith("(--server-wait)")]
        for line in said[self._relayed :]:
            self._note(line)
        self._relayed = len(said)

    def kill_member(self, pid: int) -> bool:
        """SIGKILL, but only if that process is in this command's group."""
        with suppress(ProcessLookupError):
            if os.getpgid(pid) == self._leader.pid:
                os.kill(pid, signal.SIGKILL)
                return True
        return False

    def kill(self) -> None:
        """SIGKILL for the whole group at once."""
        if self._leader.returncode is None:  # not yet reaped, so the number is still this group's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._leader.pid, signal.SIGKILL)
            self._leader.communicate()
        self._process.wait()
