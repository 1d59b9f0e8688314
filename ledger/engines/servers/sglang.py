"""SGLang, through its native /generate."""

from __future__ import annotations

import json
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from prefix_ledger.core.errors import EngineFault, UsageError
from prefix_ledger.engines.servers.base import Card, PretrainedServer, find_card
from prefix_ledger.engines.servers.connection import Connection
from prefix_ledger.engines.source import Rest, Tokens

# The scheduler refuses an input this near the end of the context, so a call cut there could not continue.
_RESERVED_TOKENS = 6


class Sglang(PretrainedServer):
    """Its repetition penalty counts only what one request generates, so it is not among what continues."""

    kind = "sglang"

    def __init__(self, connection: Connection, model: str, cards: Sequence[Card]) -> None:
        super().__init__(connection, model, cards)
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
                return self.connection.ask(path)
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

    async def _stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        endpoint, prompt = self.endpoint, rest.ids
        sampling: dict[str, Any] = {**rest.sampling, "max_new_tokens": rest.max_tokens}
        if sampling.get("temperature"):
            sampling["sampling_seed"] = rest.seed
        if grammar := sampling.pop("structured_outputs", None):
            sampling["json_schema"] = json.dumps(grammar["json"])
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True, "return_logprob": True}
        seen = 0
        async with aclosing(endpoint.events("/generate", body)) as stream:
            async for events in stream:
                for meta in (event["meta_info"] for event in events):
                    finish = meta.get("finish_reason") or {}
                    if finish and finish["type"] not in ("stop", "length"):
                        raise endpoint.failure_in_stream(finish | {"code": finish.get("status_code")})
                    if finish.get("matched") == "NaN happened":
                        raise EngineFault("The model gave a log-probability that is NaN.", {"nan": True})
                    endpoint.check_prompt_length(len(prompt), meta["prompt_tokens"])
                    entries = self._new_entries(meta, seen)
                    seen += len(entries)
                    logprobs = [math.nan if entry[0] is None else entry[0] for entry in entries]
                    yield Tokens([entry[1] for entry in entries], logprobs, finish.get("type"), finish.get("matched"))

    def _new_entries(self, meta: dict[str, Any], seen: int) -> list[Any]:
        """An event lists every [log-probability, id, text] so far, or on some servers only the new ones."""
        entries: list[Any] = meta.get("output_token_logprobs") or []
        total = meta.get("output_token_logprobs_length", len(entries))
        new = entries[seen:total] if len(entries) >= total else entries
        if seen + len(new) != total or total < meta["completion_tokens"]:
            raise EngineFault(f"{self.description} did not give a log-probability for every token.")
        return new
