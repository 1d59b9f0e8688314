"""Every change that the plug-in makes to vLLM. Each runs once for a request, and none for a step or a token."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import wraps
from typing import Any

from prefix_ledger.integrations.vllm import admission, engine_core, outputs
from prefix_ledger.integrations.vllm.call import CURRENT, PROTOCOL
from prefix_ledger.integrations.vllm.expectations import HTTP_APP, V1_RUNNER, is_in_use

Original = Callable[..., Any]


def _add_middleware(original: Original, args: Any, app: Any, *rest: Any, **named: Any) -> None:
    from prefix_ledger.integrations.vllm.middleware import Middleware

    # The first to be added is the innermost, so the server's authentication and its owner's middleware come before it.
    app.add_middleware(Middleware)
    original(args, app, *rest, **named)


def _generate(original: Original, self: Any, prompt: Any, sampling_params: Any, *rest: Any, **named: Any) -> Any:
    if (call := CURRENT.get()) is None:
        return original(self, prompt, sampling_params, *rest, **named)
    call.start(sampling_params)
    from_engine = original(self, prompt, admission.for_engine(sampling_params, call.saved), *rest, **named)
    return outputs.whole_answer(call, from_engine, sampling_params, self.renderer.tokenizer)


async def _add_request(original: Original, self: Any, request: Any, *rest: Any, **named: Any) -> Any:
    if (call := CURRENT.get()) is not None:
        await admission.admit(call, self.vllm_config, request)
    return await original(self, request, *rest, **named)


def _preprocess_add_request(original: Original, self: Any, request: Any, *rest: Any, **named: Any) -> Any:
    result = original(self, request, *rest, **named)
    if saved := engine_core.saved_ids(request.sampling_params):
        engine_core.resume(self.structured_output_manager, request, result[0], saved)
    return result


def _init_v1_state(original: Original, self: Any) -> None:
    """The V1 runner takes every new request to have no output. V2 is sent the output by the scheduler."""
    original(self)
    if saved := engine_core.saved_ids(self.sampling_params):
        self.output_token_ids = saved


def _patch(owner: str, name: str, replacement: Original) -> None:
    if not is_in_use(owner.partition(":")[0]):
        return
    target = pkgutil.resolve_name(owner)
    original = getattr(target, name)
    if not hasattr(original, "is_prefix_ledger"):  # vLLM may load a plug-in twice

        @wraps(original)
        def patched(*args: Any, **named: Any) -> Any:
            return replacement(original, *args, **named)

        patched.__dict__["is_prefix_ledger"] = True
        setattr(target, name, patched)


def install() -> None:
    _patch(HTTP_APP, "init_entrypoints_middleware", _add_middleware)
    _patch("vllm.v1.engine.async_llm:AsyncLLM", "generate", _generate)
    _patch("vllm.v1.engine.async_llm:AsyncLLM", "_add_request", _add_request)
    _patch("vllm.v1.engine.core:EngineCore", "preprocess_add_request", _preprocess_add_request)
    _patch(f"{V1_RUNNER}:CachedRequestState", "__post_init__", _init_v1_state)
    setattr(pkgutil.resolve_name("vllm.v1.engine.core:EngineCore"), engine_core.HANDSHAKE, lambda self: PROTOCOL)
