"""One source for the sync and the asyncio client, and the deadlines of both.

An operation is a generator that yields whatever would block. `blocking` makes it a plain method and `awaitable` a
coroutine, so the two clients cannot drift apart. Since every wait passes through here, `within` can bound them all.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from prefix_ledger.core.errors import StoreUnreachable, UsageError
from prefix_ledger.runtime.retry import Retry
from prefix_ledger.runtime.threads import Future, hears_signals, in_background

P = ParamSpec("P")
T = TypeVar("T")

GRACE_SECONDS = 3.0  # for the last round trips after a timeout, and for closing after an interrupt

_INTERRUPTS = (KeyboardInterrupt, asyncio.CancelledError)
_THREADS_OF_A_LOOP = 32
_thread_limits: weakref.WeakValueDictionary[object, asyncio.Semaphore] = weakref.WeakValueDictionary()  # by loop

# A future to wait for, I/O to do, seconds to sleep, or what a user's async callback returned.
_Wait = Future[Any] | Callable[[], Any] | float | Awaitable[Any]


class _Bounded(NamedTuple):
    step: _Wait
    deadline: float


Step = _Wait | _Bounded
Steps = Generator[Step, Any, T]


class OutOfTime(Exception):
    """Raised by `within`. Whoever set the deadline turns it into a result, or an error of the ledger."""


class _Expired(BaseException):
    """On its way to the `within` that set this deadline, past any `except Exception` that would try again."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline


def wait(future: Future[T]) -> Steps[T]:
    result: T = yield future
    return result


def offload(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Steps[T]:
    """For I/O. It may run on another thread, so it is not for a user's function."""
    result: T = yield functools.partial(function, *args, **kwargs)
    return result


def sleep(seconds: float) -> Steps[None]:
    yield float(seconds)


def when_ready(value: Any, then: Callable[[Any], Any]) -> Any:
    """`then(value)` for what a user's function gave. If that has to be awaited, so has the result."""

    async def later() -> Any:
        return then(await value)

    return later() if inspect.isawaitable(value) else then(value)


def outlasting_the_store(retry: Retry, attempt: Callable[[], Steps[T]]) -> Steps[T]:
    """Retries while the store is away. It waits here and not in the shard's thread, which checkpoints need."""
    pause_after = retry.pauses()
    while True:
        try:
            return (yield from attempt())
        except StoreUnreachable as error:
            pause = pause_after(error)
        yield from sleep(pause)


def _bounded(step: Step, deadline: float = math.inf) -> _Bounded:
    return _Bounded(step.step, min(step.deadline, deadline)) if isinstance(step, _Bounded) else _Bounded(step, deadline)


def within(
    seconds: float, steps: Steps[T], *, but_callbacks: bool = False, gives_up: Callable[[], bool] | None = None
) -> Steps[T]:
    """Raises `OutOfTime` if the steps still wait after so long. What they have set going may yet take effect.

    With `but_callbacks` the clock stands still while a function of the user's runs, or is awaited. Once `gives_up`
    says so, the next wait is out of time at once.
    """
    deadline, own = time.monotonic() + seconds, set[float]()
    resume: Callable[[], Step] = steps.__next__
    try:
        while True:
            resumed = time.monotonic()
            step = resume()
            try:
                if but_callbacks and inspect.isawaitable(step):
                    resume = functools.partial(steps.send, (yield step))
                    deadline += time.monotonic() - resumed
                else:
                    deadline += (time.monotonic() - resumed) * but_callbacks
                    deadline = resumed if gives_up and gives_up() else deadline
                    own.add(deadline)
                    resume = functools.partial(steps.send, (yield _bounded(step, deadline)))
            except BaseException as error:
                resume = functools.partial(steps.throw, error)
    except StopIteration as end:
        value: T = end.value
        return value
    except _Expired as expired:
        if expired.deadline not in own:
            raise
        raise OutOfTime from None
    finally:
        del resume  # an error and this frame would hold each other


def all_of(*closings: Steps[None]) -> Steps[None]:
    """Begins each in turn, even after an error, an interrupt or a deadline. The first of those is raised at the end."""
    errors: list[BaseException] = []
    for closing in closings:
        try:
            yield from closing
        except (Exception, _Expired, *_INTERRUPTS) as error:
            errors.append(error)
    if errors:
        raise errors[0]


def leaving(exception: object, steps: Steps[None]) -> Steps[None]:
    """For the end of a `with` block, given the exception that ends it or its type. An interrupt waits only briefly."""
    interrupted = issubclass(exception if isinstance(exception, type) else type(exception), _INTERRUPTS)
    with suppress(OutOfTime):
        yield from within(GRACE_SECONDS if interrupted else math.inf, steps)


def _take(step: _Wait, deadline: float) -> Any:
    left = max(deadline - time.monotonic(), 0)
    if isinstance(step, float):
        time.sleep(min(step, left))
        if step >= left:
            raise _Expired(deadline)
        return None
    if inspect.isawaitable(step):
        raise UsageError("an async callback needs AsyncLedger")
    if callable(step):
        # On the main thread, a signal handler that calls the client could find a lock or a connection taken.
        if deadline == math.inf and not hears_signals():
            return step()
        step = in_background(step)
    try:
        return step.result(None if deadline == math.inf else left)
    except TimeoutError:
        if step.done():
            return step.result()
        raise _Expired(deadline) from None
    finally:
        step.abandoned = True


async def _take_later(step: _Wait, deadline: float) -> Any:
    if deadline == math.inf:
        return await _awaitable(step)
    try:
        async with asyncio.timeout(deadline - time.monotonic()) as timeout:
            return await _awaitable(step)
    except TimeoutError:
        if timeout.expired():
            raise _Expired(deadline) from None
        raise


def _awaitable(step: _Wait) -> Awaitable[Any]:
    if isinstance(step, float):
        return asyncio.sleep(step)
    if inspect.isawaitable(step):
        return step
    return to_thread(step) if callable(step) else awaited(step)


async def awaited(future: Future[T]) -> T:
    loop, settled = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: None) -> None:
        with suppress(RuntimeError):  # the loop has closed meanwhile
            loop.call_soon_threadsafe(settled.set)

    future.add_done_callback(wake)
    try:
        await settled.wait()
    finally:
        future.abandoned = True
    return future.result()


async def to_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """`asyncio.to_thread` on threads of our own: a cancelled call would keep one of the loop's from the application."""
    async with _thread_limits.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_THREADS_OF_A_LOOP)):
        return await awaited(in_background(functools.partial(function, *args, **kwargs)))


class _Operation:
    """An operation under way, as both drivers see it."""

    def __init__(self, steps: Steps[Any]) -> None:
        self._steps, self._deadline = steps, math.inf
        self._errors: list[BaseException] = []
        self._interrupt: BaseException | None = None
        self.result: Any = None  # of the last step, and in the end of the whole

    def next_step(self) -> _Bounded:
        step = self._steps.throw(self._errors.pop()) if self._errors else self._steps.send(self.result)
        return _bounded(step, self._deadline)

    def has_returned(self, error: BaseException) -> bool:
        """Given what a step or the operation raised. False if the operation goes on, and else its error is raised."""
        if inspect.getgeneratorstate(self._steps) != inspect.GEN_CLOSED:
            self._errors.append(error)
            if isinstance(error, _INTERRUPTS):  # what it waits for while it cleans up must not hold that up
                self._interrupt, self._deadline = error, min(self._deadline, time.monotonic() + GRACE_SECONDS)
            return False
        if isinstance(error, StopIteration):
            self.result = error.value
            return True
        interrupt, self._interrupt = self._interrupt, None  # or it and the driver's frame would hold each other
        if interrupt and isinstance(error, _Expired):
            raise interrupt from None
        del error, interrupt
        raise


def _public(method: Callable[..., Any], operation: Callable[..., Any], prefix: str) -> None:
    """Shows `Steps[list[RunT]]` as `list[Run]`, or with the prefix as `list[AsyncRun]`."""

    def shown(annotation: str) -> str:
        return re.sub(r"\b([A-Z][a-z]+)T\b", rf"{prefix}\1", re.sub(r"^Steps\[(.*)\]$", r"\1", annotation))

    functools.update_wrapper(method, operation)
    method.__name__ = operation.__name__.lstrip("_")
    method.__qualname__ = re.sub(r"^Base(\w+)\._", rf"{prefix}\1.", operation.__qualname__)
    method.__annotations__ = hints = {name: shown(str(hint)) for name, hint in operation.__annotations__.items()}
    signature = inspect.signature(operation)
    parameters = [each.replace(annotation=hints.get(name, each.empty)) for name, each in signature.parameters.items()]
    vars(method)["__signature__"] = inspect.Signature(
        parameters, return_annotation=hints.get("return", signature.empty)
    )


def blocking(operation: Callable[P, Steps[T]]) -> Callable[P, T]:
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        running = _Operation(operation(*args, **kwargs))
        while True:
            try:  # around all of it, so that an interrupt reaches the operation wherever it falls
                running.result = _take(*running.next_step())
            except BaseException as error:
                if running.has_returned(error):
                    return cast(T, running.result)

    _public(method, operation, "")
    return method


def awaitable(operation: Callable[P, Steps[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def method(*args: P.args, **kwargs: P.kwargs) -> T:
        running = _Operation(operation(*args, **kwargs))
        while True:
            try:
                running.result = await _take_later(*running.next_step())
            except BaseException as error:
                if running.has_returned(error):
                    return cast(T, running.result)

    _public(method, operation, "Async")
    return method
