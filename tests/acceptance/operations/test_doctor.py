"""`doctor`, on a sound ledger and with one thing wrong at a time."""

import shutil
import subprocess
from contextlib import ExitStack
from functools import partial

import psycopg
import pytest

from prefix_ledger.audit.live.durability import fsync, setting, standbys
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.embedded.server import Server
from tests.support.operations import login, night_shift, operate, owned_database, report, select
from tests.support.processes import spawn, wait_until


def trouble(url, exit_code):
    """The shared server has fsync off, which is left out here."""
    found = report(url, "doctor", exit_code=exit_code)
    assert found["ok"] == (exit_code == 0)
    checks = [check for check in found["checks"] if check["result"] != "ok" and check["check"] != "fsync"]
    return {check["check"]: f"{check['result']}: {check['detail']}" for check in checks}


@pytest.fixture
def durable(tmp_path):
    server = Server(tmp_path / "postgres", settings={"fsync": "off"})
    server.start()
    server.stop()
    server.settings["fsync"] = "on"  # only now, since initdb would flush every file
    server.start()
    yield server
    server.kill()


def test_a_sound_server_passes_and_an_asynchronous_standby_is_named(durable, tmp_path):
    url = durable.url()
    schema.migrate(url)
    auditor = login(url, "auditor")
    checks = report(auditor, "doctor")["checks"]
    assert {check["result"] for check in checks} == {"ok"}
    assert len(checks) == 7

    (tmp_path / "wal").mkdir()
    follower = [durable.programs() / "pg_receivewal", "-d", f"{url}&application_name=far", "-D", tmp_path / "wal"]
    with spawn(*follower, "--synchronous", stderr=subprocess.DEVNULL):
        wait_until(lambda: select(url, "SELECT 1 FROM pg_stat_replication WHERE flush_lsn IS NOT NULL"))
        assert trouble(auditor, 0)["standbys"].startswith("warning: asynchronous: far.")
        select(url, "ALTER SYSTEM SET synchronous_standby_names = 'far'")
        select(url, "SELECT pg_reload_conf()")
        wait_until(lambda: trouble(url, 0) == {})
        assert "takes pg_read_all_stats" in trouble(auditor, 0)["standbys"]
    wait_until(lambda: not select(url, "SELECT 1 FROM pg_stat_replication"))
    assert "none is connected" in trouble(auditor, 1)["standbys"]


def test_an_owner_who_is_no_superuser_gets_only_warnings(durable):
    owner, admin = owned_database(durable, "plain")
    schema.migrate(owner)
    found = trouble(owner, 0)
    assert {check: detail[:8] for check, detail in found.items()} == dict.fromkeys(
        ["grants", "frozen_writers"], "warning:"
    )

    for role in ("auditor", "writer", "collector"):
        select(admin, f"CREATE ROLE prefix_ledger_{role}")
    select(owner, operate(owner, "roles").stdout)
    assert list(trouble(owner, 0)) == ["frozen_writers"]
    select(owner, "GRANT DELETE ON ledger_state.events TO prefix_ledger_writer")
    assert trouble(owner, 1)["grants"].startswith("fault: prefix_ledger_writer may change or remove events")


def test_two_standbys_under_each_kind_of_synchronous_standby_names(durable, tmp_path):
    url = durable.url()
    cases = {
        "ANY 1 (near, far)": ("warning", "any 1 of 2 standbys"),
        'any 2 ("Near", FAR, absent)': ("ok", "all synchronous"),
        "FIRST 3 (near, far, absent)": ("fault", "wait for 3 of synchronous_standby_names, and only 2"),
        "2 (*)": ("ok", "all synchronous"),
        '2 (near, "far, away")': ("fault", "only 1"),
        "near, far": ("warning", "asynchronous: far."),
        "absent": ("fault", "none is connected"),
    }
    with ExitStack() as stack:
        for name in ("near", "far"):
            (tmp_path / name).mkdir()
            follower = [durable.programs() / "pg_receivewal", "-d", f"{url}&application_name={name}", "--synchronous"]
            stack.enter_context(spawn(*follower, "-D", tmp_path / name, stderr=subprocess.DEVNULL))
        wait_until(lambda: len(select(url, "SELECT 1 FROM pg_stat_replication WHERE flush_lsn IS NOT NULL")) == 2)
        sql = stack.enter_context(psycopg.connect(url, autocommit=True))

        def finds(names, result, detail):
            found = standbys(sql)
            return setting(sql, "synchronous_standby_names") == names and found[0] == result and detail in found[1]

        for names, expected in cases.items():
            sql.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
            sql.execute("SELECT pg_reload_conf()")
            wait_until(partial(finds, names, *expected), timeout=30)


def test_fsync_may_be_off_on_neon(sql):
    """Only Neon's own setting is imitated here."""
    assert fsync(sql)[0] == "fault"
    sql.execute("SET neon.timeline_id = 'b93d7329'")
    assert fsync(sql)[0] == "ok"


def test_no_server_no_schema_and_no_fsync(empty_url, tmp_path):
    absent = f"postgresql://someone:hunter2@/ledger?host={tmp_path}"
    assert trouble(absent, 3)["connection"].startswith("unreachable")
    assert "hunter2" not in operate(absent, "doctor").stdout
    assert "prefix-ledger migrate" in trouble(empty_url, 1)["schema"]
    assert "fsync is off" in operate(empty_url, "doctor").stdout


def test_a_disabled_trigger_is_a_fault(url, sql):
    assert trouble(url, 1) == {}
    sql.execute("ALTER TABLE ledger_state.events DISABLE TRIGGER append_only")
    assert list(trouble(url, 1)) == ["append_only"]


def test_the_store_and_the_collector(url, sql, cli, tmp_path):
    folder = tmp_path / "store" / "grpo-7b"
    folder.mkdir(parents=True)
    for key in ("loose", "answer"):
        (folder / key).write_bytes(b"payload")
    night_shift(url, store=folder.parent.as_uri())
    auditor = login(url, "auditor")
    assert trouble(auditor, 1) == {
        "collector": "warning: no collector has passed yet, and the backlog is 3: run `prefix-ledger gc`"
    }
    assert sorted(path.name for path in folder.iterdir()) == ["answer", "loose"]

    assert cli("gc", "--url", login(url, "collector")).returncode == 0
    assert trouble(auditor, 1) == {}
    assert [each["alive"] for each in report(auditor, "status", "grpo-7b")["collectors"]] == [True]

    sql.execute("UPDATE ledger_state.collectors SET passed = now() - interval '1 hour', error = 'disk: full'")
    assert [each["alive"] for each in report(auditor, "status", "grpo-7b")["collectors"]] == [False]
    shutil.rmtree(folder)
    found = trouble(auditor, 1)
    assert "met disk: full" in found["collector"]
    assert "Is the store mounted?" in found["store"]
