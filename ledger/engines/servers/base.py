"""What each kind of inference server must supply, and what vLLM and SGLang share."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, ClassVar

from prefix_ledger.core.errors import EngineFault, UsageError
from prefix_ledger.engines.extras import require
from prefix_ledger.engines.interface import Progress
from prefix_ledger.engines.noise import mix
from prefix_ledger.engines.servers.endpoint import Endpoint
from prefix_ledger.engines.tokenizer import Chat, Tokenizer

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

    @abstractmethod
    def stream(self, progress: Progress) -> Generator[Piece]:
        """Some of the call's next tokens, with none skipped. It may end anywhere, and is then asked again."""

    def find_what_continues(self) -> frozenset[str]:
        """`Progress` matches stop strings, and the penalty counts the prompt, where a continuation has its prefix."""
        return frozenset({"stop", "repetition_penalty"})

    def check_unchanged(self) -> None:
        if self.identity not in map(self._identify, self.endpoint.ask("/v1/models")["data"]):
            raise EngineFault(f"The engine at {self.endpoint.url} came back with another model.")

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
