"""What the plug-in relies on inside vLLM. It is checked before anything is patched."""

from __future__ import annotations

import inspect
import pkgutil
import re
import sys
from importlib.util import find_spec

# A signature does not show what a method does, so the newest release is listed only after the tests have run on it.
OLDEST, NEWEST = (0, 32), (0, 36)

HTTP_APP = "vllm.entrypoints.launchers.app"
V1_RUNNER = "vllm.v1.worker.gpu_input_batch"

# The parameters that each function must begin with. The first five are patched, and the others are only called.
SIGNATURES = {
    f"{HTTP_APP}:init_entrypoints_middleware": "args app",
    "vllm.v1.engine.async_llm:AsyncLLM.generate": "self prompt sampling_params request_id",
    "vllm.v1.engine.async_llm:AsyncLLM._add_request": "self request",
    "vllm.v1.engine.core:EngineCore.preprocess_add_request": "self request",
    f"{V1_RUNNER}:CachedRequestState.__post_init__": "self",
    "vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async": "self method",
    "vllm.v1.engine.detokenizer:IncrementalDetokenizer.from_new_request": "tokenizer request",
    "vllm.v1.engine.detokenizer:IncrementalDetokenizer.update": "self new_token_ids stop_terminated",
    "vllm.v1.engine.detokenizer:IncrementalDetokenizer.get_next_output_text": "self finished delta",
    "vllm.v1.engine.logprobs:LogprobsProcessor.from_new_request": "tokenizer request",
    "vllm.v1.engine.logprobs:LogprobsProcessor._update_sample_logprobs": "self logprobs_lists",
    "vllm.v1.request:Request.from_engine_core_request": "request block_hasher",
    "vllm.v1.request:Request.append_output_token_ids": "self token_ids",
    "vllm.v1.structured_output:StructuredOutputManager.grammar_init": "self request",
    "vllm.v1.structured_output:StructuredOutputManager.accept_tokens": "self request new_token_ids",
    "vllm.v1.structured_output.request:StructuredOutputRequest": "params _grammar reasoning_ended",
}


def is_in_use(module: str) -> bool:
    """A process that has not imported the HTTP server does not run it, and the newest vLLM has no V1 runner."""
    if module == HTTP_APP:
        return module in sys.modules
    return module != V1_RUNNER or find_spec("vllm.v1.worker.gpu_model_runner") is not None


def find_surprise() -> str | None:
    """The first way in which this vLLM is not one that the plug-in knows."""
    from vllm import __version__

    if not OLDEST <= tuple(map(int, re.findall(r"\d+", __version__)[:2])) <= NEWEST:
        return f"it knows vLLM {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and this is {__version__}"
    for name, expected in SIGNATURES.items():
        if not is_in_use(name.partition(":")[0]):
            continue
        try:
            found = " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except (ImportError, AttributeError):
            return f"this vLLM has no {name}"
        if not f"{found} ".startswith(f"{expected} "):
            return f"{name} has other parameters in this vLLM"
    return None
