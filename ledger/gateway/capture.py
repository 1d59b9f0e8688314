"""The gateway as NeMo Gym's capture worker, for a chat that comes with `ng_capture`.

Gym's `model_call_id` is new in each attempt, so the answer is a sample with a key that is made of the rollout, the
tokens before the call, and the request. It is owned by Gym's rollout, and lasts as long as that does.
"""

from __future__ import annotations

import asyncio
import itertools
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import orjson
from starlette.types import Message, Receive, Send

from prefix_ledger import errors
from prefix_ledger.gateway import splice
from prefix_ledger.gateway.asking import Asking
from prefix_ledger.gateway.backends.base import Model
from prefix_ledger.gateway.dispatcher import Dispatcher
from prefix_ledger.gateway.headers import Caller
from prefix_ledger.gateway.outlet import Outlet
from prefix_ledger.gateway.reply import Reply
from prefix_ledger.gateway.requests import CHAT, HttpError, Request, invalid
from prefix_ledger.gateway.service import Service
from prefix_ledger.gateway.shelf import is_sample

if TYPE_CHECKING:
    from prefix_ledger.integrations.gym.worker import CapturedCall, CaptureWorker

T = TypeVar("T")
FIELD = "ng_capture"
_NOT_FOR_THE_ENGINE = (FIELD, "required_prefix_token_ids")
_WITH_TOKENS = {"logprobs": True, "return_tokens_as_token_ids": True, "return_token_ids": True}
_LIKE_A_MARKER = re.compile(r"[a-z-]+\.")
_THREADS = 256  # they mostly wait, and those that stage at once share a transaction


class Capture:
    def __init__(self, service: Service) -> None:
        self._service, self._threads = service, ThreadPoolExecutor(_THREADS, "prefix-ledger-capture")
        self._opening = asyncio.Lock()
        self._opened: tuple[Dispatcher, CaptureWorker] | None = None
        self._in_use: dict[str, str] = {}  # keys, and the model call that has each

    async def answer(self, whole: Request, caller: Caller, size: int, receive: Receive, send: Send) -> int:
        """Gives the status that the request ended with."""
        if whole.route != CHAT or whole.streamed or whole.choices != 1:
            raise invalid(f"`{FIELD}` goes with a chat that is not streamed, and has one choice.")
        dispatcher, backend = await self._service.current(), self._service.backend
        call = await self._in_thread((await self._worker(dispatcher)).admit, whole.body[FIELD])
        if is_sample(owner := call.attempt.rollout) or _LIKE_A_MARKER.match(owner):
            raise invalid("This rollout's id is like the names of the gateway's own records. Leave out its dots.")
        body = {name: value for name, value in whole.body.items() if name not in _NOT_FOR_THE_ENGINE}
        chat = replace(whole, body=body | _WITH_TOKENS)
        model = await backend.model_for(chat)
        if call.prefix:
            prompt = await splice.prompt_after(call.prefix, chat.body, partial(backend.ask, request=chat))
            chat = replace(chat, prompt=prompt)
        else:
            await dispatcher.records.mark(owner)  # a sample whose owner is not live would be given up

        sent: list[Message] = []

        async def keep(message: Message) -> None:
            sent.append(message)

        async with self._key(dispatcher, call, chat, caller._replace(owner=owner), model) as keyed:
            reply = Reply(self._service, chat, keyed, size, Outlet(keep))
            if (status := await reply.send(receive)) != 200:
                for message in sent:
                    await send(message)
                return status
            response = orjson.loads(sent[-1]["body"])
            coords = await self._in_thread(call.stage, keyed.idempotency_key, reply.first_version, response)
        content = orjson.dumps(response | {"ng_commit_coords": coords})
        await Outlet(send).whole(200, content, sent[0]["headers"], "application/json")
        return 200

    @asynccontextmanager
    async def _key(
        self, dispatcher: Dispatcher, call: CapturedCall, chat: Request, caller: Caller, model: Model
    ) -> AsyncIterator[Caller]:
        """The first key for this call that no other call of its attempt has, since a rollout may ask the same twice."""
        own, asked = call.admission.model_call_id, Asking(dispatcher.records, chat, caller, model).body
        for number in itertools.count():
            key = dispatcher.records.digest(
                dispatcher.shard.name, caller.owner, call.admission.parent_chain_hash, asked, number
            )
            if self._in_use.setdefault(key, own) != own:
                continue
            try:
                if (holder := await self._in_thread(call.worker.holder, call.attempt, key)) not in (None, own):
                    continue
                keyed = caller._replace(idempotency_key=key)
                if holder is None and not chat.is_repeatable:
                    # With no crash in between, Gym retries because the rollout failed, perhaps on this very answer.
                    await dispatcher.drop_delivered(Asking(dispatcher.records, chat, keyed, model))
                yield keyed
                return
            finally:
                self._in_use.pop(key, None)

    async def _worker(self, dispatcher: Dispatcher) -> CaptureWorker:
        async with self._opening:
            if self._opened is None or self._opened[0] is not dispatcher:
                await self.close()
                self._opened = dispatcher, await self._in_thread(self._open, dispatcher)
            return self._opened[1]

    def _open(self, dispatcher: Dispatcher) -> CaptureWorker:
        try:
            from prefix_ledger.integrations.gym.worker import CaptureWorker
        except ImportError as error:
            raise HttpError(501, "gym_missing", f"This gateway cannot stage a call for NeMo Gym. {error}.") from None
        url, run = self._service.settings.url, dispatcher.run
        return CaptureWorker(run.name, shard=dispatcher.shard.name, url=url, launch=run.launch)

    async def _in_thread(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        except errors.UsageError as error:
            raise invalid(f"{error}.") from None

    async def close(self) -> None:
        if opened := self._opened:
            self._opened = None
            await self._in_thread(opened[1].close)
