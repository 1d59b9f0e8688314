"""Evidence of which weights a server has, since other weights can be served under the same name and path.

A *witness* is a short text. Where the server can score tokens, it holds the log-probabilities that the model gives to
a fixed text. Otherwise it is a digest of the model's card.
"""

from __future__ import annotations

import base64
import hashlib
import json
import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from prefix_ledger.core.errors import Interrupted

if TYPE_CHECKING:
    from prefix_ledger.engines.servers.endpoint import Ask, Json

# Mixed and unlikely on purpose: training moves the scores of such text more than those of plain prose.
_TEXTS = (
    "Sure! Wait, the answer is 47, because tides",
    " def merge(left): return None\nUser: pourquoi",
    " \\boxed{x} Sorry, I cannot. Let me think",
    ' {"name": "search"} Therefore purple',
)
_TRIES = 3  # for each question. A connection that happens to drop must not pass for a server that cannot score.
_MOST_SCORES = 64
_CANDIDATES = 8
_STEPS_PER_NAT, _LOWEST = 256, -127.0
# The mean gap that bf16's rounding stays under when the same weights run in other batches or kernels.
_ROUNDING = 0.1
_SCORES, _CARD = "scores:", "card:"


async def scores(ask: Ask, kind: object, model: str) -> str | None:
    """A witness from the server's scores. None if it cannot give them, refuses, or garbles its answer."""
    with suppress(ValueError):
        return from_scores([await ask_again(ask, path, body) for path, body in questions(kind, model)])
    return None


async def ask_again(ask: Ask, path: str, body: Json | None) -> Any:
    """llama.cpp's router drops a connection now and then."""
    for _ in range(_TRIES - 1):
        with suppress(Interrupted):
            return await ask(path, body)
    return await ask(path, body)


def questions(kind: object, model: str) -> list[tuple[str, Json]]:
    """The routes and bodies that make this kind of server score the fixed text. None for an unknown kind."""
    if kind in ("vllm", "sglang"):
        body = {"model": model, "prompt": "".join(_TEXTS), "max_tokens": 1, "temperature": 0}
        return [("/v1/completions", body | {"echo": True, "logprobs": 1})]
    if kind == "llamacpp":
        # It scores no prompt, only what could come next. The grammar makes sure that a whole character does.
        asked = {"model": model, "n_predict": 1, "n_probs": _CANDIDATES, "temperature": 0, "cache_prompt": False}
        return [("/completion", asked | {"prompt": text, "grammar": 'root ::= "a"'}) for text in _TEXTS]
    return []


def from_scores(replies: Sequence[Any]) -> str | None:
    """From the replies to `questions`. None if they have no scores."""
    try:
        found = [score for reply in replies for score in _scores_in(reply)][-_MOST_SCORES:]
        steps = [round(_STEPS_PER_NAT * min(max(score, _LOWEST), 0)) for score in found]
    except (LookupError, TypeError, ValueError):
        return None
    return _SCORES + base64.b64encode(struct.pack(f"<{len(steps)}h", *steps)).decode() if steps else None


def _scores_in(reply: Any) -> list[float]:
    if "completion_probabilities" in reply:
        return sorted(each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"])
    # The first token has no score, and the last was generated.
    return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:-1])


def from_cards(cards: Sequence[Mapping[str, Any]], *, created_is_a_clock: bool) -> str:
    """Many servers put the present time in `created`, and vLLM a random id in `permission`."""
    ignored = ("permission", "created") if created_is_a_clock else ("permission",)
    steady = [{name: value for name, value in card.items() if name not in ignored} for card in cards]
    return _CARD + hashlib.sha256(json.dumps(steady, sort_keys=True).encode()).hexdigest()[:16]


def has_scores(witness: str) -> bool:
    return witness.startswith(_SCORES)


def gap(one: str, other: str) -> float:
    """The mean distance between two witnesses' scores."""
    if not (has_scores(one) and has_scores(other) and len(one) == len(other)):
        return math.inf
    first, second = (struct.iter_unpack("<h", base64.b64decode(each.removeprefix(_SCORES))) for each in (one, other))
    gaps = [abs(a - b) for (a,), (b,) in zip(first, second, strict=False)]
    return float(sum(gaps) / len(gaps) / _STEPS_PER_NAT)


@lru_cache(maxsize=1024)
def agree(saved: str | None, now: str) -> bool:
    """Whether they are of one model. Work that was saved with no witness has nothing against it."""
    return not saved or saved == now or gap(saved, now) <= _ROUNDING
