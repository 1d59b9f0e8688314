"""A Hugging Face causal language model, run in this process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from prefix_ledger.core.errors import EngineFault, UsageError
from prefix_ledger.engines.interface import Engine, Output, Running
from prefix_ledger.engines.kv_batch import Batch, Decoder
from prefix_ledger.engines.noise import penalised, sample, truncated
from prefix_ledger.engines.pretrained import PretrainedTokenizer, loading


class TransformersEngine(Engine):
    """Each step gives every request one token."""

    continues = frozenset({"seed", "stop", "repetition_penalty"})

    def __init__(
        self, model: Any, *, capacity: int, threads: int | None = None, device: str | None = None, tokenizer: Any = None
    ) -> None:
        """`model` is a name, a folder, or a loaded model, which is used in place with its weights of the moment."""
        if isinstance(model, str | PathLike):
            name, network = str(model), None
        elif not isinstance(model, torch.nn.Module):
            raise UsageError(f"The model must be a name, a folder or a transformers model, not {type(model).__name__}.")
        elif device is not None:
            raise UsageError("A model that is already loaded stays on its device, so leave `device` out.")
        else:
            # PEFT puts its adapters inside the base model, and its own `forward` hides the arguments.
            loaded: Any = model
            network = loaded.get_base_model() if hasattr(loaded, "get_base_model") else loaded
            name = network.name_or_path
        pretrained = PretrainedTokenizer(name, network, tokenizer)
        super().__init__(pretrained, capacity)
        if pretrained.config.is_encoder_decoder:
            raise UsageError(f"The model {name!r} is an encoder-decoder. Only causal language models are supported.")
        if threads is not None:
            torch.set_num_threads(threads)
        if network is None:
            network = _load(name, device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._decoder = Decoder(network)
        self._vocabulary = self._decoder.model.get_input_embeddings().weight.shape[0]
        self._batches: list[Batch] = []
        self._gone: set[Running] = set()

    def _start(self, progress: Running) -> None:
        if min(progress.context) < 0 or max(progress.context) >= self._vocabulary:
            raise UsageError(f"The request has a token id outside the model's vocabulary of {self._vocabulary}.")
        self._batches.append(Batch(self._decoder, progress))

    def _stop(self, progress: Running) -> None:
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
        with _evaluating(self._decoder.model):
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
            logits = logits.float()
            distributions = logits.log_softmax(-1).cpu().numpy()
        outputs = []
        for index, (row, logprobs) in enumerate(zip(rows, distributions, strict=True)):
            request, scores = row.request, logprobs
            if request.repetition_penalty != 1:
                scores = penalised(logits[index].cpu().numpy(), row.context, request.repetition_penalty)
            scores = truncated(scores, row.temperature, request.top_k, request.top_p, request.min_p)
            token = sample(scores, row.temperature, row.seed, row.position)
            try:
                outputs.append(row.advance(token, float(logprobs[token])))
            except EngineFault as fault:
                fault.details["request"] = row.key
                self._fail(row, fault)
        return outputs


@contextmanager
def _evaluating(network: Any) -> Iterator[None]:
    """A trainer's model has dropout on, and with gradient checkpointing no cache. It gets its mode back."""
    training = [module for module in network.modules() if module.training] if network.training else []
    for module in training:
        module.training = False
    try:
        # Not inference mode: a buffer that a model makes in that mode cannot be used in training afterwards.
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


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
