"""A sample is one choice of one request. In the ledger it is a rollout, with one call and two stored results.

The result `prompt` has the prompt's ids, which a chat template that prints the date would not give again. The result
`answer` has the response, so that a replay is the same to the last tool call's id, and needs no parser. A request that
cannot be continued is one sample however many choices it has. Its answer is the engine's reply on a `Tape`, as are most
of those from vLLM's plug-in.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import orjson

from prefix_ledger import AsyncCall, AsyncRollout, CallResult, Trajectory, errors
from prefix_ledger.engines import Tokens
from prefix_ledger.engines.loop import sealed_as
from prefix_ledger.gateway import exchange, storage
from prefix_ledger.gateway.asking import Asking
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.requests import HttpError, Json, Request
from prefix_ledger.gateway.shelf import Saved
from prefix_ledger.gateway.tape import Tape

if TYPE_CHECKING:
    from prefix_ledger.gateway.dispatcher import Dispatcher

Answer = Json | Tape
Listener = Callable[[Json | None], None]
"""It is given each delta of the draft's choice, or None when its tape has grown."""

_log = logging.getLogger("prefix_ledger")
_NO_BUDGET = 2**31  # the engine keeps to the request's


@dataclass(frozen=True, slots=True)
class Place:
    """Where a sample is in the ledger. `find` gives its rollout, or raises `Elsewhere`.

    `is_new` says that there is no need to look first. For a key, `saved` describes the rollout that `find` would admit.
    """

    saved: Saved
    find: Callable[[], Awaitable[AsyncRollout]]
    is_new: bool


class Elsewhere(Exception):
    """Another gateway has made the whole answer."""

    def __init__(self, trajectory: Trajectory) -> None:
        self.trajectory = trajectory


class Sample:
    """It runs from when it is made. `task` gives the answer once that is durable, or None after `pause`."""

    def __init__(self, home: Dispatcher, place: Place, asking: Asking, request: Request, after: Sample | None) -> None:
        self._home, self.place, self._model, self._api_key = home, place, asking.model, asking.caller.api_key
        self.name, self._first_version = place.saved.name, home.weights.version
        self.draft = Draft(self.name, request, home.backend.can_continue(request, self._model), self)
        self._request = request  # as the client sent it
        self.listeners: list[Listener] = []
        self.is_paused = self.is_gone = False
        self.is_first_asked = place.is_new
        self._shows_versions = home.weights.has_trainer and request.wants_ids
        self.draft.is_rewritten = self._shows_versions or asking.whole.choices > 1
        self.rollout: AsyncRollout | None = None
        self._call: AsyncCall | None = None
        self._opening: asyncio.Task[None] | None = None
        self._generating: asyncio.Task[None] | None = None
        self._unrecorded: dict[int, Tokens] = {}  # by weight version, until the call is open
        self.task: asyncio.Task[Answer | None] = asyncio.create_task(self._run(after.task if after else None))

    def pause(self) -> None:
        """Stops generating. What there is stays in the ledger, for the next request like this one."""
        self.is_paused = True
        if self._generating:
            self._generating.cancel()

    async def _run(self, after: asyncio.Task[Answer | None] | None) -> Answer | None:
        if after:
            await asyncio.wait([after])
        try:
            answer = await self._stored() or await self._generated()
            if answer and self.rollout and self._shows_versions:
                if self._call and self._call.done:
                    _add_versions(answer, [self._call.result])
                elif stored := await self._home.records.read(self.rollout.name):
                    _add_versions(answer, stored.calls)
            return answer
        except Elsewhere as found:
            answer = self._replayed(storage.get(found.trajectory.results, "answer") or b"")
            _add_versions(answer, found.trajectory.calls if self._shows_versions else [])
            return answer
        except errors.RolloutRetired:
            self.is_gone = True
            raise
        except HttpError as error:
            # A refusal that concerns the request itself would only be repeated.
            is_hopeless = error.status in (400, 413, 422) or self.draft.is_spoiled
            if is_hopeless or (error.status < 500 and self.is_first_asked and not self.draft.ids):
                await self.discard()
            raise
        finally:
            self.is_gone |= self.place.is_new and self.rollout is None

    async def _stored(self) -> Answer | None:
        """The answer, if the ledger has it. Otherwise the draft gets what the ledger has."""
        metrics, draft = self._home.metrics, self.draft
        if not self.place.is_new:
            self.rollout = rollout = await self.place.find()
            if self.place.saved.is_keyed:
                draft.identify(rollout.name)
                self.is_first_asked = rollout.meta == self.place.saved.meta
            results = await rollout.results()
            if stored := storage.get(results, "answer"):
                if not rollout.done:
                    await rollout.complete(calls=[])
                return self._replayed(stored)
            if rollout.done or "answer" in results:
                raise await self._damaged()
            if draft.continuable and "prompt" in results:
                draft.prompt = orjson.loads(results["prompt"])
                await self._open_call(rollout)
            elif not draft.continuable and not self.is_first_asked:
                self.restarted()
        metrics.samples.labels("continued" if draft.ids else "new").inc()
        metrics.tokens.labels("reused").inc(len(draft.ids))
        return None

    async def _damaged(self) -> HttpError:
        await self.discard()
        return HttpError(503, "answer_damaged", "The stored answer is damaged, and is discarded. Ask again.")

    async def discard(self) -> None:
        if rollout := self.rollout:
            self.is_gone = True
            if not rollout.done:
                await rollout.complete(calls=[])  # so that the shard lets go of it
            await self._home.records.retire([rollout.name], "dropped")

    def _replayed(self, stored: bytes) -> Answer:
        answer = exchange.from_bytes(stored)
        self._home.metrics.samples.labels("replayed").inc()
        self._home.metrics.tokens.labels("reused").inc(_tokens_in(answer))
        return answer

    async def _generated(self) -> Answer | None:
        draft, before = self.draft, len(self.draft.ids)
        if self.is_paused:
            return None
        if draft.continuable and draft.prompt is None and draft.request.prompt:
            draft.begin(draft.request.prompt)
        # While it waits for its first token, only its rollout shows that its conversation is unfinished.
        if not draft.continuable or (self.place.saved.meta.get("after") and draft.prompt is None):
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

    async def _keep(self) -> Answer:
        """The answer goes first. After a crash in between, the call is then never continued past its end."""
        draft, call, version = self.draft, self._call, self._home.weights.version
        rollout = self.rollout = self.rollout or await self.place.find()
        answer = draft.tape or {"head": draft.head, "choice": draft.choice}
        if not draft.continuable:
            self._home.metrics.tokens.labels("generated").inc(_tokens_in(answer))
        await storage.put(rollout, "answer", exchange.to_bytes(self._request, answer))
        if call is None or call.done or not draft.continuable:
            await rollout.complete(calls=[])
        else:
            call.append(draft.last.ids, draft.last.logprobs, weight_version=version)
            await call.seal(
                sealed_as(draft.choice.get("finish_reason") or draft.last.finish_reason or ""), complete=True
            )
        return answer

    def began(self) -> None:
        """The ledger is not waited for: the first tokens go to the client meanwhile."""
        self._opening = asyncio.create_task(self._open(self._opening, self.draft.prompt is not None))

    async def _open(self, after: asyncio.Task[None] | None, has_prompt: bool) -> None:
        if after:
            await after
        rollout = self.rollout = self.rollout or await self.place.find()
        if self.draft.continuable and has_prompt:
            await rollout.once("prompt", lambda: orjson.dumps(list(self.draft.prompt or ())))
            await self._open_call(rollout)

    async def _open_call(self, rollout: AsyncRollout) -> None:
        draft = self.draft
        version = min(self._unrecorded, default=self._home.weights.version)
        call = await rollout.call(
            "answer", draft.prompt, max_tokens=_NO_BUDGET, weight_version=version, on_mismatch="restart"
        )
        if self._generating is None:
            draft.ids.extend(call.ids)
            draft.logprobs.extend(call.logprobs)
        elif call.tokens:
            raise await self._damaged()  # these tokens have lost their prompt, and are no start of this answer
        for version, tokens in self._unrecorded.items():
            call.append(tokens.ids, tokens.logprobs, weight_version=version)
        self._call, self._unrecorded = call, {}

    def generated(self, ids: list[int], logprobs: list[float]) -> None:
        if self._call:
            self._call.append(ids, logprobs, weight_version=self._home.weights.version)
        else:
            waiting = self._unrecorded.setdefault(self._home.weights.version, Tokens())
            waiting.extend(Tokens(ids, logprobs))

    def said(self, delta: Json | None) -> None:
        for listener in self.listeners:
            listener(delta)

    def weights_were_updated(self) -> bool:
        return self._home.weights.version != self._first_version

    async def with_history(self) -> Json | None:
        return await self._home.history.spelled_out(self._api_key, self.draft.request)

    def restarted(self) -> None:
        if not self._home.metrics.value("restarts_total"):
            _log.warning(
                "An answer that cannot be continued is generated again from its start. Long answers are more often "
                "cut off than short ones, so restarts favour short answers. /metrics counts them."
            )
        self._home.metrics.restarts.inc()


def _tokens_in(answer: Answer) -> int:
    if isinstance(answer, Tape):
        return int(answer.summary["tokens"])
    return int((answer["head"].get("usage") or {}).get("completion_tokens") or 0)


def _add_versions(answer: Answer, calls: list[CallResult]) -> None:
    """In the form that vLLM gives its own."""
    if isinstance(answer, Tape):
        return
    for call in calls:
        spans = [{"version": str(version), "start": start, "end": end} for start, end, version in call.spans]
        answer["choice"]["weight_versions"] = spans
