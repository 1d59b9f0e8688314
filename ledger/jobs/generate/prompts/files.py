"""The rows of a file, whatever its format: JSON Lines, JSON, CSV, TSV, Parquet or text, gzipped or not."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic_core import to_json

from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.prompts import parquet_rows
from prefix_ledger.jobs.text_files import NOT_TEXT, Line, fault, read_document, read_lines, read_value

MAX_CHARACTERS = 2**26  # of a line, and of a row that spans lines
MAX_ROWS = 10**8
MAX_EXPANSION = 300  # deflate reaches 1,032, and a long instruction repeated in every row about 200

_SMALL_BYTES = 2**24
_MOST_BLANK_LINES = 2**21  # a spreadsheet has half as many rows
_TITLE_LINES = 20
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;", ".tab": "\t,;"}
_NO_DELIMITER = "\0"
_OTHER_SUFFIX = re.compile(
    r"\.(xls[xmb]?|ods|numbers|docx?|odt|rtf|pdf|arrow|feather|avro|orc|pkl|pickle|np[yz]|h5|db|sqlite3?"
    r"|zip|tar|tgz|7z|zst|bz2|xz|lz4|ya?ml|toml|xml|html?|ipynb|json[5c])"
)
_OTHER_OPENING = re.compile(
    rb"PK\x03\x04|%PDF-|%YAML|\{\\rtf|ARROW1|BZh\d1AY|\xfd7zXZ|\(\xb5/\xfd|SQLite format|<\?xml "
)
_OPENS_JSON = re.compile(r"""\s*(\[\s*)?(\{\s*["']|\{$)|\s*\[(\s*"|$)""")
_READABLE = "Save the prompts as JSON Lines, JSON, CSV, TSV or Parquet, or as a .txt file with one on each line"


class Row(NamedTuple):
    """`place` is "line 3" or "row 3". In a table's row every value is text, and an empty cell is None."""

    place: str
    value: Any
    from_table: bool = False


def plain_name(name: str) -> str:
    return re.sub(r"[ -]+", "_", name.strip().lower())


def read_rows(
    path: Path,
    headings: Collection[str],
    encoding: str | None,
    note: Callable[[str], None],
    *,
    any_text: bool = False,
    json_as_text: bool = False,
) -> Iterator[Row]:
    """A table's header is the first line with one of these `headings`.

    The options are for jobs of earlier releases. With `any_text`, all but JSON is plain text. With `json_as_text`,
    so is a value of Parquet's JSON type.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = _unzipped(_seekable(file, stack), stack)
            if suffix in parquet_rows.SUFFIXES or file.peek(5).startswith(b"PAR1\x15"):
                yield from _parquet_rows(_seekable(file, stack), json_as_text)
                return
            if not any_text and (_OTHER_SUFFIX.fullmatch(suffix) or _OTHER_OPENING.match(file.peek(16))):
                kind = f"a {suffix} file" if _OTHER_SUFFIX.fullmatch(suffix) else "not plain text"
                raise UsageError(f"it is {kind}. {_READABLE}")
            yield from _text_rows(_lines(file, encoding), suffix, () if any_text else headings, note)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UsageError("it is a gzip file that is damaged or cut short") from None
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}") from None


def _temporary(stack: ExitStack) -> IO[bytes]:
    return stack.enter_context(tempfile.TemporaryFile())


def _seekable(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    if file.seekable():
        return file
    shutil.copyfileobj(file, copy := _temporary(stack))
    copy.seek(0)
    return copy


def _unzipped(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """All at once, which is fast, so that a bomb or a damaged end is refused before any row is looked at."""
    copy = _temporary(stack)
    with gzip.GzipFile(fileobj=file) as stream:
        while block := stream.read(2**20):
            copy.write(block)
            if copy.tell() > max(_SMALL_BYTES, MAX_EXPANSION * file.tell()):
                raise UsageError(
                    f"it unpacks to over {MAX_EXPANSION} times its size. If that is right, unpack it first"
                )
    copy.seek(0)
    return copy


def _lines(file: io.BufferedReader[Any], encoding: str | None) -> Iterator[Line]:
    blank = 0
    for number, line in read_lines(file, MAX_CHARACTERS, encoding):
        if line is None:
            raise fault(number, f"it is longer than {MAX_CHARACTERS:,} characters")
        if NOT_TEXT.search(line):
            cause = f"it is not {encoding or 'UTF-8'} text, or has a NUL"
            raise fault(number, f"{cause}. Save the file as UTF-8, or name its --encoding, such as cp1252")
        if (blank := 0 if line.strip() else blank + 1) > _MOST_BLANK_LINES:
            raise fault(number, f"it comes after {_MOST_BLANK_LINES:,} blank lines")
        yield number, line


def _text_rows(
    lines: Iterator[Line], suffix: str, headings: Collection[str], note: Callable[[str], None]
) -> Iterator[Row]:
    if (first := next((line for line in lines if line[1].strip()), None)) is None:
        return
    lines, opening = chain([first], lines), first[1].strip()
    filled = ((number, line.rstrip()) for number, line in lines if line.strip())
    if suffix in _DELIMITERS:
        yield from _table_rows(lines, _DELIMITERS[suffix], headings, note)
    elif suffix in _JSON_SUFFIXES or _OPENS_JSON.match(opening):
        if opening.startswith("[") or opening.endswith(("{", "[")):
            document = read_document(lines)
            rows = document if isinstance(document, list) else _requests_in(document) or [document]
            yield from (Row(f"row {number}", value) for number, value in enumerate(rows, 1))
            return
        for number, line in filled:
            if requests := _requests_in(value := read_value(number, line)):
                yield from (Row(f"line {number}, request {at}", each) for at, each in enumerate(requests, 1))
            else:
                yield Row(f"line {number}", value)
    elif (delimiter := _delimiter_of(opening, "\t,;", headings)) and _is_only_names(opening, delimiter):
        yield from _table_rows(lines, delimiter, headings, note)  # as a spreadsheet saves "Unicode Text"
    else:
        for number, line in filled:
            if re.match(r'\s*\{.*"(prompt|messages)"\s*:.*\}$', line[:1000] + line[1000:][-1:]):
                raise fault(number, "it is JSON, but the file begins as text. Remove what comes before the JSON")
            yield Row(f"line {number}", line)


def _requests_in(value: Any) -> list[Any] | None:
    """The body with which Anthropic's API is given a batch."""
    is_batch = isinstance(value, dict) and len(value) == 1 and isinstance(value.get("requests"), list)
    return value["requests"] if is_batch else None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: 2**16].strip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])


def _delimiter_of(line: str, delimiters: str, headings: Collection[str]) -> str | None:
    """The one that makes this line a header."""
    fitting = [each for each in delimiters if any(plain_name(cell) in headings for cell in _cells(line, each))]
    return max(fitting, key=lambda each: len(_cells(line, each)), default=None)


def _is_only_names(line: str, delimiter: str) -> bool:
    cells = _cells(line, delimiter)
    return len(cells) > 1 and (delimiter == "\t" or re.fullmatch(r'[\w",;]+', line) is not None)


def _table_rows(
    lines: Iterator[Line], delimiters: str, headings: Collection[str], note: Callable[[str], None]
) -> Iterator[Row]:
    opening = list(islice(lines, _TITLE_LINES))
    headers = [(at, each) for at, line in enumerate(opening) if (each := _delimiter_of(line[1], delimiters, headings))]
    if not headers:
        cells = max((_cells(opening[0][1], each) for each in delimiters), key=len)
        wanted = "a usual name for prompts" if "prompt" in headings else f"a name that was given ({_shown(headings)})"
        advice = name_the_field(cells) if "prompt" in headings else f"It has {_shown(cells) or 'no header'}"
        raise fault(opening[0][0], f"no column has {wanted}. {advice}")
    at, delimiter = headers[0]
    if at and not opening[0][1].startswith("sep="):
        note(f"Passed over what comes before the header on line {opening[at][0]}")
    if len(_cells(opening[at][1], delimiter)) == 1:
        delimiter = _NO_DELIMITER  # one column shows no delimiter, and a spreadsheet quotes only its own
    is_spaced = opening[at][1].count(f"{delimiter} ") == opening[at][1].count(delimiter) > 0  # as people type it
    records = _records(chain(opening[at:], lines), delimiter, is_spaced)
    header_line, header = next(records)
    names = [name.strip() or f"column_{number}" for number, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise fault(header_line, "two columns have the same name")
    empty = dict.fromkeys(name.strip() for name in header if name.strip())
    warned = False
    for number, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise fault(
                number, f"it has more cells than the header's {len(names)}. Put a cell with {delimiter!r} in quotes"
            )
        if delimiter == "\t" and not warned and any(re.search(r"\n.*\t|\t.*\n", cell[:4096]) for cell in cells):
            warned = True  # many programs write tabs without quoting, so a quote at a cell's start may be only text
            note(f"Warning: on line {number}, quotes join lines with tabs into one cell. If they are rows, save as CSV")
        if cells != header:  # files that were put together repeat it
            filled = {name: cell for name, cell in zip(names, cells, strict=False) if cell.strip()}
            yield Row(f"line {number}", empty | filled, from_table=True)


def _records(lines: Iterator[Line], delimiter: str, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    start = length = 0

    def texts() -> Iterator[str]:
        nonlocal start, length
        for number, line in lines:
            start, length = start or number, length + len(line)
            if length > MAX_CHARACTERS:
                raise fault(start, f"its row is longer than {MAX_CHARACTERS:,} characters. Is a quote not closed?")
            yield line.rstrip("\r\n") + "\n"

    limit = csv.field_size_limit(MAX_CHARACTERS)
    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True):
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = length = 0
    except csv.Error:
        raise fault(
            start, 'a quote is not closed, or has text after it. Within quotes, a quote is written ""'
        ) from None
    finally:
        csv.field_size_limit(limit)


def _shown(names: Collection[str]) -> str:
    """Only what looks like a name is shown: in a file without a header, these are prompts."""
    return ", ".join(f"`{name}`" for name in islice(names, 20) if re.fullmatch(r"[\w.-]{1,40}", name))


def name_the_field(names: Collection[str]) -> str:
    if shown := _shown(names):
        return f"Give --prompt-field with one of {shown}"
    return "Give --prompt-field, or add a header that says `prompt`"


def _parquet_rows(file: IO[bytes], json_as_text: bool) -> Iterator[Row]:
    with parquet_rows.opened(file) as table:
        if table.metadata.num_rows > MAX_ROWS:
            raise UsageError(f"it has more than {MAX_ROWS:,} rows")
        places = None if json_as_text else parquet_rows.json_places(table.schema_arrow)
        for number, row in enumerate(parquet_rows.rows_of(table), 1):
            data = to_json(row, bytes_mode="base64", inf_nan_mode="null", serialize_unknown=True)
            if len(data) > MAX_CHARACTERS:
                raise UsageError(f"row {number}: it is longer than {MAX_CHARACTERS:,} characters")
            fields = dict.fromkeys(row) | json.loads(data, object_pairs_hook=_without_nulls)
            try:
                yield Row(f"row {number}", parquet_rows.with_json_read(fields, places))
            except UsageError as error:
                raise UsageError(f"row {number}: {error.message}") from None


def _without_nulls(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parquet gives each nested object the fields of all the others, and a chat template would print them."""
    return {name: value for name, value in pairs if value is not None}
