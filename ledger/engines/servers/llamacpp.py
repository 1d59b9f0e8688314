"""llama.cpp's llama-server, through its native /completion. The server's own tokenizer is used."""

from __future__ import annotations

import json
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlencode

from prefix_ledger.core.errors import EngineFault, UsageError
from prefix_ledger.engines.servers.base import Card, InferenceServer, find_card
from prefix_ledger.engines.servers.connection import Connection
from prefix_ledger.engines.source import Rest, Tokens
from prefix_ledger.engines.tokenizer import Chat

# The server parses even a plain completion as a chat message, and fails the request if the text is not valid UTF-8.
# A call that continues from inside a character never is. This parser matches without reading anything.
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_PLAIN_SAMPLING = {"samplers": ["temperature"], "dynatemp_range": 0, "mirostat": 0, "ignore_eos": False}
_FIRST_CANDIDATES = 16


class LlamaCpp(InferenceServer):
    kind = "llamacpp"
    continues = frozenset({"repetition_penalty"})
    decodes_remotely = True

    def __init__(self, connection: Connection, model: str, cards: Sequence[Card]) -> None:
        # With the tokenizer on the server, a name that differs from its only model's can do no harm.
        super().__init__(connection, cards[0] if len(cards) == 1 else find_card(model, cards))
        # A router has several models, loads one when it is first named, and only then describes it.
        self._properties_path = f"/props?{urlencode({'model': self.name})}"
        properties = connection.ask(self._properties_path)
        self.identity = self._identify(find_card(self.name, connection.ask("/v1/models")["data"]))
        self.slots = int(properties["total_slots"])
        self.context_length = int(properties["default_generation_settings"]["n_ctx"])
        self._template = properties.get("chat_template") or ""
        self.eos_ids = self._read_eos_ids()

    async def _check_unchanged(self) -> None:
        await self.endpoint.ask(self._properties_path)
        await super()._check_unchanged()

    async def _stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        """The server leaves out of its stream each token that ends inside a character, but still counts it."""
        endpoint, body = self.endpoint, self._body(rest.ids, seed=rest.seed, n_predict=rest.max_tokens)
        body |= self._shaping(rest.sampling)
        streamed: list[int] = []
        counted = 0
        # The server drops a connection after a stream without saying so, which would fail the next request on it.
        events = endpoint.events("/completion", {**body, "stream": True, "n_probs": 1}, {"connection": "close"})
        async with aclosing(events):
            async for event in (event async for arrived in events for event in arrived):
                endpoint.check_prompt_length(len(body["prompt"]), event["tokens_evaluated"])
                entries = [] if event["stop"] else event.get("completion_probabilities", [])
                if (counted := event["tokens_predicted"]) > len(streamed) + len(entries):
                    break
                ids = [entry["id"] for entry in entries]
                streamed += ids
                logprobs = [math.nan if entry["logprob"] is None else entry["logprob"] for entry in entries]
                yield Tokens(ids, logprobs, {"eos": "stop", "limit": "length"}.get(event.get("stop_type", "")))
        if counted > len(streamed):
            # Unstreamed, it lists every id, and the same seed gives the same draws. Drawing afresh instead would make
            # such tokens rarer than they should be.
            ids = (await endpoint.ask("/completion", {**body, "n_predict": counted, "return_tokens": True}))["tokens"]
            if ids[: len(streamed)] == streamed:  # or else rounding changed a draw, and it continues another text
                for index in range(len(streamed), len(ids)):
                    yield Tokens([ids[index]], [await self._logprob(body["prompt"] + ids[:index], ids[index])])

    def _shaping(self, sampling: Mapping[str, Any]) -> dict[str, Any]:
        """In the order of the other engines, and with a penalty that counts the whole context, as theirs does."""
        settings: dict[str, Any] = {
            **{
                name: sampling[name]
                for name in ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
            },
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "top_k": max(sampling["top_k"], 0),
            "repeat_penalty": sampling["repetition_penalty"],
            "repeat_last_n": self.context_length,
        }
        grammar = sampling.get("structured_outputs")
        return {**settings, "json_schema": grammar["json"]} if grammar else settings

    async def _logprob(self, context: list[int], token: int) -> float:
        """Candidates are reported only beside a whole character, so force a token that has no text."""
        body = self._body(context, temperature=0, n_predict=1, logit_bias=[[min(self.eos_ids), 1e6]])
        wanted = _FIRST_CANDIDATES
        while True:
            reply = await self.endpoint.ask("/completion", {**body, "n_probs": wanted})
            candidates = reply["completion_probabilities"][0]["top_logprobs"]
            for candidate in candidates:
                if candidate["id"] == token:
                    return float(candidate["logprob"])
            if len(candidates) < wanted:
                raise EngineFault(f"{self.description} gave no log-probability for a token.")
            wanted *= 16

    def _read_eos_ids(self) -> frozenset[int]:
        """/props names one, but a model may have several. `ignore_eos` reports a bias against each."""
        field = "generation_settings/logit_bias"
        body = self._body([0], n_predict=1, ignore_eos=True, logit_bias=[], response_fields=[field])
        biases = self.connection.ask("/completion", body)[field]
        return frozenset(int(bias["token"]) for bias in biases if bias["bias"] is None)

    def _body(self, prompt: Sequence[int], **settings: Any) -> dict[str, Any]:
        return {"model": self.name, "prompt": list(prompt), "chat_parser": _NO_PARSER, **_PLAIN_SAMPLING, **settings}

    def _ask(self, path: str, **body: Any) -> Any:
        return self.connection.ask(path, {"model": self.name, **body})

    def _identify(self, card: Card) -> str:
        meta = card.get("meta") or {}
        return f"{self.kind}:{PurePosixPath(card['id']).name}:{meta.get('n_params')}:{meta.get('size')}"

    def _encode_text(self, text: str) -> list[int]:
        with self.endpoint.understanding():
            return list(self._ask("/tokenize", content=text, add_special=True)["tokens"])

    def _encode_chat(self, chat: Chat) -> list[int]:
        if not self._template:
            raise UsageError(f"The model {self.name!r} has no chat template. Give `prompt` instead of `messages`.")
        given = {"messages": chat.messages, "tools": chat.tools, "chat_template_kwargs": chat.arguments}
        body = {name: value for name, value in given.items() if value}
        try:
            with self.endpoint.understanding():
                text = self._ask("/apply-template", **body)["prompt"]
        except UsageError as error:
            raise UsageError(f"The chat template could not be applied to these messages. {error}") from None
        return self._with_one_bos(self._encode_text(text))

    def _decode(self, ids: list[int]) -> str:
        with self.endpoint.understanding():
            return str(self._ask("/detokenize", tokens=ids)["content"])
