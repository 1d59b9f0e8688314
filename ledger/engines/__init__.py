"""Continuing a prefix on one inference engine each."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from prefix_ledger.core.errors import Interrupted, UsageError
from prefix_ledger.engines.interface import Engine, Output, Request
from prefix_ledger.engines.loop import Progress, continue_call
from prefix_ledger.engines.noise import noise_seed
from prefix_ledger.engines.source import Rest, Source, Tokens
from prefix_ledger.engines.stepping import EngineSource
from prefix_ledger.engines.synthetic import SyntheticEngine, SyntheticTokenizer
from prefix_ledger.engines.tokenizer import Tokenizer
from prefix_ledger.runtime.extras import require

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from prefix_ledger.engines.servers.vllm import VllmSource

__all__ = [
    "Engine",
    "EngineSource",
    "Interrupted",
    "Output",
    "Progress",
    "Request",
    "Rest",
    "Source",
    "Tokenizer",
    "Tokens",
    "VllmSource",
    "continue_call",
    "noise_seed",
    "open_engine",
    "open_tokenizer",
]


def __getattr__(name: str) -> type[VllmSource]:
    if name != "VllmSource":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("served", "aiohttp", "orjson")
    from prefix_ledger.engines.servers.vllm import VllmSource

    return VllmSource


def open_tokenizer(
    model: str,
    endpoint: str | None = None,
    *,
    kind: str | None = None,
    wait: float | None = None,
    on_wait: Callable[[str], None] | None = None,
) -> Tokenizer:
    """The tokenizer that `open_engine` would give its engine. No weights are loaded."""
    _check_choice(model, endpoint, kind)
    if endpoint is not None:
        require("served", "aiohttp", "orjson")
        from prefix_ledger.engines.servers.engine import connect

        return connect(model, endpoint, kind, wait=wait, on_wait=on_wait)
    if _synthetic_pace(model) is not None:
        return SyntheticTokenizer()
    require("transformers", "torch", "transformers")
    from prefix_ledger.engines.pretrained import PretrainedTokenizer

    return PretrainedTokenizer(model)


def open_engine(
    model: str | PreTrainedModel,
    endpoint: str | None = None,
    *,
    kind: str | None = None,
    capacity: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    retries: int = 12,
    backoff: float = 0.25,
    timeout: float = 300.0,
    wait: float | None = None,
    on_wait: Callable[[str], None] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Engine:
    """The server at `endpoint`, else the built-in `synthetic` or `synthetic:PACE`, else a transformers model.

    `model` may be a transformers model that is already loaded. `threads`, `device` and `tokenizer` are for
    transformers, and the other options but `capacity` for servers. With `wait`, a server that has answered before is
    tried for that many seconds and not `retries` times. `on_wait` is told the cause before each pause.
    """
    _check_choice(model, endpoint, kind)
    for name, count in {"capacity": capacity, "threads": threads}.items():
        if count is not None and count < 1:
            raise UsageError(f"`{name}` must be 1 or more, not {count}.")
    if isinstance(model, str) and endpoint is not None:
        require("served", "aiohttp", "orjson")
        from prefix_ledger.engines.servers.engine import ServedEngine, connect

        server = connect(
            model, endpoint, kind, retries=retries, backoff=backoff, timeout=timeout, wait=wait, on_wait=on_wait
        )
        return ServedEngine(server, capacity or server.slots)
    if isinstance(model, str) and (pace := _synthetic_pace(model)) is not None:
        return SyntheticEngine(capacity=capacity or 64, pace=pace)
    require("transformers", "torch", "transformers")
    from prefix_ledger.engines.transformers import TransformersEngine

    return TransformersEngine(model, capacity=capacity or 16, threads=threads, device=device, tokenizer=tokenizer)


def _check_choice(model: object, endpoint: str | None, kind: str | None) -> None:
    if model == "":
        raise UsageError("The model's name is empty.")
    if endpoint is not None and not isinstance(model, str):
        raise UsageError("With an endpoint, give the model's name.")
    if kind is not None and endpoint is None:
        raise UsageError("A kind of server was named, but no endpoint.")


def _synthetic_pace(model: str) -> float | None:
    """Seconds a step, or None for another model. It is in the name so that it reaches every process of a job."""
    name, colon, pace = model.partition(":")
    if name != "synthetic":
        return None
    try:
        seconds = float(pace) if colon else 0.0
    except ValueError:
        seconds = -1
    if not 0 <= seconds <= 60:
        raise UsageError("In `synthetic:PACE`, the pace is from 0 to 60 seconds a step, as in `synthetic:0.02`.")
    return seconds
