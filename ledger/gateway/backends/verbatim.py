"""Recording a server's reply byte for byte, and the request that cannot be continued, which is sent as it is."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable

import orjson

from prefix_ledger.engines.servers.endpoint import UNEXPECTED, Reply
from prefix_ledger.engines.servers.events import EVENTS, data_of, is_error, json_of, split_events
from prefix_ledger.errors import Interrupted
from prefix_ledger.gateway.backends.base import Model
from prefix_ledger.gateway.backends.server import Server
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.readers import reader_for
from prefix_ledger.gateway.requests import WITH_CHOICES, EngineReply, Json
from prefix_ledger.gateway.tape import Tape


async def record(server: Server, draft: Draft, model: Model) -> None:
    request, body = draft.request, draft.request.body
    if model.is_vllm and request.route in WITH_CHOICES and request.settings.get("seed") is None:
        body = request.body_with(seed=draft.seed)  # so that a restart draws the same numbers

    async def send(body: Json) -> None:
        async with server.exchange(request.route, body, request.headers, request.query) as response:
            draft.take_headers(response)
            kind = response.content_type
            is_events = kind == EVENTS or (request.streamed and kind != "application/json")
            recording = Recording(draft, response.headers.get("Content-Type", "application/json"), is_events)
            async for data in response.content.iter_any():
                server.heard_at = time.monotonic()
                recording.take(data)
        recording.finish(server, model.is_vllm)

    await with_history_if_forgotten(send, body, draft)


async def with_history_if_forgotten(send: Callable[[Json], Awaitable[None]], body: Json, draft: Draft) -> None:
    """The server may have forgotten the response that this one follows, or never have stored it."""
    try:
        await send(body)
    except EngineReply as reply:
        if reply.status not in (400, 404) or (draft.tape and not draft.continuable) or draft.is_spoiled:
            raise
        if not (with_history := await draft.observer.with_history()):
            raise
        await send(with_history)


class Recording:
    """It hands on each event until one ends the answer. That one and the rest go in the tape's ending."""

    def __init__(self, draft: Draft, content_type: str, is_events: bool) -> None:
        self._draft, self._reader = draft, reader_for(draft.request)
        self._tape = Tape(draft.request.manner, content_type, is_events)
        self._rest = bytearray()
        self._is_sound, self._is_over = True, False
        self._first_error: Json | None = None

    def take(self, data: bytes) -> None:
        self._rest += data
        if not self._tape.is_events:
            return
        reader, passed = self._reader, []
        events, rest = split_events(bytes(self._rest))
        self._rest = bytearray(rest)
        for event in events:
            content = json_of(event)
            if content is None:
                self._is_over |= b"[DONE]" in event
                self._is_sound &= b"{" not in data_of(event)  # an answer made of this tape would lack that event
            elif is_error(content):
                self._first_error = self._first_error or content
            else:
                self._is_over |= content.get("type") in ("message_stop", "response.failed")
                try:
                    reader.take_event(content)
                except UNEXPECTED:
                    self._is_sound = False
            if self._is_over or self._first_error or reader.has_ended or reader.was_interrupted:
                self._tape.ending += event
            else:
                passed.append(event)
        if passed:
            self._draft.record(self._tape, b"".join(passed))

    def finish(self, server: Server, is_vllm: bool) -> None:
        """Leaves a whole answer in `draft.tape`. Any other reply is raised as an error, so it is never saved."""
        tape, reader, rest = self._tape, self._reader, bytes(self._rest)
        has_ending, tape.ending = bool(tape.ending) or b"[DONE]" in rest, tape.ending + rest
        reply = Reply(200, tape.ending, self._draft.headers)
        if self._first_error and not tape.size:
            raise server.failure_in_stream(self._first_error, reply)
        if tape.is_events and not has_ending:
            if content := json_of(rest):  # a last event may lack its blank line
                reader.take_event(content)
            if not reader.has_ended:
                raise Interrupted("its stream ended early", is_answer=True, reply=reply)
        try:
            if not tape.is_events and not is_error(whole := orjson.loads(rest)):
                reader.take_whole(whole)
            if reader.was_interrupted:
                # vLLM aborts requests when it is paused, however often that is.
                raise Interrupted("it gave the request up", is_answer=not is_vllm, reply=reply)
            if not (reader.has_ended and self._is_sound) or self._first_error:
                raise server.refusal(reply)
            tape.summary = reader.summary()
        except UNEXPECTED:
            raise server.refusal(reply) from None
        self._draft.tape = tape
