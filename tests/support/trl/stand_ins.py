"""What `AsyncGRPOTrainer` needs a GPU for: its attention kernel, and the transfer of weights to vLLM."""

from itertools import pairwise
from types import SimpleNamespace

import torch
from trl.generation import weight_transfer
from trl.trainer import async_grpo_trainer


def _attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """As FlashAttention's `flash_attn_varlen_func`, whose causal mask is aligned at the bottom right."""
    outputs = []
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (each[slice(*span)].transpose(0, 1) for each, span in [(query, queries), (key, keys), (value, keys)])
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True)
        outputs.append(attended.transpose(0, 1))
    return torch.cat(outputs)


def install():
    """The server is still paused and resumed at each sync, and keeps its first weights."""
    async_grpo_trainer._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=_attention)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None  # for a metric, it asks CUDA for the device's name
    weight_transfer.is_vllm_available = lambda **_: True
    weight_transfer.WeightTransferClient.init_weight_transfer = lambda _: None
    weight_transfer.WeightTransferClient.send_weights = lambda _, weights: list(weights)
