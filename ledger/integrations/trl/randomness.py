"""Keeping the trainer's random generators apart from work that a redo skips."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from prefix_ledger.integrations.digests import digest


def seed_of(*place: object) -> int:
    """63 bits, which torch and vLLM both take."""
    return int(digest(*place), 16) >> 1


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators for the block, and then puts them back.

    TRL shuffles each batch with them. Were a reward function to draw from them too, skipping it would change the order.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
