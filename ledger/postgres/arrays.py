"""Many values as one parameter. Building the array literals with a JSON encoder keeps the loop out of Python."""

from __future__ import annotations

from collections.abc import Collection

from pydantic_core import to_json


def array_literal(values: Collection[object]) -> str:
    """A PostgreSQL array of numbers, flags, nulls or text.

    JSON and PostgreSQL quote text alike but for control characters, which validation keeps out of every name and key,
    and which JSON documents have only as escapes.
    """
    return "{" + to_json(values)[1:-1].decode() + "}"


def unnested(name: str, kind: str) -> str:
    """The values of the parameter `name`, a row each. Arrays among them must be literals already."""
    return f"unnest(%({name})s::text[])::{kind}" if kind.endswith("[]") else f"unnest(%({name})s::{kind}[])"


def placed(value: str, kind: str) -> str:
    """Any number may be a position that a draft has made up, and the server then puts the real one in its place."""
    return f"ledger_state.placed({value})" if kind == "bigint" else value


def json_text(value: object) -> str:
    return to_json(value).decode()
