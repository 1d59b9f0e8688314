"""Real processes that a test drives a method at a time, and that kill or stop themselves at named points.

A point is `before OP` or `after OP` for a command's transaction, `mid-write KIND` for a pack, or whatever the
process's own code passes to `reach`. The product has no hooks: its functions are wrapped here.
"""

import multiprocessing
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

from prefix_ledger import LedgerError
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores.run_folder import RunFolder
from tests.support.commands import single_commands
from tests.support.processes import run, wait_until

PATIENCE = 120

# Forking from a server that has done the imports saves most of a second for each of hundreds of processes.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "pytest",
        "prefix_ledger.client.ledger",
        "prefix_ledger.gc",
        "prefix_ledger.cli.main",
        "tests.support.jobs.parity_job",
    ]
)

_traps = {}
_paused, _released = threading.Event(), threading.Event()


def _pause():
    _paused.set()
    _released.wait()


_ACTIONS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: signal.raise_signal(signal.SIGSTOP),  # after `os.kill`, this thread could run on for a while
    "pause": _pause,
}


def reach(point):
    if action := _traps.pop(point, None):
        _ACTIONS[action]()


def _wrap_the_product():
    apply, write, os_write, writing = Journal.apply, RunFolder.write, os.write, threading.local()

    def applying(journal, commands):
        for command in single_commands(commands):
            reach(f"before {command['op']}")
        answers = apply(journal, commands)
        for command in single_commands(commands):
            reach(f"after {command['op']}")
        return answers

    def writing_a_pack(folder, kind, writer, members):
        writing.point = f"mid-write {kind}"
        try:
            return write(folder, kind, writer, members)
        finally:
            writing.point = None

    def writing_half(file, data):
        if (point := getattr(writing, "point", None)) not in _traps:
            return os_write(file, data)
        written = os_write(file, data[: len(data) // 2])
        reach(point)
        return written

    Journal.apply, RunFolder.write, os.write = applying, writing_a_pack, writing_half


class Role:
    """What lives in a puppet's process. The test can call any of its methods."""

    def trap(self, point, action):
        """Springs once. `pause` holds only the thread that gets there, until `release`."""
        _traps[point] = action

    def wait_until_paused(self):
        assert _paused.wait(PATIENCE)

    def release(self):
        _released.set()

    def in_background(self, method, *args):
        self._background = [
            *getattr(self, "_background", []),
            ThreadPoolExecutor().submit(getattr(self, method), *args),
        ]

    def background_results(self):
        return [future.result(PATIENCE) for future in self._background]


def _die_with_the_test():
    multiprocessing.parent_process().join()
    os._exit(1)


def _serve(pipe, role_type, args):
    threading.Thread(target=_die_with_the_test, daemon=True).start()
    _wrap_the_product()
    role = role_type(*args)
    while True:
        method, args, options = pipe.recv()
        try:
            pipe.send((getattr(role, method)(*args, **options), None))
        except LedgerError as error:
            pipe.send((None, error))
        except Exception:
            pipe.send((None, RuntimeError(traceback.format_exc())))


class Puppet:
    """`puppet.method(...)` calls the role's method in its process, and returns or raises what that does."""

    def __init__(self, role_type, *args):
        self._pipe, theirs = _FORKS.Pipe()
        self.process = _FORKS.Process(target=_serve, args=(theirs, role_type, args))
        self.process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*args, **options):
            self.ask(method, *args, **options)
            return self.answer()

        return call

    def ask(self, method, *args, **options):
        self._pipe.send((method, args, options))

    def answer(self):
        assert self._pipe.poll(PATIENCE), "the process has not answered"
        result, error = self._pipe.recv()
        if error is not None:
            raise error
        return result

    def dies_at(self, point, method, *args, **options):
        """Fails unless the method gets to the point, and SIGKILL ends the process there."""
        self.trap(point, "kill")
        self.ask(method, *args, **options)
        try:
            self.answer()
        except EOFError:
            self.process.join(PATIENCE)
        assert self.process.exitcode == -signal.SIGKILL, f"{method} never got to {point!r}"

    def freezes_at(self, point, method, *args):
        """Returns once the process is stopped there. After SIGCONT, `answer` has the method's outcome."""
        self.trap(point, "freeze")
        self.ask(method, *args)
        wait_until(lambda: run("ps", "-o", "stat=", "-p", self.process.pid).stdout.strip().startswith("T"))

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()
