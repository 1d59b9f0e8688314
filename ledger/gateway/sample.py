"""A sample is one choice of one request. In the ledger it is a rollout, with one call and two stored results.

The result `prompt` has the prompt's ids, which a chat template that prints the date would not give again. The result
`answer` has the response, so that a replay is the same to the last tool call's id, and needs no parser.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import orjson

from prefix_ledger import AsyncCall, AsyncRollout, AsyncRun, CallResult, Trajectory, errors
from prefix_ledger.gateway.backends.base import Backend, Model
from prefix_ledger.gateway.draft import Draft, Tokens
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.requests import HttpError, Json, Request

_log = logging.getLogger("prefix_ledger")
_NO_BUDGET = 2**31  # the engine keeps to the request's
_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter")


class Home(Protocol):
    """The launch, as far as a sample needs it."""

    run: AsyncRun
    backend: Backend
    metrics: Metrics
    weight_version: int
    has_trainer: bool

    async def retire(self, names: Iterable[str], outcome: str) -> None: ...


@dataclass(frozen=True, slots=True)
class Place:
    """Where a sample is in the ledger. `find` gives its rollout, or raises `Elsewhere`.

    `is_new` says that there is no need to look first. A rollout that `find` has just admitted has `asking` in its meta.
    """

    name: str
    find: Callable[[], Awaitable[AsyncRollout]]
    is_new: bool
    asking: str


class Elsewhere(Exception):
    """Another gateway has made the whole answer."""

    def __init__(self, trajectory: Trajectory) -> None:
        self.trajectory = trajectory


class Sample:
    """It runs from when it is made. `task` gives the answer once that is durable, or None after `pause`."""

    def __init__(self, home: Home, place: Place, request: Request, model: Model, after: Sample | None) -> None:
        self._home, self._place, self._model = home, place, model
        self.name = place.name
        self.draft = Draft(place.name, request, home.backend.can_continue(request, model), self)
        self.listeners: list[Callable[[Json], None]] = []
        self.is_paused = self.is_gone = False
        self._shows_versions = home.has_trainer and request.wants_ids
        self.rollout: AsyncRollout | None = None
        self._call: AsyncCall | None = None
        self._opening: asyncio.Task[None] | None = None
        self._generating: asyncio.Task[None] | None = None
        self._unrecorded: dict[int, Tokens] = {}  # by weight version, until the call is open
        self.task: asyncio.Task[Json | None] = asyncio.create_task(self._run(after.task if after else None))

    def pause(self) -> None:
        """Stops generating. What there is stays in the ledger, for the next request like this one."""
        self.is_paused = True
        if self._generating:
            self._generating.cancel()

    async def _run(self, after: asyncio.Task[Json | None] | None) -> Json | None:
        if after:
            await asyncio.wait([after])
        try:
            answer = await self._stored() or await self._generated()
            if answer and self.rollout and self._shows_versions:
                sealed = [self._call.result] if self._call and self._call.done else None
                calls = sealed or (await self._home.run.read(self.rollout.name))[0].calls
                _add_versions(answer, calls)
            return answer
        except Elsewhere as found:
            answer = self._replayed(found.trajectory.results["answer"])
            _add_versions(answer, found.trajectory.calls if self._shows_versions else [])
            return answer
        except errors.RolloutRetired:
            self.is_gone = True
            raise
        except HttpError as error:
            # A refusal that concerns the request itself would only be repeated.
            if self.rollout and (error.status in (400, 413, 422) or (error.status < 500 and self._place.is_new)):
                await self._discard(self.rollout)
            raise
        finally:
            self.is_gone |= self._place.is_new and self.rollout is None

    async def _stored(self) -> Json | None:
        """The answer, if the ledger has it. Otherwise the draft gets what the ledger has."""
        metrics, draft = self._home.metrics, self.draft
        if not self._place.is_new:
            self.rollout = rollout = await self._place.find()
            results = await rollout.results()
            if "answer" in results:
                if not rollout.done:
                    await rollout.complete(calls=[])
                return self._replayed(results["answer"])
            if rollout.done:
                raise await self._damaged(rollout)
            if draft.continuable and "prompt" in results:
                draft.prompt = orjson.loads(results["prompt"])
                await self._open_call(rollout)
            elif not draft.continuable and (rollout.meta or {}).get("asking") != self._place.asking:
                self.restarted()
        metrics.samples.labels("continued" if draft.ids else "new").inc()
        metrics.tokens.labels("reused").inc(len(draft.ids))
        return None

    async def _damaged(self, rollout: AsyncRollout) -> HttpError:
        await self._discard(rollout)
        return HttpError(503, "answer_damaged", "The stored answer is damaged, and is discarded. Ask again.")

    async def _discard(self, rollout: AsyncRollout) -> None:
        self.is_gone = True
        if not rollout.done:
            await rollout.complete(calls=[])  # so that the shard lets go of it
        await self._home.retire([rollout.name], "dropped")

    def _replayed(self, stored: bytes) -> Json:
        answer: Json = orjson.loads(stored)
        self._home.metrics.samples.labels("replayed").inc()
        self._home.metrics.tokens.labels("reused").inc(_tokens_in(answer))
        return answer

    async def _generated(self) -> Json | None:
        draft, before = self.draft, len(self.draft.ids)
        if self.is_paused:
            return None
        if not draft.continuable:
            self.began()
        self._generating = asyncio.create_task(self._home.backend.generate(draft, self._model))
        await asyncio.wait([self._generating])
        self._home.metrics.tokens.labels("generated").inc(len(draft.ids) + len(draft.last.ids) - before)
        failure = None if self._generating.cancelled() else self._generating.exception()
        if self._opening:
            await self._opening
        if failure:
            raise failure
        return None if self._generating.cancelled() else await self._keep()

    async def _keep(self) -> Json:
        """The answer goes first. After a crash in between, the call is then never continued past its end."""
        draft, call, version = self.draft, self._call, self._home.weight_version
        rollout = self.rollout = self.rollout or await self._place.find()
        answer = {"head": draft.head, "choice": draft.choice}
        if not draft.continuable:
            self._home.metrics.tokens.labels("generated").inc(_tokens_in(answer))
        await rollout.once("answer", lambda: orjson.dumps(answer))
        if call is None or call.done or not draft.continuable:
            await rollout.complete(calls=[])
        else:
            reason = draft.choice["finish_reason"]
            call.append(draft.last.ids, draft.last.logprobs, weight_version=version)
            await call.seal(reason if reason in _FINISH_REASONS else "unknown", complete=True)
        return answer

    def began(self) -> None:
        """The ledger is not waited for: the first tokens go to the client meanwhile."""
        self._opening = asyncio.create_task(self._open())

    async def _open(self) -> None:
        rollout = self.rollout = self.rollout or await self._place.find()
        if self.draft.continuable:
            await rollout.once("prompt", lambda: orjson.dumps(list(self.draft.prompt or ())))
            await self._open_call(rollout)

    async def _open_call(self, rollout: AsyncRollout) -> None:
        draft = self.draft
        version = min(self._unrecorded, default=self._home.weight_version)
        call = await rollout.call(
            "answer", draft.prompt, max_tokens=_NO_BUDGET, weight_version=version, on_mismatch="restart"
        )
        if self._generating is None:
            draft.ids.extend(call.ids)
            draft.logprobs.extend(call.logprobs)
        elif call.tokens:
            raise await self._damaged(rollout)  # these tokens have lost their prompt, and are no start of this answer
        for version, tokens in self._unrecorded.items():
            call.append(tokens.ids, tokens.logprobs, weight_version=version)
        self._call, self._unrecorded = call, {}

    def generated(self, ids: list[int], logprobs: list[float]) -> None:
        if self._call:
            self._call.append(ids, logprobs, weight_version=self._home.weight_version)
        else:
            waiting = self._unrecorded.setdefault(self._home.weight_version, Tokens())
            waiting.extend(Tokens(ids, logprobs))

    def said(self, delta: Json) -> None:
        for listener in self.listeners:
            listener(delta)

    def restarted(self) -> None:
        if not self._home.metrics.value("restarts"):
            _log.warning(
                "An answer that cannot be continued is generated again from its start. Long answers are more often "
                "cut off than short ones, so restarts favour short answers. /metrics counts them."
            )
        self._home.metrics.restarts.inc()


def _tokens_in(answer: Json) -> int:
    return int((answer["head"].get("usage") or {}).get("completion_tokens") or 0)


def _add_versions(answer: Json, calls: list[CallResult]) -> None:
    """In the form that vLLM gives its own."""
    for call in calls:
        spans = [{"version": str(version), "start": start, "end": end} for start, end, version in call.spans]
        answer["choice"]["weight_versions"] = spans
