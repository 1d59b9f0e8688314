"""A loopback stand-in for a hosted API: chats, Responses and Messages, with no token ids and no memory."""

import asyncio
import itertools
import json
from collections import deque

from aiohttp import web

from tests.support.engines.stand_in_vllm import CHAT, LoopbackServer

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EVENTS = "text/event-stream"


def sse(events, *, named=False, newline="\n"):
    names = (f"event: {event['type']}{newline}" if named else "" for event in events)
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return [f"{name}data: {line}{newline * 2}".encode() for name, line in zip(names, lines, strict=True)]


def chat_body(*texts, **more):
    """Texts of the user and the model by turns."""
    roles = itertools.cycle(["user", "assistant"])
    return {"model": "m", "messages": [{"role": next(roles), "content": text} for text in texts], **more}


def _chat(number, body):
    texts = [f"answer-{number}" + f".{index}" * bool(index) for index in range(body.get("n") or 1)]
    head, usage = {"id": f"chat-{number}", "model": "m"}, {"prompt_tokens": 100, "completion_tokens": 5 * len(texts)}
    choices = [{"index": n, "message": {"role": "assistant", "content": text}} for n, text in enumerate(texts)]
    pieces = [
        {"index": n, "delta": {"content": piece}} for n, text in enumerate(texts) for piece in (text[:3], text[3:])
    ]
    pieces += [{"index": n, "delta": {}, "finish_reason": "stop"} for n in range(len(texts))]
    whole = head | {"choices": [choice | {"finish_reason": "stop"} for choice in choices], "usage": usage}
    return whole, sse([*(head | {"choices": [piece]} for piece in pieces), "[DONE]"])


def _response(number, _):
    output = [
        {"type": "reasoning", "id": f"rs-{number}", "summary": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": f"answer-{number}"}]},
        {
            "type": "function_call",
            "id": f"fc-{number}",
            "call_id": f"call-{number}",
            "name": "f",
            "arguments": '{"a": 1}',
        },
    ]
    whole = {"id": f"resp-{number}", "status": "completed", "output": output, "usage": {"output_tokens": 5}}
    events = [{"type": "response.created", "response": {"id": whole["id"]}}]
    events += [{"type": "response.output_item.done", "item": item} for item in output]
    return whole, sse([*events, {"type": "response.completed", "response": whole}], named=True)


def _message(number, _):
    text, call = {"type": "text", "text": f"answer-{number}"}, {"type": "tool_use", "id": f"call-{number}", "name": "f"}
    ending = {"stop_reason": "tool_use"}
    whole = {"id": f"msg-{number}", "content": [text, call | {"input": {"a": 1}}], "usage": {"output_tokens": 5}}
    events = [
        {"type": "message_start", "message": {"id": whole["id"]}},
        {"type": "content_block_start", "index": 0, "content_block": text | {"text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text["text"]}},
        {"type": "content_block_start", "index": 1, "content_block": call | {"input": {}}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": '{"a":1}'}},
        {"type": "message_delta", "delta": ending, "usage": whole["usage"]},
        {"type": "message_stop"},
    ]
    return whole | ending, sse(events, named=True)


ANSWERS = {CHAT: _chat, RESPONSES: _response, MESSAGES: _message}


class StandInApi(LoopbackServer):
    """Each answer has a new number. `requests` has the path, body and headers of each POST.

    Each POST takes one of `replies`, if any is left: a status, headers, and the pieces of a body. A None among those
    breaks the connection. While `is_stalled`, a reply stops after a stream's first event. `listing` is the status and
    body for `/models`, or None for its `card`. Its routes are under `base`.
    """

    def __init__(self, base="/v1"):
        self.base, self.card, self.listing = base, {"id": "m", "owned_by": "hosted", "created": 1}, None
        self.requests, self.replies, self.listings = [], deque(), 0
        self.is_stalled, self.stalled = False, 0
        self._numbers = itertools.count()

    async def _handle(self, http):
        route = "/v1" + http.path.removeprefix(self.base) if http.path.startswith(f"{self.base}/") else None
        if route == "/v1/models":
            self.listings += 1
            status, body = self.listing or (200, {"data": [self.card() if callable(self.card) else self.card]})
            return web.json_response(body, status=status)
        if route not in (*ANSWERS, "/v1/embeddings"):
            return web.json_response({"error": {"message": "no such route"}}, status=404)
        body = json.loads(await http.read())
        self.requests.append((http.path_qs, body, {name.lower(): value for name, value in http.headers.items()}))
        if body.get("previous_response_id"):
            return web.json_response({"error": {"message": "no such response"}}, status=404)
        if self.replies:
            status, headers, pieces = self.replies.popleft()
        else:
            whole, events = ANSWERS[route](next(self._numbers), body)
            kind, pieces = (
                (EVENTS, events) if body.get("stream") else ("application/json", [json.dumps(whole).encode()])
            )
            status, headers = 200, {"Content-Type": kind}
        response = web.StreamResponse(status=status, headers=headers)
        await response.prepare(http)
        for place, piece in enumerate(pieces):
            await self._stall(place == min(1, len(pieces) - 1))
            if piece is None:
                await asyncio.sleep(0.05)
                http.transport.abort()
                break
            await response.write(piece)
        return response

    async def _stall(self, is_its_place):
        self.stalled += 1
        try:
            while self.is_stalled and is_its_place:
                await asyncio.sleep(0.01)
        finally:
            self.stalled -= 1
