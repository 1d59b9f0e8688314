"""Splitting what a model wrote into its reasoning, its text and its tool calls, as a server's chat route does."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from prefix_ledger.core.errors import Interrupted, UsageError
from prefix_ledger.engines.tokenizer import Tokenizer

if TYPE_CHECKING:
    from prefix_ledger.engines.servers.base import InferenceServer, Vllm
    from prefix_ledger.engines.servers.sglang import Sglang

REFUSALS = (400, 413, 422, 500)
"""The statuses with which a server says that it cannot parse one output."""

_THINK, _END_OF_THINK = "<think>", "</think>"
_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_PROMPT_END = 8  # tokens, enough to see whether the template has opened the reasoning
_SAMPLE = '<think>a</think>b<tool_call>{"name": "f", "arguments": {}}</tool_call>'
_SAMPLE_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


class Written(NamedTuple):
    """A model's output, and what it was asked with. `text` ends before any stop string, and `ids` do not."""

    text: str
    ids: Sequence[int]
    prompt: Sequence[int]
    tools: Sequence[Mapping[str, Any]]
    template_arguments: Mapping[str, Any]


class Answer(NamedTuple):
    """A call is a name, and its arguments as JSON."""

    content: str | None
    reasoning: str | None = None
    calls: Sequence[tuple[str, str]] = ()


class AnswerParser(ABC):
    description: str
    """For the user, after "parsed"."""
    reasoning_field = "reasoning"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @abstractmethod
    def parse(self, written: Written) -> Answer:
        """Raises `UsageError` if the server refuses this one."""

    def behaviour(self) -> object:
        """It differs between parsers that would answer differently, as far as that can be found out."""
        ids = self._tokenizer._encode_text(_SAMPLE)
        try:
            return self.reasoning_field, self.parse(Written(_SAMPLE, ids, ids[:1], [_SAMPLE_TOOL], {}))
        except UsageError as error:
            if error.details.get("status") not in REFUSALS:
                raise
            return None

    def _from_its_opening(self, written: Written) -> str:
        """Some templates write the opening of the reasoning themselves."""
        is_open = self._tokenizer.decode(written.prompt[-_PROMPT_END:]).rstrip().endswith(_THINK)
        return _THINK * is_open + written.text


def _ask(server: InferenceServer, path: str, body: dict[str, Any]) -> Any:
    try:
        return server.connection.run(server.endpoint.ask(path, body))
    except Interrupted as cause:
        # A parser that fails on an output always will, and the job would never get past it.
        if cause.status == 500:
            raise UsageError(f"{server.description} failed with HTTP 500.", {"status": 500}) from None
    return server.connection.ask(path, body)


class _VllmParser(AnswerParser):
    description = "by the server"

    def __init__(self, server: Vllm) -> None:
        super().__init__(server)
        self._server = server

    def parse(self, written: Written) -> Answer:
        request = {"model": self._server.name, "messages": [{"role": "user", "content": "?"}]}
        given = {"tools": written.tools, "chat_template_kwargs": written.template_arguments}
        output = {"choices": [{"index": 0, "token_ids": written.ids}], "prompt_token_ids": written.prompt}
        body = {
            "model": self._server.name,
            "generate_response": output,
            "chat_request": request | {name: value for name, value in given.items() if value},
        }
        with self._server.endpoint.understanding():
            reply = _ask(self._server, "/v1/chat/completions/derender", body)
            message = reply["choices"][0]["message"]
            calls = [
                (each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls") or ()
            ]
            return Answer(message.get("content"), message.get("reasoning"), calls)


class _SglangParser(AnswerParser):
    description = "by the server"
    reasoning_field = "reasoning_content"

    def __init__(self, server: Sglang) -> None:
        super().__init__(server)
        self._server, settings = server, server._info("server_info")
        self._reasoning, self._calls = settings.get("reasoning_parser"), settings.get("tool_call_parser")

    def behaviour(self) -> object:
        return self._reasoning, self._calls

    def parse(self, written: Written) -> Answer:
        text, reasoning, calls = written.text, None, []
        with self._server.endpoint.understanding():
            if self._reasoning:
                body = {"text": self._from_its_opening(written), "reasoning_parser": self._reasoning}
                reply = _ask(self._server, "/separate_reasoning", body)
                text, reasoning = reply["text"], reply["reasoning_text"] or None
            if self._calls and written.tools:
                asked = {"text": text, "tools": written.tools, "tool_call_parser": self._calls}
                reply = _ask(self._server, "/parse_function_call", asked)
                if calls := [(each["name"], each["parameters"]) for each in reply["calls"]]:
                    text = reply["normal_text"]
        return Answer(text or None, reasoning, calls)


class _TagParser(AnswerParser):
    """For where no server can be asked. Whatever is written in another form stays in the text."""

    description = "here, from <think> and from JSON in <tool_call>. Any other form stays in the text"

    def parse(self, written: Written) -> Answer:
        text, reasoning = written.text, None
        if (opened := self._from_its_opening(written).lstrip()).startswith(_THINK):
            reasoning, _, text = opened.removeprefix(_THINK).partition(_END_OF_THINK)
        calls = []
        with suppress(ValueError, LookupError, TypeError, RecursionError):  # all of them, or the text stays whole
            found = map(json.loads, _TOOL_CALL.findall(text) if written.tools else ())
            calls = [(str(each["name"]), _as_json(each.get("arguments", {}))) for each in found]
        content = _TOOL_CALL.sub("", text).rstrip() if calls else text
        return Answer(content or (None if calls or reasoning else ""), reasoning, calls)


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def parser_for(tokenizer: Any) -> AnswerParser:
    """The server's own, if it parses an output that it is given."""
    kind = getattr(tokenizer, "kind", None)
    if kind == "sglang":
        return _SglangParser(tokenizer)
    parser = _TagParser(tokenizer)
    if kind == "llamacpp":
        parser.reasoning_field = "reasoning_content"
    if kind == "vllm":
        try:
            (own := _VllmParser(tokenizer)).behaviour()
        except UsageError as error:
            if error.details.get("status") not in (403, 404, 405):
                raise
            parser.description += ". vLLM's own parsers need its --enable-scale-out"
        else:
            return own
    return parser
