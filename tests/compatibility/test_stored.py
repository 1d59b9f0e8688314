"""What a release stored opens whole in every later one."""

import gzip
import hashlib
import shutil
from pathlib import Path

import psycopg
import pytest

from prefix_ledger import Ledger, errors
from prefix_ledger.audit import replay
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.gc import collect
from prefix_ledger.postgres import schema
from tests.compatibility.stored import PROMPT, RUN, ask, store_in
from tests.support.processes import ROOT

HERE = Path(__file__).parent
each_format = pytest.mark.parametrize("stored", sorted(HERE.glob("format-*")), ids=lambda path: path.name)
CALLS = [("cut 问题", "t0", "offered", 2), ("done", "t0", "sealed", 2), ("done", "t1", "sealed", 2)]


@each_format
def test_a_job_continues_from_a_stored_database_and_store(stored, empty_url, tmp_path):
    with psycopg.connect(empty_url) as sql:
        sql.execute(gzip.decompress((stored / "database.sql.gz").read_bytes()))
    schema.migrate(empty_url)
    with store_in(shutil.copytree(stored / "store", tmp_path / "store")), Ledger.connect(empty_url) as ledger:
        assert verify(RUN, empty_url, store=True).ok
        run = ledger.start_or_restore(RUN, ["w0"], label="step-2")
        assert (run.launch, run.meta, run.restored.meta) == (3, {"model": "toy"}, {"path": "weights/2"})
        with pytest.raises(errors.RolloutRetired):
            run.admit("dropped", "w0")

        [done] = run.read(run.completed())
        first, second = done.calls
        assert (done.meta, done.admit_meta, first.ids) == ({"reward": 0.5}, {"answer": 4}, [21, 2])
        assert (second.prompt_ids, second.ids, second.logprobs) == ([*PROMPT, 21, 2, 14], [22, 2], [-0.5, -0.25])
        assert (second.stop_reason, second.reasoning_tokens) == (2, 1)
        assert second.arrays["experts"].tolist() == [[1, 2], [3, 4]]

        shard = ledger.join(RUN, "w0")
        call = ask(shard.rollouts()[0], "t0", PROMPT, 3)
        call.append([33], [-3.0])
        result = call.seal("stop")
        assert (shard.state, result.ids, result.versions) == (b"tool state", [31, 32, 33], [1, 2, 3])

        run.finish()
        run.restored.release()
        assert collect(empty_url)[0].problems == {}
        assert verify(RUN, empty_url, store=True).ok
    assert list(tmp_path.glob("store/*/.packs/*")) == []


@each_format
def test_a_stored_export_replays_and_imports(stored, cli, sql):
    *_, (_, state) = replay(file=stored / "export.jsonl")
    assert sorted((row["rollout"], row["call"], row["state"], row["tokens"]) for row in state.calls()) == CALLS
    assert sorted(row["state"] for row in state.protection()) == ["deleted"] * 2 + ["protected"] * 5
    assert cli("import", stored / "export.jsonl").returncode == 0
    assert sorted(sql.execute("SELECT rollout, call, state, tokens FROM ledger.calls")) == CALLS


def test_no_released_migration_has_changed():
    """To release a new one, add the output of `sha256sum` for its SQL."""
    released = [line.split() for line in (HERE / "migrations.sha256").read_text().splitlines()]
    assert released
    assert [path for digest, path in released if hashlib.sha256((ROOT / path).read_bytes()).hexdigest() != digest] == []
