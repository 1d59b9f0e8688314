"""Rows that share a forward pass and a KV cache, which they join and leave without the others being recomputed."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from prefix_ledger.engines.interface import Running

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class Decoder:
    """A causal language model, and how its `forward` wants to be called."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.arguments = frozenset(inspect.signature(model.forward).parameters)
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self.arguments), None)
        self.shares_cache = self._can_pad()

    def _can_pad(self) -> bool:
        """Padding is harmless only where the state is plain keys and values, and positions can be given."""
        stateful = getattr(self.model, "_is_stateful", False) or not self.model._supports_default_dynamic_cache()
        if stateful or self.cache_argument is None or "position_ids" not in self.arguments:
            return False
        layers = DynamicCache(config=self.model.config).layers
        return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


class Batch:
    """Padded on the left, so that every row's newest token is in the last column."""

    def __init__(self, decoder: Decoder, row: Running) -> None:
        self.rows = [row]
        self._decoder = decoder
        # Without a config the cache keeps every layer whole, and the model's mask applies any sliding window.
        self._cache: Any = DynamicCache() if decoder.shares_cache else None
        self._cached = 0

    def forward(self) -> torch.Tensor:
        """Feed the tokens that the cache lacks, and give each row's logits for its next token."""
        decoder, device = self._decoder, self._decoder.model.device
        lengths = [len(row.context) for row in self.rows]
        width = max(lengths)
        fresh = width - self._cached
        positions = torch.arange(-width, 0, device=device) + torch.tensor(lengths, device=device)[:, None]
        inputs = {
            "input_ids": torch.tensor([row.context[-fresh:] for row in self.rows], device=device),
            "attention_mask": (positions >= 0).long() if decoder.shares_cache else None,
            "position_ids": positions[:, -fresh:],
            "logits_to_keep": 1,
            "use_cache": True,
            decoder.cache_argument: self._cache,
        }
        result = decoder.model(**{name: inputs[name] for name in decoder.arguments if name in inputs})
        self._cache = result.get(decoder.cache_argument)
        self._cached = 0 if self._cache is None else width
        logits: torch.Tensor = result.logits[:, -1]
        return logits

    def absorb(self, others: Sequence[Batch]) -> None:
        """Take over the rows of batches that have each had a forward pass."""
        batches = [self, *others]
        width = max(batch._cached for batch in batches)

        def stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat([pad(tensor, (0, 0, width - tensor.shape[-2], 0)) for tensor in tensors])

        for index, layer in self._filled_layers():
            layer.keys = stacked([batch._cache.layers[index].keys for batch in batches])
            layer.values = stacked([batch._cache.layers[index].values for batch in batches])
        self.rows = [row for batch in batches for row in batch.rows]
        self._cached = width

    def drop(self, gone: set[Running]) -> None:
        """Remove rows, and the columns that only they used."""
        kept = [index for index, row in enumerate(self.rows) if row not in gone]
        if len(kept) == len(self.rows):
            return
        self.rows = [self.rows[index] for index in kept]
        if self.rows:
            # Each row's newest token was sampled after the last pass, so it is not in the cache yet.
            self._cached = max(len(row.context) for row in self.rows) - 1
            for _, layer in self._filled_layers():
                layer.keys = layer.keys[kept, :, -self._cached :]
                layer.values = layer.values[kept, :, -self._cached :]

    def _filled_layers(self) -> list[tuple[int, Any]]:
        return [(index, layer) for index, layer in enumerate(self._cache.layers) if layer.get_seq_length()]
