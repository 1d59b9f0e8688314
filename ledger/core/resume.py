"""The resume rules: which requests are the same, which can be continued from a prefix, and what is left to ask for.

Settings have their OpenAI or vLLM names. docs/reference/resuming.md has the rules as a table.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from prefix_ledger.core import errors
from prefix_ledger.core.digests import canonical_json
from prefix_ledger.core.errors import UsageError
from prefix_ledger.core.rules.checks import mismatch

_BUDGETS = ("max_tokens", "max_new_tokens", "max_completion_tokens", "n_predict")
_MINIMUMS = ("min_tokens", "min_new_tokens")
# Clients pass an engine's own settings inside these. The admission digest has them where they were written.
_NESTS = ("extra_body", "sampling_params", "generation_config", "generation_kwargs")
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
_SEQUENCE_COUNTS = ("n", "best_of", "num_return_sequences", "num_beams", "beam_width")
# A plain request with prompt + prefix cannot rebuild the state that these keep. `repetition_penalty` is not among
# them, because it counts the prompt and the output alike.
_STATEFUL = {
    **dict.fromkeys(("tool_choice", "function_call"), "a forced tool choice"),
    **dict.fromkeys((*_SEQUENCE_COUNTS, "use_beam_search"), "one prefix cannot stand for several sequences"),
    **dict.fromkeys(
        ("thinking_token_budget", "begin_suppress_tokens", "forced_bos_token_id", "exponential_decay_length_penalty"),
        "it counts from the start of the output",
    ),
    **dict.fromkeys(("force_words_ids", "constraints"), "a word that the output must have"),
    **dict.fromkeys(
        ("response_format", "structured_outputs", "structural_tag", "json_schema", "regex", "grammar", "ebnf"),
        "structured output",
    ),
    **dict.fromkeys(("stop", "stop_regex"), "a stop string can straddle the cut"),
    "bad_words": "a bad word can straddle the cut",
    "seed": "the random stream would start over",
    **dict.fromkeys(
        ("presence_penalty", "frequency_penalty", "no_repeat_ngram_size", "dry_multiplier"),
        "a penalty on the output so far",
    ),
    **dict.fromkeys(("mirostat", "logits_processors", "custom_logit_processor"), "a sampler with a state"),
    **dict.fromkeys(("repetition_detection", "watermarking", "vllm_xargs"), "a sampler with a state"),
}
# Every engine draws from the same distribution under these, wherever the prompt ends and the output begins.
_STATELESS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids", "min_tokens", "stop_token_ids"}
    | {"eos_token_id", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize", "cache_salt"}
    | {"spaces_between_special_tokens", "stream_interval", "output_kind", "output_text_buffer_length", "skip_clone"}
    | {"skip_reading_prefix_cache", "flat_logprobs", "model"}
)


class Ending(NamedTuple):
    """How a call ended."""

    finish_reason: str
    stop_reason: str | int | None = None
    reasoning_tokens: int | None = None
    meta: Mapping[str, Any] | None = None


OnMismatch = Literal["auto", "fail", "restart"]
FindEnding = Callable[[list[int]], Ending | None]


@dataclass(frozen=True, slots=True, repr=False)
class Terms:
    """What a call was first asked for, in one spelling."""

    prompt_tokens: int
    prompt_digest: str
    max_tokens: int
    settings: dict[str, Any]
    media: str | None  # a digest of the images or other media that go with the prompt
    admission: str
    in_effect: Sequence[tuple[str, Any]]  # the settings, with those that are nested in others; the last of a name wins

    @classmethod
    def of(
        cls,
        prompt_tokens: int,
        prompt_digest: str,
        max_tokens: int,
        sampling: Mapping[str, Any],
        media: str | None = None,
    ) -> Terms:
        """Refuses all that is wrong here, in the caller's thread: later the call shares a transaction with others."""
        for level in _levels(sampling):
            _check(level, max_tokens)
        settings = _normalised(sampling)
        admission = _digest([prompt_digest, max_tokens, settings, *([media] if media else [])])
        in_effect = [*settings.items(), *_nested(sampling)]
        return cls(prompt_tokens, prompt_digest, max_tokens, settings, media, admission, in_effect)

    def fingerprints(self) -> dict[str, Any]:
        """Enough, in an event, to say later which setting differs. Text and token ids are there as digests only."""
        settings = {
            name: value if isinstance(value, int | float) and "token_id" not in name else _digest(value)[:8]
            for name, value in self.settings.items()
        }
        return {"prompt": self.prompt_digest[:8], "settings": settings} | (
            {"media": self.media[:8]} if self.media else {}
        )

    def differences(self, max_tokens: int, earlier: Mapping[str, Any]) -> dict[str, str]:
        """A few words on each thing that is not as in an earlier `begin`, which had these `fingerprints`."""
        now, found = self.fingerprints(), {}
        if max_tokens != self.max_tokens:
            found["max_tokens"] = f"max_tokens was {max_tokens} and is {self.max_tokens}"
        if not isinstance(earlier.get("settings"), dict):
            return found
        if earlier.get("prompt") != now["prompt"]:
            found["prompt"] = "the prompt has other tokens"
        if earlier.get("media") != now.get("media"):
            found["media"] = "the media differ"
        for name in sorted(earlier["settings"].keys() | now["settings"].keys()):
            old, new = earlier["settings"].get(name), now["settings"].get(name)
            if old != new:
                hidden = isinstance(old, str) or isinstance(new, str)
                old, new = ("the default" if value is None else value for value in (old, new))
                found[name] = f"{name} differs" if hidden else f"{name} was {old} and is {new}"
        return found

    def why_not_continuable(self, continues: Collection[str]) -> str | None:
        """`continues` names the settings that the engine does continue faithfully."""
        return _why_not_continuable(self.in_effect, continues, strict=False)

    def ending_of(self, ids: Sequence[int]) -> Ending | None:
        """How a restored prefix has already ended, if the crash fell between its last token and its seal."""
        return _stop_of(dict(self.in_effect), ids) or (Ending("length") if len(ids) >= self.max_tokens else None)


def can_continue(sampling: Mapping[str, Any], continues: Collection[str], *, strict: bool = True) -> bool:
    """Whether a request with the tokens so far in its prompt goes on as the unbroken one would have.

    `continues` names further settings for which this engine does. If `strict`, an unknown setting counts against it.
    """
    return not _why_not_continuable([*_normalised(sampling).items(), *_nested(sampling)], continues, strict)


def stop_of(sampling: Mapping[str, Any], ids: Sequence[int]) -> Ending | None:
    """The ending of an output whose last token is one that these settings stop at."""
    return _stop_of(_normalised(sampling) | dict(_nested(sampling)), ids)


def _why_not_continuable(settings: Sequence[tuple[str, Any]], continues: Collection[str], strict: bool) -> str | None:
    for name, value in sorted(settings, key=lambda setting: setting[0]):
        cause = "structured output" if name.startswith("guided_") else _STATEFUL.get(name)
        if strict and not cause and value and name not in _STATELESS and name not in _NESTS:
            cause = "it may have a state"
        if cause and name not in continues and not _is_stateless_after_all(name, value):
            return f"not_continuable: {name} ({cause})"
    return None


def _stop_of(settings: Mapping[str, Any], ids: Sequence[int]) -> Ending | None:
    if ids and len(ids) >= settings.get("min_tokens", 0):
        if ids[-1] in settings.get("eos_token_id", ()) and not settings.get("ignore_eos"):
            return Ending("stop")
        if ids[-1] in settings.get("stop_token_ids", ()):
            return Ending("stop", ids[-1])
    return None


class Policy(NamedTuple):
    """What a caller says about continuing, as opposed to what it asks the engine for."""

    weight_version: int = 0
    on_mismatch: OnMismatch = "fail"
    max_staleness: int | None = None
    continues: Collection[str] = ()
    find_ending: FindEnding | None = None


class Left(NamedTuple):
    """What there is of a call already. With a `problem` it conflicts with the request, or cannot be read."""

    ids: Sequence[int] = ()
    oldest_version: int | None = None
    sealed: bool = False
    problem: errors.LedgerError | None = None


class Restart(NamedTuple):
    reason: str


def decide(terms: Terms, policy: Policy, left: Left) -> Restart | Ending | errors.LedgerError | None:
    """Whether to start afresh, seal without the engine, fail, or (None) go on with what is left.

    It is the same whether this process has the tokens in memory or an earlier attempt stored them.
    """
    unfaithful = None if left.sealed else terms.why_not_continuable(policy.continues)
    if problem := left.problem:
        if unfaithful and isinstance(problem, errors.PayloadError):
            return Restart(unfaithful)
        return Restart(f"{problem.code}: {problem.message}"[:1000]) if policy.on_mismatch == "restart" else problem
    if left.sealed or left.oldest_version is None:
        return None
    if stale := why_too_stale(left.oldest_version, policy.weight_version, policy.max_staleness):
        return Restart(stale)
    found = policy.find_ending(list(left.ids)) if policy.find_ending else None
    if found and not isinstance(found, Ending):
        raise UsageError(f"ending must return an Ending or None, not {type(found).__name__}")
    return found or terms.ending_of(left.ids) or (Restart(unfaithful) if unfaithful else None)


class Admitted(Protocol):
    """How a call was first asked for: its `Terms`, or as much of them as the ledger has."""

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def admission(self) -> str: ...


def conflict(call: str, was: Admitted, newest_version: int, now: Terms, weight_version: int) -> errors.Refusal | None:
    """What `consume` would refuse, for a call that takes none. `call` is how to name the call."""
    if was.prompt_tokens != now.prompt_tokens:
        what = f"the prompt of {call} has another length"
        return mismatch(errors.TokenCountMismatch, what, was.prompt_tokens, now.prompt_tokens)
    if was.admission != now.admission:
        differences = now.differences(was.max_tokens, was.fingerprints()) if isinstance(was, Terms) else {}
        return admission_mismatch(call, was.admission, now, differences)
    if weight_version < newest_version:
        return weights_regressed(call, newest_version, weight_version)
    return None


def admission_mismatch(call: str, expected: str, now: Terms, differences: Mapping[str, str]) -> errors.Refusal:
    return errors.AdmissionMismatch(
        f"{call} is not as first asked for: {'; '.join(differences.values()) or 'its prompt or settings differ'}",
        {"expected": expected, "actual": now.admission, "differs": list(differences)},
    )


def weights_regressed(call: str, newest_version: int, weight_version: int) -> errors.Refusal:
    return errors.WeightsRegressed(
        f"{call} has tokens from weight version {newest_version}, newer than {weight_version}",
        {"expected": newest_version, "actual": weight_version},
    )


def why_too_stale(oldest_version: int, weight_version: int, max_staleness: int | None) -> str | None:
    if max_staleness is None or weight_version - oldest_version <= max_staleness:
        return None
    return f"stale: weight version {oldest_version} is more than {max_staleness} behind {weight_version}"


def after_prefix(sampling: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """The settings as they were given, with each budget less the tokens that exist."""
    shrunk = {name: max(sampling[name] - tokens, 0) for name in _BUDGETS + _MINIMUMS if sampling.get(name)}
    nested = {name: after_prefix(sampling[name], tokens) for name in _NESTS if isinstance(sampling.get(name), Mapping)}
    return {**sampling, **shrunk, **nested}


def _levels(sampling: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield sampling
    for name in _NESTS:
        if isinstance(nested := sampling.get(name), Mapping):
            yield from _levels(nested)


def _nested(sampling: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [item for level in list(_levels(sampling))[1:] for item in _normalised(level).items()]


def _check(settings: Mapping[str, Any], max_tokens: int) -> None:
    for name, value in settings.items():
        if not isinstance(name, str):
            raise UsageError("the names of sampling settings must be text")
        if name in _MINIMUMS and not isinstance(value, int | float | None):
            raise UsageError("min_tokens must be a number")
        if name in _BUDGETS and value not in (None, max_tokens):
            raise UsageError("the sampling settings have a token budget that differs from max_tokens")


def _is_stateless_after_all(name: str, value: Any) -> bool:
    if name == "bad_words":
        return all(isinstance(word, list) and len(word) == 1 for word in value)
    if name in _SEQUENCE_COUNTS:
        return bool(value == 1)
    if name in ("use_beam_search", "watermarking"):
        return not value
    return name in ("tool_choice", "function_call") and value in ("none", "auto")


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
