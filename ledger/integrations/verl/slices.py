"""Generation for the agent loops. verl's servers answer only when a request ends, so a call is asked for in slices."""

from __future__ import annotations

import asyncio
from collections import Counter
from functools import partial
from typing import Any

from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_max_position_embeddings

from prefix_ledger import AsyncCall
from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.verl.session import current

_BUDGETS = ("max_tokens", "max_new_tokens")
# With any other setting, such as a penalty or a stop string, slices could give other tokens than one request.
_SLICEABLE = {"temperature", "top_p", "top_k", "min_p", "logprobs", "stop_token_ids", "ignore_eos"}
_MEDIA = ("image_data", "video_data", "audio_data")
_SECONDS_AFTER_AN_ABORT = 1.0  # as in verl's own client


def _can_be_sliced(sampling: dict[str, Any]) -> bool:
    return all(name in _SLICEABLE or (name, value) == ("repetition_penalty", 1) for name, value in sampling.items())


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
        self.counts["reused_tokens"] += call.tokens
        preempted = 0
        if not call.done:
            ask = partial(self._request, request_id, **options)
            with session.guarded():
                preempted = await self._continue(call, ask, list(prompt_ids), sampling, ends, session.weight_version)
        versions = [version for _, _, version in call.result.spans] or [session.weight_version]
        return TokenOutput(
            token_ids=call.result.ids,
            log_probs=call.result.logprobs if sampling.get("logprobs") else None,
            stop_reason="completed",
            num_preempted=preempted,
            extra_fields={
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

    async def _continue(
        self, call: AsyncCall, ask: Any, prompt_ids: list[int], sampling: dict[str, Any], ends: list[int], version: int
    ) -> int:
        """Generates the rest and seals it. It returns how often the server preempted it."""
        stops, preempted = {*ends, *(sampling.get("stop_token_ids") or ())}, 0
        while not call.done:
            asked = min(self._slice_tokens, call.remaining) if _can_be_sliced(sampling) else call.remaining
            settings = {**{name: call.sampling[name] for name in sampling}, "max_tokens": asked}
            output = await ask(prompt_ids=prompt_ids + call.ids, sampling_params=settings)
            ids, reported = output.token_ids, output.extra_fields.get("global_steps")
            if ids:
                # A call can move to a replica that has yet to get the newest weights.
                made_by = max([version if reported is None else reported, *(span[2] for span in call.spans[-1:])])
                call.append(
                    ids, output.log_probs if sampling.get("logprobs") else [0.0] * len(ids), weight_version=made_by
                )
            self.counts["generated_tokens"] += len(ids)
            preempted += output.num_preempted or 0
            aborted = output.stop_reason in ("aborted", "abort")
            # vLLM's server says "completed" both when the call has ended and when the slice is full.
            if output.stop_reason == "stop" or (not aborted and len(ids) < asked) or (ids and ids[-1] in stops):
                await call.seal("stop")
            elif not call.remaining:
                await call.seal("length")
            elif aborted:
                await asyncio.sleep(_SECONDS_AFTER_AN_ABORT)
        return preempted
