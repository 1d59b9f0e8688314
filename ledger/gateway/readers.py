"""Reading each route's replies as far as the gateway must: whether the answer is whole, and what the model said."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Self

import orjson

from prefix_ledger.engines.servers.vllm import INTERRUPTIONS
from prefix_ledger.gateway import answers, conversation
from prefix_ledger.gateway.requests import MESSAGES, RESPONSES, Json, Request
from prefix_ledger.gateway.tape import Tape


class Reader(ABC):
    """It is given each event of a stream, or else the whole reply."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.has_ended = self.was_interrupted = False

    def read(self, tape: Tape) -> Self:
        for content in tape.contents():
            (self.take_event if tape.is_events else self.take_whole)(content)
        return self

    @abstractmethod
    def take_event(self, event: Json) -> None: ...

    @abstractmethod
    def take_whole(self, reply: Json) -> None: ...

    @abstractmethod
    def summary(self) -> Json:
        """`tokens` counts those generated, and `said` is `conversation.mark` of the answer."""


class ChoicesReader(Reader):
    """Chats, completions and vLLM's `generate`. Only with `keeps_all` are a stream's log-probabilities gathered."""

    def __init__(self, request: Request, *, keeps_all: bool = False) -> None:
        super().__init__(request)
        self._keeps_all, self._expected = keeps_all, request.choices
        self._head: Json = {}
        self._choices: dict[int, Json] = {}
        self._ended: set[int] = set()

    def take_event(self, event: Json) -> None:
        self._head |= answers.head_of(event)
        for choice in event.get("choices") or ():
            index = choice.get("index") or 0
            kept = choice if self._keeps_all else {"delta": choice.get("delta") or {}}
            answers.merge(self._choices.setdefault(index, {}), kept)
            if reason := choice.get("finish_reason"):
                self._ended.add(index)
                self.was_interrupted |= reason in INTERRUPTIONS
        self.has_ended = len(self._ended) >= self._expected

    def take_whole(self, reply: Json) -> None:
        choices = [
            {"index": index} | answers.as_streamed(each) for index, each in enumerate(reply.get("choices") or ())
        ]
        self.take_event(reply | {"choices": choices})
        self.has_ended = bool(choices)

    def summary(self) -> Json:
        # A conversation goes on from one choice, and the others' may have been finished.
        said = [choice.get("delta") or {} for choice in self._choices.values()] if self._expected == 1 else []
        return {"tokens": _count(self._head, "completion_tokens"), "said": conversation.mark(said)}

    def as_answers(self) -> list[Json]:
        """In the form of a continued answer, one for each choice. The first has the usage of them all."""
        heads = [self._head, *[self._head | {"usage": None}] * (len(self._choices) - 1)]
        choices = (self._choices[index] for index in sorted(self._choices))
        return [
            {"head": head, "choice": choice | {"finish_reason": choice.get("finish_reason") or "stop"}}
            for head, choice in zip(heads, choices, strict=True)
        ]


class _ResponsesReader(Reader):
    _response: Json

    def take_event(self, event: Json) -> None:
        if event.get("type") in ("response.completed", "response.incomplete", "response.cancelled"):
            self.take_whole(event["response"])

    def take_whole(self, reply: Json) -> None:
        self._response, status = reply, reply.get("status") or "completed"
        self.was_interrupted = status in INTERRUPTIONS
        self.has_ended = status in ("completed", "incomplete") and isinstance(reply.get("output"), list)

    def summary(self) -> Json:
        response = self._response
        said = conversation.mark(response["output"])
        return {"tokens": _count(response, "output_tokens"), "said": said, "id": response.get("id")}


class MessagesReader(Reader):
    """It adds up the events of Anthropic's API."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}

    def take_event(self, event: Json) -> None:
        match event:
            case {"type": "message_start", "message": dict(message)}:
                self._message = message
            case {"type": "content_block_start"}:
                self._blocks[event["index"]] = dict(event["content_block"])
            case {"type": "content_block_delta", "delta": {"citation": citation}}:
                answers.merge(self._blocks.setdefault(event["index"], {}), {"citations": [citation]})
            case {"type": "content_block_delta", "delta": dict(delta)}:
                block = self._blocks.setdefault(event["index"], {})
                pieces = {name: each for name, each in delta.items() if isinstance(each, str) and name != "type"}
                block |= {name: (block.get(name) or "") + each for name, each in pieces.items()}
            case {"type": "message_delta"}:
                usage = (self._message.get("usage") or {}) | (event.get("usage") or {})
                self._end((event.get("delta") or {}) | {"usage": usage})

    def take_whole(self, reply: Json) -> None:
        self._blocks = dict(enumerate(reply.get("content") or ()))
        self._end(reply)

    def _end(self, fields: Json) -> None:
        """vLLM gives no reason for an answer that it has aborted."""
        self._message |= fields
        reason = fields.get("stop_reason")
        self.has_ended, self.was_interrupted = self.has_ended or bool(reason), reason in INTERRUPTIONS

    def message(self) -> Json:
        for block in self._blocks.values():
            with suppress(KeyError, orjson.JSONDecodeError):  # the budget may have run out inside a tool's arguments
                block["input"] = orjson.loads(block["partial_json"]) if block["partial_json"] else block["input"]
                del block["partial_json"]
        return self._message | {"content": list(self._blocks.values())}

    def summary(self) -> Json:
        said = conversation.mark([{"content": self.message()["content"]}])
        return {"tokens": _count(self._message, "output_tokens"), "said": said}


def _count(reply: Json, name: str) -> int:
    return int((reply.get("usage") or {}).get(name) or 0)


def reader_for(request: Request) -> Reader:
    kinds: dict[str, type[Reader]] = {RESPONSES: _ResponsesReader, MESSAGES: MessagesReader}
    return kinds.get(request.route, ChoicesReader)(request)


def as_answers(tape: Tape, request: Request) -> list[Json]:
    """For a client that wants a recorded chat or completion in another manner than it was recorded in."""
    return ChoicesReader(request, keeps_all=True).read(tape).as_answers()
