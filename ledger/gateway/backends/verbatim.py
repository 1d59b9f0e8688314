"""An answer that cannot be continued: the client's request goes to the server as it is, and the reply is recorded."""

from __future__ import annotations

import time

import aiohttp
import orjson

from prefix_ledger.engines.servers.endpoint import UNEXPECTED, Reply, is_error
from prefix_ledger.errors import Interrupted
from prefix_ledger.gateway.backends.base import Model
from prefix_ledger.gateway.backends.server import Server
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.headers import for_client
from prefix_ledger.gateway.readers import Reader, reader_for
from prefix_ledger.gateway.requests import WITH_CHOICES, EngineReply, Json
from prefix_ledger.gateway.tape import Tape, data_of, split_events


async def record(server: Server, draft: Draft, model: Model) -> None:
    """Leaves a whole answer in `draft.tape`. Any other reply is raised as an `EngineReply`, so it is never saved."""
    request, body = draft.request, draft.request.body
    if model.is_vllm and request.route in WITH_CHOICES and request.settings.get("seed") is None:
        body = request.body_with(seed=draft.seed)  # so that a restart draws the same numbers
    try:
        await _record(server, draft, body, model)
    except EngineReply as reply:
        # The server may have forgotten the response that this one follows, or never have stored it.
        if reply.status not in (400, 404) or draft.tape or not (with_history := await draft.observer.with_history()):
            raise
        await _record(server, draft, with_history, model)


async def _record(server: Server, draft: Draft, body: Json, model: Model) -> None:
    request, reader = draft.request, reader_for(draft.request)
    async with server.exchange(request.route, body, request.headers, request.query) as response:
        draft.headers, kind = for_client(response.raw_headers), response.content_type
        is_events = kind == "text/event-stream" or (request.streamed and kind != "application/json")
        tape = Tape(request.manner, response.headers.get("Content-Type", "application/json"), is_events)
        if is_events:
            is_whole = await _read_events(server, response, draft, tape, reader)
        else:
            tape.ending = await response.read()
            is_whole = _read_whole(tape.ending, reader)
    reply = Reply(200, tape.ending, draft.headers)
    if reader.was_interrupted:
        # vLLM aborts requests when it is paused, however often that is.
        raise Interrupted("it gave the request up", is_answer=not model.is_vllm, reply=reply)
    if not is_whole:
        raise server.refusal(reply)
    try:
        tape.summary = reader.summary()
    except UNEXPECTED:
        raise server.refusal(reply) from None
    draft.tape = tape


def _read_whole(data: bytes, reader: Reader) -> bool:
    try:
        if is_error(content := orjson.loads(data)):
            return False
        reader.take_whole(content)
    except UNEXPECTED:
        return False
    return reader.has_ended


async def _read_events(
    server: Server, response: aiohttp.ClientResponse, draft: Draft, tape: Tape, reader: Reader
) -> bool:
    """Hands on each event until one ends the answer. That one and the rest go in the tape's ending."""
    rest, is_sound, is_over = b"", True, False
    first_error: Json | None = None
    async for data in response.content.iter_any():
        server.heard_at = time.monotonic()
        events, rest = split_events(rest + data)
        passed = []
        for event in events:
            content = data_of(event)
            if content is None:
                is_over |= b"[DONE]" in event
            elif is_error(content):
                first_error = first_error or content
            else:
                is_over |= content.get("type") in ("message_stop", "response.failed")
                try:
                    reader.take_event(content)
                except UNEXPECTED:
                    is_sound = False
            if is_over or first_error or reader.has_ended or reader.was_interrupted:
                tape.ending += event
            else:
                passed.append(event)
        if passed:
            draft.record(tape, b"".join(passed))
    tape.ending += rest
    if first_error and not tape.size:
        raise server.failure_in_stream(first_error, Reply(200, tape.ending, draft.headers))
    if not (tape.ending.removesuffix(rest) or b"[DONE]" in rest or _ends_with(rest, reader)):
        raise Interrupted("its stream ended early", is_answer=True, reply=Reply(200, rest, draft.headers))
    return reader.has_ended and is_sound and not first_error


def _ends_with(rest: bytes, reader: Reader) -> bool:
    """A last event may lack its blank line."""
    if content := data_of(rest):
        reader.take_event(content)
    return reader.has_ended
