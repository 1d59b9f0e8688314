"""One inference server: which models it has now, and whether it is there at all."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from prefix_ledger.engines.servers import witness
from prefix_ledger.engines.servers.endpoint import UNEXPECTED, Endpoint, Reply
from prefix_ledger.errors import Interrupted
from prefix_ledger.gateway.backends import vllm
from prefix_ledger.gateway.backends.base import Model
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.headers import credentials, for_client, for_side_request
from prefix_ledger.gateway.requests import EngineReply, HttpError, Json, Request

_log = logging.getLogger("prefix_ledger")
_AVOID_SECONDS = 5.0
_QUIET_SECONDS = 60.0  # without a failure, after which the next is a new outage
_SILENT_SECONDS = 150.0  # after which a server is asked whether it is there, and has as long again to say so
# For new answers, a look at the model holds for a hundred times as long as it took, within these limits.
_LEAST_TRUST, _MOST_TRUST = 2.0, 60.0
_CARD_SECONDS = 1.0  # for saved answers. Hosted services limit how often their models may be listed.
_MOST_SIGHTINGS = 4096


@dataclass
class _Sighting:
    """The last look at one model name, with one caller's credentials. `at` is when it began."""

    model: Model | None = None
    at: float = -math.inf
    lasts: float = 0.0
    had_card: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    renewal: asyncio.Task[None] | None = None


class Server(Endpoint):
    def __init__(self, url: str, replicas: Sequence[str] = ()) -> None:
        """`replicas` are the URLs of all the servers that the gateway was given."""
        super().__init__(url)
        self.proxy = None  # the gateway is one itself
        self._replicas = sorted(replicas)
        self.load = self.generating = 0
        self._failed_at: float | None = None
        self._doubted_at = 0.0
        self._sightings: dict[tuple[str | None, str], _Sighting] = {}
        self._abilities: dict[tuple[str, Model], Model] = {}
        self._created_is_a_clock: bool | None = None
        self._is_vllm = self._has_warned = False
        self._waiting: dict[asyncio.Timeout, Request] = {}
        self._watcher: asyncio.Task[None] | None = None

    def refusal(self, reply: Reply) -> HttpError:
        """It is the client's to hear, and to try again after."""
        return EngineReply(reply.status, reply.content, for_client(reply.headers))

    async def ask_for(self, path: str, body: Json | None, request: Request) -> Any:
        """Asks on the gateway's own account, with the credentials of the client's `request`."""
        return await self.ask(path, body, for_side_request(request.headers), request.query)

    def events_for(self, path: str, body: Json, draft: Draft) -> AsyncGenerator[list[Json]]:
        return self.events(path, body, draft.request.headers, draft.request.query, began=draft.take_headers)

    @property
    def preference(self) -> tuple[float, int]:
        is_avoided = self._failed_at is not None and time.monotonic() - self._failed_at < _AVOID_SECONDS
        return (self._failed_at or 0) * is_avoided, self.load

    def note_failure(self, cause: Interrupted) -> None:
        if self._failed_at is None or time.monotonic() - self._failed_at > _QUIET_SECONDS:
            _log.warning("The engine at %s failed (%s). Its requests wait, or move to another.", self.url, cause)
        self._failed_at = time.monotonic()
        self._abilities.clear()
        self.doubt_models()  # it may come back with another

    def doubt_models(self) -> None:
        self._doubted_at = time.monotonic()

    async def is_up(self, request: Request) -> bool:
        """vLLM still lists its models when its engine has died."""
        try:
            with suppress(HttpError, ValueError):
                await self.ask_for("/health" if self._is_vllm else "/v1/models", None, request)
        except Interrupted as cause:
            return cause.is_answer and not self._is_vllm
        return True

    @asynccontextmanager
    async def watch(self, request: Request) -> AsyncIterator[None]:
        """Around a request's use of this server. It is interrupted if the server has frozen, or its host has gone."""
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        self.load += 1
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._waiting[limit] = request
                yield
        except TimeoutError:
            raise Interrupted("it has stopped answering") from None
        finally:
            self.load -= 1
            del self._waiting[limit]

    async def _watch(self) -> None:
        while self._waiting:
            await asyncio.sleep(_SILENT_SECONDS)
            if self._waiting and time.monotonic() - self.heard_at >= _SILENT_SECONDS:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.is_up(next(iter(self._waiting.values()))), _SILENT_SECONDS)
                if time.monotonic() - self.heard_at >= _SILENT_SECONDS:
                    for limit in (each for each in self._waiting if not each.expired()):
                        limit.reschedule(0)

    async def model_for(self, request: Request, *, for_saved_work: bool = False) -> Model:
        if len(self._sightings) > _MOST_SIGHTINGS:
            self._sightings.clear()
        key, now = (request.body.get("model"), credentials(request.headers)), time.monotonic()
        seen, since = self._sightings.get(key) or self._sightings.setdefault(key, _Sighting()), self._doubted_at
        if for_saved_work:
            is_scored = seen.model and witness.has_scores(seen.model.witness)
            since = max(since, now if is_scored else now - _CARD_SECONDS)
        if seen.model is None or seen.at < since:
            return await self._look(seen, request, since)
        if now - seen.at > seen.lasts:
            if seen.renewal is None or seen.renewal.done():
                seen.renewal = asyncio.create_task(self._renew(seen, request, now))
            if not self.generating:  # on a busy server the look would wait in its queue, and the request after it
                await asyncio.shield(seen.renewal)
        return seen.model

    async def _renew(self, seen: _Sighting, request: Request, since: float) -> None:
        try:
            await self._look(seen, request, since)
        except (Interrupted, HttpError, *UNEXPECTED):  # the request itself will show whether anything is wrong
            seen.lasts = time.monotonic() - seen.at + _LEAST_TRUST

    async def _look(self, seen: _Sighting, request: Request, since: float) -> Model:
        """Requests that wait together share one look."""
        async with seen.lock:
            if seen.model is None or seen.at < since:
                started = time.monotonic()
                cards = await self._cards(request, seen.had_card)
                model, took = await self._describe(cards, request, seen.model), time.monotonic() - started
                if cards and cards[0].get("owned_by") == "vllm" and request.body.get("model") in (None, cards[0]["id"]):
                    model = await self._with_abilities(model, cards, request)
                self._warn_once(model)
                seen.model, seen.at, seen.had_card = model, started, bool(cards)
                seen.lasts = took + min(max(100 * took, _LEAST_TRUST), _MOST_TRUST)
            return seen.model

    async def _cards(self, request: Request, had_card: bool) -> list[Json]:
        """The card of the request's model, and its parent's if it is an adapter. A server need not list its models."""
        try:
            listed = await self.ask_for("/v1/models", None, request)
            cards = {card["id"]: card for card in (listed if isinstance(listed, list) else listed["data"])}
        except UNEXPECTED:
            return []
        except (HttpError, Interrupted) as failure:
            if _is_passing(failure) and (had_card or (isinstance(failure, Interrupted) and not failure.is_answer)):
                raise _as_outage(failure) from None
            return []
        name = request.body.get("model")
        # A server with one model may take any name for it. Whether it does is for it to say.
        card = cards.get(name) or (next(iter(cards.values()), None) if name is None or len(cards) == 1 else None)
        return [] if card is None else [card, *filter(None, [cards.get(str(card.get("parent")))])]

    async def _describe(self, cards: list[Json], request: Request, before: Model | None) -> Model:
        name = request.body.get("model")
        if not cards:
            # With no card, only the address shows that it is the same model.
            return Model(str(name), witness.from_cards([{"at": self._replicas}], created_is_a_clock=False))
        card, is_listed = cards[0], name in (None, cards[0]["id"])
        if card.get("owned_by") == "sglang" and is_listed:  # whose `root` is only the served name
            with suppress(HttpError):
                card["root"] = (await self.ask_for("/model_info", None, request))["model_path"]
        identity = f"{name} " * (not is_listed) + f"{card.get('owned_by')}:{card.get('root') or card['id']}"
        if scores := await self._scores(card, request, before):
            return Model(identity, scores)
        return Model(identity, witness.from_cards(cards, created_is_a_clock=await self._has_a_clock(card, request)))

    async def _scores(self, card: Json, request: Request, before: Model | None) -> str | None:
        try:
            return await witness.scores(partial(self.ask_for, request=request), card.get("owned_by"), card["id"])
        except (HttpError, Interrupted) as failure:
            could_score = before and witness.has_scores(before.witness)
            if _is_passing(failure) and (could_score or not await self.is_up(request)):
                raise _as_outage(failure) from None
            return None

    async def _has_a_clock(self, card: Json, request: Request) -> bool:
        """Whether the card's `created` is the time of the listing. If it could be, a second listing tells."""
        created = card.get("created")
        if self._created_is_a_clock is None and isinstance(created, int | float) and abs(time.time() - created) < 86400:
            await asyncio.sleep(1.1)
            again = await self._cards(request, had_card=True)
            self._created_is_a_clock = bool(again) and again[0].get("created") != created
        return bool(self._created_is_a_clock)

    async def _with_abilities(self, model: Model, cards: list[Json], request: Request) -> Model:
        self._is_vllm = True
        # An adapter's card leaves the context's length to its parent's.
        length = next(filter(None, (card.get("max_model_len") for card in cards)), 0)
        key = name, plain = cards[0]["id"], Model(model.identity, context_length=length)
        if (able := self._abilities.get(key)) is None:
            able = self._abilities[key] = await vllm.probe(self, name, plain, request)
        return replace(able, witness=model.witness)

    def _warn_once(self, model: Model) -> None:
        if model.continues is None and model.plugin is None and not self._has_warned:
            self._has_warned = True
            advice = (
                " Install prefix-ledger beside vLLM, or start it with --enable-scale-out, for that." * model.is_vllm
            )
            _log.warning("%s cannot continue an unfinished answer, so only whole ones are kept.%s", self.url, advice)

    async def close(self) -> None:
        for task in filter(None, (self._watcher, *(seen.renewal for seen in self._sightings.values()))):
            task.cancel()
        await super().close()


def _is_passing(failure: HttpError | Interrupted) -> bool:
    return isinstance(failure, Interrupted) or failure.status == 429


def _as_outage(failure: HttpError | Interrupted) -> Interrupted:
    """The failure of the gateway's own question is waited out, and is not the client's to hear of at once."""
    if isinstance(failure, HttpError):
        return Interrupted(f"HTTP {failure.status}")
    return Interrupted(str(failure), is_answer=failure.is_answer, reply=failure.reply)
