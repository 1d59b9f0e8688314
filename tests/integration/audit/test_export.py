"""Export, import and archive."""

import json
import subprocess

import psycopg
import pytest

from prefix_ledger.audit import replay
from prefix_ledger.audit.admin import archive as archiving
from prefix_ledger.audit.admin.export_format import FileHistory
from prefix_ledger.audit.admin.rebuild import import_run
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.core.errors import (
    DamagedLog,
    DatabaseRefused,
    LedgerError,
    NotArchivable,
    RunExists,
    SchemaMismatch,
    UsageError,
)
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import get_run
from prefix_ledger.runtime.whole_files import written_whole
from prefix_ledger.stores.pack import Writer
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import RunFolder
from tests.support.commands import accepted, refused
from tests.support.journals import journal_on, shown
from tests.support.operations import login, operate
from tests.support.processes import PROGRAM, kill_group, run, run_cli, spawn_cli, wait_until
from tests.support.recorded_runs import amend, crashed_run, exported, random_commands, rewrite, spend, tamper


@pytest.fixture
def journal(url):
    with journal_on(url) as journal:
        yield journal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def archive(url, path, run="run"):
    with Database(url) as database:
        return archiving.archive(database, run, path)


def load(url, path):
    with Database(url) as database:
        import_run(database, FileHistory(path))


def count_events(sql, run="run"):
    return shown(sql, "count(*)", "events", run)[0][0]


def test_every_compression_gives_the_same_events_back_and_notices_a_cut(journal, url, tmp_path):
    crashed_run(journal, rollout='é "\\\u2028', meta={"big": 2**70, "small": 1e-7, "text": "\n"})
    events = [event for event, _ in replay("run", url=url)]
    for suffix, magic in [
        ("", b"{"),
        (".gz", b"\x1f\x8b"),
        (".bz2", b"BZh"),
        (".xz", b"\xfd7z"),
        (".zst", b"\x28\xb5"),
    ]:
        path = exported(url, tmp_path / f"run.jsonl{suffix}")
        assert path.read_bytes().startswith(magic)
        assert [event for event, _ in replay(file=path)] == events
        path.write_bytes(path.read_bytes()[:-30])
        assert not verify(None, file=path).ok
    with pytest.raises(UsageError, match="zip"):
        exported(url, tmp_path / "run.zip")
    assert len(list(tmp_path.iterdir())) == 5


def test_any_cut_or_change_is_noticed_at_its_line(journal, url, path):
    crashed_run(journal)
    sound = exported(url, path).read_bytes()
    lines = sound.splitlines(keepends=True)

    def fault_in(parts):
        path.write_bytes(b"".join(parts))
        return verify(None, file=path).position

    assert fault_in(lines) is None
    assert [fault_in(lines[:kept]) for kept in range(17)] == list(range(1, 18))
    assert fault_in(lines[:4] + lines[5:]) == fault_in([*lines[:4], lines[5], lines[4], *lines[6:]]) == 5
    assert (fault_in(lines[1:]), fault_in(lines + lines), fault_in([sound[:-1]])) == (1, 18, 17)
    for at in range(40, len(sound), 101):
        assert fault_in([sound[:at], bytes([sound[at] ^ 1]), sound[at + 1 :]]) == sound.count(b"\n", 0, at) + 1


def test_a_file_of_another_kind_is_told_apart(journal, url, path):
    crashed_run(journal)
    rewrite(exported(url, path), lambda lines: lines[0].update(format="prefix-ledger-export/2"))
    with pytest.raises(SchemaMismatch, match="Upgrade"):
        FileHistory(path)
    path.write_text('{"op": "start"}\n')
    for wrong in (path, path.parent, path.with_name("absent")):
        with pytest.raises(UsageError):
            FileHistory(wrong)


def test_a_file_needs_no_database(journal, url, path, ledger_home):
    crashed_run(journal)
    written = json.loads(operate(url, "export", "run", "-o", path, "--json").stdout)
    assert json.loads(run_cli("verify", "--file", path, "--json").stdout)["hash"] == written["hash"]
    assert (
        operate(url, "replay", "run", "--file", path, "--json").stdout == operate(url, "replay", "run", "--json").stdout
    )
    assert not ledger_home.exists()
    with pytest.raises(UsageError, match="not 'other'"):
        next(replay("other", file=path))


def test_export_replaces_only_what_it_extends(journal, url, sql, path):
    c = crashed_run(journal)
    crashed_run(journal, "other")
    path.touch()
    exported(url, path)
    spend(journal, c)
    latest = exported(url, path).read_bytes()
    assert FileHistory(path).last == 21
    with pytest.raises(UsageError, match="exists"):
        exported(url, path, "other")
    tamper(sql, "UPDATE ledger_state.events SET id = 'diverged' WHERE position = 20")
    with pytest.raises(UsageError, match="exists"):
        exported(url, path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (latest, [path])
    with written_whole(path, lambda _: None), pytest.raises(LedgerError, match="another process"):
        exported(url, path)


def test_an_import_is_the_same_run_in_sql_and_takes_no_command(journal, url, sql, empty_url, path):
    commands, _ = random_commands("run", 3, 400, redo=True)
    journal.apply(commands)
    schema.migrate(empty_url)
    sound = exported(url, path).read_bytes()
    with psycopg.connect(empty_url, autocommit=True) as other, journal_on(empty_url) as its_journal:
        path.write_bytes(sound[: sound.rindex(b"\n", 0, -1) + 1])
        with pytest.raises(DamagedLog, match="cut short"):
            load(empty_url, path)
        assert other.execute("SELECT count(*) FROM ledger_state.identities").fetchone() == (0,)
        path.write_bytes(sound)
        assert operate(empty_url, "import", path).returncode == 0
        for view in ("events", "protection", "rollouts", "calls", "checkpoints", "redo", "holders", "recoveries"):
            assert shown(other, f"{view}::text", view) == shown(sql, f"{view}::text", view)
        assert shown(other, "mode", "runs") == [("imported",)]
        refused(its_journal, "run_read_only", {"op": "condemn", "run": "run", "keys": ["k"]})
    assert verify("run", empty_url).ok
    assert exported(empty_url, path.with_name("again.jsonl")).read_bytes() == sound
    for either in (url, empty_url):
        with pytest.raises(RunExists, match="replaces nothing"):
            load(either, path)


def test_archive_leaves_a_record_and_keeps_the_name(journal, url, sql, path):
    c = crashed_run(journal)
    spend(journal, c)
    crashed_run(journal, "neighbour")
    assert operate(url, "archive", "run", "-o", path).returncode == 0
    verdict = verify("run", file=path)
    assert shown(sql, "file, events, hash", "archives") == [(str(path), 21, verdict.hash)]
    assert (verdict.ok, count_events(sql), shown(sql, "key", "protection")) == (True, 0, [])
    assert verify("neighbour", url).ok
    refused(journal, "run_read_only", c.start())
    refused(journal, "run_read_only", c.restore(from_scratch=True))
    assert archive(url, path).hash == verdict.hash
    for reader in (lambda: verify("run", url), lambda: exported(url, path), lambda: archive(url, path.with_name("b"))):
        with pytest.raises(UsageError, match=f"archived to {path}"):
            reader()
    for command in ("events", "checkpoints"):
        result = operate(login(url, "auditor"), command, "run")
        assert (result.returncode, f"archived to {path}" in result.stderr) == (2, True)


def test_python_and_the_database_each_refuse_a_run_that_is_still_needed(journal, url, sql, path):
    c = crashed_run(journal)
    keys = ("k1", "t1", "t2")
    steps = [
        ("not finished", [c.finish(), c.hold()]),
        ("on hold", [c.hold(held=False)]),
        ("not released", [c.release()]),
        ("not fully collected", [c.condemn(*keys)]),
        ("not fully collected", [c.deleted(*keys)]),
    ]
    call = "SELECT ledger_state.archive_run(1, 'host', '/file', %s, repeat('0', 64))"
    for obstacle, remedy in steps:
        with pytest.raises(NotArchivable, match=obstacle):
            archive(url, path)
        with pytest.raises(psycopg.errors.RaiseException, match=obstacle):
            sql.execute(call, [count_events(sql)])
        accepted(journal, *remedy)
    with pytest.raises(psycopg.errors.RaiseException, match="the export lacks"):
        sql.execute(call, [22])
    assert (path.exists(), count_events(sql)) == (False, 23)
    assert sql.execute(
        "SELECT has_function_privilege('public', 'ledger_state.archive_run'::regproc, 'execute')"
    ).fetchone() == (False,)


def test_archive_trusts_neither_the_projections_nor_the_file(journal, url, sql, path, monkeypatch):
    c = crashed_run(journal)
    accepted(journal, c.finish(), c.release())
    sql.execute("DELETE FROM ledger_state.keys; DELETE FROM ledger_state.undeleted")
    with pytest.raises(NotArchivable, match="by its events"):
        archive(url, path)
    other = crashed_run(journal, "other")
    spend(journal, other)
    prove = archiving._prove

    def spoil_then_prove(file, progress):
        rewrite(path.with_name("spoiled"), lambda lines: amend(lines[0], "data", keep=5))
        prove(file, progress)

    monkeypatch.setattr(archiving, "_prove", spoil_then_prove)
    with pytest.raises(NotArchivable, match="changed"):
        archive(url, path.with_name("spoiled"), "other")
    monkeypatch.setattr(archiving, "_prove", lambda *given: (prove(*given), journal.apply([other.condemn("late")])))
    with pytest.raises(DatabaseRefused, match="cannot be archived"):
        archive(url, path.with_name("overtaken"), "other")
    assert (count_events(sql), count_events(sql, "other")) == (19, 22)


def test_archive_waits_for_packs_that_no_event_names(journal, url, path, tmp_path):
    spend(journal, crashed_run(journal, store=tmp_path.as_uri()))
    folder = RunFolder(open_store(tmp_path, "run"))
    with Database(url) as database:
        folder.claim(get_run(database, "run").uid, may_mark=True, must_hold_data=False)
    [key] = folder.write("chunk", Writer(1, "s0", 1), [b"written just before a crash"])
    with pytest.raises(NotArchivable, match="still has packs"):
        archive(url, path)
    folder.delete_packs([key.partition("#")[0]])
    assert archive(url, path).events == 21


def test_archive_survives_a_failed_write_and_a_kill(journal, url, sql, path):
    spend(journal, crashed_run(journal))
    command = ("archive", "run", "-o", path, "--url", url)
    full = run("sh", "-c", 'ulimit -f 4; exec "$@"', "sh", PROGRAM, *command)
    assert (full.returncode, list(path.parent.iterdir())) == (1, [])
    assert "cannot write" in full.stderr
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%archive_run%'"
    with psycopg.connect(url) as blocker, spawn_cli(*command, stdout=subprocess.DEVNULL) as process:
        blocker.execute("SELECT FROM ledger_state.tombstones FOR UPDATE")  # it stops with the events deleted
        wait_until(lambda: sql.execute(waiting).rowcount, interval=0.01)
        kill_group(process)
    assert (count_events(sql), shown(sql, "run", "archives"), path.exists()) == (21, [], True)
    assert (archive(url, path).events, count_events(sql), list(path.parent.iterdir())) == (21, 0, [path])


def test_nothing_else_removes_an_event(journal, url, sql, path):
    spend(journal, crashed_run(journal))
    archive(url, path)
    spend(journal, crashed_run(journal, "kept"))
    delete = "DELETE FROM ledger_state.events"
    for statement in [
        delete,
        f"{delete} WHERE false",
        f"SET LOCAL session_replication_role = replica; {delete}",
        f"UPDATE ledger_state.runs SET mode = 'archived'; {delete}",
        f"UPDATE ledger_state.archives SET erasing = pg_current_xact_id()::text; {delete}",
        "UPDATE ledger_state.events SET launch = 9",
        "TRUNCATE ledger_state.events",
        "DELETE FROM ledger_state.archives",
        "UPDATE ledger_state.archives SET run = 2",
        "DELETE FROM ledger_state.identities",
    ]:
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="append-only"), sql.transaction():
            sql.execute(statement)
    assert count_events(sql, "kept") == 21
