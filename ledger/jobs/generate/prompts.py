"""A job's prompts, read once and kept in a nameless file: they cost little memory, and cannot change under it."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from array import array
from collections.abc import Iterable
from pathlib import Path

from prefix_ledger.engines import Tokenizer
from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompt_file import Prompt, read_prompts


class Prompts:
    """`digest` covers the ids, the contents and their order, and nothing of how the file was saved."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends, self._lines = array("Q", [0]), array("Q")
        try:
            self.digest = self._keep(read_prompts(path))
        except OSError as error:
            raise UsageError(f"cannot copy the prompts to {tempfile.gettempdir()}: {error.strerror}") from None

    def _keep(self, prompts: Iterable[Prompt]) -> str:
        digest = hashlib.sha256()
        for prompt in prompts:
            data = json.dumps([prompt.id, prompt.content]).encode()
            digest.update(json.dumps([prompt.id, prompt.content], sort_keys=True).encode())
            self._ends.append(self._ends[-1] + self._spool.write(data))
            self._lines.append(prompt.line)
        self._spool.flush()
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Prompt:
        start, end = self._ends[index], self._ends[index + 1]
        return Prompt(self._lines[index], *json.loads(os.pread(self._spool.fileno(), end - start, start)))

    def encode(self, index: int, tokenizer: Tokenizer) -> list[int]:
        prompt = self[index]
        try:
            return tokenizer.encode(prompt.content)
        except UsageError as error:
            raise UsageError(f"{self._path}, line {prompt.line}: {error}") from None

    def close(self) -> None:
        self._spool.close()
