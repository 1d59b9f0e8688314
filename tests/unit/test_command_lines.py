"""Command files as people save them."""

import codecs
import io
import json
import os

import pytest

from prefix_ledger.cli import command_lines
from prefix_ledger.core import validation
from prefix_ledger.core.errors import Invalid, UsageError
from prefix_ledger.jobs import text_files

TEXT = '{"a": "é\u2028😀"}\n{"b": 1}\n'
VALUES = [{"a": "é\u2028😀"}, {"b": 1}]


@pytest.fixture(params=[2**20, 4], ids=["at once", "in small reads"])
def read(request):
    def read(data):
        batches = command_lines.read_batches(io.BufferedReader(io.BytesIO(data), request.param))
        lines = [pair for batch in batches for pair in zip(*batch, strict=True)]
        return {number: value.message if isinstance(value, Invalid) else value for number, value in lines}

    return read


@pytest.mark.parametrize(
    ("data", "numbers"),
    [
        (TEXT.encode(), [1, 2]),
        (TEXT.encode("utf-8-sig"), [1, 2]),
        (f"\r\n{TEXT}".encode("utf-8-sig"), [2, 3]),
        (TEXT.replace("\n", "\n\ufeff").encode(), [1, 2]),
        (TEXT.replace("\n", "\r\n").encode("utf-16"), [1, 2]),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), [1, 2]),
        (TEXT.replace("\n", "\r\n \t\r\n\n").encode(), [1, 4]),
        (TEXT.encode("utf-16-le"), [1, 2]),
        (TEXT.encode("utf-16-be"), [1, 2]),
        (TEXT.replace(": ", ":\r").encode(), [1, 3]),
        (TEXT.replace("\n", "\r").encode(), [1, 2]),
        (TEXT.encode("utf-32"), [1, 2]),
        (TEXT.encode() + b"\x1a", [1, 2]),
        (json.dumps(VALUES).encode(), [1, 2]),
        (json.dumps(VALUES, indent=2).encode("utf-16"), [1, 2]),
        (json.dumps(VALUES, indent=2).replace("\n", "\r").encode(), [1, 2]),
        (json.dumps(VALUES[:1]).encode() + b'\n{"b": 1}', [1, 2]),
        (TEXT.rstrip().encode(), [1, 2]),
    ],
)
def test_each_spelling_gives_the_same_commands(read, data, numbers):
    assert read(data) == dict(zip(numbers, VALUES, strict=True))


@pytest.mark.parametrize("data", [b"", b"\n", b"[]", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_has_no_commands(read, data):
    assert read(data) == {}


def test_broken_utf16_is_refused_by_name(read):
    with pytest.raises(UsageError, match="not valid UTF-16"):
        read('"\ud800"\n1\n2'.encode("utf-16", "surrogatepass"))


def test_the_limit_on_a_line_counts_neither_the_files_mark_nor_the_lines_end(read, monkeypatch):
    monkeypatch.setattr(command_lines, "MAX_LINE_BYTES", 8)
    lines = read(b"\xef\xbb\xbf12345678\r\n123456789\n" + b" " * 30 + b"1\n2")
    assert lines == {1: 12345678, **dict.fromkeys([2, 3], "a line must be at most 256 MiB"), 4: 2}


@pytest.mark.parametrize("text", ["{}\n" * 40_000, json.dumps([{}] * 40_000)], ids=["lines", "array"])
def test_a_long_file_is_split_at_the_limit_of_a_batch(tmp_path, text):
    (tmp_path / "file").write_text(text)
    file = command_lines.open_commands(os.fspath(tmp_path / "file"))
    batches = [list(numbers) for numbers, _ in command_lines.read_batches(file)]
    assert max(map(len, batches)) <= 16_384
    assert [number for batch in batches for number in batch] == list(range(1, 40_001))


@pytest.mark.parametrize(("data", "cause"), [('{"a": "é"}'.encode("cp1252"), "not UTF-8"), (b"{", "whole on one line")])
def test_a_form_that_is_not_taken_gets_one_answer_with_its_cause(read, data, cause):
    [(number, message)] = read(data).items()
    assert number == 1 and cause in message


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'\n[\n{"a": 1},\n{"b": 1}', "line 4: it is not JSON.*cut short"),
        (b'[{"a": 1},\n{"b": hush}]', "line 2: it is not JSON"),
        (b'[{"a": 1},\n{"b": "\xff"}]', "line 2: it is not UTF-8"),
    ],
)
def test_no_command_of_a_broken_array_is_given(data, cause):
    with pytest.raises(UsageError, match=cause):
        next(command_lines.read_batches(io.BufferedReader(io.BytesIO(data))))


@pytest.mark.parametrize("first", [b"[]", b"[1,", b"[{}]", b"[" * 1000, b"1\n["])
def test_other_lines_with_a_bracket_spoil_only_themselves(read, first):
    assert list(read(first + b'\n{"b": 1}').values())[-1] == {"b": 1}


def test_a_line_without_an_end_is_refused_once_it_passes_the_limit():
    with open("/dev/zero", "rb") as endless:
        assert next(text_files.read_lines(endless, 8)) == (1, None)


def test_a_folder_is_not_a_file_of_commands(tmp_path):
    with pytest.raises(UsageError, match="Is a directory"):
        command_lines.open_commands(os.fspath(tmp_path))


@pytest.mark.parametrize("field", ["id", "rollout"])
@pytest.mark.parametrize("number", [7, 7.0])
def test_a_number_is_not_taken_for_a_name(read, field, number):
    admit = {"op": "admit", "run": "run", "launch": 1, "rollout": "7", "shard": "s0", field: number}
    with pytest.raises(Invalid, match=f"{field} must be text"):
        validation.validate(read(json.dumps(admit).encode())[1])
