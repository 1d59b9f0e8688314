"""The resume rules: which requests are the same, which can be continued from a prefix, and what is left to ask for.

Settings have their OpenAI or vLLM names. docs/reference/resuming.md has the rules as a table.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from prefix_ledger.core.digests import canonical_json
from prefix_ledger.core.errors import UsageError

_BUDGETS = ("max_tokens", "max_new_tokens", "max_completion_tokens", "n_predict")
_MINIMUMS = ("min_tokens", "min_new_tokens")
_ALIASES = {
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    "stop_strings": "stop",
    "bad_words_ids": "bad_words",
}
# These change how an answer is delivered, and none of its tokens.
_DELIVERY = frozenset({"stream", "stream_options", "logprobs", "top_logprobs", "user", "request_id", "priority"})
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "temperature": (1,),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "n": (1,),
    "min_tokens": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "ignore_eos": (False,),
    "tool_choice": ("auto",),
    "response_format": ("text", {"type": "text"}),
}
_UNORDERED = frozenset({"stop", "stop_token_ids", "eos_token_id", "bad_words"})
_IDLE_WHEN_GREEDY = ("top_p", "top_k", "min_p", "seed")
# A plain request with prompt + prefix cannot rebuild the state that these keep.
_STATEFUL = {
    "tool_choice": "a forced tool choice",
    **dict.fromkeys(
        ("response_format", "structured_outputs", "structural_tag", "json_schema", "regex", "grammar", "ebnf"),
        "structured output",
    ),
    **dict.fromkeys(("stop", "stop_regex"), "a stop string can straddle the cut"),
    "bad_words": "a bad word can straddle the cut",
    "seed": "the random stream would start over",
    **dict.fromkeys(
        ("presence_penalty", "frequency_penalty", "repetition_penalty", "no_repeat_ngram_size", "dry_multiplier"),
        "a penalty on the output so far",
    ),
    **dict.fromkeys(("mirostat", "logits_processors", "custom_logit_processor"), "a sampler with a state"),
}


class Ending(NamedTuple):
    """How a call ended."""

    finish_reason: str
    stop_reason: str | int | None = None
    reasoning_tokens: int | None = None
    meta: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Terms:
    """What a call was first asked for, in one spelling."""

    prompt_tokens: int
    prompt_digest: str
    max_tokens: int
    settings: dict[str, Any]
    admission: str

    @classmethod
    def of(cls, prompt_tokens: int, prompt_digest: str, max_tokens: int, sampling: Mapping[str, Any]) -> Terms:
        """Refuses all that is wrong here, in the caller's thread: later the call shares a transaction with others."""
        for name, value in sampling.items():
            if not isinstance(name, str):
                raise UsageError("the names of sampling settings must be text")
            if name in _MINIMUMS and not isinstance(value, int | float | None):
                raise UsageError("min_tokens must be a number")
            if name in _BUDGETS and value not in (None, max_tokens):
                raise UsageError("the sampling settings have a token budget that differs from max_tokens")
        settings = _normalised(sampling)
        return cls(prompt_tokens, prompt_digest, max_tokens, settings, _digest([prompt_digest, max_tokens, settings]))

    def fingerprints(self) -> dict[str, Any]:
        """Enough, in an event, to say later which setting differs. Text and token ids are there as digests only."""
        settings = {
            name: value if isinstance(value, int | float) and "token_id" not in name else _digest(value)[:8]
            for name, value in self.settings.items()
        }
        return {"prompt": self.prompt_digest[:8], "settings": settings}

    def differences(self, max_tokens: int, earlier: Mapping[str, Any]) -> dict[str, str]:
        """A few words on each thing that is not as in an earlier `begin`, which had these `fingerprints`."""
        now, found = self.fingerprints(), {}
        if max_tokens != self.max_tokens:
            found["max_tokens"] = f"max_tokens was {max_tokens} and is {self.max_tokens}"
        if not isinstance(earlier.get("settings"), dict):
            return found
        if earlier.get("prompt") != now["prompt"]:
            found["prompt"] = "the prompt has other tokens"
        for name in sorted(earlier["settings"].keys() | now["settings"].keys()):
            old, new = earlier["settings"].get(name), now["settings"].get(name)
            if old != new:
                hidden = isinstance(old, str) or isinstance(new, str)
                old, new = ("the default" if value is None else value for value in (old, new))
                found[name] = f"{name} differs" if hidden else f"{name} was {old} and is {new}"
        return found

    def why_not_continuable(self, continues: Collection[str]) -> str | None:
        """`continues` names the settings that the engine does continue faithfully."""
        for name, value in sorted(self.settings.items()):
            cause = "structured output" if name.startswith("guided_") else _STATEFUL.get(name)
            if cause and name not in continues and not _is_stateless_after_all(name, value):
                return f"not_continuable: {name} ({cause})"
        return None

    def ending_of(self, ids: Sequence[int]) -> Ending | None:
        """How a restored prefix has already ended, if the crash fell between its last token and its seal."""
        if ids and len(ids) >= self.settings.get("min_tokens", 0):
            if ids[-1] in self.settings.get("eos_token_id", ()) and not self.settings.get("ignore_eos"):
                return Ending("stop")
            if ids[-1] in self.settings.get("stop_token_ids", ()):
                return Ending("stop", ids[-1])
        return Ending("length") if len(ids) >= self.max_tokens else None


def why_too_stale(oldest_version: int, weight_version: int, max_staleness: int | None) -> str | None:
    if max_staleness is None or weight_version - oldest_version <= max_staleness:
        return None
    return f"stale: weight version {oldest_version} is more than {max_staleness} behind {weight_version}"


def after_prefix(sampling: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """The settings as they were given, with each budget less the tokens that exist."""
    shrunk = {name: max(sampling[name] - tokens, 0) for name in _BUDGETS + _MINIMUMS if sampling.get(name)}
    return {**sampling, **shrunk}


def _is_stateless_after_all(name: str, value: Any) -> bool:
    if name == "bad_words":
        return all(isinstance(word, list) and len(word) == 1 for word in value)
    return name == "tool_choice" and value == "none"


def _digest(value: object) -> str:
    try:
        return hashlib.sha256(canonical_json(value)).hexdigest()
    except (TypeError, ValueError):
        raise UsageError("the sampling settings must be JSON values") from None


def _normalised(sampling: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for given, value in sampling.items():
        name, value = _ALIASES.get(given, given), _plain_numbers(value)
        if name in _DELIVERY or name in _BUDGETS or value in (None, "", [], {}, *_NEUTRAL.get(name, ())):
            continue
        if name in _UNORDERED:
            items = {_digest(item): item for item in (value if isinstance(value, list) else [value])}
            value = [items[digest] for digest in sorted(items)]
        settings[name] = value
    if settings.get("temperature") == 0:
        for name in _IDLE_WHEN_GREEDY:
            settings.pop(name, None)
    return settings


def _plain_numbers(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {str(name): _plain_numbers(item) for name, item in value.items()}
    return [_plain_numbers(item) for item in value] if isinstance(value, list) else value
