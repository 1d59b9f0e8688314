"""What each kind of inference server must supply to an engine, and what vLLM and SGLang share."""

from __future__ import annotations

import asyncio
import math
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import PurePosixPath
from typing import Any, ClassVar

from prefix_ledger.core.errors import EngineFault, Interrupted, UsageError
from prefix_ledger.engines.servers import vllm, witness
from prefix_ledger.engines.servers.connection import Connection
from prefix_ledger.engines.source import Rest, Source, Tokens
from prefix_ledger.engines.tokenizer import Chat, Tokenizer
from prefix_ledger.runtime.extras import require

Card = Mapping[str, Any]
"""An entry of /v1/models."""


class InferenceServer(Tokenizer, Source):
    """After each failure, it checks that the server still has the same model."""

    kind: ClassVar[str]
    decodes_remotely = False
    slots = 64
    """How many requests to keep in flight, unless the caller says."""

    def __init__(self, connection: Connection, card: Card) -> None:
        self.connection, self.endpoint = connection, connection.endpoint
        self.retry, self.description = self.endpoint.retry, self.endpoint.description
        self.name = str(card["id"])
        self.identity = self._identify(card)
        self._checking = asyncio.Lock()
        self._checked_at, self._doubted_at = 0.0, -math.inf

    @abstractmethod
    def _stream(self, rest: Rest) -> AsyncGenerator[Tokens]: ...

    async def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        try:
            with self.endpoint.understanding():
                await self._check_if_doubted()
                async with aclosing(self._stream(rest)) as stream:
                    async for tokens in stream:
                        yield tokens
        except Interrupted:
            self._doubted_at = time.monotonic()
            raise

    def find_what_continues(self) -> None:
        """Sets `continues`, where that takes requests which a mere tokenizer has no need of."""

    def take_witness(self) -> None:
        self._witness = self._card_witness(self.connection.ask("/v1/models")["data"])
        with suppress(Interrupted):
            self._witness = (
                self.connection.run(witness.scores(self.endpoint.ask, self.kind, self.name)) or self._witness
            )

    async def _check_if_doubted(self) -> None:
        """Calls that wait together share one check."""
        doubted_at = self._doubted_at
        async with self._checking:
            if self._checked_at <= doubted_at:
                started = time.monotonic()
                await self._check_unchanged()
                self._checked_at = started

    async def _check_unchanged(self) -> None:
        ask = self.endpoint.ask
        cards = (await witness.ask_again(ask, "/v1/models", None))["data"]
        scores = witness.has_scores(self._witness) and await witness.scores(ask, self.kind, self.name)
        identities = await asyncio.to_thread(list, map(self._identify, cards))  # which may ask the server
        if self.identity not in identities or not witness.agree(self._witness, scores or self._card_witness(cards)):
            raise EngineFault(f"{self.description} came back with another model.")

    def _card_witness(self, cards: Sequence[Card]) -> str:
        own = [card for card in cards if card["id"] == self.name]
        return witness.from_cards(own, created_is_a_clock=True)  # as it is in all three kinds

    def close(self) -> None:
        self.connection.close()

    def _identify(self, card: Card) -> str:
        return f"{self.kind}:{card.get('root') or card['id']}"


def find_card(model: str, cards: Sequence[Card]) -> Card:
    """The served model of this name, or else the one whose name or path has the same last part."""
    for part in (str, lambda name: PurePosixPath(name).name):
        for field in ("id", "root"):
            for card in cards:
                if card.get(field) and part(card[field]) == part(model):
                    return card
    raise UsageError(f"The server has no model {model!r}. It has {[card['id'] for card in cards[:8]]}.")


class PretrainedServer(InferenceServer):
    """A server of a Hugging Face model, whose tokenizer is loaded here."""

    def __init__(self, connection: Connection, model: str, cards: Sequence[Card]) -> None:
        card = find_card(model, cards)
        if card.get("parent"):
            raise UsageError(f"The model {model!r} is a LoRA adapter, and those are not supported.")
        super().__init__(connection, card)
        require("served", "transformers", "jinja2")
        from prefix_ledger.engines.pretrained import served_tokenizer

        self._local = served_tokenizer(model, self._loaded_from(card))
        self._template = self._local._template
        self.eos_ids = self._local.eos_ids
        self.context_length = card.get("max_model_len") or self._local.context_length

    def _loaded_from(self, card: Card) -> str | None:
        return card.get("root")

    def _vocabulary(self) -> object:
        return self._local._vocabulary()

    def _follow_first_release(self) -> None:
        super()._follow_first_release()
        self._local._follow_first_release()

    def _encode_text(self, text: str) -> list[int]:
        return self._local._encode_text(text)

    def _encode_chat(self, chat: Chat) -> list[int]:
        return self._local._encode_chat(chat)

    def _decode(self, ids: list[int]) -> str:
        return self._local._decode(ids)


class Vllm(PretrainedServer):
    kind = "vllm"

    def find_what_continues(self) -> None:
        self._source = vllm.VllmSource(self.endpoint, self.name)
        self.connection.run(self._source.probe())
        self.continues = self._source.continues

    def _stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        return self._source.stream(rest)
