"""An answer from a vLLM that has our plug-in: the server's own reply, with the tokens that go with each piece of it.

The first try and each continuation are the same request, on the client's own route. The server parses the whole
answer each time, so nothing here matches stop strings or looks for an overlap.
"""

from __future__ import annotations

from contextlib import aclosing

import orjson
from aiohttp import ClientResponse

from prefix_ledger.engines import Tokens
from prefix_ledger.engines.servers import vllm
from prefix_ledger.engines.servers.endpoint import Reply
from prefix_ledger.engines.servers.events import is_error, json_of_each
from prefix_ledger.errors import Interrupted
from prefix_ledger.gateway import answers
from prefix_ledger.gateway.backends.server import Server
from prefix_ledger.gateway.backends.verbatim import Recording, with_history_if_forgotten
from prefix_ledger.gateway.draft import Draft
from prefix_ledger.gateway.headers import for_client
from prefix_ledger.gateway.requests import EngineReply, Json


class PluginAnswer:
    """It lasts through all the tries for one draft, so that a stream goes on from where it broke."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._told = 0  # the tokens whose text is in the reply
        self._was_refused = False
        content_type = "text/event-stream; charset=utf-8" if draft.request.streamed else "application/json"
        self._reply = _Deltas(draft) if draft.is_rewritten else Recording(draft, content_type, draft.request.streamed)

    async def generate(self, server: Server) -> bool:
        """Takes the draft to its end. False if the plug-in cannot, and the gateway must do as it would without it."""
        draft = self._draft
        if self._was_refused or (draft.choice and self._told != len(draft.ids)):  # a server without it wrote some
            return False
        body = draft.request.body
        if draft.is_rewritten and draft.request.streamed:
            body = body | {"stream_options": {"include_usage": True}}
        try:
            await with_history_if_forgotten(lambda body: self._ask(server, body), body, draft)
        except EngineReply as reply:
            if not vllm.is_plugins_refusal(reply.status, reply.content):
                raise
            self._was_refused = True
        return not self._was_refused

    async def _ask(self, server: Server, body: Json) -> None:
        draft, request = self._draft, self._draft.request
        saved = {"ids": draft.ids.tolist(), "logprobs": draft.logprobs.tolist(), "repeat": not self._told}
        saved |= {"prompt": draft.prompt and list(draft.prompt), "name": draft.name, "created": draft.head["created"]}
        body, headers = body | {vllm.PLUGIN_FIELD: saved}, request.headers | vllm.PLUGIN_HEADER
        last: Json | None = None
        async with aclosing(server.events(request.route, body, headers, request.query, began=self._began)) as stream:
            async for records in stream:
                last = records.pop() if records[-1].get("finish_reason") else None
                self._take(records)
        if last is None:
            raise vllm.ended_early()
        vllm.raise_if_aborted(last)
        draft.last = self._tokens_of([last])
        # If the server's route has failed on these tokens, it would on each continuation of them.
        draft.is_spoiled = True
        if last["status"] != 200:
            raise server.refusal(Reply(last["status"], last["text"].encode()))
        self._reply.take(last["text"].encode())
        self._reply.finish(server, is_vllm=True)
        draft.is_spoiled = False

    def _began(self, response: ClientResponse) -> None:
        if not vllm.is_from_plugin(response):
            raise Interrupted("it no longer has the prefix-ledger plug-in", is_answer=True)
        self._draft.headers = [each for each in for_client(response.raw_headers) if b"prefix-ledger" not in each[0]]

    def _take(self, records: list[Json]) -> None:
        if records:
            tokens = self._tokens_of(records)
            self._draft.add(tokens.ids, tokens.logprobs)
            self._told = len(self._draft.ids)
            self._reply.take("".join(record["text"] for record in records).encode())

    def _tokens_of(self, records: list[Json]) -> Tokens:
        if self._draft.prompt is None:
            self._draft.begin(records[0]["prompt"])
        tokens = Tokens()
        for record in records:
            tokens.extend(vllm.tokens_of_record(record))
        tokens.check()
        return tokens


class _Deltas:
    """In the place of a `Recording`, for an answer that the gateway merges with others or adds to."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._ending: Json = {}
        self._error: Json | None = None

    def take(self, data: bytes) -> None:
        draft = self._draft
        events = json_of_each(data) if draft.request.streamed else [orjson.loads(data or b"null")]
        for event in filter(None, events):
            self._error = self._error or (event if is_error(event) else None)
            draft.head |= answers.head_of(event)
            for choice in map(answers.as_streamed, event.get("choices") or ()):
                del choice["index"]
                self._ending |= {name: value for name in answers.ENDING if (value := choice.pop(name, None))}
                draft.say(choice)

    def finish(self, server: Server, is_vllm: bool) -> None:
        if self._error:
            raise server.refusal(Reply(500, orjson.dumps(self._error)))
        self._draft.finish(self._draft.last)
        self._draft.choice |= self._ending  # a forced tool's call ends as `stop`
