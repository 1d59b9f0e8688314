"""Command files as people save them."""

import codecs
import itertools
import json
import os

import pytest

from prefix_ledger.cli import command_lines
from prefix_ledger.core import validation
from prefix_ledger.core.errors import Invalid, UsageError

TEXT = '{"a": "é\u2028😀"}\n{"b": 1}\n'
VALUES = [{"a": "é\u2028😀"}, {"b": 1}]


@pytest.fixture(params=["at once", "a byte at a time"])
def read(request, monkeypatch):
    def read(data):
        pieces = [data] if request.param == "at once" else [data[n : n + 1] for n in range(len(data))]
        monkeypatch.setattr(command_lines, "_arrivals", lambda _: iter(pieces))
        lines = [pair for batch in command_lines.read_batches(0) for pair in zip(*batch, strict=True)]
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
        (TEXT.replace(": ", ":\r").encode(), [1, 2]),
        (TEXT.rstrip().encode(), [1, 2]),
    ],
)
def test_each_spelling_gives_the_same_commands(read, data, numbers):
    assert read(data) == dict(zip(numbers, VALUES, strict=True))


@pytest.mark.parametrize("data", [b"", b"\n", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_has_no_commands(read, data):
    assert read(data) == {}


def test_broken_utf16_spoils_only_its_own_lines(read):
    lines = read('"\ud800"\n1\n2'.encode("utf-16", "surrogatepass") + b"x")
    assert lines[2] == 1
    assert [lines[number][:14] for number in (1, 3)] == ["not valid JSON"] * 2


def test_the_limit_on_a_line_counts_neither_its_mark_nor_its_end(read, monkeypatch):
    spare = command_lines._KEPT_OF_A_LINE - command_lines.MAX_LINE_BYTES
    monkeypatch.setattr(command_lines, "_KEPT_OF_A_LINE", 8 + spare)
    for module in (command_lines, validation):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 8)
    lines = read(b"\xef\xbb\xbf12345678\r\n123456789\n\xef\xbb\xbf12345678\r999\n" + b" " * 30 + b"1\n2")
    assert lines == {1: 12345678, **dict.fromkeys([2, 3, 4], "a line must be at most 256 MiB"), 5: 2}


def test_a_long_file_is_split_at_the_limit_of_a_batch(tmp_path):
    (tmp_path / "file").write_text("1\n" * 16_385)
    with command_lines.opened(os.fspath(tmp_path / "file")) as descriptor:
        assert [len(numbers) for numbers, _ in command_lines.read_batches(descriptor)] == [16_384, 1]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.replace("\n", "\r").encode(), "bare CR"),
        ('{"a": "é"}'.encode("cp1252"), "not UTF-8"),
        ('{"a": "é"}'.encode("utf-32"), "not UTF-8"),
        (json.dumps(VALUES).encode(), "this is an array"),
        (b"{", "whole on one line"),
    ],
)
def test_a_form_that_is_not_taken_gets_one_answer_with_its_cause(read, data, cause):
    [(number, message)] = read(data).items()
    assert number == 1 and cause in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", [json.dumps(VALUES, indent=2), '[\n{"a": 1},\n{"b": 1}\n]', '[{"a": 1},\n{"b": 1}\n]'])
def test_no_command_of_an_array_over_several_lines_is_given(tmp_path, text, encoding):
    (tmp_path / "file").write_text(f"\n{text}", encoding, newline="\r\n")
    refusal = pytest.raises(UsageError, match="line 2 opens a JSON array")
    with command_lines.opened(os.fspath(tmp_path / "file")) as descriptor, refusal:
        next(command_lines.read_batches(descriptor))


@pytest.mark.parametrize("first", [b"[]", b"[1,", b"[{}]", b"[" * 1000, b"1\n["])
def test_other_lines_with_a_bracket_spoil_only_themselves(read, first):
    assert list(read(first + b'\n{"b": 1}').values())[-1] == {"b": 1}


def test_a_line_without_an_end_is_refused_once_it_passes_the_limit(monkeypatch):
    monkeypatch.setattr(command_lines, "_KEPT_OF_A_LINE", 8)
    arrivals = itertools.repeat(b"abc", 100)
    assert next(command_lines._lines(arrivals)) == [b"abcabcab"]
    assert len(list(arrivals)) == 97


def test_a_folder_is_not_a_file_of_commands(tmp_path):
    with pytest.raises(UsageError, match="Is a directory"), command_lines.opened(os.fspath(tmp_path)):
        pass


@pytest.mark.parametrize("field", ["id", "rollout"])
@pytest.mark.parametrize("number", [7, 7.0])
def test_a_number_is_not_taken_for_a_name(read, field, number):
    admit = {"op": "admit", "run": "run", "launch": 1, "rollout": "7", "shard": "s0", field: number}
    with pytest.raises(Invalid, match=f"{field} must be text"):
        validation.validate(read(json.dumps(admit).encode())[1])
