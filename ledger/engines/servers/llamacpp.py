"""llama.cpp's llama-server, through its native /completion. The server's own tokenizer is used."""

from __future__ import annotations

import json
from collections.abc import Generator, Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlencode

from prefix_ledger.core.errors import EngineFault, UsageError
from prefix_ledger.engines.interface import Progress, Request
from prefix_ledger.engines.servers.base import Card, InferenceServer, Piece, find_card, stream_seed
from prefix_ledger.engines.servers.endpoint import Endpoint
from prefix_ledger.engines.tokenizer import Chat

# The server parses even a plain completion as a chat message, and fails the request if the text is not valid UTF-8.
# A call that continues from inside a character never is. This parser matches without reading anything.
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_PLAIN_SAMPLING = {"samplers": ["temperature"], "dynatemp_range": 0, "mirostat": 0, "ignore_eos": False}
_FIRST_CANDIDATES = 16


class LlamaCpp(InferenceServer):
    kind = "llamacpp"

    def __init__(self, endpoint: Endpoint, model: str, cards: Sequence[Card]) -> None:
        # With the tokenizer on the server, a name that differs from its only model's can do no harm.
        super().__init__(endpoint, cards[0] if len(cards) == 1 else find_card(model, cards))
        # A router has several models, loads one when it is first named, and only then describes it.
        self._properties_path = f"/props?{urlencode({'model': self.name})}"
        properties = endpoint.ask_patiently(self._properties_path)
        self.identity = self._identify(find_card(self.name, endpoint.ask_patiently("/v1/models")["data"]))
        self.slots = int(properties["total_slots"])
        self.context_length = int(properties["default_generation_settings"]["n_ctx"])
        self._template = properties.get("chat_template") or ""
        self.eos_ids = self._read_eos_ids()

    def check_unchanged(self) -> None:
        self.endpoint.ask(self._properties_path)
        super().check_unchanged()

    def stream(self, progress: Progress) -> Generator[Piece]:
        """The server leaves out of its stream each token that ends inside a character, but still counts it."""
        body = self._body(
            progress.context, temperature=progress.temperature, seed=stream_seed(progress), n_predict=progress.remaining
        )
        body |= self._shaping(progress.request)
        streamed: list[int] = []
        for event in self.endpoint.events("/completion", {**body, "stream": True, "n_probs": 1}):
            self._check_prompt_length(len(body["prompt"]), event["tokens_evaluated"])
            entries = [] if event["stop"] else event.get("completion_probabilities", [])
            if event["tokens_predicted"] > len(streamed) + len(entries):
                break
            ids = [entry["id"] for entry in entries]
            streamed += ids
            yield Piece(self._pair(ids, [entry["logprob"] for entry in entries]), event.get("stop_type") == "eos")
        else:
            return
        yield from self._recover(body, streamed, event["tokens_predicted"])

    def _shaping(self, request: Request) -> dict[str, Any]:
        """In the order of the other engines, and with a penalty that counts the whole context, as theirs does."""
        settings: dict[str, Any] = {
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "top_k": max(request.top_k, 0),
            "top_p": request.top_p,
            "min_p": request.min_p,
            "repeat_penalty": request.repetition_penalty,
            "repeat_last_n": self.context_length,
            "presence_penalty": 0,
            "frequency_penalty": 0,
        }
        return settings if request.json_schema is None else {**settings, "json_schema": request.json_schema}

    def _recover(self, body: dict[str, Any], streamed: list[int], count: int) -> Generator[Piece]:
        """Repeat the request unstreamed, which lists every id.

        The same seed gives the same draws. Drawing afresh instead would make such tokens rarer than they should be.
        """
        ids = self.endpoint.ask("/completion", {**body, "n_predict": count, "return_tokens": True})["tokens"]
        if ids[: len(streamed)] != streamed:
            return  # Rounding changed a draw, so what follows continues another text.
        for index in range(len(streamed), len(ids)):
            yield Piece([(ids[index], self._logprob(body["prompt"] + ids[:index], ids[index]))])

    def _logprob(self, context: list[int], token: int) -> float:
        """Candidates are reported only beside a whole character, so force a token that has no text."""
        body = self._body(context, temperature=0, n_predict=1, logit_bias=[[min(self.eos_ids), 1e6]])
        wanted = _FIRST_CANDIDATES
        while True:
            reply = self.endpoint.ask("/completion", {**body, "n_probs": wanted})
            candidates = reply["completion_probabilities"][0]["top_logprobs"]
            for candidate in candidates:
                if candidate["id"] == token:
                    return float(candidate["logprob"])
            if len(candidates) < wanted:
                raise EngineFault(f"The engine at {self.endpoint.url} gave no log-probability for a token.")
            wanted *= 16

    def _read_eos_ids(self) -> frozenset[int]:
        """/props names one, but a model may have several. `ignore_eos` reports a bias against each."""
        field = "generation_settings/logit_bias"
        body = self._body([0], n_predict=1, ignore_eos=True, logit_bias=[], response_fields=[field])
        biases = self.endpoint.ask_patiently("/completion", body)[field]
        return frozenset(int(bias["token"]) for bias in biases if bias["bias"] is None)

    def _body(self, prompt: Sequence[int], **settings: Any) -> dict[str, Any]:
        return {"model": self.name, "prompt": list(prompt), "chat_parser": _NO_PARSER, **_PLAIN_SAMPLING, **settings}

    def _ask(self, path: str, **body: Any) -> Any:
        return self.endpoint.ask_patiently(path, {"model": self.name, **body})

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
