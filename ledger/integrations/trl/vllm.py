"""Generation by vLLM, on a server or in the trainer's process. TRL still sends it the weights."""

from __future__ import annotations

import itertools
import logging
from collections.abc import AsyncGenerator, Callable, Collection
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import cache, partial
from typing import Any, ClassVar
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import torch

from prefix_ledger.engines import Rest, Tokens
from prefix_ledger.engines.loop import finish
from prefix_ledger.engines.servers.connection import Connection
from prefix_ledger.engines.servers.vllm import (
    INTERRUPTIONS,
    SILENCE_SECONDS,
    VllmSource,
)
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl import candidates
from prefix_ledger.integrations.trl.ranks import from_main, spans_machines
from prefix_ledger.integrations.trl.turn import Backend, Row, Sigterm

_GLANCE_SECONDS = 0.1
_OURS = ("n", "seed", "logprobs", "max_tokens")
_NOT_FOR_VLLM = ("eos_token_id", candidates.WIDTH)
_WITH_CANDIDATES = frozenset(["repetition_penalty", candidates.WIDTH])
_GENERATE = "/inference/v1/generate"
_OF_THIS_MACHINE = ("0.0.0.0", "127.0.0.1", "localhost", "::", "::1")  # the first is TRL's default

_log = logging.getLogger("prefix_ledger")


def vllm_backend(trainer: Any) -> Backend | None:
    """None where TRL's own requests must be made, whose answers are then kept whole."""
    generation = trainer.vllm_generation
    if getattr(generation, "return_sampling_mask", False) and _width(generation) is None:
        return None
    if trainer.vllm_mode == "colocate":
        return _Colocated(trainer, generation.llm.llm_engine.model_config.max_model_len)
    url: str = from_main(lambda: generation.vllm_client.base_url)
    if urlsplit(url).hostname in _OF_THIS_MACHINE and spans_machines():
        if trainer.accelerator.is_main_process:
            _warn_of_a_local_address(url)
        return None
    return None if trainer._is_vlm else _Served(trainer, url)


@cache
def _warn_of_a_local_address(url: str) -> None:
    _log.warning(
        "only the first machine can reach vLLM at %s, so a turn is kept only once the whole batch has finished it. "
        "Give vllm_server_base_url an address that all machines can reach",
        url,
    )


def _width(generation: Any) -> int | None:
    return candidates.width_for(generation.generation_kwargs.get("top_k", generation.top_k))


class TrlVllm(VllmSource):
    allows_nan = True  # TRL leaves such a token out of its importance sampling, and trains on
    gives_candidates = False

    @property
    def continues(self) -> frozenset[str]:  # type: ignore[override]
        return _WITH_CANDIDATES if self.gives_candidates else super().continues

    def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        return self._stream_with_candidates(rest) if self.gives_candidates else super().stream(rest)

    def _stream_with_candidates(self, rest: Rest) -> AsyncGenerator[Tokens]:
        """Only this route of vLLM's gives them."""
        width = rest.sampling[candidates.WIDTH]
        sampling = {name: value for name, value in rest.sampling.items() if name not in _NOT_FOR_VLLM}
        sampling = {"seed": rest.seed, **sampling, "max_tokens": rest.max_tokens, "logprobs": self.top}
        body = {
            "model": self.model,
            **self.fields(),
            "token_ids": rest.ids,
            "sampling_params": sampling,
            "stream": True,
        }

        def arrays_of(choice: dict[str, Any]) -> dict[str, Any]:
            arrays = candidates.as_arrays(choice["token_ids"], choice["sampling_mask"], width)
            return arrays | (self._top_arrays(_tops_of(choice)) if self.top else {})

        return self._streamed(_GENERATE, body, rest, arrays_of)


def _tops_of(choice: dict[str, Any]) -> list[dict[str, float]]:
    """As /v1/completions gives them. Before vLLM 0.32, this route named a token in the same way."""
    places = (place["top_logprobs"] for place in choice["logprobs"]["content"])
    return [{str(each.get("token_id", each.get("token"))): each["logprob"] for each in top} for top in places]


class _Vllm:
    continues: Collection[str] = ()

    def __init__(self, trainer: Any, context_length: int) -> None:
        self._trainer, self._context_length = trainer, context_length
        self._vllm = vllm = trainer.vllm_generation
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        asked = {**{name: getattr(vllm, name) for name in names}, **vllm.generation_kwargs}
        if vllm.structured_outputs_regex is not None:
            asked["structured_outputs"] = {"regex": vllm.structured_outputs_regex}
        self._max_tokens: int = asked.get("max_tokens", vllm.max_completion_length)
        self.sampling = {name: value for name, value in asked.items() if name not in _OURS and value is not None}
        self.sampling["eos_token_id"] = list(trainer.eos_token_ids)
        if getattr(vllm, "return_sampling_mask", False):
            self.sampling[candidates.WIDTH] = _width(vllm)

    def budget(self, prompt_ids: list[int]) -> int:
        return max(min(self._max_tokens, self._context_length - len(prompt_ids)), 1)


class _Served(_Vllm):
    """Each process streams its own calls, where TRL would send them all through the first."""

    # There is a new back end for each batch, and connecting asks the server what it can continue.
    _connected: ClassVar[WeakKeyDictionary[Any, tuple[Connection, TrlVllm, str]]] = WeakKeyDictionary()

    def __init__(self, trainer: Any, url: str) -> None:
        if (generation := trainer.vllm_generation) not in self._connected:
            connection = Connection(url, timeout=SILENCE_SECONDS)
            source = connection.run(TrlVllm.connect(connection.endpoint))
            self._connected[generation] = connection, source, source.model
        self._connection, self._source, self._model = self._connected[generation]
        super().__init__(trainer, self._source.context_length)
        self._source.gives_candidates = candidates.WIDTH in self.sampling
        self.continues = self._source.continues

    def generate(self, rows: list[Row], stock: Callable[[], object], sigterm: Sigterm) -> None:
        trainer = self._trainer
        if trainer._last_loaded_step != trainer.state.global_step:
            self._vllm.sync_weights()
            trainer._last_loaded_step = trainer.state.global_step
            trainer.accelerator.wait_for_everyone()
        # From TRL 1.21, the server has each sync of an adapter under a new name.
        self._source.model = from_main(lambda: getattr(self._vllm, "lora_name", None)) or self._model
        streams = {self._connection.submit(finish(self._source, row.progress)) for row in rows if not row.call.done}
        try:
            while streams:
                ended, streams = wait(streams, _GLANCE_SECONDS, FIRST_EXCEPTION)
                for stream in ended:
                    stream.result()
                sigterm.let_through()
        finally:
            for stream in streams:
                stream.cancel()


class _Colocated(_Vllm):
    """TRL wakes the engine and builds the requests. Stepping it ourselves shows the tokens as they come."""

    _numbers = itertools.count()

    def generate(self, rows: list[Row], stock: Callable[[], object], sigterm: Sigterm) -> None:
        with replaced(self._vllm.llm, "generate", partial(self._step_through, rows, sigterm)):
            stock()

    def _step_through(
        self, rows: list[Row], sigterm: Sigterm, prompts: list[dict[str, Any]], sampling_params: Any, **_: object
    ) -> list[Any]:
        from vllm.sampling_params import RequestOutputKind

        # With tensor parallelism, each process of a group gets the prompts of all, and must make the same requests.
        group = [[(rest.prefix, rest.max_tokens, rest.seed) for rest in (row.progress.rest() for row in rows)]]
        place = 0
        if self._vllm.tensor_parallel_size > 1:
            own, group = group[0], group * self._vllm.tensor_parallel_size
            torch.distributed.all_gather_object(group, own, group=self._vllm.tp_group)
            place = torch.distributed.get_rank(self._vllm.tp_group)
        engine, number = self._vllm.llm.llm_engine, next(self._numbers)
        wanted = [(member, index, *each) for member, part in enumerate(group) for index, each in enumerate(part)]
        for prompt, (member, index, saved, remaining, seed) in zip(prompts, wanted, strict=True):
            if remaining:
                params = sampling_params.clone()
                params.max_tokens, params.seed, params.output_kind = remaining, seed, RequestOutputKind.DELTA
                params.min_tokens = max(params.min_tokens - len(saved), 0)
                request = {**prompt, "prompt_token_ids": prompt["prompt_token_ids"] + saved}
                engine.add_request(f"ledger-{number}-{member}-{index}", request, params)
        own_rows = {f"ledger-{number}-{place}-{index}": row.progress for index, row in enumerate(rows)}
        while engine.has_unfinished_requests():
            for output in engine.step():
                if progress := own_rows.get(output.request_id):
                    [new] = output.outputs
                    pairs = zip(new.token_ids, new.logprobs, strict=True)
                    logprobs = [likeliest[token].logprob for token, likeliest in pairs]
                    reason = None if new.finish_reason in INTERRUPTIONS else new.finish_reason
                    tokens = Tokens(list(new.token_ids), logprobs, reason)
                    if tokens.ids and (width := self.sampling.get(candidates.WIDTH)):
                        tokens.arrays = candidates.as_arrays(tokens.ids, new.sampling_mask.token_ids, width)
                    progress.take(tokens, allows_nan=True)
                    if reason and not progress.ending:  # the engine's context is full
                        progress.end(reason)
            sigterm.let_through()
        return []
