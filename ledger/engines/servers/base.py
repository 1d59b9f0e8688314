"""What each kind of inference server must supply, and what vLLM and SGLang share."""

from __future__ import annotations

import math
import threading
import time
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, ClassVar

from prefix_ledger.core.errors import EngineFault, UsageError
from prefix_ledger.engines.interface import Progress
from prefix_ledger.engines.noise import mix
from prefix_ledger.engines.servers import witness
from prefix_ledger.engines.servers.endpoint import Endpoint, StreamInterrupted
from prefix_ledger.engines.tokenizer import Chat, Tokenizer
from prefix_ledger.runtime.extras import require

Card = Mapping[str, Any]
"""An entry of /v1/models."""


@dataclass(frozen=True, repr=False)
class Piece:
    """A stream's next (id, log-probability) pairs, and whether the server met a stop condition on the last."""

    tokens: Sequence[tuple[int, float]]
    stopped: bool = False
    stop_reason: int | str | None = None


class InferenceServer(Tokenizer):
    kind: ClassVar[str]
    slots = 64
    """How many requests to keep in flight, unless the caller says."""

    def __init__(self, endpoint: Endpoint, card: Card) -> None:
        self.endpoint = endpoint
        self.name = str(card["id"])
        self.identity = self._identify(card)
        self._checking = threading.Lock()
        self._checked_at, self._doubted_at = 0.0, -math.inf

    @abstractmethod
    def stream(self, progress: Progress) -> Generator[Piece]:
        """Some of the call's next tokens, with none skipped. It may end anywhere, and is then asked again."""

    def find_what_continues(self) -> frozenset[str]:
        """`Progress` matches stop strings, and the penalty counts the prompt, where a continuation has its prefix."""
        return frozenset({"stop", "repetition_penalty"})

    def take_witness(self) -> None:
        self._witness = self._card_witness(self.endpoint.ask_patiently("/v1/models")["data"])
        with suppress(StreamInterrupted):
            self._witness = self._scores() or self._witness

    def doubt(self) -> None:
        """It has been away, and may have come back with another model."""
        self._doubted_at = time.monotonic()

    def check_if_doubted(self) -> None:
        """Calls that wait together share one check."""
        doubted_at = self._doubted_at
        with self._checking:
            if self._checked_at <= doubted_at:
                started = time.monotonic()
                self.check_unchanged()
                self._checked_at = started

    def check_unchanged(self) -> None:
        cards = self._ask_again("/v1/models")["data"]
        now = (witness.has_scores(self._witness) and self._scores()) or self._card_witness(cards)
        if self.identity not in map(self._identify, cards) or not witness.agree(self._witness, now):
            raise EngineFault(f"The engine at {self.endpoint.url} came back with another model.")

    def _scores(self) -> str | None:
        try:
            return witness.from_scores([self._ask_again(*each) for each in witness.questions(self.kind, self.name)])
        except (UsageError, ValueError):  # it may refuse, or garble its answer
            return None

    def _ask_again(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """llama.cpp's router drops a connection now and then."""
        for _ in range(witness.TRIES - 1):
            with suppress(StreamInterrupted):
                return self.endpoint.ask(path, body)
        return self.endpoint.ask(path, body)

    def _card_witness(self, cards: Sequence[Card]) -> str:
        own = [card for card in cards if card["id"] == self.name]
        return witness.from_cards(own, created_is_a_clock=True)  # as it is in all three kinds

    def close(self) -> None:
        self.endpoint.close()

    def _identify(self, card: Card) -> str:
        return f"{self.kind}:{card.get('root') or card['id']}"

    def _check_prompt_length(self, sent: int, read: int) -> None:
        if read != sent:
            raise EngineFault(f"The engine at {self.endpoint.url} read {read} prompt tokens of the {sent} sent.")

    def _pair(self, ids: Sequence[int] | None, logprobs: Sequence[float | None] | None) -> list[tuple[int, float]]:
        if ids is None or logprobs is None or len(ids) != len(logprobs):
            raise EngineFault(
                f"The engine at {self.endpoint.url} did not give an id and a log-probability for every token. "
                "It may be too old, or behind a proxy that drops them."
            )
        # JSON has no NaN, so servers send null.
        return [(int(token), math.nan if value is None else value) for token, value in zip(ids, logprobs, strict=True)]


def stream_seed(progress: Progress) -> int:
    """A server counts its draws from the request's start, so one seed for a whole call would repeat its noise."""
    return mix(progress.seed, progress.position) % 2**31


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

    def __init__(self, endpoint: Endpoint, model: str, cards: Sequence[Card]) -> None:
        card = find_card(model, cards)
        if card.get("parent"):
            raise UsageError(f"The model {model!r} is a LoRA adapter, and those are not supported.")
        super().__init__(endpoint, card)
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

    def _plain_sampling(self, progress: Progress) -> dict[str, Any]:
        """Whatever a request leaves out, these servers take from the model's generation_config.json."""
        request = progress.request
        return {
            "temperature": progress.temperature,
            "top_k": request.top_k or -1,
            "top_p": request.top_p,
            "min_p": request.min_p,
            "repetition_penalty": request.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop_token_ids": sorted(self.eos_ids),
        }

    def _follow_first_release(self) -> None:
        super()._follow_first_release()
        self._local._follow_first_release()

    def _encode_text(self, text: str) -> list[int]:
        return self._local._encode_text(text)

    def _encode_chat(self, chat: Chat) -> list[int]:
        return self._local._encode_chat(chat)

    def _decode(self, ids: list[int]) -> str:
        return self._local._decode(ids)
