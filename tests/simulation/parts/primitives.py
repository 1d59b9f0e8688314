"""What the product uses of `time`, `threading`, `queue` and `concurrent.futures`, on the scheduler."""

from collections import deque
from queue import Empty

from greenlet import getcurrent

_PREEMPTION = 0.15  # how often a thread loses its turn on its way to a lock


def now():
    return getcurrent().scheduler.now


def sleep(seconds):
    getcurrent().wait(seconds)


def _await(ready, waiters, timeout=None):
    thread = getcurrent()
    deadline = None if timeout is None else now() + timeout
    while not ready():
        if deadline is not None and now() >= deadline:
            return False
        waiters.append(thread)
        try:
            thread.wait(None if deadline is None else deadline - now())
        finally:
            waiters.remove(thread)
    return True


def _wake(waiters):
    for thread in waiters:
        thread.wake()


def run_soon(job):
    getcurrent().process.spawn(job)


class Lock:
    def __init__(self):
        self._held, self._waiters = False, []

    def __enter__(self):
        thread = getcurrent()
        if thread.scheduler.random.random() < _PREEMPTION:
            thread.wait(0)
        if self._held:
            _await(lambda: not self._held, self._waiters)
        self._held = True

    def locked(self):
        return self._held

    def acquire(self, *, blocking):
        was_held, self._held = self._held, True
        assert not blocking
        return not was_held

    def __exit__(self, *exception):
        self.release()

    def release(self):
        self._held = False
        _wake(self._waiters)


class Event:
    def __init__(self):
        self._set, self._waiters = False, []

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        _wake(self._waiters)

    def clear(self):
        self._set = False

    def wait(self, timeout=None):
        return _await(self.is_set, self._waiters, timeout)


class SimpleQueue:
    def __init__(self):
        self._items, self._waiters = deque(), []

    def empty(self):
        return not self._items

    def qsize(self):
        return len(self._items)

    def put(self, item):
        self._items.append(item)
        _wake(self._waiters)

    def get(self, timeout=None):
        if self._items or (timeout != 0 and _await(self._items.__len__, self._waiters, timeout)):
            return self._items.popleft()
        raise Empty


class Future:
    def __init__(self):
        self._done, self._value, self._error = Event(), None, None

    def set_running_or_notify_cancel(self):
        return True

    def set_result(self, value):
        self._value = value
        self._done.set()

    def set_exception(self, error):
        self._error = error
        self._done.set()

    def result(self):
        self._done.wait()
        if self._error is not None:
            raise self._error
        return self._value


class Thread:
    def __init__(self, target, args=(), name=None, daemon=None):
        self._target, self._args, self._thread = target, args, None

    def start(self):
        self._thread = getcurrent().process.spawn(self._target, *self._args)

    def is_alive(self):
        return self._thread is not None and not self._thread.dead

    def join(self, timeout=None):
        _await(lambda: self._thread.dead, self._thread.joiners, timeout)


class ThreadPoolExecutor:
    """A thread for each item."""

    def __init__(self, *settings, **named):
        self._threads = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for thread in self._threads:
            thread.join()

    def map(self, function, items):
        return map(Future.result, [self.submit(function, item) for item in items])

    def submit(self, function, *args):
        future = Future()

        def work():
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)

        self._threads.append(Thread(work))
        self._threads[-1].start()
        return future
