"""The choices of a multiple-choice question, in the ways that data sets keep them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts.chats import as_text, from_json_text, is_gap
from prefix_ledger.jobs.generate.prompts.files import plain_name

LISTS = ("choices", "options", "answer_choices")
_STEMS = ("", "option_", "option", "choice_", "choice", "answer_", "op")
# A, B, C, or option_a, option_b, or choice1, choice2, and so on.
_COLUMNS = [
    *([stem + letter for letter in ascii_lowercase] for stem in _STEMS),
    *([f"{stem}{first + number}" for number in range(26)] for stem in _STEMS[1:5] for first in (0, 1)),
]
_EARLY_COLUMNS = frozenset(name for names in _COLUMNS for name in names[:3])
_LABEL = re.compile(r"\(?([A-Za-z])\s?[.):]")

Choices = list[tuple[str, str]]


class Found(NamedTuple):
    """The fields that have a row's choices, and each choice with its label, or None if their form is unknown."""

    names: list[str]
    choices: Choices | None

    def are_in(self, prompt: str, *, by_label: bool) -> bool:
        """A mere question may name them all, as "Which is larger, 2 or 3?" does, and still lack their labels."""
        if not self.choices:
            return False
        return _are_listed_in(prompt, self.choices) or (
            not by_label and all(each in prompt for _, each in self.choices)
        )

    def lines_for(self, question: str, record: dict[str, Any]) -> str | None:
        """None if these may be something else, as `a` and `b` are beside "What is 3 + 4?"."""
        if len(self.names[0]) == 1:
            has_four = "d" in map(plain_name, record)
            if not has_four or ("A" not in record and self.are_in(question, by_label=False)):
                return None
        return listed(self.choices) if self.choices else None


def find(fields: dict[str, Any]) -> Found | None:
    if name := next((name for name in LISTS if fields.get(name)), None):
        return Found([name], labelled(fields[name]))
    if _EARLY_COLUMNS.isdisjoint(fields):
        return None
    for names in _COLUMNS:
        if names[0].endswith("0") and names[0] not in fields:  # they are counted from 1
            continue
        # A cell may be empty, but a lone column `a`, or `a` and `x`, mean something else.
        if sum(name in fields for name in names[:3]) > 1:
            end = next((at for at in range(3, 26) if not fields.keys() & names[at : at + 2]), 26)
            found = {name: label for name, label in zip(names[:end], ascii_uppercase, strict=False) if name in fields}
            return Found([*found], _as_choices((label, fields[name]) for name, label in found.items()))
    return None


def labelled(value: Any) -> Choices | None:
    with suppress(UsageError):  # a table keeps a list as JSON
        value = from_json_text(value, "")
    match value:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            pairs = [*zip(labels, texts, strict=True)]
        case dict() if all(len(label) == 1 for label in value):
            pairs = [*value.items()]
        case list() if all(isinstance(each, dict) and each.keys() >= {"label", "text"} for each in value):
            pairs = [(each["label"], each["text"]) for each in value]
        case list() if len(value) <= len(ascii_uppercase):
            pairs = [*zip(ascii_uppercase, value, strict=False)]
            openings = [_LABEL.match(str(text)) for _, text in pairs]
            if all(opening and opening[1].upper() == pair[0] for opening, pair in zip(openings, pairs, strict=True)):
                pairs = [(label, _LABEL.sub("", str(text), count=1).lstrip()) for label, text in pairs]
        case _:
            return None
    if any(isinstance(text, dict | list) for _, text in pairs):
        return None
    return _as_choices(pairs)


def _as_choices(pairs: Iterable[tuple[Any, Any]]) -> Choices:
    return [(str(label), as_text(text)) for label, text in pairs if not is_gap(text)]


def listed(choices: Choices) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices)


def _are_listed_in(question: str, choices: Choices) -> bool:
    question = " ".join(question.split())
    for label, text in choices:
        ends = (found.end() for found in re.finditer(rf"(?<!\w){re.escape(label)} ?[.):\]] ?", question, re.IGNORECASE))
        if not any(question.startswith(" ".join(text.split()), end) for end in ends):
            return False
    return True
