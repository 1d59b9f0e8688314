"""How far two runs drift apart from rounding alone and from a real change, and what the sketch of their weights costs.

It needs only torch and NumPy, and uses a GPU if there is one. Every run trains on the same batches, as a redo does.
"""

from __future__ import annotations

import copy
import statistics
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Bench, in_turn, report, timed
from benchmarks.jobs._llama import SEVEN_BILLION, SMOLLM2_135M, Llama, Shape
from prefix_ledger.client.sketch import drift, local_sketch, same_weights

_SMALL, _TINY = Shape(4, 256, 768, 4, 2, 4096), Shape(1, 32, 64, 2, 1, 64)
_PRECISIONS = ("fp32", "bf16 autocast", "pure bf16")


class Settings(NamedTuple):
    precision: str
    rate: float = 1e-6
    micro_batches: int = 1
    threads: int = 1
    sign: int = 1
    plain_attention: bool = False


class Batch(NamedTuple):
    tokens: Tensor
    advantages: Tensor
    prompt: int
    """How many tokens of each sequence are left out of the loss."""


class Trainer:
    """A policy gradient with AdamW. It takes over the model that it is given."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        torch.set_num_threads(settings.threads)
        self.model, self._settings = model.to(torch.bfloat16 if settings.precision == "pure bf16" else None), settings
        self._optimizer = torch.optim.AdamW(model.parameters(), settings.rate, weight_decay=0, fused=True)

    def step(self, batch: Batch) -> None:
        settings, device = self._settings, batch.tokens.device.type
        parts = (each.chunk(settings.micro_batches) for each in (batch.tokens, batch.advantages))
        for tokens, advantages in zip(*parts, strict=True):
            with (
                torch.autocast(device, torch.bfloat16, enabled=settings.precision == "bf16 autocast"),
                sdpa_kernel(SDPBackend.MATH) if settings.plain_attention else nullcontext(),
            ):
                logits = self.model(tokens[:, :-1])[0][:, batch.prompt - 1 :]
            logprobs = logits.float().log_softmax(-1).gather(-1, tokens[:, batch.prompt :, None])
            (-settings.sign * (logprobs.mean((1, 2)) * advantages).sum() / len(batch.tokens)).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()


def _batches(tokens: Tensor, steps: int, prompt: int = 1) -> list[Batch]:
    rewards = torch.randn(len(tokens), device=tokens.device).chunk(steps)
    pairs = zip(tokens.chunk(steps), rewards, strict=True)
    return [Batch(sequences, (reward - reward.mean()) / reward.std(), prompt) for sequences, reward in pairs]


def _random_batches(shape: Shape, steps: int, sequences: int, length: int, device: str) -> list[Batch]:
    """A few tokens are common and most are rare, as in text."""
    ranks = shape.vocabulary ** torch.rand(steps * sequences, length + 1, device=device)
    return _batches(ranks.long() - 1, steps)


def _sketches(model: nn.Module, settings: Settings, batches: list[Batch]) -> Iterator[np.ndarray]:
    """Before the first step, and after each."""
    trainer = Trainer(copy.deepcopy(model), settings)
    yield local_sketch(trainer.model)
    for batch in batches:
        trainer.step(batch)
        yield local_sketch(trainer.model)


def _drifts(model: nn.Module, first: Settings, batches: list[Batch], *, brief: bool = False) -> None:
    """Each figure's samples are the steps. `brief` leaves out the identical run, and stops real changes at once."""
    origin, *recorded = _sketches(model, first, batches)
    if same_weights(origin, recorded[0]):
        raise RuntimeError("a step of training did not change the sketch")
    equal = {} if brief else {"the same settings": first}
    equal["other micro-batches"] = first._replace(micro_batches=2 if brief else 4)
    equal["another attention kernel"] = first._replace(plain_attention=True)
    if batches[0].tokens.device.type == "cpu":
        equal["other threads"] = first._replace(threads=2)
    changed = {
        "1.2 times the learning rate": first._replace(rate=1.2 * first.rate),
        "twice the learning rate": first._replace(rate=2 * first.rate),
        "the loss negated": first._replace(sign=-1),
    }
    for what, second in (equal | changed).items():
        _, *again = _sketches(model, second, batches[:1] if brief and what in changed else batches)
        drifts = [drift(now, then, origin) for now, then in zip(again, recorded, strict=False)]
        detail = f"{drifts[0]:.2g} after step 1, {drifts[-1]:.2g} after step {len(drifts)}"
        report(f"Drift in {first.precision} at {first.rate:g}, with {what}", drifts, "of the distance moved", detail)


def _cost(model: nn.Module, settings: Settings, batch: Batch, rounds: int) -> None:
    trainer = Trainer(model, settings)
    steps, sketches = in_turn(
        rounds, lambda: timed(lambda: trainer.step(batch)), lambda: timed(lambda: local_sketch(model))
    )
    millions, tokens = sum(each.numel() for each in model.parameters()) / 1e6, batch.tokens[:, 1:].numel()
    report(
        f"A sketch of {millions:,.0f} million parameters, against a step of {tokens:,} tokens in {settings.precision}",
        [100 * sketch / step for sketch, step in zip(sketches, steps, strict=True)],
        "%",
        f"{1000 * statistics.median(sketches):,.1f} ms against {1000 * statistics.median(steps):,.0f} ms",
    )


def _pretrained(name: str, steps: int, device: str) -> None:
    """Trains on the model's own samples. The batches are small, so that a CPU is done in minutes."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    prompt = AutoTokenizer.from_pretrained(name)("Once upon a time", return_tensors="pt").to(device)
    tokens = model.generate(
        **prompt, do_sample=True, min_new_tokens=16, max_new_tokens=16, num_return_sequences=4 * steps
    )
    for precision in "pure bf16", "bf16 autocast":
        _drifts(model, Settings(precision), _batches(tokens, steps, prompt.input_ids.shape[1]), brief=True)


def run(bench: Bench) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps, rounds = bench.size((50, 7), (2, 1))
    if bench.pretrained:
        _pretrained(bench.pretrained, steps, device)
        return
    shape, length = bench.size((SMOLLM2_135M, 256) if device == "cuda" else (_SMALL, 32), (_TINY, 4))
    with torch.device(device):
        model = Llama(shape)
    batches = _random_batches(shape, steps, 16, length, device)
    for rate in (1e-6, 1e-5) if device == "cuda" and not bench.tiny else (1e-6,):
        for precision in _PRECISIONS:
            _drifts(model, Settings(precision, rate), batches)

    [batch] = _random_batches(shape, 1, bench.size(64, 4), 4 * length, device)
    for precision in _PRECISIONS[1:]:
        _cost(model, Settings(precision, micro_batches=4), batch, rounds)
    # Its weights, their gradients and AdamW's two moments take 53 GiB.
    if device == "cuda" and not bench.tiny and torch.cuda.get_device_properties(0).total_memory > 75 * 2**30:
        with torch.device(device):
            model = Llama(SEVEN_BILLION)
        [batch] = _random_batches(SEVEN_BILLION, 1, 32, 2048, device)
        _cost(model, Settings("pure bf16", micro_batches=32), batch, 3)
