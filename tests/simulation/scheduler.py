"""Threads as greenlets, taking turns by a seed on a clock that moves only when all of them wait."""

import hashlib
import heapq
import itertools
import traceback

from greenlet import GreenletExit, getcurrent, greenlet

_JITTER = 0.0004  # seconds by which a thread may wake late, which is what shuffles threads that are ready together


class Violation(Exception):
    """A promise was broken. `check` names which."""

    def __init__(self, check, message):
        super().__init__(f"{check}: {message}")
        self.check = check


def fail(check, message):
    """Ends the simulation from any thread, past whatever the product would catch."""
    getcurrent().parent.throw(Violation(check, message))


class Process:
    def __init__(self, scheduler, role, name):
        self.scheduler, self.role, self.name = scheduler, role, name
        self.threads = {}
        self.alive = True
        self.frozen_until = 0.0
        self.disowned = False  # whoever started it takes it for dead

    def spawn(self, target, *args):
        return Thread(self, target, args)

    def kill(self):
        """Its threads unwind, but can no longer wait, and so can reach nothing outside their process."""
        self.alive = False
        self.scheduler.processes.pop(self, None)
        for thread in self.threads:
            thread.wake()


class Thread(greenlet):
    def __init__(self, process, target, args):
        super().__init__(parent=process.scheduler.loop)
        self.process, self.scheduler, self._target, self._args = process, process.scheduler, target, args
        self.turn = 0  # an alarm that was set for an earlier turn is void
        self.in_io = False
        self.joiners = []
        process.threads[self] = self.scheduler.threads[self] = None
        self.wake()

    def run(self):
        try:
            self._target(*self._args)
        except Exception:
            if self.process.alive:
                raise Violation("unexpected error", f"in {self.process.name}\n{traceback.format_exc()}") from None
        finally:
            del self.process.threads[self], self.scheduler.threads[self]
            for joiner in self.joiners:
                joiner.wake()

    def wake(self, after=0.0):
        scheduler = self.scheduler
        when = scheduler.now + after + _JITTER * scheduler.random.random()
        heapq.heappush(scheduler.alarms, (when, next(scheduler.order), self, self.turn))

    def wait(self, timeout=None, *, in_io=False):
        if not self.process.alive:
            raise GreenletExit
        if timeout is not None:
            self.wake(timeout)
        self.in_io = in_io
        self.parent.switch()


class Scheduler:
    """A step is one turn of one thread: from where it waited to where it next waits."""

    def __init__(self, random, trace=None):
        self.random, self.loop = random, getcurrent()
        self.now, self.steps = 1000.0, 0
        self.alarms, self.order = [], itertools.count()
        self.processes, self.threads = {}, {}
        self._numbers = itertools.count(1)
        self._trace, self._digest = trace, hashlib.sha256()

    def start(self, role, main, *args):
        """A process that ends, with all its threads, when `main` returns."""
        process = Process(self, role, f"{role}-{next(self._numbers)}")
        self.processes[process] = None

        def live():
            main(*args)
            process.kill()

        process.spawn(live)
        return process

    def note(self, text, process=None):
        line = f"{self.steps:>7} {self.now:12.6f} {(process or getcurrent().process).name:<14} {text}"
        self._digest.update(line.encode())
        if self._trace:
            self._trace(line)

    def digest(self):
        return self._digest.hexdigest()[:16]

    def run(self, main, before_step):
        """Until the process `main` has ended. `before_step(thread)` may kill or freeze any process."""
        try:
            while main.alive:
                self.now, _, thread, turn = heapq.heappop(self.alarms)
                if turn == thread.turn and not thread.dead:
                    self._give_turn(thread, before_step)
        finally:
            for process in list(self.processes):
                process.kill()
            while self.threads:
                self._unwind(next(iter(self.threads)))

    def _give_turn(self, thread, before_step):
        process = thread.process
        if process.alive and process.frozen_until <= self.now:
            before_step(thread)
        if not process.alive:
            self._unwind(thread)
        elif process.frozen_until > self.now:
            thread.wake(process.frozen_until - self.now)
        else:
            self.steps += 1
            thread.turn += 1
            thread.switch()

    def _unwind(self, thread):
        thread.throw()
        self.threads.pop(thread, None)  # one that never ran has not removed itself
