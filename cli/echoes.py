"""Errors repeat a wrong argument, which may be a database's URL in the wrong place, or text from anywhere."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from typer.core import TyperGroup

from prefix_ledger.core.errors import UsageError
from prefix_ledger.core.text import printable

_PASSWORD = re.compile(r"://[^/:@]*:(?P<in_url>.+)@|password=[^&\s]+")
_DATABASE_URL = re.compile(r"postgres(ql)?(\+\w+)?://[^/:@]*:.+@")


def refuse_misplaced_url() -> None:
    """Taken for a name, it would be sent to another database, whose log or events might keep the password."""
    for before, argument in pairwise(sys.argv):
        if _DATABASE_URL.match(argument) and before not in ("--url", "--collector-url"):
            raise UsageError("an argument is a database's URL. Give that with --url, or in PREFIX_LEDGER_URL")


def without_passwords(message: str) -> str:
    """Hides those that this program's own arguments hold."""
    for argument in sys.argv[1:]:
        for found in _PASSWORD.finditer(argument):
            if found["in_url"]:
                message = message.replace(f":{found['in_url']}@", ":***@")
            else:
                message = message.replace(found[0], "password=***")
    return message


@contextmanager
def _cleaning_the_parsers_errors() -> Iterator[None]:
    try:
        yield
    except Exception as raised:
        error: Any = raised
        if hasattr(error, "format_message"):  # Their class is Click's, or Typer's private copy of it.
            error.message = "\n".join(map(printable, without_passwords(error.message).split("\n")))
        raise


class CarefulGroup(TyperGroup):
    def make_context(self, *args: Any, **options: Any) -> Any:
        with _cleaning_the_parsers_errors():
            return super().make_context(*args, **options)

    def invoke(self, ctx: Any) -> Any:
        with _cleaning_the_parsers_errors():
            return super().invoke(ctx)
