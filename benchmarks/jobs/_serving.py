"""For the gateway's benchmarks: a fast stand-in for vLLM, a bare proxy on the gateway's stack, and a client."""

from __future__ import annotations

import asyncio
import json
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
import uvicorn
import uvloop
from aiohttp import web

from benchmarks.harness import Bench
from tests.support.processes import ROOT, free_port, spawn, wait_until
from tests.support.services.gateway import Gateway

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ROUTES = {CHAT: "chat", RESPONSES: "Responses", MESSAGES: "Messages"}


def _event(choices: list[dict[str, Any]], **more: Any) -> bytes:
    head = {"id": "chatcmpl-0123456789abcdef", "object": "chat.completion.chunk", "created": 1, "model": "tiny"}
    return b"data: %b\n\n" % json.dumps({**head, "choices": choices, **more}, separators=(",", ":")).encode()


def _named_events(route: str, count: int) -> list[bytes]:
    """The first event of a stream, that of each token, and the last."""
    usage, text = {"output_tokens": count}, {"type": "output_text", "text": " word" * count}
    response = {"id": f"resp_{uuid.uuid4().hex}", "status": "completed", "usage": usage}
    token = {"item_id": "msg_0123456789abcdef", "output_index": 0, "content_index": 0, "logprobs": []}
    events: list[dict[str, Any]] = [
        {"type": "response.created", "response": {"id": response["id"]}},
        {"type": "response.output_text.delta", "delta": " word", **token},
        {"type": "response.completed", "response": response | {"output": [{"role": "assistant", "content": [text]}]}},
    ]
    if route == MESSAGES:
        events = [
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": " word"}},
            {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": usage},
        ]
    return [f"event: {e['type']}\ndata: {json.dumps(e, separators=(',', ':'))}\n\n".encode() for e in events]


def _chat_events(body: dict[str, Any], count: int) -> list[bytes]:
    choice: dict[str, Any] = {"index": 0, "delta": {"content": " word"}, "finish_reason": None}
    logprob = {"token": " word", "logprob": -1.2345678, "bytes": list(b" word"), "top_logprobs": []}
    choice |= {"logprobs": {"content": [logprob]} if body.get("logprobs") else None}
    choice |= {"token_ids": [1234]} if body.get("return_token_ids") else {}
    first = _event([choice], **({"prompt_token_ids": [7] * 100} if "token_ids" in choice else {}))
    usage = {"prompt_tokens": 100, "completion_tokens": count, "total_tokens": 100 + count}
    last = _event([choice | {"finish_reason": "length"}]) + _event([], usage=usage) + b"data: [DONE]\n\n"
    return [first, _event([choice]), last]


async def _generate(http: web.Request) -> web.StreamResponse:
    """One write for each token, and the streams take turns, as in an engine whose steps cost nothing."""
    body = await http.json()
    if not body.get("stream"):  # the gateway's probes
        return web.json_response({"choices": [{"token_ids": [1]}]})
    count = body.get("max_tokens") or body["max_output_tokens"]
    first, token, last = _chat_events(body, count) if http.path == CHAT else _named_events(http.path, count)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    await response.write(first)
    for _ in range(count - 2):
        await asyncio.sleep(0)
        await response.write(token)
    await response.write(last)
    return response


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "tiny", "owned_by": "vllm", "max_model_len": 2**20}]})


def _engine(port: int) -> None:
    app = web.Application()
    app.add_routes([web.get("/v1/models", _models), web.post("/{path:.*}", _generate)])
    web.run_app(app, host="127.0.0.1", port=port, backlog=4096, print=None, loop=uvloop.new_event_loop())


async def _proxy(port: int, engine: str) -> None:
    async def forward(scope: Any, receive: Any, send: Any) -> None:
        body = (await receive())["body"]
        async with session.request(scope["method"], engine + scope["path"], data=body) as reply:
            await send({"type": "http.response.start", "status": reply.status, "headers": []})
            async for data in reply.content.iter_any():
                await send({"type": "http.response.body", "body": data, "more_body": True})
            await send({"type": "http.response.body"})

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await uvicorn.Server(
            uvicorn.Config(forward, port=port, lifespan="off", log_level="error", backlog=4096)
        ).serve()


@contextmanager
def _process(*arguments: str) -> Iterator[tuple[str, int]]:
    port = free_port()
    with spawn(sys.executable, "-m", "benchmarks.jobs._serving", port, *arguments, cwd=ROOT) as process:
        wait_until(lambda: uvloop.run(_is_up(f"http://127.0.0.1:{port}")))
        yield f"http://127.0.0.1:{port}", process.pid


async def _is_up(url: str) -> bool:
    try:
        async with aiohttp.request("GET", f"{url}/v1/models"):
            return True
    except aiohttp.ClientError:
        return False


def stand_in() -> Any:
    """Gives its URL and process id, as does `bare_proxy`."""
    return _process()


def bare_proxy(engine: str) -> Any:
    return _process(engine)


@contextmanager
def gateway(bench: Bench, engine: str) -> Iterator[Gateway]:
    (folder := bench.new_folder()).mkdir(parents=True)
    with bench.database() as url, Gateway(url, folder, "--endpoint", engine) as running:
        yield running


def stream(url: str, streams: int, tokens: int, requests: int = 1, route: str = CHAT) -> tuple[float, list[float]]:
    """So many clients at once, each with `requests` chats in turn. Gives the seconds, and each first token's."""
    waits: list[float] = []
    budget, counted = "max_output_tokens" if route == RESPONSES else "max_tokens", b"output_tokens"
    # Messages cannot ignore the end of a text, and a greedy story is longer than the budget.
    body: dict[str, Any] = {"model": "tiny", budget: tokens, "stream": True}
    body |= {"temperature": 0} if route == MESSAGES else {"ignore_eos": True}
    if route == CHAT:
        body["stream_options"], counted = {"include_usage": True}, b"completion_tokens"

    async def client(session: aiohttp.ClientSession, number: int) -> None:
        for _ in range(requests):
            started, tail = time.perf_counter(), b""
            messages = [{"role": "user", "content": f"Tell story number {number}."}]
            async with session.post(
                url + route, json=body | {"input" if route == RESPONSES else "messages": messages}
            ) as reply:
                async for data in reply.content.iter_any():
                    if not tail:
                        waits.append(time.perf_counter() - started)
                    tail = data if len(data) > 1000 else tail[-1000:] + data
            if b'"%b":%d' % (counted, tokens) not in tail:
                raise RuntimeError(f"a stream ended without all its tokens: {tail[-300:]!r}")

    async def everyone() -> float:
        options: dict[str, Any] = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(**options) as session:
            started = time.perf_counter()
            await asyncio.gather(*(client(session, number) for number in range(streams)))
            return time.perf_counter() - started

    return uvloop.run(everyone()), waits


if __name__ == "__main__":
    if len(sys.argv) == 2:
        _engine(int(sys.argv[1]))
    else:
        uvloop.run(_proxy(int(sys.argv[1]), sys.argv[2]))
