"""An export's lines: writing them, and reading them back with every check. docs/operations/export.md specifies them."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import zlib
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import UTC
from hashlib import sha256
from importlib import import_module
from io import BufferedReader
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import IO, Annotated, Any, cast

from pydantic import AwareDatetime, ConfigDict, Field, StringConstraints, TypeAdapter, with_config
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from prefix_ledger.audit.history.source import Event, History, Progress, damage_at, parse, unobserved
from prefix_ledger.core.errors import DamagedLog, SchemaMismatch, UsageError
from prefix_ledger.core.fields import MAX_LINE_BYTES, Identifier, Number, Positive
from prefix_ledger.core.validation import has_shape, has_too_many_values
from prefix_ledger.postgres.queries.log_pages import RawEvent, raw_event

FORMAT = "prefix-ledger-export/1"

_OPENING = b'{"format":"prefix-ledger-export/'
_ENDING = b',"hash":"%s"}\n'
_ENDING_BYTES = len(_ENDING % bytes(64))
_HASH_IN_ENDING = slice(-67, -3)
_LONGEST_LINE = 4 * MAX_LINE_BYTES  # a command and an answer, each escaped once more
_PIECE_BYTES = 8 * 2**20  # far more than any one value, so a sound piece has a comma
_LONGEST_FOREIGN_LINE = 2**20
_SUFFIX_BY_MAGIC = {b"\x1f\x8b": ".gz", b"BZh": ".bz2", b"\xfd7zXZ": ".xz", b"\x28\xb5\x2f\xfd": ".zst"}
# DuckDB takes a field that is null in the lines that it samples for null in all the others, and says nothing.
_IN_PLACE_OF_NULL = {"code": "", "rollout": "", "call": "", "id": "", "role": "", "host": "", "pid": 0}
_UNWRITTEN_SUFFIXES = (".zip", ".tar", ".tgz", ".lz4", ".zstd", ".br", ".7z", ".parquet")


@with_config(ConfigDict(strict=True, extra="forbid"))
class _Line(TypedDict):
    format: str
    run: Identifier
    uid: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")]
    events: Positive
    type: str
    position: Positive
    version: Number
    launch: Number
    op: str
    code: str
    rollout: str
    call: str
    id: str
    at: AwareDatetime
    role: str
    host: str
    pid: Annotated[int, Field(ge=0, lt=2**31)]
    data: str
    answer: str
    hash: str


@with_config(ConfigDict(strict=True))
class _Answer(TypedDict, total=False):
    """The fields, of any op's answer, that readers of the log rely on."""

    launch: Number
    incarnation: Number
    attempt: Number
    checkpoint: Number | None
    tokens: Number
    declined_tokens: Number
    digest: str | None
    message: str
    shards: list[str]
    keys: list[str]
    condemned: list[str]
    released: list[Number]


_is_answer = TypeAdapter(_Answer).validator.isinstance_python
_parse_line = TypeAdapter(_Line).validator.validate_json
_fields_of = itemgetter(*RawEvent._fields)


def _event_of(line: dict[str, Any]) -> RawEvent:
    position, version, launch, op, code, rollout, call, command_id, at, role, host, pid, data, answer = _fields_of(line)
    names = (code or None, rollout or None, call or None, command_id or None)
    writer = (role, host, pid) if role else (None, None, None)
    return raw_event((position, version, launch, op, *names, at, *writer, data, answer))


def _zstandard() -> ModuleType:
    try:
        return import_module("zstandard")
    except ImportError:
        raise UsageError("a .zst file needs the package zstandard: pip install zstandard") from None


def compressing(file: IO[bytes], suffix: str) -> AbstractContextManager[Any]:
    """A writer for files of that suffix, which leaves `file` open."""
    match suffix.lower():
        case ".gz":
            return gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0)
        case ".bz2":
            return bz2.BZ2File(file, "wb")
        case ".xz":
            return lzma.LZMAFile(file, "wb", preset=1)
        case ".zst":
            return cast(AbstractContextManager[Any], _zstandard().open(file, "wb", closefd=False))
    if suffix.lower() in _UNWRITTEN_SUFFIXES:
        raise UsageError(f"an export cannot be a {suffix} file: use .jsonl, alone or with .gz, .zst, .xz or .bz2")
    return nullcontext(file)


def _decompressed(file: BufferedReader) -> tuple[Any, tuple[type[Exception], ...]]:
    """Goes by the first bytes, so that a renamed file still reads. Also gives what the reader raises on damage."""
    head = file.peek(8)
    match next((suffix for magic, suffix in _SUFFIX_BY_MAGIC.items() if head.startswith(magic)), None):
        case ".gz":
            return gzip.GzipFile(fileobj=file), (EOFError, OSError, zlib.error)
        case ".bz2":
            return bz2.BZ2File(file), (EOFError, OSError)
        case ".xz":
            return lzma.LZMAFile(file), (EOFError, OSError, lzma.LZMAError, MemoryError)  # a header may ask for 4 GiB
        case ".zst":
            zstandard = _zstandard()
            return BufferedReader(zstandard.open(file, "rb")), (OSError, zstandard.ZstdError)
    return file, (OSError,)


def _goes_on(piece: bytes) -> bool:
    return len(piece) == _PIECE_BYTES and not piece.endswith(b"\n")


def write_lines(history: History, file: IO[bytes]) -> str:
    """Gives the last line's hash."""
    common = {"format": FORMAT, "run": history.run, "uid": history.uid, "events": history.last}
    running = b""
    for raw in history.raw():
        fields = {**common, "type": "refused" if raw.code else raw.op, **raw._asdict()}
        for name, empty in _IN_PLACE_OF_NULL.items():
            if fields[name] is None:
                fields[name] = empty
        fields["at"] = raw.at.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        body = to_json(fields)[:-1]
        running = sha256(running + body).hexdigest().encode()
        file.write(body + _ENDING % running)
    return running.decode()


class FileHistory(History):
    """An export. No event is given out before its line's hash is checked."""

    hash: str | None = None  # the last line's, once the whole file has been read

    def __init__(self, path: str | os.PathLike[str], progress: Progress = unobserved) -> None:
        super().__init__(progress)
        self.path = Path(path)
        with closing(self._lines()) as lines:
            first = next(lines, None)
        if first is None:
            raise damage_at(1, f"{self.path} is empty")
        self.run, self.uid, self.last = first["run"], first["uid"], first["events"]

    def final_hash(self) -> str | None:
        """Reads the whole file. The hash covers every line, and so also their number."""
        deque(self.raw(), maxlen=0)
        return self.hash

    def event_of(self, raw: RawEvent) -> Event:
        """Anyone can compute the hashes, so they do not show that the ledger ever checked this command."""
        event = parse(self.run, raw)
        if not (has_shape(event.command) and _is_answer(event.answer)):
            raise self._damage(raw.position, f"does not have the fields of a {raw.op} command and its answer")
        return event

    def _read(self, after: int) -> Iterator[RawEvent]:
        reached, last_hash = 0, None
        for reached, line in enumerate(self._lines(), 1):
            place = (line["run"], line["uid"], line["events"], line["position"], line["format"], line["type"])
            expected = (self.run, self.uid, self.last, reached, FORMAT, "refused" if line["code"] else line["op"])
            if place != expected or reached > self.last:
                raise self._damage(reached, "does not belong there")
            last_hash = line["hash"]
            if reached > after:
                yield _event_of(line)
        if reached < self.last:
            raise damage_at(reached + 1, f"{self.path} is cut short: it has {reached:,} of its {self.last:,} events")
        self.hash = last_hash

    def _lines(self) -> Generator[dict[str, Any], None, None]:
        running = b""
        for number, line in enumerate(self._raw_lines(), 1):
            running = sha256(running + line[:-_ENDING_BYTES]).hexdigest().encode()
            if line[-_ENDING_BYTES:] != _ENDING % running:
                raise self._unlike_its_hash(number, line)
            try:
                fields = _parse_line(line) if len(line) < _PIECE_BYTES else self._parse_long_line(number, line)
            except ValueError:
                raise self._damage(number, "is not an event") from None
            yield fields

    def _parse_long_line(self, number: int, line: bytes) -> Any:
        if not has_too_many_values(line):
            fields = _parse_line(line)
            if not any(has_too_many_values(fields[name].encode()) for name in ("data", "answer")):
                return fields
        raise self._damage(number, "has more values than any event")

    def _raw_lines(self) -> Iterator[bytes]:
        """A small compressed file can hold a huge line, so a long one is kept only after a second reader passed it."""
        with closing(self._pieces()) as pieces, closing(self._pass_long_lines()) as passed:
            for _, line in pieces:
                if _goes_on(line):
                    following = next(passed, 0)
                    line = b"".join([line, *(piece for _, piece in islice(pieces, following))])
                yield line

    def _pass_long_lines(self) -> Generator[int, None, None]:
        """How many pieces follow the first of each long line, once its size and hash are checked."""
        ending = b""
        for number, pieces in groupby(self._pieces(), itemgetter(0)):
            running, size, ending = sha256(ending[_HASH_IN_ENDING]), 0, b""
            for _, piece in pieces:
                size += len(piece)
                if size > _LONGEST_LINE or (_goes_on(piece) and b"," not in piece):
                    raise self._damage(number, "is longer than any event, or has a value that is")
                unhashed = ending + piece
                running.update(memoryview(unhashed)[:-_ENDING_BYTES])
                ending = unhashed[-_ENDING_BYTES:]
            if ending != _ENDING % running.hexdigest().encode():
                raise self._unlike_its_hash(number, ending)
            if size > _PIECE_BYTES:
                yield (size - 1) // _PIECE_BYTES

    def _pieces(self) -> Generator[tuple[int, bytes], None, None]:
        """Each with the number of its line."""
        try:
            if self.path.exists() and not self.path.is_file():
                raise UsageError(f"{self.path} is not a regular file")
            file = self.path.open("rb")
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from None
        with file:
            reader, damage = _decompressed(file)
            number = 1
            try:
                if piece := reader.readline(_PIECE_BYTES):
                    self._require_our_format(piece)
                while piece:
                    yield number, piece
                    number += piece.endswith(b"\n")
                    piece = reader.readline(_PIECE_BYTES)
            except damage as error:
                raise self._damage(number, f"cannot be read ({str(error) or type(error).__name__})") from None

    def _require_our_format(self, line: bytes) -> None:
        if line.startswith(_OPENING + b'1"'):
            return
        try:
            found = from_json(line[:_LONGEST_FOREIGN_LINE])["format"]
        except (ValueError, TypeError, KeyError):
            found = None
        if not (isinstance(found, str) and found.startswith("prefix-ledger-export/")):
            raise UsageError(f"{self.path} is not an export of prefix-ledger, or its first line is damaged")
        if found != FORMAT:
            raise SchemaMismatch(f"{self.path} has the format {found[:40]!r}, not {FORMAT!r}. Upgrade prefix-ledger.")

    def _unlike_its_hash(self, number: int, line: bytes) -> DamagedLog:
        whole = line.endswith(b"\n")
        return self._damage(number, "does not match its hash: the file was altered" if whole else "is cut short")

    def _damage(self, number: int, what: str) -> DamagedLog:
        return damage_at(number, f"line {number} of {self.path} {what}")
