"""Whether a vLLM server, given a call's seed again, goes on from a prefix as if there had been no break.

One that keys its noise by seed and position does. One that counts its draws from the start of the request does not.
"""

from __future__ import annotations

from typing import Any

_TOKENS, _CUT = 12, 4


def first_request(model: str) -> dict[str, Any]:
    """For /v1/completions. The bias leaves many tokens about equally likely, so that no match is by chance."""
    sampling: dict[str, Any] = {
        "temperature": 2.0,
        "top_k": -1,
        "top_p": 1.0,
        "min_p": 0.0,
        "seed": 1,
        "ignore_eos": True,
    }
    sampling["logit_bias"] = dict.fromkeys(map(str, range(32, 96)), 100)
    return {"model": model, "prompt": [32], "max_tokens": _TOKENS, "return_token_ids": True, **sampling}


def second_request(model: str, first: Any) -> dict[str, Any]:
    return first_request(model) | {"prompt": [32, *_ids(first)[:_CUT]], "max_tokens": _TOKENS - _CUT}


def resumed_exactly(first: Any, second: Any) -> bool:
    drawn = _ids(first)
    return _ids(second) == drawn[_CUT:] and drawn[_CUT:] != drawn[:-_CUT]


def _ids(reply: Any) -> list[int]:
    return list(reply["choices"][0].get("token_ids") or ())
