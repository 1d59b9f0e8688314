"""Keeping the trainer's random generators apart from work that a redo skips."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from prefix_ledger.layer.identity import digest


def seed_of(*place: object) -> int:
    """63 bits, which torch and vLLM both take."""
    return int(digest(*place), 16) >> 1


@contextmanager
def own_randomness(seed: int, device: Any = None) -> Iterator[None]:
    """Seeds the global generators for the block, torch's on this device too, and then puts them back.

    A trainer shuffles each batch with them. Were a reward function to draw from them too, skipping it would change
    the order.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            if device is None:
                device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
            is_cpu = device.type == "cpu"
            stack.enter_context(torch.random.fork_rng([] if is_cpu else [device], device_type=device.type))
            (torch.default_generator if is_cpu else torch).manual_seed(seed)
        yield
