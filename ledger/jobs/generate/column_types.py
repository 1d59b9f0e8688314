"""The Parquet type that holds every value of a column exactly. Where no plain type does, it is Parquet's JSON."""

from __future__ import annotations

import re
from functools import reduce
from typing import Any, TypeAlias

Kind: TypeAlias = "str | list[Kind] | dict[str, Kind] | None"
"""The name of a plain type, a list of one kind, the kinds of an object's fields, or None for only nulls so far."""

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, and UTF-8 cannot
_DEEPEST = 16


def kind_of(value: Any, depth: int = 0) -> Kind:
    match value:
        case None:
            return None
        case bool():
            return "bool"
        case int() if -(2**63) <= value < 2**63:
            return "int" if abs(value) <= 2**53 else "large int"  # which a float cannot hold
        case float():
            return "float"
        case str() if not _SURROGATE.search(value):
            return "text"
        case list() if depth < _DEEPEST:
            item = reduce(merged, (kind_of(each, depth + 1) for each in value), None)
            return "json" if item == "json" else [item]
        case dict() if value and depth < _DEEPEST and not _SURROGATE.search("".join(value)):
            return _object({name: kind_of(each, depth + 1) for name, each in value.items()})
    return "json"


def merged(one: Kind, other: Kind) -> Kind:
    if one is None or other is None:
        return one or other
    if isinstance(one, list) and isinstance(other, list):
        item = merged(one[0], other[0])
        return "json" if item == "json" else [item]
    if isinstance(one, dict) and isinstance(other, dict) and [*one] == [*other]:
        return _object({name: merged(one[name], other[name]) for name in one})
    if isinstance(one, str) and isinstance(other, str):
        if one == other:
            return one
        if {one, other} in ({"int", "float"}, {"int", "large int"}):
            return other if one == "int" else one
    return "json"


def _object(fields: dict[str, Kind]) -> Kind:
    return "json" if "json" in fields.values() else fields


def arrow_type(kind: Kind) -> Any:
    import pyarrow

    if isinstance(kind, list):
        return pyarrow.list_(arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pyarrow.struct([(name, arrow_type(each)) for name, each in kind.items()])
    if kind == "json":
        return pyarrow.json_()
    names = {"bool": "bool", "int": "int64", "large int": "int64", "float": "float64"}
    return pyarrow.type_for_alias(names.get(kind or "", "string"))
