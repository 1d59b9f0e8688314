"""vLLM, through /v1/completions with token ids in and out."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from functools import partial

from prefix_ledger.core.errors import EngineFault, UsageError
from prefix_ledger.engines.interface import Progress
from prefix_ledger.engines.servers import seed_probe
from prefix_ledger.engines.servers.base import Piece, PretrainedServer, stream_seed
from prefix_ledger.engines.servers.endpoint import StreamInterrupted


class Vllm(PretrainedServer):
    kind = "vllm"
    _keeps_seed = False

    def find_what_continues(self) -> frozenset[str]:
        ask = partial(self.endpoint.ask_patiently, "/v1/completions")
        # A server may refuse the probe or garble its answer. A real call will then name the cause, if it has the same.
        with suppress(UsageError, EngineFault), self.endpoint.understanding():
            drawn = ask(seed_probe.first_request(self.name))
            self._keeps_seed = seed_probe.resumed_exactly(drawn, ask(seed_probe.second_request(self.name, drawn)))
        return super().find_what_continues().union(["seed"] * self._keeps_seed)

    def stream(self, progress: Progress) -> Generator[Piece]:
        prompt = list(progress.context)
        body = {
            **self._plain_sampling(progress),
            "model": self.name,
            "prompt": prompt,
            "max_tokens": progress.remaining,
            "seed": progress.seed % 2**31 if self._keeps_seed else stream_seed(progress),
            "stream": True,
            "logprobs": 0,
            "return_token_ids": True,
        }
        if (schema := progress.request.json_schema) is not None:
            body["structured_outputs"] = {"json": schema}
        for event in self.endpoint.events("/v1/completions", body):
            # The usage report, which a server can be set to send always, has no choice.
            for choice in event["choices"]:
                reason = choice.get("finish_reason")
                if reason not in (None, "stop", "length"):
                    raise StreamInterrupted("it aborted the request")
                if read := choice.get("prompt_token_ids"):
                    self._check_prompt_length(len(prompt), len(read))
                logprobs = (choice.get("logprobs") or {}).get("token_logprobs", [])
                yield Piece(self._pair(choice.get("token_ids"), logprobs), reason == "stop", choice.get("stop_reason"))
