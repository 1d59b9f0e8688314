"""What the fuzzers found, kept in a form that needs no fuzzer."""

import json

import pytest

from prefix_ledger.audit import replay
from prefix_ledger.core.errors import DamagedLog
from tests.fuzz import export
from tests.support.recorded_runs import amend, rewrite


def with_fields(folder, op, part, **fields):
    """An export with right hashes, whose first event of this op has these fields."""
    path = folder / "run.jsonl"
    path.write_bytes(export.edited(b""))
    rewrite(path, lambda lines: amend(next(line for line in lines if line["op"] == op), part, **fields))
    return path


@pytest.mark.parametrize(
    ("op", "fields"), [("hold", {"name": 0.5}), ("cut", {"bytes": "r"}), ("release", {"rollout": "r"})], ids=json.dumps
)
def test_a_command_of_another_shape_is_damage(tmp_path, op, fields):
    with pytest.raises(DamagedLog, match=f"does not have the fields of a {op} command"):
        list(replay(file=with_fields(tmp_path, op, "data", **fields)))


@pytest.mark.parametrize(("op", "fields"), [("condemn", {"condemned": ["k2", 7]}), ("join", {"incarnation": "1"})])
def test_so_is_an_answer_of_another_shape(tmp_path, op, fields):
    with pytest.raises(DamagedLog, match="and its answer"):
        list(replay(file=with_fields(tmp_path, op, "answer", **fields)))


def test_text_that_a_later_release_would_refuse_still_reads(tmp_path):
    path = with_fields(tmp_path, "start", "data", store="s3://user:word@bucket")
    assert len(list(replay(file=path))) == len(json.loads(export.SOUND))
