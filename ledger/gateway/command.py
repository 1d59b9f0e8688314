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
            [sys.executable, "-I", "-S", watchdog.__file__],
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
            guard.stdin.write(b"%d\n" % process.pid)
            try:
                return await self._wait_for(process)
            finally:
                if process.returncode is not None:
                    with suppress(BrokenPipeError):
                        guard.stdin.write(b"ended\n")

    async def _wait_for(self, process: asyncio.subprocess.Process) -> int:
        def pass_on(number: int) -> None:
            self.was_stopped |= number in STOPS
            # A terminal sends these two to the command as well, and a second Ctrl-C often means "stop at once".
            if not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_the_foreground()):
                with suppress(ProcessLookupError):
                    process.send_signal(number)

        for number in (*STOPS, signal.SIGUSR1, signal.SIGUSR2):
            on_signal(number, pass_on)
        try:
            status = await process.wait()
        except asyncio.CancelledError:  # the gateway can serve no more
            pass_on(signal.SIGTERM)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
            raise
        return 128 - status if status < 0 else status


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
