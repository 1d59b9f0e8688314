"""Names each epoch of each sample for the gateway. Inspect loads this hook by itself, through an entry point."""

from __future__ import annotations

import hashlib
import json
import os
from contextvars import ContextVar

from inspect_ai.hooks import BeforeModelGenerate, Hooks, SampleStart, hooks

_sample: ContextVar[tuple[int | str, int] | None] = ContextVar("sample", default=None)


@hooks(name="episodes", description="Names each epoch of each sample for `prefix-ledger serve`.")
class Episodes(Hooks):
    def enabled(self) -> bool:
        return "PREFIX_LEDGER_SERVE_RUN" in os.environ

    async def on_sample_start(self, data: SampleStart) -> None:
        _sample.set((data.summary.id, data.summary.epoch))

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        if sample := _sample.get():
            # An eval set keeps its id in its folder of logs, so another folder gets other samples. The name is a digest
            # because an id may be any text, and a judge at another provider is sent the header too.
            name = hashlib.sha256(json.dumps([data.eval_set_id, data.task_name, *sample]).encode()).hexdigest()
            data.config.extra_headers = {"X-Prefix-Ledger-Episode": name, **(data.config.extra_headers or {})}
