"""The functions that open a job or join one, for plain code and for asyncio."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from prefix_ledger.client.sync_async import awaitable, blocking
from prefix_ledger.core import errors
from prefix_ledger.layer.job import AsyncJob, Job
from prefix_ledger.layer.worker import AsyncWorker, Worker

P = ParamSpec("P")
WorkerT = TypeVar("WorkerT", bound=AsyncWorker)


class _Opening(Generic[WorkerT]):
    """Works with `await` and with `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, WorkerT], name: str) -> None:
        self._opening, self._name = opening, name

    def __await__(self) -> Generator[Any, None, WorkerT]:
        return self._opening.__await__()

    def __enter__(self) -> NoReturn:
        self._opening.close()
        plain = self._name.replace("_async", "")
        raise errors.UsageError(f"{self._name} needs `async with` or `await`. For a plain `with`, use {plain}")

    def __exit__(self, *exception: object) -> None: ...

    async def __aenter__(self) -> WorkerT:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.__aexit__(*exception)


def _also_for_async_with(function: Callable[P, Coroutine[Any, Any, WorkerT]]) -> Callable[P, _Opening[WorkerT]]:
    @wraps(function)
    def opening(*args: P.args, **kwargs: P.kwargs) -> _Opening[WorkerT]:
        return _Opening(function(*args, **kwargs), opening.__name__)

    return opening


open_job = blocking(Job._open)
open_async_job = _also_for_async_with(awaitable(AsyncJob._open))
join_job = blocking(Worker._join)
join_async_job = _also_for_async_with(awaitable(AsyncWorker._join))

_KINDS = {"open_job": Job, "open_async_job": AsyncJob, "join_job": Worker, "join_async_job": AsyncWorker}
for _name, _kind in _KINDS.items():
    _function = globals()[_name]
    _function.__name__ = _function.__qualname__ = _name
    _function.__signature__ = inspect.signature(_function).replace(return_annotation=_kind.__name__)
