"""Sampling noise that is a function of the job's seed, the rollout and the position, and of nothing else."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def noise_seed(seed: int, rollout: str) -> int:
    """The `seed` of a rollout's request. With several calls to a rollout, put the call's name in `rollout` too."""
    name = f"{seed}:{rollout}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())


def mix(first: int, second: int) -> int:
    """64 bits that depend on every bit of two 64-bit numbers."""
    return int.from_bytes(hashlib.blake2b(first.to_bytes(8) + second.to_bytes(8), digest_size=8).digest())


def sample(logprobs: NDArray[np.float32], temperature: float, seed: int, position: int) -> int:
    """A draw from softmax(logprobs / temperature), by the Gumbel-max trick.

    Rounding changes this draw only when the best two scores nearly tie. A draw through the cumulative
    distribution would have a boundary to cross at every token of the vocabulary.
    """
    import numpy as np

    if temperature == 0:
        return int(logprobs.argmax())
    # NumPy keeps a bit generator's raw stream the same between releases, but not its distributions.
    bits = np.random.Philox(key=seed << 64 | position).random_raw(len(logprobs))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    return int((logprobs - temperature * np.log(-np.log(uniform))).argmax())
