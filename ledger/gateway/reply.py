"""Answering one HTTP request on a durable route, streamed or not."""

from __future__ import annotations

import asyncio
from functools import partial

import orjson
from starlette.types import Receive, Send

from prefix_ledger import errors
from prefix_ledger.gateway import answers
from prefix_ledger.gateway.requests import CHAT, COMPLETIONS, GENERATE, Caller, HttpError, Json, Request
from prefix_ledger.gateway.sample import Sample
from prefix_ledger.gateway.service import Service

_ENDING = ("finish_reason", "stop_reason", "weight_versions")
_NO_TEXT: dict[str, Json] = {CHAT: {"delta": {}}, COMPLETIONS: {"text": ""}, GENERATE: {"token_ids": []}}
_DONE = b"data: [DONE]\n\n"
_CLIENT_LEFT = 499  # nginx's status for it


def as_http_error(error: HttpError | errors.LedgerError) -> HttpError:
    if isinstance(error, HttpError):
        return error
    is_passing = isinstance(error, errors.Unreachable | errors.Fenced | errors.RolloutRetired | errors.MissingFragments)
    return HttpError(503 if is_passing else 409 if isinstance(error, errors.Refusal) else 500, error.code, str(error))


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(body)


class Reply:
    """A client that reads slowly costs one merged delta for each choice, and holds up no generation."""

    def __init__(self, service: Service, whole: Request, choices: list[list[Request]], caller: Caller) -> None:
        self._service, self._whole, self._caller = service, whole, caller
        self._choices, self._per_prompt = [choice for prompt in choices for choice in prompt], len(choices[0])
        self._unsent: dict[int, Json] = {}
        self._heard: set[int] = set()
        self._news = asyncio.Event()
        self._head: Json | None = None  # once the stream has begun
        self._is_ending = False

    async def send(self, receive: Receive, send: Send) -> int:
        """Gives the status that the request ended with."""
        self._send = send
        answering = asyncio.create_task(self._answer())
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not (answering.done() or self._is_ending):
                return _CLIENT_LEFT
            await answering
            return 200
        except (HttpError, errors.LedgerError) as cause:
            error = as_http_error(cause)
            if self._head is None:
                await self._send_whole(error.status, error.body)
            else:
                await send({"type": "http.response.body", "body": _event(error.body) + _DONE})
            return error.status
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self) -> None:
        model = await self._service.backend.model_for(self._choices[0])
        launch = await self._service.current()
        samples = launch.samples_for(self._whole, self._choices, model, self._caller)
        listeners = [partial(self._hear, index, sample) for index, sample in enumerate(samples)]
        for sample, listener in zip(samples, listeners, strict=True):
            sample.listeners.append(listener)
            sample.task.add_done_callback(lambda _: self._news.set())
            if sample.draft.choice:  # of a key whose stream is running
                listener({name: value for name, value in sample.draft.choice.items() if name not in _ENDING})
        try:
            whole = await self._follow(samples)
            self._is_ending = True
            await launch.deliver(samples)
            await self._end(whole)
        finally:
            for sample, listener in zip(samples, listeners, strict=True):
                launch.detach(sample, listener)

    def _hear(self, index: int, sample: Sample, delta: Json) -> None:
        # The draft of a request that is not streamed may still be rewritten.
        if self._whole.streamed and sample.draft.request.streamed:
            self._queue(index, delta)

    def _queue(self, index: int, delta: Json) -> None:
        answers.merge(self._unsent.setdefault(index, {}), delta)
        self._heard.add(index)
        self._news.set()

    async def _follow(self, samples: list[Sample]) -> list[Json]:
        """Streams everything but the ends of the choices, and gives their answers."""
        whole: dict[int, Json] = {}
        while len(whole) < len(samples) or self._unsent:
            await self._news.wait()
            self._news.clear()
            if self._unsent:
                first = next(iter(self._unsent))
                await self._send_deltas(whole[first]["head"] if first in whole else samples[first].draft.head)
            for index, sample in enumerate(samples):
                if sample.task.done() and index not in whole and index not in self._unsent:
                    if (answer := sample.task.result()) is None:
                        raise HttpError(503, "restarting", "The gateway is stopping or restarting. Ask again.")
                    whole[index] = answer
                    if self._whole.streamed and index not in self._heard:
                        self._queue(index, {name: v for name, v in answer["choice"].items() if name not in _ENDING})
        return [whole[index] for index in range(len(samples))]

    async def _send_deltas(self, head: Json) -> None:
        unsent, self._unsent, more = self._unsent, {}, {}
        if self._head is None:
            self._head = answers.chunk_head(self._whole.route, head)
            more = {"prompt_token_ids": head["prompt_token_ids"]} if head.get("prompt_token_ids") else {}
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        body = b"".join([self._chunk(index, delta, more) for index, delta in unsent.items()])
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    def _chunk(self, index: int, delta: Json, more: Json) -> bytes:
        choice = {**_NO_TEXT[self._whole.route], "logprobs": None, "finish_reason": None, **delta, "index": index}
        return _event({**(self._head or {}), "choices": [choice], **more})

    async def _end(self, whole: list[Json]) -> None:
        if not self._whole.streamed:
            await self._send_whole(200, answers.response(self._whole.route, whole, self._per_prompt))
            return
        endings = [{name: each["choice"][name] for name in _ENDING if name in each["choice"]} for each in whole]
        body = b"".join(self._chunk(index, ending, {}) for index, ending in enumerate(endings))
        if (self._whole.body.get("stream_options") or {}).get("include_usage"):
            body += _event({**(self._head or {}), "choices": [], "usage": answers.usage(whole, self._per_prompt)})
        await self._send({"type": "http.response.body", "body": body + _DONE})

    async def _send_whole(self, status: int, content: Json) -> None:
        body = orjson.dumps(content)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
