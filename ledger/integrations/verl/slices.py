"""Generation for the agent loops. verl's servers answer only when a request ends, so a call is asked for in slices."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_max_position_embeddings

from prefix_ledger import AsyncCall, AsyncEpisode, Retry
from prefix_ledger.engines import Interrupted, Rest, Source, Tokens, continue_call
from prefix_ledger.errors import UsageError

_BUDGETS = ("max_tokens", "max_new_tokens")
_MEDIA = ("image_data", "video_data", "audio_data")
_SPECULATION = ("spec_num_draft_tokens", "spec_num_accepted_tokens", "spec_num_verify_steps")
_SGLANG_RESERVES = 6  # it refuses an input that reaches into so many last places of its context
_EXPERTS = "routed_experts"


class Playing(NamedTuple):
    """An agent loop's episode. `origin` is a digest of what its calls must share with stored ones, beyond a request."""

    episode: AsyncEpisode
    origin: str
    is_of_format_2: bool = False


# None while verl validates, which is not stored.
current: ContextVar[Playing | None] = ContextVar("prefix_ledger_playing", default=None)


class Slices(Source):
    """verl's servers, for one call. `version` is that of the weights, unless a server says.

    With `routes` they also say which experts each token went through, for a mixture of experts to replay.
    """

    allows_nan = True  # verl takes them as its servers give them
    retry = Retry(math.inf, 1.0, 1.0)  # servers abort their requests at each update of the weights, however many

    def __init__(self, ask: Callable[..., Awaitable[Any]], call: AsyncCall, version: int, routes: bool) -> None:
        self._ask, self._call, self._version, self._routes = ask, call, version, routes

    async def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        settings: dict[str, Any] = {**rest.sampling, "max_tokens": rest.max_tokens}
        stops = {*settings.pop("eos_token_id"), *(settings.get("stop_token_ids") or ())}
        has_logprobs = settings.get("logprobs")
        output = await self._ask(prompt_ids=rest.ids, sampling_params=settings)
        ids, said, extra = output.token_ids, output.stop_reason, output.extra_fields
        aborted = said in ("aborted", "abort")
        experts = np.asarray(output.routed_experts) if ids and output.routed_experts is not None else None
        if aborted and self._routes and experts is None:
            raise Interrupted("it aborted the request")
        # vLLM's server says "completed" both when the call has ended and when the slice is full.
        is_short = not aborted and said != "length" and len(ids) < rest.max_tokens
        reason = "stop" if said == "stop" or is_short or (ids and ids[-1] in stops) else None if aborted else "length"
        version = self._version if extra.get("global_steps") is None else extra["global_steps"]
        yield Tokens(
            ids,
            output.log_probs if has_logprobs and ids else [0.0] * len(ids),
            reason,
            # A call can move to a replica that has yet to get the newest weights.
            weight_version=max([version, *(span[2] for span in self._call.spans[-1:])]),
            # They are for the whole context, less the last token, which the model has not read. So each token is kept
            # with the row that produced it, and what comes before the first one with the prompt.
            arrays=None if experts is None else {_EXPERTS: experts[-len(ids) :]},
            prompt_arrays=None if experts is None or rest.prefix else {_EXPERTS: experts[: -len(ids)]},
            counts={name: int(extra[name]) for name in _SPECULATION if name in extra}
            | ({"num_preempted": output.num_preempted} if output.num_preempted else {}),
        )
        raise Interrupted("it aborted the request")


def _end_ids(model_config: Any) -> list[int]:
    ids = getattr(model_config.generation_config, "eos_token_id", None)
    return sorted({model_config.tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])} - {None})


class SlicingClient:
    """It stands between the agent loops and verl's own client. `counts` has the tokens reused and generated."""

    def __init__(
        self, client: Any, rollout_config: Any, model_config: Any, slice_tokens: int, version: Callable[[], int]
    ) -> None:
        self._client, self._config, self._slice_tokens, self._version = client, rollout_config, slice_tokens, version
        self._end_ids = _end_ids(model_config)
        self._context = rollout_config.max_model_len or get_max_position_embeddings(model_config.hf_config)
        self._is_sglang = rollout_config.name == "sglang"
        self._is_asynchronous = isinstance(client, FullyAsyncLLMServerClient)
        # That client would keep an aborted request's tokens to itself, and not say which weights made which.
        self._request = partial(LLMServerClient.generate, client) if self._is_asynchronous else client.generate
        mtp = rollout_config.mtp
        self._speculates = bool(mtp and mtp.enable and mtp.enable_rollout)
        self.counts: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_client"), name)

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **options: Any
    ) -> Any:
        if (playing := current.get()) is None or sampling_params.get("prompt_logprobs") is not None:  # or it scores
            whole = {"prompt_ids": prompt_ids, "sampling_params": sampling_params}
            return await self._client.generate(request_id, **whole, **options)
        episode, origin, is_of_format_2 = playing
        sampling = {name: value for name, value in sampling_params.items() if name not in _BUDGETS}
        ends = [] if sampling.get("ignore_eos", self._config.ignore_eos) else self._end_ids
        if not (sampling.get("logprobs") or is_of_format_2):
            origin += " with zeros"  # which stand for log-probabilities, and must not be taken for real ones later
        labelled = {**sampling, "eos_token_id": ends, "origin": origin}
        with episode.guarded():
            if any(options.get(kind) for kind in _MEDIA):
                raise UsageError("prefix-ledger's plug-in for verl cannot keep rollouts with images, video or audio")
            call = await episode.call(prompt_ids, labelled, max_tokens=self._budget(len(prompt_ids), sampling_params))
            ask = partial(self._request, request_id, **options)
            source = Slices(ask, call, self._version(), self._config.enable_rollout_routing_replay)
            source.slice_tokens, reused = self._slice_tokens, call.tokens
            source.longest_input = self._context - _SGLANG_RESERVES - 1 if self._is_sglang else None
            result = await continue_call(call, prompt_ids, source, labels=("origin",))
        self.counts.update(reused_tokens=reused, generated_tokens=result.tokens - reused)
        counts, versions = result.meta or {}, [version for _, _, version in result.spans] or [self._version()]
        experts = [each[_EXPERTS] for each in (result.prompt_arrays, result.arrays) if _EXPERTS in each]
        return TokenOutput(
            token_ids=result.ids,
            log_probs=result.logprobs if sampling.get("logprobs") else None,
            routed_experts=np.concatenate(experts) if experts else None,
            stop_reason="completed",
            num_preempted=counts.get("num_preempted", 0),
            extra_fields={
                # verl reports speculation only if every sample of a batch has these.
                **{name: counts.get(name, 0) for name in _SPECULATION if self._speculates},
                "global_steps": versions[-1],
                "min_global_steps": versions[0],
                "max_global_steps": versions[-1],
            },
        )

    def _budget(self, prompt_tokens: int, sampling: dict[str, Any]) -> int:
        """What verl would allow one request. Its server would work that out anew for each slice."""
        budget = self._config.response_length
        if not self._is_asynchronous:
            budget = min(budget, self._config.prompt_length + budget - prompt_tokens)
        budget = next((sampling[name] for name in _BUDGETS if sampling.get(name) is not None), budget)
        return max(int(min(budget, self._context - prompt_tokens - (1 if self._is_sglang else 0))), 1)
