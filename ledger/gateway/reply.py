"""Answering one HTTP request on a durable route, streamed or not."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from functools import partial

import orjson
from starlette.types import Receive

from prefix_ledger import errors
from prefix_ledger.gateway import answers, readers, requests
from prefix_ledger.gateway.asking import UNSPLIT, Asking
from prefix_ledger.gateway.dispatcher import Dispatcher
from prefix_ledger.gateway.headers import Caller
from prefix_ledger.gateway.outlet import DONE, Outlet, as_http_error, event
from prefix_ledger.gateway.requests import CHAT, COMPLETIONS, GENERATE, HttpError, Json, OtherModel, RawHeaders, Request
from prefix_ledger.gateway.sample import Answer, Sample
from prefix_ledger.gateway.service import Service
from prefix_ledger.gateway.tape import Tape

_NO_TEXT: dict[str, Json] = {CHAT: {"delta": {}}, COMPLETIONS: {"text": ""}, GENERATE: {"token_ids": []}}
CLIENT_LEFT = 499  # nginx's status for it
_MOST_MODELS = 3  # that one request is started on, if the server's keeps changing


class Reply:
    """A client that reads slowly costs one merged delta for each choice, and holds up no generation.

    `size` is that of the request's body, in bytes.
    """

    def __init__(self, service: Service, whole: Request, caller: Caller, size: int, outlet: Outlet) -> None:
        self._service, self._whole, self._caller, self._size, self._outlet = service, whole, caller, size, outlet
        self._asked_at = time.monotonic()
        self._samples: list[Sample] = []
        self._unsent: dict[int, Json] = {}
        self._heard: set[int] = set()
        self._played = 0  # bytes of a tape
        self._news = asyncio.Event()
        self._head: Json = {}
        self._is_ending = self._has_left = False

    async def send(self, receive: Receive) -> int:
        """Gives the status that the request ended with."""
        answering = asyncio.create_task(self._answer())
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not (answering.done() or self._is_ending):
                self._has_left = True
                return CLIENT_LEFT
            await answering
            return 200
        except (HttpError, errors.LedgerError) as cause:
            error = as_http_error(cause)
            self._service.has_sent_errors = True
            with suppress(HttpError, errors.LedgerError):  # the ledger may be what has failed
                await self._service.dispatcher.note_given_up([sample.name for sample in self._samples])
            await self._outlet.fail(error, self._whole.route)
            return error.status
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self) -> None:
        for tries in range(1, _MOST_MODELS + 1):
            try:
                return await self._answer_from_one_model(must_look=tries > 1)
            except OtherModel:
                if self._outlet.has_begun or tries == _MOST_MODELS:
                    raise
                self._unsent, self._heard = {}, set()
        return None

    async def _answer_from_one_model(self, must_look: bool) -> None:
        dispatcher, asking, choices = await self._prepare(must_look)
        self._samples = samples = dispatcher.samples_for(asking, choices)
        listeners = [partial(self._hear, index, sample) for index, sample in enumerate(samples)]
        for sample, listener in zip(samples, listeners, strict=True):
            sample.listeners.append(listener)
            sample.task.add_done_callback(lambda _: self._news.set())
            if sample.draft.choice:  # of a key whose stream is running
                listener(answers.without_ending(sample.draft.choice))
            elif sample.draft.tape:
                listener(None)
        try:
            whole = await self._follow()
            tape = whole[0] if isinstance(whole[0], Tape) and self._can_play(whole[0]) else None
            merged = [] if tape else self._merged(whole)
            await (self._play(tape) if tape else self._send_what_was_not_heard(merged))
            self._is_ending = True
            await dispatcher.deliver(asking, samples, whole, self._asked_at)
            await (self._end_tape(tape) if tape else self._end(merged))
        finally:
            for sample, listener in zip(samples, listeners, strict=True):
                dispatcher.detach(sample, listener, was_closed=self._has_left and self._outlet.has_begun)

    async def _prepare(self, must_look: bool) -> tuple[Dispatcher, Asking, dict[int, Request]]:
        """The request's samples, by their choice's number. It is split only where that lets each be continued."""
        whole, backend = self._whole, self._service.backend
        model = await backend.model_for(whole, for_saved_work=must_look)
        dispatcher = await self._service.current()
        asking, numbers = Asking(dispatcher.records, whole, self._caller, model), range(whole.choices)
        if dispatcher.has_saved(asking, [*numbers, UNSPLIT]):
            await dispatcher.weights.hear_from_other_gateways()
            model = await backend.model_for(whole, for_saved_work=True)
            dispatcher = await self._service.current()
            asking = Asking(dispatcher.records, whole, self._caller, model)
        if whole.choices == 1:
            return dispatcher, asking, {0: requests.split(whole)[0] if requests.has_plain_counts(whole) else whole}
        if requests.has_plain_counts(whole) and not dispatcher.has_saved(asking, [UNSPLIT]):
            split = requests.split(whole)
            fits = self._size * len(split) <= requests.MAX_BODY_BYTES  # each is sent as a body of its own
            if (fits and backend.can_continue(split[0], model)) or dispatcher.has_saved(asking, numbers):
                return dispatcher, asking, dict(enumerate(split))
        return dispatcher, asking, {UNSPLIT: whole}

    @property
    def first_version(self) -> int:
        """Of the weights that the answer to a key began on."""
        rollout = self._samples[0].rollout
        return int((rollout.meta or {})["version"]) if rollout else self._service.dispatcher.weights.version

    @property
    def _headers(self) -> RawHeaders:
        """The engine's, unless the answer comes from the ledger."""
        return next(filter(None, (sample.draft.headers for sample in self._samples)), [])

    def _hear(self, index: int, sample: Sample, delta: Json | None) -> None:
        # The draft of a request that is not streamed may still be rewritten.
        if self._whole.streamed and sample.draft.request.streamed:
            if delta is not None:
                self._queue(index, delta)
            self._news.set()

    def _queue(self, index: int, delta: Json) -> None:
        answers.merge(self._unsent.setdefault(index, {}), delta)
        self._heard.add(index)

    def _can_play(self, tape: Tape) -> bool:
        is_only_way = self._whole.route not in requests.WITH_CHOICES
        return is_only_way or (len(self._samples) == 1 and tape.manner == self._whole.manner)

    async def _follow(self) -> list[Answer]:
        """Streams what is generated, but for the ends of the choices, and gives each sample's answer."""
        samples, whole = self._samples, dict[int, Answer]()
        while len(whole) < len(samples):
            await self._news.wait()
            self._news.clear()
            done = [index for index, sample in enumerate(samples) if index not in whole and sample.task.done()]
            if self._unsent:
                await self._send_deltas(samples[next(iter(self._unsent))].draft.head)
            if (tape := samples[0].draft.tape) and self._whole.streamed and self._can_play(tape):
                await self._play(tape)
            for index in done:
                if (answer := samples[index].task.result()) is None:
                    raise HttpError(503, "restarting", "The gateway is stopping or restarting. Ask again.")
                whole[index] = answer
        return [whole[index] for index in range(len(samples))]

    async def _play(self, tape: Tape) -> None:
        while self._played < tape.size:
            data = tape.read(self._played)
            self._played += len(data)
            await self._outlet.stream(data, self._headers, tape.content_type)

    async def _end_tape(self, tape: Tape) -> None:
        if tape.is_events:
            await self._outlet.stream(tape.ending, self._headers, tape.content_type, ends=True)
        else:
            await self._outlet.whole(200, tape.ending, self._headers, tape.content_type)

    def _merged(self, whole: list[Answer]) -> list[Json]:
        """One answer for each choice."""
        merged: list[Json] = []
        for sample, answer in zip(self._samples, whole, strict=True):
            merged += readers.as_answers(answer, sample.draft.request) if isinstance(answer, Tape) else [answer]
        return merged

    async def _send_what_was_not_heard(self, whole: list[Json]) -> None:
        for index, answer in enumerate(whole) if self._whole.streamed else ():
            if index not in self._heard:
                self._queue(index, answers.without_ending(answer["choice"]))
        if self._unsent:
            await self._send_deltas(whole[0]["head"])

    async def _send_deltas(self, head: Json) -> None:
        unsent, self._unsent, more = self._unsent, {}, {}
        headers = [] if self._outlet.has_begun else self._headers
        if not self._outlet.has_begun:
            self._head = answers.chunk_head(self._whole.route, head)
            more = {"prompt_token_ids": head["prompt_token_ids"]} if head.get("prompt_token_ids") else {}
        await self._outlet.stream(b"".join([self._chunk(n, delta, more) for n, delta in unsent.items()]), headers)

    def _chunk(self, index: int, delta: Json, more: Json) -> bytes:
        choice = {**_NO_TEXT[self._whole.route], "logprobs": None, "finish_reason": None, **delta, "index": index}
        return event({**self._head, "choices": [choice], **more})

    async def _end(self, whole: list[Json]) -> None:
        per_prompt = self._whole.choices // len(self._whole.prompts)
        if not self._whole.streamed:
            content = orjson.dumps(answers.response(self._whole.route, whole, per_prompt))
            await self._outlet.whole(200, content, self._headers, "application/json")
            return
        endings = [{name: each["choice"][name] for name in answers.ENDING if name in each["choice"]} for each in whole]
        body = b"".join(self._chunk(index, ending, {}) for index, ending in enumerate(endings))
        if self._whole.wants_usage:
            body += event({**self._head, "choices": [], "usage": answers.usage(whole, per_prompt)})
        await self._outlet.stream(body + DONE, [], ends=True)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
