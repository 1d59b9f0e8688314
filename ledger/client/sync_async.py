"""One source for the sync and the asyncio client.

An operation is a generator that yields whatever would block. `blocking` makes it a plain method and `awaitable` a
coroutine, so the two clients cannot drift apart.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from prefix_ledger.core.errors import StoreUnreachable, UsageError
from prefix_ledger.runtime.retry import Retry

P = ParamSpec("P")
T = TypeVar("T")

# A future to wait for, I/O to do, seconds to sleep, or what a user's async callback returned.
Step = Future[Any] | Callable[[], Any] | float | Awaitable[Any]
Steps = Generator[Step, Any, T]


def uncancellable() -> Future[Any]:
    """A caller that stops waiting must not stop the work: the ledger may have done it already."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def wait(future: Future[T]) -> Steps[T]:
    result: T = yield future
    return result


def offload(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Steps[T]:
    result: T = yield functools.partial(function, *args, **kwargs)
    return result


def sleep(seconds: float) -> Steps[None]:
    yield float(seconds)


def outlasting_the_store(retry: Retry, attempt: Callable[[], Steps[T]]) -> Steps[T]:
    """Retries while the store is away. It waits here and not in the shard's thread, which checkpoints need."""
    pause_after = retry.pauses()
    while True:
        try:
            return (yield from attempt())
        except StoreUnreachable as error:
            pause = pause_after(error)
        yield from sleep(pause)


def _take(step: Step) -> Any:
    if isinstance(step, Future):
        return step.result()
    if isinstance(step, float):
        return time.sleep(step)
    if inspect.isawaitable(step):
        raise UsageError("an async callback needs AsyncLedger")
    return step()


def _take_later(step: Step) -> Awaitable[Any]:
    if isinstance(step, Future):
        return asyncio.wrap_future(step)
    if isinstance(step, float):
        return asyncio.sleep(step)
    return step if inspect.isawaitable(step) else asyncio.to_thread(step)


def _public(wrapper: Callable[..., Any], operation: Callable[..., Any]) -> None:
    functools.update_wrapper(wrapper, operation)
    wrapper.__name__ = operation.__name__.lstrip("_")


def blocking(operation: Callable[P, Steps[T]]) -> Callable[P, T]:
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        steps = operation(*args, **kwargs)
        try:
            step = next(steps)
            while True:
                try:
                    result = _take(step)
                except BaseException as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as end:
            value: T = end.value
            return value

    _public(method, operation)
    return method


def awaitable(operation: Callable[P, Steps[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def method(*args: P.args, **kwargs: P.kwargs) -> T:
        steps = operation(*args, **kwargs)
        try:
            step = next(steps)
            while True:
                try:
                    result = await _take_later(step)
                except BaseException as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as end:
            value: T = end.value
            return value

    _public(method, operation)
    return method
