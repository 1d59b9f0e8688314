"""An answer while it is generated: its tokens for the ledger, and its text for the client."""

from __future__ import annotations

import hashlib
import time
import weakref
from array import array
from collections.abc import Sequence
from typing import Protocol

from aiohttp import ClientResponse

from prefix_ledger.engines import Tokens
from prefix_ledger.gateway import answers
from prefix_ledger.gateway.headers import for_client
from prefix_ledger.gateway.requests import CHAT, COMPLETIONS, GENERATE, Json, RawHeaders, Request, stream_broken
from prefix_ledger.gateway.tape import Tape


class Observer(Protocol):
    def began(self) -> None: ...
    def generated(self, ids: list[int], logprobs: list[float]) -> None: ...
    def said(self, delta: Json | None) -> None: ...
    def restarted(self) -> None: ...
    def weights_were_updated(self) -> bool: ...
    async def with_history(self) -> Json | None: ...


class Draft:
    """A backend fills it. `head` has the response's own fields, and `choice` is its one choice.

    A reply that is given as the engine wrote it has a `tape` in their place. That is not so if it `is_rewritten`, to
    be merged with others or added to. `headers` are those of the engine's reply. A draft that `is_spoiled` has tokens
    that the engine fails on, so that the next request must start afresh.
    """

    def __init__(self, name: str, request: Request, continuable: bool, observer: Observer) -> None:
        self.request, self.continuable = request, continuable
        # It holds the draft. With a cycle, each answer would stay in memory until Python's next full collection.
        self.observer: Observer = weakref.proxy(observer)
        self.prompt: Sequence[int] | None = None
        self.ids, self.logprobs = array("I"), array("d")
        self.last = Tokens()
        self.is_rewritten = self.is_spoiled = False
        self.choice: Json = {}
        self.tape: Tape | None = None
        self.headers: RawHeaders = []
        self.head: Json = {"created": int(time.time()), "model": request.body.get("model")}
        self.identify(name)

    def identify(self, name: str) -> None:
        """Its seed and its id follow from its rollout's name, so they are the same after a crash."""
        self.name = digest = hashlib.blake2b(name.encode(), digest_size=12).hexdigest()
        self.seed = int(digest, 16) % 2**31
        self.head |= {
            CHAT: {"id": f"chatcmpl-{digest}"},
            COMPLETIONS: {"id": f"cmpl-{digest}", "object": "text_completion"},
            GENERATE: {"request_id": f"generate-tokens-{digest}", "output_mode": "tokens"},
        }.get(self.request.route, {})

    def take_headers(self, response: ClientResponse) -> None:
        self.headers = for_client(response.raw_headers)

    def begin(self, prompt: Sequence[int]) -> None:
        self.prompt = array("I", prompt)
        self.observer.began()

    def add(self, ids: list[int], logprobs: list[float]) -> None:
        self.ids.extend(ids)
        self.logprobs.extend(logprobs)
        self.observer.generated(ids, logprobs)

    def say(self, delta: Json) -> None:
        answers.merge(self.choice, delta)
        self.observer.said(delta)

    def record(self, tape: Tape, events: bytes) -> None:
        self.tape = tape
        tape.add(events)
        self.observer.said(None)

    @property
    def has_been_heard(self) -> bool:
        return self.request.streamed and bool(self.choice or self.tape)

    def finish(self, last: Tokens) -> None:
        """The last tokens stay apart. A stored prefix that included them could be continued past its end."""
        self.last = last
        has_calls = last.finish_reason == "stop" and self.choice.get("delta", {}).get("tool_calls")
        self.choice["finish_reason"] = "tool_calls" if has_calls else last.finish_reason
        self.choice["stop_reason"] = last.stop_reason
        if not self.head.get("usage"):
            self.head["usage"] = answers.usage_of(len(self.prompt or ()), len(self.ids) + len(last.ids))

    def restart(self) -> None:
        """Gives up what there is, so that the whole answer is asked for again."""
        if self.has_been_heard:
            raise stream_broken()
        is_first_try = self.continuable and self.prompt is None
        self.continuable, self.choice, self.tape = False, {}, None
        (self.observer.began if is_first_try else self.observer.restarted)()
