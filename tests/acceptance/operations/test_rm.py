"""`prefix-ledger rm`, and the other ways out for a run whose store is gone, has moved or went to a rival."""

import json
import pickle
import shutil
import signal
import subprocess
import sys

import psycopg
import pytest

from prefix_ledger import Ledger
from prefix_ledger.audit.admin import remove
from prefix_ledger.client.restore import launch
from prefix_ledger.core import errors
from prefix_ledger.gc import collect
from prefix_ledger.gc.deleter import Deleter
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.database import Database
from prefix_ledger.stores.directory import DirectoryStore
from prefix_ledger.stores.registry import located
from tests.support.commands import Commands
from tests.support.operations import login, operate, owned_database, report, select, send, tuples

RUN = "old"
ANOTHER_UID = "00000000-0000-4000-8000-000000000000\n"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def train(url, store, name=RUN, *, finish=True):
    """Leaves a pinned checkpoint that holds a sealed call, and a rollout that is collectable."""
    with Ledger.connect(url) as ledger:
        run = ledger.start_or_restore(name, ["w0"], store=store)
        with ledger.join(name, "w0") as shard:
            for rollout in ("kept", "loose"):
                run.admit([rollout], "w0")
                call = shard.rollouts()[-1].call("t", [1], max_tokens=9)
                call.append([1], [0.0])
                call.seal("stop")
                if rollout == "kept":
                    shard.contribute(checkpoint := run.prepare(weight_version=1))
                    checkpoint.commit()
        send(url, Commands(name).pin(1))
        if finish:
            run.finish()


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows(url):
    listed = tuples(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'ledger_state'")
    tables = {name for (name,) in listed} - {"writers", "alembic_version"}
    return {name: count for name in tables if (count := tuples(url, f"SELECT count(*) FROM ledger_state.{name}")[0][0])}


def refused(url, store, *arguments, exit_code=1):
    before = rows(url), files(store), tuples(url, "SELECT mode FROM ledger.runs")
    result = operate(url, "rm", *arguments)
    assert result.returncode == exit_code, result
    assert (rows(url), files(store), tuples(url, "SELECT mode FROM ledger.runs")) == before
    return result.stderr


def test_it_removes_all_of_one_run_and_frees_the_name(url, store, tmp_path):
    train(url, store, "old-2")
    others = rows(url), files(store)
    train(url, store)
    (outside := tmp_path / "outside").mkdir()
    (outside / "weights").write_text("precious")
    stored = files(store / RUN)

    said = report(url, "rm", RUN, "--yes", "-o", tmp_path / "old.jsonl")
    assert (said["folder"], said["checkpoints"], said["files"]) == ("deleted", 1, len(stored) - 1)
    assert (rows(url), files(store)) == others
    assert not (store / RUN).exists()
    assert operate(url, "verify", "--file", tmp_path / "old.jsonl").returncode == 0
    assert "unknown_run" in refused(url, store, RUN, "--yes")

    train(url, store)
    assert tuples(url, "SELECT launch FROM ledger.runs WHERE run = %s", RUN) == [(1,)]
    assert operate(url, "verify", RUN, "--store").returncode == 0
    (store / RUN / "link").symlink_to(outside)
    assert "(pinned: 1)" in operate(url, "rm", RUN, "--yes").stderr
    assert files(outside) == {"weights": b"precious"}


def test_what_it_refuses_stays_whole(url, store, tmp_path):
    train(url, store, finish=False)
    assert "it is not finished" in refused(url, store, RUN, "--yes", "--store-is-gone")
    report(url, "finish", RUN, "--yes")
    report(url, "hold", RUN, "evidence")
    assert "it is on hold" in refused(url, store, RUN, "--yes")
    report(url, "unhold", RUN, "evidence", "--yes")
    assert "no terminal" in refused(url, store, RUN, exit_code=2)
    assert "cannot write" in refused(url, store, RUN, "--yes", "-o", tmp_path / "no" / "file", exit_code=2)
    assert "to be deleted" in refused(url, store, RUN, "--yes", "-o", store / RUN / "log.jsonl", exit_code=2)
    for role in ("writer", "collector"):
        assert "only the owner" in refused(login(url, role), store, RUN, "--yes")
    assert "only the owner" in operate(login(url, "auditor"), "rm", RUN, "--yes").stderr

    (lost := store / RUN / ".reached" / "999-1").touch()
    assert "history_rewound" in refused(url, store, RUN, "--yes")
    lost.unlink()
    train(url, store / RUN, "nested")
    assert "another run's folder inside it" in refused(url, store, RUN, "--yes", "--store-is-gone")


@pytest.mark.parametrize("meanwhile", ["hold", "relaunch"])
def test_it_looks_again_after_asking(url, store, meanwhile):
    train(url, store)
    with Database(url) as database:
        removal = remove.plan(database, RUN, store_is_gone=False)
        if meanwhile == "hold":
            report(url, "hold", RUN, "evidence")
        else:
            with Ledger.connect(url) as ledger:
                ledger.start_or_restore(RUN, ["w0"]).finish()
        before = rows(url), files(store)
        with pytest.raises(errors.NotRemovable):
            remove.remove(database, removal)
    assert (rows(url), files(store)) == before


@pytest.mark.parametrize("marker", [None, ANOTHER_UID])
def test_a_folder_without_the_runs_marker_is_never_touched(url, store, marker):
    train(url, store)
    (store / RUN / ".run").unlink()
    if marker:
        (store / RUN / ".run").write_text(marker)
    before = files(store)
    assert "--store-is-gone" in refused(url, store, RUN, "--yes")
    assert report(url, "rm", RUN, "--yes", "--store-is-gone")["folder"] == "written_off"
    assert (rows(url), files(store)) == ({}, before)


def test_writing_off_a_purged_store_quiets_gc_and_doctor(url, store):
    train(url, store)
    shutil.rmtree(store)
    assert operate(url, "gc").returncode == 1
    assert operate(url, "rm", RUN, "--yes", "--store-is-gone").returncode == 0
    assert operate(url, "gc").returncode == 0
    assert RUN not in operate(url, "doctor").stdout.split()
    assert not store.exists()


@pytest.mark.parametrize("archived", [False, True])
def test_an_import_leaves_its_originals_folder_alone(url, empty_url, store, tmp_path, archived):
    train(url, store)
    for step in (
        ["unpin", RUN, 1, "--yes"],
        ["release", RUN, 1, "--yes"],
        ["gc"],
        ["export", RUN, "-o", tmp_path / "a"],
    ):
        report(url, *step)
    schema.migrate(empty_url)
    report(empty_url, "import", tmp_path / "a")
    if archived:
        for ledger, file in ((empty_url, "b"), (url, "c")):
            report(ledger, "archive", RUN, "-o", tmp_path / file)
    before = files(store)
    assert report(empty_url, "rm", RUN, "--yes")["folder"] == "untouched"
    assert (rows(empty_url), files(store)) == ({}, before)
    assert report(url, "rm", RUN, "--yes")["folder"] == "deleted"
    assert (rows(url), list(store.iterdir())) == ({}, [])


KILLED = """
import os, sys
from prefix_ledger.cli.main import main
from prefix_ledger.stores.directory import DirectoryStore

delete, victim = DirectoryStore.delete, sys.argv.pop(1)

def dying(store, names):
    if (names == [".run"]) == (victim == "marker"):
        delete(store, names[:1])
        os.kill(os.getpid(), 9)
    return delete(store, names)

DirectoryStore.delete = dying
main()
"""


@pytest.mark.parametrize("after", ["a file", "marker"])
def test_it_can_be_killed_and_repeated(url, store, tmp_path, after):
    train(url, store)
    arguments = ["rm", RUN, "--yes", "-o", tmp_path / "old.jsonl", "--url", url]
    assert subprocess.run([sys.executable, "-c", KILLED, after, *arguments]).returncode == -signal.SIGKILL
    assert [each.skipped for each in collect(url)] == ["removing"]
    assert "run `prefix-ledger rm` again" in operate(url, "doctor").stdout
    with Ledger.connect(url) as ledger, pytest.raises(errors.RunReadOnly):
        ledger.start_or_restore(RUN, ["w0"])
    assert operate(url, *arguments).returncode == 0
    assert (rows(url), list(store.iterdir())) == ({}, [])
    assert operate(url, "verify", "--file", tmp_path / "old.jsonl").returncode == 0


def test_a_file_that_will_not_delete_keeps_the_run_on_record(url, store, monkeypatch):
    train(url, store)
    with monkeypatch.context() as patch:
        patch.setattr(DirectoryStore, "delete", lambda self, names: dict.fromkeys(names, "Permission denied"))
        assert "would not delete: Permission denied" in operate(url, "rm", RUN, "--yes").stderr
    store.rename(unmounted := store.with_name("unmounted"))
    assert "Is the store mounted?" in refused(url, unmounted, RUN, "--yes")
    unmounted.rename(store)
    assert report(url, "rm", RUN, "--yes")["folder"] == "deleted"


def test_old_handles_cannot_reach_the_run_that_has_their_name(url, store):
    with Ledger.connect(url) as ledger:
        old = ledger.start_or_restore(RUN, ["w0"], store=store)
        shard, pickled = ledger.join(RUN, "w0"), pickle.dumps(old)
        old.admit(["r"], "w0")
        call = shard.rollouts()[0].call("t", [1], max_tokens=9)
        call.append([1], [0.0])
        old.finish()
        report(url, "rm", RUN, "--yes")
        with pytest.raises(errors.StaleLaunch, match="has been removed"):
            old.admit(["r"], "w0")

        new = ledger.start_or_restore(RUN, ["w0"], store=store)
        with ledger.join(RUN, "w0"):
            new.admit(["r"], "w0")
            before = rows(url)["events"], files(store)
            for handle in (old, pickle.loads(pickled)):
                for action in (handle.finish, lambda run=handle: run.admit(["s"], "w0")):
                    with pytest.raises(errors.StaleLaunch, match="has been removed"):
                        action()
            with pytest.raises(errors.StaleLaunch):
                shard.rollout("another")
            with pytest.raises((errors.Fenced, errors.WrongStore)):
                call.seal("stop")
            assert (rows(url)["events"], files(store)) == before


def test_a_collector_in_mid_pass_leaves_the_next_run_alone(url, store, monkeypatch):
    train(url, store)
    condemn, before = Deleter.condemn, []

    def overtaken(*arguments, **named):
        with Database(url) as database:
            remove.remove(database, remove.plan(database, RUN, store_is_gone=False))
        train(url, store)
        before.extend([rows(url), files(store)])
        return condemn(*arguments, **named)

    monkeypatch.setattr(Deleter, "condemn", overtaken)
    assert [(each.skipped, each.problems) for each in collect(url)] == [("removing", {})]
    assert [rows(url), files(store)] == before


def test_a_plain_owner_may_remove_and_no_other_role_can_erase(postgres_server, store):
    owner, administrator = owned_database(postgres_server, "rm_owner")
    schema.migrate(owner)
    select(administrator, operate(owner, "roles").stdout)
    train(owner, store)
    writer, before = login(administrator, "writer"), rows(owner)
    select(writer, "SELECT ledger_state.undo_start(1)")
    for who, statement in [
        (writer, "SELECT ledger_state.erase_run(1)"),
        (owner, "SELECT ledger_state.erase_run(1)"),
        (owner, "DELETE FROM ledger_state.identities"),
        (owner, "DELETE FROM ledger_state.archives"),
    ]:
        with pytest.raises(psycopg.Error):
            select(who, statement)
    assert rows(owner) == before
    report(owner, "rm", RUN, "--yes")
    assert rows(owner) == {}


def test_the_loser_of_a_race_for_a_folder_has_no_run(url, empty_url, store, tmp_path, monkeypatch):
    schema.migrate(empty_url)
    make_folder, won = launch._make_folder, {}

    def overtaken(*arguments):
        found = make_folder(*arguments)
        monkeypatch.setattr(launch, "_make_folder", make_folder)
        train(empty_url, store)
        won.update(files(store))
        return found

    monkeypatch.setattr(launch, "_make_folder", overtaken)
    with Ledger.connect(login(url, "writer")) as ledger:
        with pytest.raises(errors.WrongStore, match="belongs to another run"):
            ledger.start_or_restore(RUN, ["w0"], store=store)
        assert (rows(url), files(store)) == ({}, won)
        assert ledger.start_or_restore(RUN, ["w0"], store=tmp_path / "other").launch == 1


def test_a_loser_that_died_at_once_can_be_finished_and_removed(url, empty_url, store):
    schema.migrate(empty_url)
    train(empty_url, store)
    won, c = files(store), Commands(RUN)
    send(url, c.start(["w0"], store=store.as_uri()), c.finish())
    assert report(url, "rm", RUN, "--yes")["folder"] == "untouched"
    assert (rows(url), files(store)) == ({}, won)


def test_a_store_that_has_moved_can_be_pointed_to(url, store, tmp_path, monkeypatch):
    train(url, store / "lr=0.1 a", finish=False)
    store.rename(moved := tmp_path / "moved")
    assert operate(url, "gc").returncode == 1
    monkeypatch.setenv("PREFIX_LEDGER_STORE_MAP", json.dumps({str(store): str(moved)}))
    with Ledger.connect(url) as ledger:
        for named in (store, moved):
            run = ledger.start_or_restore(RUN, ["w0"], store=named / "lr=0.1 a")
        run.finish()
    assert report(url, "gc")["keys_freed"] > 0
    assert operate(url, "verify", RUN, "--store").returncode == 0
    assert f"{(moved / 'lr=0.1 a').as_uri()} can be read from here" in operate(url, "doctor", "--json").stdout
    assert report(url, "rm", RUN, "--yes")["folder"] == "deleted"
    assert (files(moved), store.exists()) == ({}, False)


def test_the_longest_whole_folder_of_the_store_map_decides(monkeypatch):
    moves = {"/a": "s3://bucket/x/", "file:///a/b/": "/c", "s3://old": "/"}
    monkeypatch.setenv("PREFIX_LEDGER_STORE_MAP", json.dumps(moves))
    expected = {
        "/a": "s3://bucket/x",
        "/a/bb": "s3://bucket/x/bb",
        "/a/lr=0.1 b": "s3://bucket/x/lr=0.1 b",
        "/a/b/d": "file:///c/d",
        "/ab": "file:///ab",
        "s3://old": "file:///",
        "s3://old/100%41": "file:///100%2541",
    }
    assert {place: located(place) for place in expected} == expected
    for wrong in ("/a=/b", '["/a"]', '{"/a": "b"}', '{"/a": 1}'):
        monkeypatch.setenv("PREFIX_LEDGER_STORE_MAP", wrong)
        with pytest.raises(errors.UsageError, match="must be a JSON object"):
            located("/a")
