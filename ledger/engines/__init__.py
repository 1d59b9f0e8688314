"""Continuing a prefix on one inference engine each."""

from __future__ import annotations

from prefix_ledger.core.errors import UsageError
from prefix_ledger.engines.extras import require
from prefix_ledger.engines.interface import Engine, Output, Request, Tokenizer
from prefix_ledger.engines.noise import noise_seed
from prefix_ledger.engines.synthetic import SyntheticEngine, SyntheticTokenizer

__all__ = ["Engine", "Output", "Request", "Tokenizer", "noise_seed", "open_engine", "open_tokenizer"]


def open_tokenizer(model: str, endpoint: str | None = None, *, kind: str | None = None) -> Tokenizer:
    """The tokenizer that `open_engine` would give its engine. No weights are loaded."""
    _check_choice(model, endpoint, kind)
    if endpoint is not None:
        require("served", "httpx")
        from prefix_ledger.engines.servers.engine import connect

        return connect(model, endpoint, kind)
    if _synthetic_pace(model) is not None:
        return SyntheticTokenizer()
    require("transformers", "torch", "transformers")
    from prefix_ledger.engines.pretrained import PretrainedTokenizer

    return PretrainedTokenizer(model)


def open_engine(
    model: str,
    endpoint: str | None = None,
    *,
    kind: str | None = None,
    capacity: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    retries: int = 12,
    backoff: float = 0.25,
    timeout: float = 300.0,
) -> Engine:
    """The server at `endpoint`, else the built-in `synthetic` or `synthetic:PACE`, else a transformers model.

    `threads` and `device` are for transformers. `kind`, `retries`, `backoff` and `timeout` are for servers.
    """
    _check_choice(model, endpoint, kind)
    for name, count in {"capacity": capacity, "threads": threads}.items():
        if count is not None and count < 1:
            raise UsageError(f"`{name}` must be 1 or more, not {count}.")
    if endpoint is not None:
        require("served", "httpx")
        from prefix_ledger.engines.servers.endpoint import Patience
        from prefix_ledger.engines.servers.engine import ServedEngine, connect

        server = connect(model, endpoint, kind, Patience(retries, backoff, timeout))
        return ServedEngine(server, capacity or server.slots)
    if (pace := _synthetic_pace(model)) is not None:
        return SyntheticEngine(capacity=capacity or 64, pace=pace)
    require("transformers", "torch", "transformers")
    from prefix_ledger.engines.transformers import TransformersEngine

    return TransformersEngine(model, capacity=capacity or 16, threads=threads, device=device)


def _check_choice(model: str, endpoint: str | None, kind: str | None) -> None:
    if not model:
        raise UsageError("The model's name is empty.")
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
