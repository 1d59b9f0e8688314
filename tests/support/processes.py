"""Running real processes, and leaving none behind."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = str(Path(sys.executable).with_name("prefix-ledger"))


def kill_group(process, how=signal.SIGKILL):
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, how)


@contextmanager
def spawn(*command, env=None, **options):
    """A text-mode Popen in a process group of its own, all of which is killed on the way out.

    `env` is laid over this process's environment, and None as a value removes a variable.
    """
    merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    options = {"text": True, "stdin": subprocess.DEVNULL, **options}
    process = subprocess.Popen([str(part) for part in command], env=merged, start_new_session=True, **options)
    try:
        yield process
    finally:
        kill_group(process)
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            with suppress(BrokenPipeError):
                pipe.close()


def run(*command, input=None, timeout=300, **options):
    """Runs a command to its end, and gives a CompletedProcess with its output."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with spawn(*command, **{**pipes, **options}) as process:
        stdout, stderr = process.communicate(input, timeout)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_cli(*args, **options):
    return run(PROGRAM, *args, **options)


def spawn_cli(*args, **options):
    return spawn(PROGRAM, *args, **options)


def wait_until(predicate, timeout=120, interval=0.05):
    """Gives the predicate's first true value, or fails."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"{getattr(predicate, '__qualname__', predicate)} was still false after {timeout} s")
        time.sleep(interval)
    return value


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def free_port():
    return free_ports(1)[0]
