"""The tools of one batch, made to answer as they did before a crash. An environment's methods have a state."""

from __future__ import annotations

import asyncio
import base64
import io
import json
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from prefix_ledger.integrations.trl.batch import Batch
from prefix_ledger.layer.randomness import own_randomness

_MOST_THREADS = 4096  # each running async tool has one, started on demand
_PNG = "prefix_ledger_png"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


class _Failed(Exception):
    """What a tool raised, now or before a crash. TRL shows its text to the model."""


def _outcome(function: Callable[[], object]) -> Any:
    """TRL passes on a list as it is, and anything else as text."""
    try:
        answer = function()
    except Exception as error:
        return {"error": str(error)}
    return {"answer": list(map(_packed, answer)) if isinstance(answer, list) else str(answer)}


def _packed(block: Any) -> Any:
    """A block of content may hold one of Pillow's images. PNG keeps each pixel, and a processor wants RGB anyway."""
    image: Any = block.get("image") if isinstance(block, dict) else None
    if not hasattr(image, "getbands"):
        return block
    (image if image.mode in _PNG_MODES else image.convert("RGB")).save(file := io.BytesIO(), "PNG", compress_level=1)
    return {**block, "image": None, _PNG: base64.b64encode(file.getvalue()).decode()}


def _unpacked(block: Any) -> Any:
    if not (isinstance(block, dict) and _PNG in block):
        return block
    from PIL import Image

    image = Image.open(io.BytesIO(base64.b64decode(block[_PNG])), formats=["PNG"])
    return {name: value for name, value in block.items() if name != _PNG} | {"image": image}


class Tools:
    def __init__(self, trainer: Any, batch: Batch) -> None:
        self._trainer, self._batch = trainer, batch
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "prefix-ledger-tool")

    @contextmanager
    def installed(self) -> Iterator[None]:
        """TRL makes these tables anew for each batch."""
        trainer = self._trainer
        for row, episode in enumerate(self._batch.episodes):
            episode.answers = "environment"  # as format 2 named the result, whose tools count from 1
            episode.next_name("tool")
            for table, ask in (trainer._sync_tool_dicts[row], self._ask), (trainer._async_tool_dicts[row], self._await):
                table.update({name: partial(ask, row, tool) for name, tool in table.items()})
        with self._threads:
            yield

    def _ask(self, row: int, tool: Callable[..., object], /, **arguments: object) -> object:
        name = self._batch.episodes[row].next_name("tool")

        def run() -> object:
            with own_randomness(self._batch.seed(name, row), self._trainer.args.device):
                return tool(**arguments)

        return self._answer(row, name, tool, run)

    def _await(self, row: int, tool: Callable[..., Any], /, **arguments: object) -> Awaitable[object]:
        name, loop = self._batch.episodes[row].next_name("tool"), self._trainer.async_loop

        def run() -> object:
            return asyncio.run_coroutine_threadsafe(tool(**arguments), loop).result()

        async def answer() -> object:
            return await loop.run_in_executor(self._threads, self._answer, row, name, tool, run)

        return answer()

    def _answer(self, row: int, name: str, tool: Callable[..., object], run: Callable[[], object]) -> object:
        batch, episode = self._batch, self._batch.episodes[row]
        if row in batch.stored:
            results = batch.stored[row].results
            outcome = json.loads(results[name] if name in results else results.get(episode.answers, b"{}"))
            if name not in results:
                batch.has_departed |= name not in outcome
                outcome = outcome.get(name, {"answer": ""})
        else:
            has_state = tool not in self._trainer._standalone_tools
            outcome = episode.tool(partial(_outcome, run), has_state=has_state, name=name)
        if "error" in outcome:
            raise _Failed(outcome["error"])
        answer = outcome["answer"]
        return list(map(_unpacked, answer)) if isinstance(answer, list) else answer
