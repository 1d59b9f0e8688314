"""Drawing a token, with noise that depends only on the job's seed, the rollout and the position."""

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


def penalised(logits: NDArray[np.float32], context: list[int], penalty: float) -> NDArray[np.float32]:
    """The repetition penalty of transformers and vLLM. It counts the prompt too, so a cut does not change it."""
    import numpy as np

    scores, seen = logits.copy(), logits[context]
    scores[context] = np.where(seen < 0, seen * penalty, seen / penalty)
    return scores


def truncated(
    scores: NDArray[np.float32], temperature: float, top_k: int, top_p: float, min_p: float
) -> NDArray[np.float32]:
    """-inf for the tokens that top-k, top-p and min-p rule out after the temperature, in transformers' order."""
    import numpy as np

    if temperature == 0 or (top_k <= 0 and top_p == 1 and min_p == 0):
        return scores
    best = np.sort(scores)[::-1][: top_k if top_k > 0 else None]
    chances = np.exp((best.astype(np.float64) - best[0]) / temperature)  # relative to the likeliest token's
    totals = chances.cumsum()
    kept = min(int(np.searchsorted(totals, top_p * totals[-1])) + 1, int((chances >= min_p).sum()))
    return np.where(scores < best[max(kept, 1) - 1], -np.inf, scores)
