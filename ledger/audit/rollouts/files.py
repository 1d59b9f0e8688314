"""Writing rows as Parquet or JSON Lines."""

from __future__ import annotations

import base64
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from prefix_ledger.audit.admin.export_format import compressing
from prefix_ledger.audit.rollouts.contents import Row
from prefix_ledger.core.errors import UsageError
from prefix_ledger.runtime.extras import require
from prefix_ledger.runtime.groups import in_groups
from prefix_ledger.runtime.whole_files import holds_something, written_whole

_JSON_LINES = tuple(f".jsonl{packing}" for packing in ("", ".gz", ".zst", ".xz", ".bz2"))
# Rows are turned into Arrow's compact form a few at a time, and written in larger groups, which read faster.
_VALUES_A_BATCH = 2**18
_BYTES_A_GROUP = 32 * 2**20
_BYTES_SAMPLED = 2**20  # every reader of JSON Lines looks at least this far for the columns' types


def check_destination(path: Path) -> None:
    """Refuses a name of no known format, or one that is taken, since the store may no longer have that file's rows."""
    if path.name.lower().endswith(".parquet"):
        require("parquet", "pyarrow", by="Parquet")
    elif not path.name.lower().endswith(_JSON_LINES):
        raise UsageError(f"the name of {path} must end in .parquet, {', '.join(_JSON_LINES)}")
    if holds_something(path):
        raise UsageError(f"{path} exists, and may hold rollouts that have since been deleted. Choose another name.")


def write_rows(rows: Iterator[Row], path: Path) -> bool:
    """Writes the file whole. If there are no rows, it makes no file and returns False."""
    first = next(rows, None)
    if first is None:
        return False
    flat = map(_flat, chain([first], rows))
    with written_whole(path, lambda draft: check_destination(path)) as draft:
        if path.name.lower().endswith(".parquet"):
            _write_parquet(flat, list(first), draft)
        else:
            with compressing(draft, path.suffix.lower()) as lines:
                _write_lines(flat, lines, path.parent)
    return True


def _spell_bytes(value: bytes) -> dict[str, str]:
    try:
        return {"utf8": value.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


_as_json: Callable[[Any], str] = json.JSONEncoder(separators=(",", ":"), default=_spell_bytes).encode


def _flat(row: Row) -> Row:
    """These columns differ in shape from row to row, which no table's column may, so they are JSON in a string."""
    return row | {
        name: _as_json(row[name]) for name in ("results", "meta", "request", "answer") if row.get(name) is not None
    }


def json_line(row: Row) -> str:
    if not math.isfinite(sum(row["logprobs"])):  # JSON has no such numbers
        row = {**row, "logprobs": [each if math.isfinite(each) else None for each in row["logprobs"]]}
    return _as_json(row) + "\n"


def _write_lines(rows: Iterable[Row], file: IO[bytes], scratch: Path) -> None:
    """Keeps the order, except that a row moves to the top if it is the first to show a column's type, and comes late.

    Readers guess the types from the first rows. Where a column is null in all of those, `datasets` fails, and DuckDB
    takes it for null in every row and says nothing.
    """
    typed: set[str] = set()
    with TemporaryFile(dir=scratch) as others:
        for row in rows:
            shown = [name for name in row.keys() - typed if _shows_its_type(row[name])]
            typed.update(shown)
            is_late = shown and others.tell() > _BYTES_SAMPLED
            (file if is_late else others).write(json_line(row).encode())
        others.seek(0)
        shutil.copyfileobj(others, file)


def _shows_its_type(value: Any) -> bool:
    return any(map(_shows_its_type, value)) if isinstance(value, list) else value is not None


def _write_parquet(rows: Iterable[Row], columns: list[str], file: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    types = {
        **dict.fromkeys(("prompt_token_ids", "token_ids", "weight_versions"), pa.list_(pa.int64())),
        **dict.fromkeys(("prompt_tokens", "first_token", "batch", "ended"), pa.int64()),
        **dict.fromkeys(("rolled_back", "partial"), pa.bool_()),
        "logprobs": pa.list_(pa.float64()),
    }
    schema = pa.schema([(name, types.get(name, pa.string())) for name in columns])
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        batches = (pa.RecordBatch.from_pylist(some, schema) for some in in_groups(rows, _VALUES_A_BATCH, _values))
        for group in in_groups(batches, _BYTES_A_GROUP, lambda batch: batch.nbytes):
            writer.write_table(pa.Table.from_batches(group))


def _values(row: Row) -> int:
    """Estimates how many Python objects a row holds."""
    texts = sum(len(value) for value in row.values() if isinstance(value, str))
    return int(64 + row["prompt_tokens"] + 3 * len(row["token_ids"]) + texts // 32)
