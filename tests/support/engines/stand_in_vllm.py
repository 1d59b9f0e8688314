"""A loopback stand-in for all the routes of vLLM that the gateway uses. Tokens are bytes, and there is no parser."""

import asyncio
import json
import random
import threading
import zlib
from collections import deque

from aiohttp import web

from tests.support.engines.stand_in_servers import scores_of

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
_SEA = "海".encode()


def next_token(context, noise=0):
    """A letter, or a byte of a character that takes three."""
    if context[-1] in _SEA[:2]:
        return _SEA[_SEA.index(context[-1]) + 1]
    draw = zlib.crc32(bytes(context[-32:]), noise) + len(context)
    return _SEA[0] if draw % 7 == 0 else 97 + draw % 26


def greedy(prompt, count, weights=0):
    context = list(prompt)
    for _ in range(count):
        context.append(next_token(context, weights))
    return context[len(prompt) :]


def _decode(ids, held):
    data = bytes([*held, *ids])
    whole = data.removesuffix(_SEA[:2]).removesuffix(_SEA[:1])
    return whole.decode(errors="replace"), list(data[len(whole) :])


def _logprobs(route, ids, name="{}"):
    entries = [
        {"token": name.format(token), "token_id": token, "logprob": -token / 256, "top_logprobs": []} for token in ids
    ]
    if route != COMPLETIONS:
        return {"content": entries}
    return {"tokens": [each["token"] for each in entries], "token_logprobs": [each["logprob"] for each in entries]}


class LoopbackServer:
    """Within `with`, `_handle` answers every request to `url`, on a thread of its own."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class StandInVllm(LoopbackServer):
    """`with StandInVllm() as server` gives `server.url`. `generated` counts tokens, other than those of probes.

    Streams stall after `hold_at` tokens until it is None. Each generation takes one of `faults`, if any is left: an
    HTTP status, or ("reset", "abort" or "error", after how many tokens). `date` is printed by the chat template.
    `weights` chooses the model, and `rounding` is added to each score. `adapters` has further cards.
    """

    def __init__(self, *, kind="vllm", scale_out=True, keyed_noise=False):
        self.card = {"id": "tiny", "root": "/models/tiny", "owned_by": kind, "max_model_len": 100_000}
        self.scale_out, self.keyed_noise, self.keys = scale_out, keyed_noise, None
        self.hold_at, self.date, self.is_down = None, "Monday", False
        self.generated = self.held = 0
        self.faults, self.requests = deque(), []
        self.weights, self.rounding, self.adapters, self.usage_details = 0, 0.0, [], {}

    async def _handle(self, http):
        route, _, step = http.path.rpartition("/")
        if self.is_down:
            return _error(503, "down")
        if self.keys and http.headers.get("Authorization", "").removeprefix("Bearer ") not in self.keys:
            return _error(401, "Unauthorized")
        if http.path == "/v1/models":
            return web.json_response({"object": "list", "data": [self.card, *self.adapters]})
        if not self.scale_out and (http.path == GENERATE or step in ("render", "derender")):
            return _error(403, "Scale-out endpoints are disabled.")
        if step == "render":
            body = await http.json()
            names = ("temperature", "seed", "stop", "max_tokens", "min_tokens", "presence_penalty")
            settings = {name: body[name] for name in names if name in body}
            if any(tool["function"].get("strict") for tool in body.get("tools", ())):
                settings["structured_outputs"] = {"structural_tag": "..."}
            rendered = {"token_ids": self.prompt_of(body), "sampling_params": settings, "model": "tiny"}
            return web.json_response(rendered if route == CHAT else [rendered])
        if step == "tokenize":
            return web.json_response({"tokens": self.prompt_of(await http.json())})
        if step == "derender":
            body = await http.json()
            if body.get("stream") and body.get("chat_request", {}).get("stop"):  # as from 0.33
                return _error(400, "stop is not supported")
            return web.json_response(self._derender(route, body))
        if http.path == COMPLETIONS and (body := await http.json()).get("echo"):
            scores = scores_of(self.prompt_of(body), self.weights, self.rounding)
            return web.json_response({"choices": [{"logprobs": {"token_logprobs": scores}}]})
        if http.path in (CHAT, COMPLETIONS, GENERATE):
            return await self._generate(http, await http.json())
        return web.json_response({"path": http.path_qs, "body": await http.text(), "headers": dict(http.headers)})

    def prompt_of(self, body):
        if "messages" in body:
            return list(f"{self.date}. {[message['content'] for message in body['messages']]}".encode())
        prompt = body.get("prompt") or body["token_ids"]
        return list(prompt.encode()) if isinstance(prompt, str) else prompt

    def _derender(self, route, body):
        ids = (body.get("generate_chunk") or body["generate_response"])["choices"][0]["token_ids"]
        text, held = _decode(ids, (body.get("stream_state") or {}).get("held", []))
        if not body.get("stream"):
            return {"choices": [{"message": {"role": "assistant", "content": text}}]}
        role = {} if body["stream_state"] else {"role": "assistant"}
        choice = {"delta": {"content": text, **role}} if route == CHAT else {"text": text}
        return {"chunk": {"choices": [{**choice, "logprobs": _logprobs(route, ids)}]}, "stream_state": {"held": held}}

    async def _generate(self, http, body):
        route, settings, prompt = http.path, body.get("sampling_params", body), self.prompt_of(body)
        is_probe = "logit_bias" in settings or prompt == [0]
        fault = self.faults.popleft() if self.faults and not is_probe else (None, None)
        self.requests += [] if is_probe else [(route, body, dict(http.headers))]
        if isinstance(fault, int):
            return _error(fault, f"cannot serve {bytes(prompt)}")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if body.get("stream"):
            await response.prepare(http)

        async def send(*choices, **more):
            event = {"id": "cmpl-1", "created": 1, "model": "tiny", "choices": choices, **more}
            if not body.get("stream"):
                return web.json_response(event)
            return await response.write(b"data: %b\n\n" % json.dumps(event).encode())

        def choice(ids, text, finish, stop=None):
            words = {CHAT: {"delta" if body.get("stream") else "message": {"role": "assistant", "content": text}}}
            words[COMPLETIONS] = {"text": text}
            has_logprobs = settings.get("logprobs") is True or type(settings.get("logprobs")) is int
            fields = {"index": 0, "finish_reason": finish, "stop_reason": stop, **words.get(route, {})}
            name = "token_id:{}" if body.get("return_tokens_as_token_ids") else "{}"
            fields["logprobs"] = _logprobs(route, ids, name) if has_logprobs else None
            return fields | ({"token_ids": ids} if body.get("return_token_ids") or route == GENERATE else {})

        asked = {"prompt_token_ids": prompt} if body.get("return_token_ids") else {}
        seed, budget, stops = (
            settings.get("seed", random.random()),
            settings.get("max_tokens", 16),
            settings.get("stop"),
        )
        context, text, sent, held, finish = list(prompt), "", 0, [], None
        while not finish:
            count = len(context) - len(prompt)
            await self._stall(count, is_probe)
            if count == fault[1] and fault[0] != "abort":
                if fault[0] == "error":
                    await send(error={"message": f"failed on {bytes(prompt)}", "code": 500})
                await asyncio.sleep(0.05)
                http.transport.abort()
                return response
            noise = zlib.crc32(f"{seed} {len(context) if self.keyed_noise else count}".encode())
            context.append(next_token(context, noise if settings.get("temperature", 1) else self.weights))
            self.generated += not is_probe
            new, held = _decode(context[-1:], held)
            text += new
            stop = next((stop for stop in stops or () if stop in text), None)
            text = text[: text.index(stop)] if stop else text
            finish = "stop" if stop else "length" if count + 1 == budget else "abort" if count == fault[1] else None
            if body.get("stream"):
                shown = len(text) if finish or not stops else max(len(text) - max(map(len, stops)) + 1, sent)
                first = {} if count else asked
                chunk = choice(context[-1:], text[sent:shown], finish, stop)
                await (send(chunk | first) if route == COMPLETIONS else send(chunk, **first))
                sent = shown
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count + 1, "total_tokens": len(context)}
        usage |= self.usage_details
        if not body.get("stream"):
            return await send(choice(context[len(prompt) :], text, finish, stop), usage=usage, **asked)
        await send(usage=usage)
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _stall(self, count, is_probe):
        if count == self.hold_at and not is_probe:
            self.held += 1
            try:
                while count == self.hold_at:
                    await asyncio.sleep(0.01)
            finally:
                self.held -= 1


def _error(status, message):
    return web.json_response({"error": {"message": message, "type": "Error", "code": status}}, status=status)
