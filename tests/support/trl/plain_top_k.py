"""For vLLM's `--worker-extension-cls`. Triton's interpreter cannot run its kernel for top-k, so it uses its other."""

from vllm.v1.sample.ops import topk_topp_sampler

topk_topp_sampler.HAS_TRITON = False


class Extension:
    pass
