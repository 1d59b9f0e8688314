"""A Hugging Face causal language model, run in this process."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from prefix_ledger.core.errors import UsageError
from prefix_ledger.engines.interface import Engine, Output, Progress
from prefix_ledger.engines.kv_batch import Batch, Decoder
from prefix_ledger.engines.noise import sample
from prefix_ledger.engines.pretrained import PretrainedTokenizer, loading


class TransformersEngine(Engine):
    """Each step gives every request one token."""

    continues = frozenset({"seed"})

    def __init__(self, model: str, *, capacity: int, threads: int | None = None, device: str | None = None) -> None:
        tokenizer = PretrainedTokenizer(model)
        super().__init__(tokenizer, capacity)
        if tokenizer.config.is_encoder_decoder:
            raise UsageError(f"The model {model!r} is an encoder-decoder. Only causal language models are supported.")
        if threads is not None:
            torch.set_num_threads(threads)
        self._decoder = Decoder(_load(model, device or ("cuda" if torch.cuda.is_available() else "cpu")))
        self._vocabulary = self._decoder.model.get_input_embeddings().weight.shape[0]
        self._batches: list[Batch] = []
        self._gone: set[Progress] = set()

    def _start(self, progress: Progress) -> None:
        if min(progress.context) < 0 or max(progress.context) >= self._vocabulary:
            raise UsageError(f"The request has a token id outside the model's vocabulary of {self._vocabulary}.")
        self._batches.append(Batch(self._decoder, progress))

    def _stop(self, progress: Progress) -> None:
        self._gone.add(progress)
        if not self._running:
            self._batches.clear()
            self._gone.clear()

    def _generate(self) -> list[Output]:
        try:
            return self._advance_all()
        except BaseException:
            # Some rows may have moved past a token that the caller never got, so none may go on.
            for key in list(self._running):
                self.cancel(key)
            raise

    def _advance_all(self) -> list[Output]:
        with torch.inference_mode():
            for batch in self._batches:
                batch.drop(self._gone)
            self._gone.clear()
            self._batches = [batch for batch in self._batches if batch.rows]
            # A new row is still a batch of its own here, so reading its prompt spends nothing on padding.
            logits = torch.cat([batch.forward() for batch in self._batches])
            rows = [row for batch in self._batches for row in batch.rows]
            if self._decoder.shares_cache and len(self._batches) > 1:
                self._batches[0].absorb(self._batches[1:])
                del self._batches[1:]
            distributions = logits.float().log_softmax(-1).cpu().numpy()
        outputs = []
        for row, logprobs in zip(rows, distributions, strict=True):
            token = sample(logprobs, row.temperature, row.seed, row.position)
            outputs.append(row.advance([(token, float(logprobs[token]))]))
        return outputs


def _load(model: str, device: str) -> Any:
    with loading(model):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            model,
            dtype=torch.float32 if torch.device(device).type == "cpu" else "auto",
            trust_remote_code=False,
            output_loading_info=True,
        )
        network, report = loaded
        # transformers fills missing weights at random, differently in each process, and only warns.
        if missing := report["missing_keys"]:
            raise UsageError(f"The model {model!r} lacks {len(missing)} weights that a causal language model needs.")
        return network.to(device).eval()
