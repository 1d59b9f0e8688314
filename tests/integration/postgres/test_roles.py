"""What each of the three roles can and cannot do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from prefix_ledger.core.commands import SHAPES
from prefix_ledger.core.errors import DatabaseRefused
from prefix_ledger.postgres import roles
from prefix_ledger.postgres.connections import connect
from prefix_ledger.postgres.embedded.server import Server
from prefix_ledger.postgres.write.messages import Messenger
from prefix_ledger.postgres.write.transaction import Transaction
from tests.support.command_source import CommandSource
from tests.support.commands import Commands, digest
from tests.support.journals import journal_on
from tests.support.operations import login, night_shift, operate, owned_database, report, select, send, tuples
from tests.support.oracle import Oracle
from tests.support.processes import wait_until

ROLES = ("auditor", "writer", "collector")


@pytest.fixture(scope="module")
def users(module_url):
    night_shift(module_url)
    return {role: login(module_url, role) for role in ROLES}


def denied(url, statement):
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        select(url, statement)


def test_the_auditor_reads_every_view_and_nothing_else(users, module_url):
    relations = """
        SELECT relnamespace::regnamespace::text, oid::regclass::text FROM pg_class
        WHERE relnamespace::regnamespace::text LIKE 'ledger%' AND relkind IN ('r', 'v')"""
    with psycopg.connect(users["auditor"], autocommit=True) as auditor:
        for schema, name in tuples(module_url, relations):
            if schema == "ledger":
                auditor.execute(f"SELECT * FROM {name}")
            else:
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    auditor.execute(f"SELECT * FROM {name}")
        assert auditor.execute("SELECT count(*) FROM ledger.key_history('grpo-7b', 'gone')").fetchone() == (4,)
    denied(users["auditor"], "UPDATE ledger.runs SET keep = 1")
    denied(login(module_url), "SELECT * FROM ledger.runs")


@pytest.mark.parametrize("role", ROLES)
def test_no_role_can_change_or_remove_an_event(users, role):
    for statement in (
        "UPDATE ledger_state.events SET op = 'cut'",
        "DELETE FROM ledger_state.events",
        "TRUNCATE ledger_state.events",
        "ALTER TABLE ledger_state.events DISABLE TRIGGER append_only",
        "UPDATE ledger_state.runs SET mode = 'archived'",
        "DELETE FROM ledger_state.tombstones",
        "UPDATE ledger_state.tombstones SET key = 'free again'",
        "DELETE FROM ledger_state.deletions",
        "INSERT INTO ledger_state.archives (run) VALUES (1)",
        f"SELECT ledger_state.archive_run(1, 'host', 'file', 1, '{digest(0)}')",
    ):
        denied(users[role], statement)


def test_the_writer_can_send_every_command(users):
    oracle, commands = Oracle(), []
    source = CommandSource("random", oracle, Random(1))
    while len(set(oracle.event_types)) < len({*SHAPES, "refused"}):
        commands.append(source.next())
        oracle.answer(commands[-1])
    with journal_on(users["writer"]) as journal:
        for start in range(0, len(commands), 25):
            journal.apply(commands[start : start + 25])
    logged = tuples(users["auditor"], "SELECT type FROM ledger.events WHERE run = 'random' ORDER BY position")
    assert [each for (each,) in logged] == oracle.event_types


def test_the_writer_can_go_forward_but_cannot_rewrite_the_redo_log(users):
    c = Commands("forward")
    retired = [c.admit("r"), c.begin("r"), c.cut("r", "k"), c.retire("r")]
    send(users["writer"], c.start(redo=True), *retired, c.restore(forward=True))
    assert tuples(users["auditor"], "SELECT run, rollout FROM ledger.redo") == [("forward", "r")]
    denied(users["writer"], "UPDATE ledger_state.redo_entries SET attempt = 1")
    denied(users["writer"], "DELETE FROM ledger_state.redo_entries")


def test_the_collector_collects_and_does_none_of_a_writers_work(users):
    c = Commands("grpo-7b")
    assert send(users["collector"], c.condemn("loose", "live", "another"))["kept"] == ["live"]
    send(users["collector"], c.deleted("loose"))
    assert tuples(users["auditor"], "SELECT role FROM ledger.deletions WHERE key = 'loose'") == tuples(
        users["collector"], "SELECT current_user::text"
    )
    before = tuples(users["auditor"], "SELECT count(*) FROM ledger.events")
    changing_no_table = [c.pin(1), c.hold("none", False), c.commit(3)]
    with journal_on(users["collector"]) as journal:
        for command in [Commands("new").start(), c.admit("z", "w0"), c.finish(), c.abort(3), *changing_no_table]:
            with pytest.raises(DatabaseRefused):
                journal.apply([command])
    assert tuples(users["auditor"], "SELECT count(*) FROM ledger.events") == before


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    """Roles belong to the server, and these tests need one that has none yet."""
    server = Server(tmp_path_factory.mktemp("roles"), settings={"fsync": "off"})
    server.start()
    yield server
    server.kill()


def concerns_of(url):
    checks = report(url, "doctor", exit_code=1)["checks"]
    return {check["check"] for check in checks if check["result"] != "ok"} - {"fsync"}


def test_an_administrator_finishes_what_the_migrating_user_may_not(own_server):
    (owner, admin), (_, neighbour) = owned_database(own_server, "plain"), owned_database(own_server, "neighbour")
    for url in (owner, make_conninfo(neighbour, user="neighbour")):
        migrated = operate(url, "migrate")
        assert migrated.returncode == 0
        assert "prefix_ledger_writer does not exist" in migrated.stderr
        assert "prefix-ledger roles" in migrated.stderr
    c = night_shift(owner)
    assert concerns_of(owner) == {"grants", "frozen_writers"}

    # Both at once: the second waits on the first one's new roles, and then has to do without making them.
    script = operate(owner, "roles").stdout
    with psycopg.connect(admin) as first, ThreadPoolExecutor() as pool:
        first.execute(script)
        second = pool.submit(select, neighbour, script)
        wait_until(lambda: select(admin, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        first.commit()
        second.result()
    assert concerns_of(owner) == concerns_of(neighbour) == set()
    assert operate(owner, "migrate").stderr == ""

    with closing(connect(login(admin, "writer"))) as frozen:
        holder = Transaction(Messenger(frozen), c.run, 60)
        holder.lock()
        assert send(login(admin, "collector"), c.condemn("loose"))["condemned"] == ["loose"]
        with pytest.raises(psycopg.OperationalError):
            holder.run([("SELECT", None)])


def test_the_script_mends_grants_that_were_lost(url, sql):
    sql.execute("REVOKE INSERT ON ledger_state.claims FROM prefix_ledger_writer")
    sql.execute("GRANT EXECUTE ON FUNCTION ledger_state.archive_run TO PUBLIC")
    faults = roles.grant_faults(sql)
    assert "prefix_ledger_writer lacks INSERT on TABLE ledger_state.claims" in faults
    assert "prefix_ledger_collector may archive runs" in faults
    sql.execute(roles.setup_script())
    assert roles.grant_faults(sql) == []
    sql.execute("GRANT UPDATE (data) ON ledger_state.events TO prefix_ledger_writer")
    assert roles.grant_faults(sql) == ["prefix_ledger_writer may change or remove events"]
