"""What a release stored opens whole in every later one."""

import hashlib
import shutil
from pathlib import Path

import psycopg
import pytest

from prefix_ledger import Ledger, errors, open_job
from prefix_ledger.audit import replay
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.gc import collect
from prefix_ledger.jobs.generate.lifecycle import generate
from tests.compatibility.stored import (
    FINGERPRINT,
    PROMPT,
    REDO_RUN,
    RUN,
    STORE,
    ask,
    generate_job,
    restore_database,
    store_in,
    train,
)
from tests.support.jobs.generate_jobs import ThreadPool, read_lines
from tests.support.processes import ROOT

HERE = Path(__file__).parent
each_format = pytest.mark.parametrize("stored", sorted(HERE.glob("format-*")), ids=lambda path: path.name)
since_the_second = pytest.mark.parametrize("stored", sorted(HERE.glob("format-*"))[1:], ids=lambda path: path.name)
since_the_third = pytest.mark.parametrize("stored", sorted(HERE.glob("format-*"))[2:], ids=lambda path: path.name)
CALLS = [("cut 问题", "t0", "offered", 2), ("done", "t0", "sealed", 2), ("done", "t1", "sealed", 2)]


@each_format
def test_a_job_continues_from_a_stored_database_and_store(stored, empty_url, tmp_path):
    restore_database(stored, empty_url)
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
        assert collect(empty_url, RUN)[0].problems == {}
        assert verify(RUN, empty_url, store=True).ok
    assert list(tmp_path.glob(f"store/{RUN}/.packs/*")) == []


@each_format
def test_a_stored_export_replays_and_imports(stored, cli, sql):
    *_, (_, state) = replay(file=stored / "export.jsonl")
    assert sorted((row["rollout"], row["call"], row["state"], row["tokens"]) for row in state.calls()) == CALLS
    assert sorted(row["state"] for row in state.protection()) == ["deleted"] * 2 + ["protected"] * 5
    assert cli("import", stored / "export.jsonl").returncode == 0
    assert sorted(sql.execute("SELECT rollout, call, state, tokens FROM ledger.calls")) == CALLS


@since_the_second
def test_a_job_goes_forward_from_a_stored_redo_log(stored, empty_url, tmp_path):
    restore_database(stored, empty_url)
    with psycopg.connect(empty_url) as sql:
        compact = "SELECT (SELECT count(*) FROM ledger_state.flushes), count(*) FROM ledger_state.chunk_tombstones"
        assert all(sql.execute(compact).fetchone())
    with store_in(shutil.copytree(stored / "store", tmp_path / "store")):
        assert verify(REDO_RUN, empty_url, store=True).ok
        fingerprint = None if stored.name == "format-2" else FINGERPRINT
        with open_job(REDO_RUN, url=empty_url, store=STORE, fingerprint=fingerprint) as job:
            trained, running = job.rollouts(["0.0", "0.1", "0.2", "0.3"]), job.rollouts(["1.0", "1.1"])
            calls = [ask(rollout, "t0", PROMPT, 0) for rollout in trained + running]
            assert [(call.done, call.ids) for call in calls] == [(True, [41, 42])] * 4 + [(False, [41, 42])] * 2
            assert (job.went_forward, [rollout.once("reward", pytest.fail) for rollout in trained]) == (True, [0.5] * 4)
            job.finish()
        assert verify(REDO_RUN, empty_url, store=True).ok
    assert list(tmp_path.glob(f"store/{REDO_RUN}/.packs/*")) == []
    assert verify(None, file=stored / "redo-export.jsonl").ok


@since_the_second
def test_a_stored_generate_continues_in_mid_call(stored, empty_url, tmp_path):
    restore_database(stored, empty_url)
    job = generate_job(copy := shutil.copytree(stored, tmp_path / "job"))
    written = sum(len(line["token_ids"]) for line in read_lines(job.out))
    with store_in(copy / "store"):
        outcome = generate(job, empty_url, pool=ThreadPool(empty_url))
    assert job.out.read_bytes() == (stored / "unbroken.jsonl").read_bytes()
    assert 0 < written < outcome.tokens - outcome.tokens_generated < outcome.tokens


@since_the_third
def test_a_trainer_goes_forward_from_its_stored_folder(stored, empty_url, tmp_path):
    restore_database(stored, empty_url)
    copy, made = shutil.copytree(stored, tmp_path / "job"), []
    with store_in(copy / "store"):
        weights, prefix = train(empty_url, copy / "trainer", [1, 1, 3, 1], made)
    assert (weights, prefix, made) == ([1 + 5 + 9 + 3 * 13 + 17] * 4, [51], [])
    with psycopg.connect(empty_url) as sql:
        assert sql.execute("SELECT count(*) FROM ledger.events WHERE type = 'end_redo'").fetchall() == [(1,)]


def test_no_released_migration_has_changed():
    """To release a new one, add the output of `sha256sum` for its SQL."""
    released = [line.split() for line in (HERE / "migrations.sha256").read_text().splitlines()]
    assert released
    assert [path for digest, path in released if hashlib.sha256((ROOT / path).read_bytes()).hexdigest() != digest] == []
