"""Generation by vLLM, on a server or in the trainer's process. TRL still sends it the weights."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Any

import torch

from prefix_ledger import CallResult
from prefix_ledger.engines.servers.endpoint import Endpoint, Patience, StreamInterrupted
from prefix_ledger.errors import EngineUnreachable
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.trl.launch import from_main
from prefix_ledger.integrations.trl.randomness import seed_of
from prefix_ledger.integrations.trl.turn import CONTINUES, Backend, Row, Sigterm

_GLANCE_SECONDS = 0.1
_SILENCE_SECONDS = 3600.0  # a request may wait its turn behind the whole batch
_OURS = ("n", "seed", "logprobs", "max_tokens")
# With any other setting, only the ledger knows whether a call may go on from its tokens.
_PLAIN = {"temperature", "top_p", "top_k", "min_p", "stop_token_ids", "eos_token_id", "row", *CONTINUES}


def vllm_backend(trainer: Any) -> Backend | None:
    """None where TRL needs more than tokens from vLLM, or sends a server more than tokens."""
    if getattr(trainer.vllm_generation, "return_sampling_mask", False):
        return None
    if trainer.vllm_mode == "colocate":
        return _Colocated(trainer, trainer.vllm_generation.llm.llm_engine.model_config.max_model_len)
    return None if trainer._is_vlm else _Served(trainer)


def _request_seed(row: Row) -> int:
    """Some of vLLM's samplers count their draws from the request's start, so one seed would repeat its noise."""
    return seed_of(row.seed, row.call.tokens)


class Server:
    """Any number of threads may stream from it at once. `top` is how many of the likeliest tokens to keep at each."""

    def __init__(self, url: str, top: int = 0) -> None:
        self._top = top
        self._endpoint = Endpoint(url, Patience(timeout=_SILENCE_SECONDS))
        self._closed = False

    def close(self) -> None:
        """Each stream raises at its next token, so that its call is not taken for one that has ended."""
        self._closed = True
        self._endpoint.close()

    def _require_open(self) -> None:
        if self._closed:
            raise EngineUnreachable(f"The connection to {self._endpoint.url} was closed in the middle of a call.")

    def model(self) -> tuple[str, int]:
        """The name and the context length of what it serves."""
        with self._endpoint.understanding():
            card = self._endpoint.ask_patiently("/v1/models")["data"][0]
            return card["id"], card["max_model_len"]

    def stream(self, row: Row, fields: Callable[[], dict[str, Any]], version: Callable[[], int] | None = None) -> None:
        """Appends to the call until it ends. After a broken stream, it asks for the rest."""
        call, failures = row.call, 0
        while call.remaining:
            self._require_open()
            before = call.tokens
            try:
                self._stream_once(row, fields(), version)
            except StreamInterrupted as cause:
                if call.tokens and call.sampling.keys() - _PLAIN:
                    raise EngineUnreachable(f"The engine at {self._endpoint.url} broke off a call: {cause}.") from None
                failures = failures + 1 if call.tokens == before else 1
                time.sleep(self._endpoint.pause_after(failures, 0.0, cause))
            else:
                return

    def _stream_once(self, row: Row, fields: dict[str, Any], version: Callable[[], int] | None) -> None:
        call = row.call
        body = {
            **{name: value for name, value in call.sampling.items() if name not in ("eos_token_id", "row")},
            **fields,
            "prompt": row.prompt_ids + call.ids,
            "max_tokens": call.remaining,
            "seed": _request_seed(row),
            "stream": True,
            "logprobs": self._top,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        with self._endpoint.understanding():
            for event in self._endpoint.events("/v1/completions", body):
                # The usage report, which a server can be set to send always, has no choice.
                for choice in event["choices"]:
                    if ids := choice.get("token_ids"):
                        logprobs = [math.nan if each is None else each for each in choice["logprobs"]["token_logprobs"]]
                        arrays = self._top_arrays(choice["logprobs"]["top_logprobs"]) if self._top else None
                        call.append(ids, logprobs, weight_version=version() if version else None, arrays=arrays)
                    if choice.get("finish_reason") in ("stop", "length"):
                        return
                    self._require_open()
        raise StreamInterrupted("the stream ended before the call did")

    def _top_arrays(self, tops: list[dict[str, float]]) -> dict[str, Any]:
        """vLLM adds the sampled token if it is not among them, so a row has one more place, which may be padding."""
        rows = [[*top.items(), *[("-1", 0.0)] * (self._top + 1 - len(top))] for top in tops]
        return {
            "top_ids": [[int(token.removeprefix("token_id:")) for token, _ in row] for row in rows],
            "top_logprobs": [[float(logprob) for _, logprob in row] for row in rows],
        }


def top_logprobs(result: CallResult) -> list[dict[int, float]] | None:
    if "top_ids" not in result.arrays:
        return None
    rows = map(zip, result.arrays["top_ids"].tolist(), result.arrays["top_logprobs"].tolist())
    return [{token: logprob for token, logprob in row if token >= 0} for row in rows]


class _Vllm:
    def __init__(self, trainer: Any, context_length: int) -> None:
        self._trainer, self._context_length = trainer, context_length
        self._vllm = vllm = trainer.vllm_generation
        self.eos_ids: Collection[int] = trainer.eos_token_ids
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        asked = {**{name: getattr(vllm, name) for name in names}, **vllm.generation_kwargs}
        if vllm.structured_outputs_regex is not None:
            asked["structured_outputs"] = {"regex": vllm.structured_outputs_regex}
        self._max_tokens: int = asked.get("max_tokens", vllm.max_completion_length)
        self.sampling = {name: value for name, value in asked.items() if name not in _OURS and value is not None}
        self.sampling["eos_token_id"] = list(self.eos_ids)

    def budget(self, prompt_ids: list[int]) -> int:
        return max(min(self._max_tokens, self._context_length - len(prompt_ids)), 1)


class _Served(_Vllm):
    """Each process streams its own calls, where TRL would send them all through the first."""

    def __init__(self, trainer: Any) -> None:
        self._url: str = from_main(lambda: trainer.vllm_generation.vllm_client.base_url)
        with closing(Server(self._url)) as server:
            self._model, context_length = server.model()
        super().__init__(trainer, context_length)

    def generate(self, rows: list[Row], stock: Callable[[], object], sigterm: Sigterm) -> None:
        trainer = self._trainer
        if trainer._last_loaded_step != trainer.state.global_step:
            self._vllm.sync_weights()
            trainer._last_loaded_step = trainer.state.global_step
            trainer.accelerator.wait_for_everyone()
        # From TRL 1.21, the server has each sync of an adapter under a new name.
        model = from_main(lambda: getattr(self._vllm, "lora_name", None)) or self._model
        with ThreadPoolExecutor(len(rows) or 1, "prefix-ledger-vllm") as threads, closing(Server(self._url)) as server:
            streams = {threads.submit(server.stream, row, lambda: {"model": model}) for row in rows}
            while streams:
                ended, streams = wait(streams, _GLANCE_SECONDS, FIRST_EXCEPTION)
                for stream in ended:
                    stream.result()
                sigterm.let_through()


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
        group = [[(row.call.ids, row.call.remaining, _request_seed(row)) for row in rows]]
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
        calls = {f"ledger-{number}-{place}-{index}": row.call for index, row in enumerate(rows)}
        while engine.has_unfinished_requests():
            for output in engine.step():
                if call := calls.get(output.request_id):
                    [new] = output.outputs
                    pairs = zip(new.token_ids, new.logprobs, strict=True)
                    call.append(list(new.token_ids), [candidates[token].logprob for token, candidates in pairs])
            sigterm.let_through()
        return []
