"""OUT as Parquet, which cannot be appended to.

So the job writes its lines to a file beside OUT, and turns them into Parquet at its end. Those lines are written in a
form that the Parquet file gives back byte for byte. A job that grows, or has lost its ledger, therefore begins by
getting them back, and goes on as any other does.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from prefix_ledger.errors import LedgerError, UsageError
from prefix_ledger.jobs.generate.column_types import Kind, arrow_type, kind_of, merged
from prefix_ledger.jobs.generate.out_file import LINE_OPENING, explained, set_aside, size_of
from prefix_ledger.jobs.generate.prompts import parquet_rows
from prefix_ledger.jobs.generate.settings import Job
from prefix_ledger.runtime.whole_files import written_whole

_OWN_COLUMNS: dict[str, Kind] = {
    "id": None,
    "sample": "int",
    "text": "text",
    "tokens": "int",
    "token_ids": ["int"],
    "logprobs": ["float"],
    **dict.fromkeys(("finish_reason", "error", "fingerprint"), "text"),
}
_OTHER_FORMAT = re.compile(r"\.(csv|tsv|xlsx?|ods|arrow|feather|avro|orc|pkl|db|sqlite3?|ya?ml|xml|gz|zst|bz2|xz|zip)")
_ROW_GROUP_BYTES = 2**23  # of lines


def as_line(fields: dict[str, Any]) -> bytes:
    """Encodes a result in the one form that a table gives back: columns in order, no nulls, and 2.0 as 2."""
    own = {name: fields[name] for name in _OWN_COLUMNS if name in fields}
    kept = {name: fields[name] for name in sorted(fields) if name not in own and fields[name] is not None}
    return json.dumps(own | _whole({"id": own.get("id"), **kept})).encode() + b"\n"


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _whole(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(_whole, value)]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


@contextmanager
def working_file(job: Job, note: Callable[[str], None]) -> Iterator[Job]:
    """Gives the job to run. If OUT is to be Parquet, that job writes JSON Lines to a file beside it."""
    if _OTHER_FORMAT.fullmatch(suffix := job.out.suffix.lower()) and not size_of(job.out):
        raise UsageError(f"the results cannot be a {suffix} file. Give -o a name that ends with .jsonl or .parquet")
    if suffix not in parquet_rows.SUFFIXES:
        yield job
        return
    if size_of(job.out) and _begins_as_lines(job.out):
        note(f"Warning: {job.out} has JSON Lines, as 0.2.0 wrote under any name, so it goes on in that form")
        yield job
        return
    if job.output_format == "openai":
        raise UsageError("an OpenAI batch's output is JSON Lines. Give -o a name that ends with .jsonl")
    parquet_rows.require_pyarrow()
    table = Path(os.path.realpath(job.out))
    lines, unpacked = table.with_name(f"{table.name}.partial"), 0
    if size_of(table) and not lines.exists():
        with explained(UsageError, job.out), written_whole(lines) as file:
            unpacked = sum(map(file.write, _lines_of(job.out)))
    try:
        yield replace(job, out=lines, parquet=job.out)
    finally:
        if unpacked and _has_just(table, lines):
            lines.unlink()


def publish(job: Job, note: Callable[[str], None]) -> None:
    """Turns the finished file of lines into the Parquet file, and removes it."""
    if job.parquet is None:
        return
    table = Path(os.path.realpath(job.parquet))
    with explained(LedgerError, job.parquet):
        if not _has_just(table, job.out):
            with written_whole(table) as file:
                _write_table(job.out, file)
                if size_of(table) and _bytes_held(table, job.out) is None:
                    note(f"{job.parquet} had something else, which is now in {set_aside(table)}")
        job.out.unlink()


def _begins_as_lines(path: Path) -> bool:
    with explained(UsageError, path), path.open("rb") as file:
        return file.read(len(LINE_OPENING)) == LINE_OPENING


def _lines_of(table: Path) -> Iterator[bytes]:
    try:
        with table.open("rb") as file, parquet_rows.opened(file) as opened:
            if "fingerprint" not in opened.schema_arrow.names:
                raise UsageError("it does not have a job's results")
            places = parquet_rows.json_places(opened.schema_arrow)
            yield from (as_line(parquet_rows.with_json_read(row, places)) for row in parquet_rows.rows_of(opened))
    except (UsageError, TypeError) as error:
        cause = error.message if isinstance(error, UsageError) else "it has a column that no job wrote"
        raise UsageError(f"{table} exists, and {cause}. Choose another -o, or remove the file") from None


def _bytes_held(table: Path, lines: Path) -> int | None:
    """Counts the leading bytes of `lines` that the table holds. Gives None if the table has anything else."""
    with suppress(UsageError, FileNotFoundError), lines.open("rb") as file:
        if all(file.read(len(line)) == line for line in _lines_of(table)):
            return file.tell()
    return None


def _has_just(table: Path, lines: Path) -> bool:
    return _bytes_held(table, lines) == size_of(lines)


def _write_table(lines: Path, file: IO[bytes]) -> None:
    """Reads the lines twice, because a column's type depends on all its values."""
    import pyarrow
    import pyarrow.parquet

    kinds: dict[str, Kind] = {}
    with lines.open("rb") as source:
        for row in map(json.loads, source):
            for name, value in row.items():
                kinds[name] = _OWN_COLUMNS.get(name) or merged(kinds.get(name), kind_of(value))
        schema = pyarrow.schema([(name, arrow_type(kind)) for name, kind in kinds.items()])
        source.seek(0)
        with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
            while rows := [*map(json.loads, source.readlines(_ROW_GROUP_BYTES))]:
                columns = {name: [_cell(row.get(name), kind) for row in rows] for name, kind in kinds.items()}
                writer.write_table(pyarrow.table(columns, schema))


def _cell(value: Any, kind: Kind) -> Any:
    return json.dumps(value) if kind == "json" and value is not None else value
