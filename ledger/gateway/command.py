"""The command that the gateway runs: starting it, passing signals on to it, and never leaving it behind."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from prefix_ledger import errors
from prefix_ledger.gateway import watchdog

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_GRACE_SECONDS = 5.0
_BYSTANDER = ("/bin/sh", "-c", "trap exit INT TERM HUP QUIT USR1 USR2; read _")
_SAME_SIGNAL_SECONDS = 0.5  # a supervisor signals its processes one after another


def on_signal(number: int, handler: Callable[[int], None]) -> None:
    if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
        asyncio.get_running_loop().add_signal_handler(number, handler, number)


class Command:
    """`was_stopped` says that it has been told to stop. Such a program often exits with 0, with its work not done."""

    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        self._arguments, self._environment = arguments, environment
        self.was_stopped = False

    async def run(self) -> int:
        """Gives its exit status, as a shell would."""
        # In a session of its own, so that a Ctrl-C leaves it be.
        guard = subprocess.Popen(
            [sys.executable, "-P", watchdog.__file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with guard:
            assert guard.stdin
            try:
                process = await asyncio.create_subprocess_exec(*self._arguments, env=self._environment)
            except OSError as error:
                raise errors.UsageError(f"Cannot run {self._arguments[0]!r}: {error.strerror}.") from None
            guard.stdin.write(b"%d %d\n" % (os.getpid(), process.pid))
            try:
                return await self._wait_for(process)
            finally:
                with suppress(BrokenPipeError):
                    guard.stdin.write(b"running\n" if process.returncode is None else b"ended\n")

    async def _wait_for(self, process: asyncio.subprocess.Process) -> int:
        signals: asyncio.Queue[int] = asyncio.Queue()

        def note(number: int) -> None:
            self.was_stopped |= number in STOPS
            signals.put_nowait(number)

        for number in (*STOPS, signal.SIGUSR1, signal.SIGUSR2):
            on_signal(number, note)
        passing_on = asyncio.create_task(_pass_on(signals, process, self._arguments))
        try:
            status = await process.wait()
        except asyncio.CancelledError:  # the gateway can serve no more
            with suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
            raise
        finally:
            passing_on.cancel()
        return 128 - status if status < 0 else status


async def _pass_on(signals: asyncio.Queue[int], process: asyncio.subprocess.Process, arguments: list[str]) -> None:
    """A terminal, Slurm and systemd signal the command as well, and a second signal often means "stop at once".

    A signal does not say who else got it. So an idle shell stands in the process group, and exits if it gets one too.
    It bears the command's arguments, as the gateway does, so that `pkill -f agent.py` finds all three.
    """
    while True:
        with subprocess.Popen([*_BYSTANDER, *arguments], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as bystander:
            number = await signals.get()
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(bystander.wait, _SAME_SIGNAL_SECONDS)
            with suppress(ProcessLookupError):
                if bystander.returncode is None or os.getpgid(process.pid) != os.getpgrp():
                    process.send_signal(number)
