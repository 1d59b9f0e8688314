"""`generate -o out.parquet`: the same results as in JSON Lines, through stops, growth and a lost ledger."""

import json
import os
import signal
from dataclasses import replace
from hashlib import sha256

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_ledger import errors
from prefix_ledger.jobs.generate import parquet_out
from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.settings import Job
from tests.support.jobs.generate_jobs import ThreadPool, expected_results, read_lines, write_prompts


@pytest.fixture
def job(tmp_path):
    prompts = write_prompts(tmp_path / "p.jsonl", 3)
    return Job(prompts, tmp_path / "results" / "out.parquet", "synthetic", store=str(tmp_path / "s"), max_tokens=8)


@pytest.fixture
def run(url):
    return lambda job, **options: generate(job, url, pool=ThreadPool(url), **options)


def results(job):
    """It is the only file that a finished job leaves."""
    assert [*job.out.parent.iterdir()] == [job.out]
    return pyarrow.parquet.read_table(job.out).drop_columns(["error", "fingerprint"]).to_pylist()


def stop(status):
    if status.tokens_per_second is not None:
        os.kill(os.getpid(), signal.SIGTERM)


def test_it_continues_grows_and_starts_anew_as_json_lines_do(job, run):
    stopped = run(replace(job, model="synthetic:0.3"), progress=stop)
    assert (stopped.state, job.out.exists()) == ("stopped", False)
    assert run(job).tokens_reused == stopped.tokens_generated > 0
    assert results(job) == expected_results(3, max_tokens=8)

    before = job.out.stat()
    again = run(job)
    assert (again.state, again.cut_off, again.out) == ("already_finished", 3, str(job.out))
    with pytest.raises(errors.UsageError, match="--seed was 0"):
        run(replace(job, seed=1))
    assert (os.path.samestat(before, job.out.stat()), len(results(job))) == (True, 3)

    write_prompts(job.prompts, 5)
    assert run(job).tokens_generated == 16
    assert results(job) == expected_results(5, max_tokens=8)
    job.out.unlink()
    run(replace(job, seed=1))
    assert results(job) == expected_results(5, max_tokens=8, seed=1)


def test_a_crash_while_the_table_is_written_costs_no_token(job, run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(parquet_out, "_cell", lambda *_: 1 / 0)
        run(job)
    assert not job.out.exists()
    left_by_a_kill = job.out.with_name(f".prefix-ledger-{sha256(b'out.parquet').hexdigest()[:16]}.partial")
    left_by_a_kill.write_bytes(b"PAR1" * 10_000)
    assert run(job).tokens_generated == 0
    assert results(job) == expected_results(3, max_tokens=8)
    assert not left_by_a_kill.exists()


def test_a_table_that_lacks_rows_is_completed_without_its_ledger_and_an_edited_one_is_refused(job, run, tmp_path):
    run(job)
    some = pyarrow.parquet.read_table(job.out).take([0, 2])
    (copy := replace(job, out=tmp_path / "copy" / "out.parquet")).out.parent.mkdir()
    for each in (job, copy):
        pyarrow.parquet.write_table(some, each.out)
    with pytest.raises(errors.UsageError, match=r"out\.parquet is cut short"):
        run(job)
    assert run(copy).tokens_generated == 8
    assert sorted(results(copy), key=lambda row: row["id"]) == expected_results(3, max_tokens=8)


def test_no_other_file_is_overwritten(job, run):
    job.out.parent.mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"mine": [1]}), job.out)
    for data in (job.out.read_bytes(), b"notes"):
        job.out.write_bytes(data)
        with pytest.raises(errors.UsageError, match="Choose another -o"):
            run(job)
        assert ([*job.out.parent.iterdir()], job.out.read_bytes()) == ([job.out], data)
    job.out.unlink()
    run(job, progress=lambda status: job.out.write_bytes(b"put here meanwhile"))
    assert job.out.with_name("out.parquet.discarded-1").read_bytes() == b"put here meanwhile"


def test_json_lines_get_no_other_formats_name_unless_a_job_has_begun_so(job, run):
    for change in [{"out": job.out.with_suffix(".csv")}, {"output_format": "openai"}]:
        with pytest.raises(errors.UsageError, match=r"ends with \.jsonl"):
            run(replace(job, **change))
    run(begun := replace(job, out=job.out.with_suffix(".jsonl")))
    begun.out.rename(job.out)
    assert run(replace(job, samples=2)).tokens_generated == 24
    assert len(read_lines(job.out)) == 6


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    LEAVES | st.sampled_from(["", "1", "é", "\ud800", 2**60, 1.0]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from("xy"), VALUES), min_size=1, max_size=3))
def test_any_kept_columns_come_back_exactly(tmp_path_factory, rows):
    lines, table = (tmp_path_factory.getbasetemp() / name for name in ("lines", "table"))
    data = [parquet_out.as_line({"id": 0, "logprobs": [-0.0], "fingerprint": "f", **row}) for row in rows]
    lines.write_bytes(b"".join(data))
    with table.open("wb") as file:
        parquet_out._write_table(lines, file)
    assert [*parquet_out._lines_of(table)] == data
    assert [[json.loads(line).get(name) for name in "xy"] for line in data] == [[*map(row.get, "xy")] for row in rows]


@pytest.mark.peers
def test_it_loads_with_datasets_pandas_and_duckdb(job, run, tmp_path):
    import datasets
    import duckdb
    import pandas

    rows = [{"prompt": "a", "score": 1, "tags": ["t"], "any": {"k": 1}}, {"prompt": "b", "score": 0.5, "any": [2]}]
    job.prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run(replace(job, keep_columns=True))
    loaded = datasets.Dataset.from_parquet(str(job.out), cache_dir=str(tmp_path / "cache"))
    assert ([*loaded["any"]], [*loaded["tags"]]) == ([{"k": 1}, [2]], [["t"], None])
    assert pandas.read_parquet(job.out)["score"].tolist() == [1, 0.5]
    assert duckdb.read_parquet(str(job.out)).select("len(token_ids), \"any\"->>'k'").fetchall() == [(8, "1"), (8, None)]
