"""Generation for the agent loops. verl's servers answer only when a request ends, so a call is asked for in slices."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any

from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_max_position_embeddings

from prefix_ledger import AsyncCall, Retry
from prefix_ledger.engines import Interrupted, Rest, Source, Tokens, continue_call
from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.verl.session import current

_BUDGETS = ("max_tokens", "max_new_tokens")
_MEDIA = ("image_data", "video_data", "audio_data")
_SPECULATION = ("spec_num_draft_tokens", "spec_num_accepted_tokens", "spec_num_verify_steps")
_SGLANG_RESERVES = 6  # it refuses an input that reaches into so many last places of its context


class Slices(Source):
    """verl's servers, for one call. `version` is that of the weights, unless a server says."""

    allows_nan = True  # verl takes them as its servers give them
    retry = Retry(math.inf, 1.0, 1.0)  # servers abort their requests at each update of the weights, however many

    def __init__(self, ask: Callable[..., Awaitable[Any]], call: AsyncCall, version: int) -> None:
        self._ask, self._call, self._version = ask, call, version

    async def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        settings: dict[str, Any] = {**rest.sampling, "max_tokens": rest.max_tokens}
        stops = {*settings.pop("eos_token_id"), *(settings.get("stop_token_ids") or ())}
        has_logprobs = settings.get("logprobs")
        output = await self._ask(prompt_ids=rest.ids, sampling_params=settings)
        ids, said, extra = output.token_ids, output.stop_reason, output.extra_fields
        aborted = said in ("aborted", "abort")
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
            counts={name: int(extra[name]) for name in _SPECULATION if name in extra}
            | ({"num_preempted": output.num_preempted} if output.num_preempted else {}),
        )
        raise Interrupted("it aborted the request")


def _end_ids(model_config: Any) -> list[int]:
    ids = getattr(model_config.generation_config, "eos_token_id", None)
    return sorted({model_config.tokenizer.eos_token_id, *(ids if isinstance(ids, list) else [ids])} - {None})


class SlicingClient:
    """It stands between the agent loops and verl's own client. `counts` has the tokens reused and generated."""

    def __init__(self, client: Any, rollout_config: Any, model_config: Any, slice_tokens: int) -> None:
        self._client, self._config, self._slice_tokens = client, rollout_config, slice_tokens
        self._end_ids = _end_ids(model_config)
        self._context = rollout_config.max_model_len or get_max_position_embeddings(model_config.hf_config)
        self._is_asynchronous = isinstance(client, FullyAsyncLLMServerClient)
        # That client would keep an aborted request's tokens to itself, and not say which weights made which.
        self._request = partial(LLMServerClient.generate, client) if self._is_asynchronous else client.generate
        mtp = getattr(rollout_config, "mtp", None)
        self._speculates = bool(mtp and mtp.enable and mtp.enable_rollout)
        self.counts: Counter[str] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_client"), name)

    async def generate(
        self, request_id: str, *, prompt_ids: list[int], sampling_params: dict[str, Any], **options: Any
    ) -> Any:
        if (session := current.get()) is None:
            whole = {"prompt_ids": prompt_ids, "sampling_params": sampling_params}
            return await self._client.generate(request_id, **whole, **options)
        sampling = {name: value for name, value in sampling_params.items() if name not in _BUDGETS}
        ends = [] if sampling.get("ignore_eos", self._config.ignore_eos) else self._end_ids
        with session.guarded():
            if any(options.get(kind) for kind in _MEDIA):
                raise UsageError("prefix-ledger's plug-in for verl cannot keep rollouts with images, video or audio")
            call = await session.rollout.call(
                session.next_name("turn"),
                prompt_ids,
                {**sampling, "eos_token_id": ends, "origin": session.origin},
                max_tokens=self._budget(len(prompt_ids), sampling_params),
                weight_version=session.weight_version,
                on_mismatch="restart",
            )
        source = Slices(partial(self._request, request_id, **options), call, session.weight_version)
        source.slice_tokens, reused = self._slice_tokens, call.tokens
        if getattr(self._config, "name", None) == "sglang":
            source.longest_input = self._context - _SGLANG_RESERVES - 1
        with session.guarded():
            counts = (await continue_call(call, prompt_ids, source, labels=("origin",))).meta or {}
        self.counts.update(reused_tokens=reused, generated_tokens=call.tokens - reused)
        versions = [version for _, _, version in call.result.spans] or [session.weight_version]
        return TokenOutput(
            token_ids=call.result.ids,
            log_probs=call.result.logprobs if sampling.get("logprobs") else None,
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
        return max(int(min(budget, self._context - prompt_tokens)), 1)
