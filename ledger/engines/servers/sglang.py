"""SGLang, through its native /generate."""

from __future__ import annotations

import json
from collections.abc import Generator
from typing import Any

from prefix_ledger.core.errors import EngineFault
from prefix_ledger.engines.interface import Progress
from prefix_ledger.engines.servers.base import Piece, PretrainedServer, stream_seed


class Sglang(PretrainedServer):
    kind = "sglang"
    # Its scheduler refuses an input this near the end of the context, so a call cut there could not continue.
    _reserved_tokens = 6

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
