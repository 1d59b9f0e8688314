"""Real vLLM servers, started as TRL needs them."""

from pathlib import Path

from tests.support.engines.vllm_server import Vllm

_OPTIONS = ("--logprobs-mode=processed_logprobs", "--kv-cache-memory-bytes=100000000", "--max-model-len=2048")


def plain(model, folder):
    return Vllm(model, folder / "log", *_OPTIONS)


def with_adapters(model, folder):
    """TRL really sends it each adapter, as a folder. That needs no GPU."""
    options = ("--enable-lora", "--max-lora-rank=8", "--max-loras=3", "--dtype=bfloat16")
    return Vllm(model, folder / "log", *_OPTIONS, *options, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"})


def with_candidate_sets(model, folder):
    options = ("--return-sampling-mask", "--worker-extension-cls=plain_top_k.Extension")
    server = Vllm(model, folder / "log", *_OPTIONS, *options, v2=True)
    server._environment["PYTHONPATH"] += f":{Path(__file__).parent}"
    return server
