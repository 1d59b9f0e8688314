"""DuckDB and pandas read an export as it is, with the code in docs/operations/export.md."""

import json
import re

import duckdb
import pandas
import pytest

from tests.support.commands import accepted
from tests.support.journals import journal_on
from tests.support.processes import ROOT
from tests.support.recorded_runs import crashed_run, exported

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def folder(module_url, tmp_path_factory):
    """The last events bring fields, and types in `meta`, that none before them has."""
    folder = tmp_path_factory.mktemp("exports")
    with journal_on(module_url) as journal:
        c = crashed_run(journal, meta={"reward": 1})
        accepted(journal, c.admit('é"\u2028', meta={"reward": {"new": [2**70]}}, id="an id"), c.hold())
    for suffix in ("", ".gz", ".zst", ".xz", ".bz2"):
        exported(module_url, folder / f"run.jsonl{suffix}")
    return folder


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_duckdb(folder, suffix):
    # Its guess at the types, made from two lines, must hold for all the rest.
    for source in (f"'{folder}/run.jsonl{suffix}'", f"read_json('{folder}/run.jsonl{suffix}', sample_size = 2)"):
        assert len(duckdb.sql(f"SELECT * FROM {source}").fetchall()) == 19
        tokens = f"SELECT sum((data ->> 'tokens')::int) FROM {source} WHERE type = 'cut'"
        assert duckdb.sql(tokens).fetchall() == [(8,)]
        late = duckdb.sql(f"SELECT code, rollout, call, id FROM {source} WHERE position IN (13, 14, 18)").fetchall()
        assert late == [("stale_launch", "r", "", ""), ("", "r", "c", ""), ("", 'é"\u2028', "", "an id")]


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst", ".xz", ".bz2"])
def test_pandas(folder, suffix):
    events = pandas.read_json(folder / f"run.jsonl{suffix}", lines=True)
    assert list(events.position) == list(range(1, 20))
    assert events.rollout[17] == 'é"\u2028'
    assert json.loads(events.data[17])["meta"] == {"reward": {"new": [2**70]}}


def test_the_pages_examples(folder, monkeypatch):
    monkeypatch.chdir(folder)
    page = (ROOT / "docs/operations/export.md").read_text()
    [query] = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    assert duckdb.sql(query).fetchall() == [(1, 8)]
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert (names["cuts"].tokens.sum(), names["number"]) == (8, 19)
