"""`--template`: a prompt that is built from a row's fields."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from string import Formatter
from typing import Any

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts import choices
from prefix_ledger.jobs.generate.prompts.chats import as_passage, from_json_text
from prefix_ledger.jobs.generate.prompts.files import plain_name

_FIELD = re.compile(r"(\w[\w .-]{0,63})((?:\[[\w -]{1,64}\])*)")
_BRACES = "Write a field as {question} or {choices[0]}, and a brace that is text as {{ or }}"


def template_text(given: str) -> str:
    """Of what the command line has: the template, or the name of its file."""
    if "{" not in given:
        try:
            return Path(given).read_text("utf-8-sig").removesuffix("\n")
        except (OSError, ValueError):
            raise UsageError("--template takes a text with a field such as {question}, or its file in UTF-8") from None
    if re.search(r"\\n[a-z]", given):
        raise UsageError(
            r"--template has \n before a small letter, which may be a line break or LaTeX. Put it in a file"
        )
    return given.replace(r"\n", "\n")


class RowTemplate:
    """The syntax is that of `str.format`, which itself would let a template reach any attribute of a value."""

    def __init__(self, text: str) -> None:
        self._pieces: list[tuple[str, list[str]]] = []
        try:
            for before, field, spec, conversion in Formatter().parse(text):
                found = _FIELD.fullmatch((field or "").strip())
                if field is not None and (found is None or spec or conversion):
                    raise ValueError
                self._pieces.append(
                    (before, [plain_name(found[1]), *re.findall(r"\[(.*?)\]", found[2])] if found else [])
                )
        except ValueError:
            raise UsageError(f"--template has braces that name no field. {_BRACES}") from None
        self.names = tuple(dict.fromkeys(path[0] for _, path in self._pieces if path))
        if not self.names:
            raise UsageError(f"--template names no field, so every prompt would be the same. {_BRACES}")

    def fill(self, fields: dict[str, Any]) -> str:
        """An empty field gives no text."""
        return "".join(before + (_text(fields, path) if path else "") for before, path in self._pieces)


def _text(fields: dict[str, Any], path: list[str]) -> str:
    value = fields.get(path[0])
    for key in path[1:]:
        with suppress(UsageError):  # a table keeps a list or an object as JSON
            value = from_json_text(value, "")
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            raise UsageError(f"its `{path[0]}` has no [{key}], which --template names")
    if path[-1] in choices.LISTS and (labelled := choices.labelled(value)):
        return choices.listed(labelled)
    return "" if value is None else as_passage(value)
