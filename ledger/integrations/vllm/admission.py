"""What the front end does before a request goes to the engine, where a bad token would fail every request."""

from __future__ import annotations

import asyncio
import copy
import hashlib
from typing import Any

from vllm.sampling_params import RequestOutputKind
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from prefix_ledger.integrations.vllm import engine_core
from prefix_ledger.integrations.vllm.call import Call, Refused, Saved

# By the grammar's back end, since the older vLLM's manager keeps to the first one that it is asked for.
_grammars: dict[str, Any] = {}


def can_serve(config: Any) -> bool:
    """Not if answers hold more than tokens, are not made from left to right, or come from someone else's runner."""
    model, parallel = config.model_config, config.parallel_config
    has_more = model.return_sampling_mask or config.aux_output_config.enable_return_routed_experts
    is_usual = model.runner_type == "generate" and not model.is_diffusion and not model.is_encoder_decoder
    has_own_runner = str(parallel.worker_cls).startswith("vllm.")
    return is_usual and has_own_runner and not has_more and parallel.distributed_executor_backend != "external_launcher"


def resumes_seed(config: Any) -> bool:
    """V2 derives each draw from the seed and the token's position. With speculation, it depends on the drafts too."""
    return getattr(config, "use_v2_model_runner", True) and config.speculative_config is None


def for_engine(params: Any, saved: Saved) -> Any:
    """The route's settings, changed so that the engine gives each token as it is made, with its log-probability."""
    params = copy.copy(params)
    params.output_kind, params.logprobs, params.flat_logprobs = RequestOutputKind.DELTA, 0, False
    if saved.ids:
        params.stop = []  # vLLM's own matching would not see the saved text, so `outputs` does it alone
    params.detokenize = bool(params.stop)
    return params


async def admit(call: Call, config: Any, request: Any) -> None:
    """Checks what was saved, and puts it in `request`, which is complete and about to be sent to the engine."""
    saved, params, model = call.saved, request.sampling_params, config.model_config
    if request.prompt_embeds is not None:
        raise Refused("A request with prompt embeddings cannot be continued.")
    if saved.prompt is not None and saved.prompt != request.prompt_token_ids:
        if request.mm_features:
            raise Refused("The saved prompt is not this request's, and it has more than text.")
        _check_ids("prompt", saved.prompt, model)
        if len(saved.prompt) >= model.max_model_len:
            raise Refused("The saved prompt fills the model's context.")
        request.prompt_token_ids = saved.prompt
        params.max_tokens = min(params.max_tokens, model.max_model_len - len(saved.prompt))
        params.min_tokens = min(params.min_tokens, params.max_tokens)
    call.prompt = request.prompt_token_ids
    if not saved.ids:
        return
    _check_ids("answer", saved.ids, model)
    if len(saved.ids) >= min(params.max_tokens, model.max_model_len - len(call.prompt)):
        raise Refused("The saved answer is already as long as this request allows.")
    if not {params.eos_token_id, *(params.stop_token_ids or ())}.isdisjoint(saved.ids):
        raise Refused("The saved answer has a token that ends it.")
    if params.structured_outputs is not None:
        await _check_grammar(config, request, saved.ids)
    if params.seed is not None and not resumes_seed(config):
        # This runner would start its draws over, and the rest of the answer would share the noise of its beginning.
        digest = hashlib.blake2b(f"{params.seed} {len(saved.ids)}".encode(), digest_size=7).digest()
        params.seed = int.from_bytes(digest)
    engine_core.attach_ids(params, saved.ids)


def _check_ids(name: str, ids: list[int], model: Any) -> None:
    if min(ids) < 0 or max(ids) >= model.get_vocab_size():
        raise Refused(f"The saved {name} has an id that is not in this model's vocabulary.")


async def _check_grammar(config: Any, sent: Any, ids: list[int]) -> None:
    """Does here, in threads, what the engine will do."""
    backend = sent.sampling_params.structured_outputs._backend

    def begin() -> Any:
        if backend not in _grammars:
            _grammars[backend] = StructuredOutputManager(config)
        request = Request.from_engine_core_request(sent, None)
        _grammars[backend].grammar_init(request)
        return engine_core.advance_grammar(_grammars[backend], sent, request, ids)

    try:
        await asyncio.wrap_future(await asyncio.to_thread(begin))
    except engine_core.RejectedByGrammar as error:
        raise Refused(str(error)) from None
