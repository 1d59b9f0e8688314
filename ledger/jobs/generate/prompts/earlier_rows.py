"""How earlier releases read a row. A job keeps the rules that it began with, so that OUT has one kind of prompt."""

from __future__ import annotations

from typing import Any

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts.files import Row
from prefix_ledger.jobs.generate.prompts.rows import Prompt, RowReader, checked_id


class FirstReleaseReader(RowReader):
    """0.1.0 took `id`, `prompt` and `messages` as they are, and nothing else."""

    ids_must_differ = True

    def read(self, row: Row, index: int) -> Prompt:
        record = {"prompt": row.value} if isinstance(row.value, str) else row.value
        fields = (
            {name.strip().lower(): value for name, value in record.items()} | record if isinstance(record, dict) else {}
        )
        if not (content := fields.get("prompt") or fields.get("messages")):
            raise UsageError("it needs `prompt` or `messages`")
        return Prompt(row.place, index if fields.get("id") is None else checked_id(fields["id"], "id"), content)


class SecondReleaseReader(RowReader):
    """0.2.0 sent no choices, passages or `function`, and read every request as one of OpenAI's."""

    completes_questions = False

    def _as_openai(self, field: str, request: dict[str, Any]) -> dict[str, Any]:
        return request

    def _take_functions(self, fields: dict[str, Any]) -> None:
        pass
