"""SGLang, through its native /generate."""

from __future__ import annotations

import json
from collections.abc import Generator, Sequence
from typing import Any

from prefix_ledger.core.errors import EngineFault, UsageError
from prefix_ledger.engines.interface import Progress
from prefix_ledger.engines.servers.base import Card, Piece, PretrainedServer, find_card, stream_seed
from prefix_ledger.engines.servers.endpoint import Endpoint

# The scheduler refuses an input this near the end of the context, so a call cut there could not continue.
_RESERVED_TOKENS = 6


class Sglang(PretrainedServer):
    kind = "sglang"

    def __init__(self, endpoint: Endpoint, model: str, cards: Sequence[Card]) -> None:
        super().__init__(endpoint, model, cards)
        self._card = find_card(model, cards)
        info, drafts = self._info("server_info"), 0
        if "EAGLE" in (info.get("speculative_algorithm") or ""):  # its drafts take the places of output tokens
            tree = info["speculative_eagle_topk"] * info["speculative_num_steps"]
            drafts = max(tree, info["speculative_num_draft_tokens"])
        # The scheduler's own limit on an input is lower where the KV pool is smaller than the context.
        usable = self.context_length - max(_RESERVED_TOKENS, drafts + 1)
        self.context_length = min(usable, info.get("max_req_input_len") or usable)

    def _info(self, name: str) -> Any:
        """Older servers have these routes under `get_`, and a router may have neither."""
        for path in (f"/{name}", f"/get_{name}"):
            try:
                return self.endpoint.ask_patiently(path)
            except UsageError as error:
                if error.details.get("status") not in (404, 405):
                    raise
        return {}

    def _identify(self, card: Card) -> str:
        """A card's `root` is only the served name, which other weights can have too."""
        path = None if self._first_release else self._info("model_info").get("model_path")
        return f"{self.kind}:{path}" if path else super()._identify(card)

    def _loaded_from(self, card: Card) -> str | None:
        info = self._info("model_info")
        return str(info.get("tokenizer_path") or info.get("model_path") or "")

    def _follow_first_release(self) -> None:
        super()._follow_first_release()
        self.identity = self._identify(self._card)

    def find_what_continues(self) -> frozenset[str]:
        return super().find_what_continues() - {"repetition_penalty"}  # here it counts only what a request generates

    def stream(self, progress: Progress) -> Generator[Piece]:
        prompt = list(progress.context)
        sampling = {**self._plain_sampling(progress), "max_new_tokens": progress.remaining}
        if progress.temperature:
            sampling["sampling_seed"] = stream_seed(progress)
        if (schema := progress.request.json_schema) is not None:
            sampling["json_schema"] = json.dumps(schema)
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True, "return_logprob": True}
        seen = 0
        for event in self.endpoint.events("/generate", body):
            meta = event["meta_info"]
            finish = meta.get("finish_reason") or {}
            if finish and finish["type"] not in ("stop", "length"):
                raise self.endpoint.failure(finish.get("status_code"), str(finish.get("message")))
            if finish.get("matched") == "NaN happened":
                raise EngineFault("The model gave a log-probability that is NaN.", {"request": progress.key})
            self._check_prompt_length(len(prompt), meta["prompt_tokens"])
            entries = self._new_entries(meta, seen)
            seen += len(entries)
            tokens = self._pair([entry[1] for entry in entries], [entry[0] for entry in entries])
            yield Piece(tokens, finish.get("type") == "stop", finish.get("matched"))

    def _new_entries(self, meta: dict[str, Any], seen: int) -> list[Any]:
        """An event lists every [log-probability, id, text] so far, or on some servers only the new ones."""
        entries: list[Any] = meta.get("output_token_logprobs") or []
        total = meta.get("output_token_logprobs_length", len(entries))
        new = entries[seen:total] if len(entries) >= total else entries
        if seen + len(new) != total or total < meta["completion_tokens"]:
            raise EngineFault(f"The engine at {self.endpoint.url} did not give a log-probability for every token.")
        return new
