"""The rows of a Parquet file, as the JSON that they stand for."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from prefix_ledger.errors import UsageError
from prefix_ledger.runtime.extras import require

SUFFIXES = (".parquet", ".pq")


def require_pyarrow() -> None:
    require("parquet", "pyarrow", by="Parquet")


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Any]:
    """pyarrow's reader, whose errors are explained for as long as the block lasts."""
    require_pyarrow()
    import pyarrow
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True)
    except MemoryError:
        raise UsageError("its rows do not fit in memory") from None
    except (pyarrow.ArrowException, OSError, UnicodeError):
        raise UsageError("it is a Parquet file that is damaged or cut short") from None


def rows_of(table: Any) -> Iterator[dict[str, Any]]:
    """A value of Parquet's JSON type is still text in them."""
    for batch in table.iter_batches(batch_size=64, use_threads=False):
        yield from batch.to_pylist()


def json_places(kind: Any) -> Any:
    """Where an Arrow type, or a schema, has JSON: True for here, a list or a dict for further in, None for nowhere.

    `datasets` gives that type to whatever differs in shape from row to row, such as the parameters of tools.
    """
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return True
    if isinstance(kind, pyarrow.Schema | pyarrow.StructType):
        return {field.name: inner for field in kind if (inner := json_places(field.type))} or None
    inner = json_places(kind.value_type) if hasattr(kind, "value_field") else None
    return [inner] if inner else None


def with_json_read(value: Any, places: Any) -> Any:
    if value is None or places is None:
        return value
    if isinstance(places, dict):
        return {name: with_json_read(each, places.get(name)) for name, each in value.items()}
    if isinstance(places, list):
        return [with_json_read(each, places[0]) for each in value]
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise UsageError("a value of the type JSON is not JSON") from None
