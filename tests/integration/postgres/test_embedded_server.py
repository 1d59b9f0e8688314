"""A server in a folder: crashes, leftovers, TCP, and the programs that it runs."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg
import pytest

from prefix_ledger.core.errors import DatabaseUnreachable, UsageError
from prefix_ledger.postgres.embedded import binaries, conda
from prefix_ledger.postgres.embedded.server import Server
from tests.support.processes import run, spawn
from tests.support.services.servers import TcpServer
from tests.support.tools import tool

QUICK = {"fsync": "off"}


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    server = TcpServer(tmp_path_factory.mktemp("server"), password="p@ss/w:rd'%", settings=QUICK)
    yield server
    server.kill()
    shutil.rmtree(server.data, ignore_errors=True)


@pytest.fixture
def server(shared_server):
    shared_server.start()
    return shared_server


@pytest.mark.parametrize("end", [Server.stop, Server.kill, lambda server: os.kill(server.pid(), signal.SIGKILL)])
def test_commits_survive(server, end):
    execute(server.url(), "DROP TABLE IF EXISTS kept; CREATE TABLE kept AS SELECT 'é' AS letter")
    before = server.pid()
    end(server)
    server.start()
    assert server.pid() != before
    assert execute(server.url(), "SELECT letter FROM kept") == "é"


def test_a_stale_pid_file_neither_blocks_a_start_nor_gets_a_bystander_killed(server):
    leftover = (server.data / "postmaster.pid").read_text().partition("\n")[2]
    server.stop()
    account = {name: value for name, value in binaries.process_options().items() if name != "env"}
    with spawn("sleep", "600", **account) as bystander:
        for name in ("postmaster.pid", f".s.PGSQL.{server.port}.lock"):
            (server.data / name).write_text(f"{bystander.pid}\n{leftover}")
        assert server.stop() is False
        server.start()
        assert execute(server.url(), "SELECT 1") == 1
        assert bystander.poll() is None


def test_a_server_on_another_machine_is_not_signalled(server, monkeypatch):
    monkeypatch.setattr("prefix_ledger.postgres.embedded.server._this_place", lambda: "elsewhere")
    with pytest.raises(DatabaseUnreachable, match="another machine"):
        server.stop()
    assert execute(server.url(), "SELECT 1") == 1


def test_a_server_that_was_started_by_hand_keeps_its_pid_file(server):
    (server.folder / "alive.lock").rename(server.folder / "aside")
    try:
        with pytest.raises(DatabaseUnreachable, match="already using"):
            Server(server.folder).start()
    finally:
        (server.folder / "aside").rename(server.folder / "alive.lock")
    assert server.pid() is not None


def test_tcp_asks_for_the_password(server):
    assert execute(server.tcp_url(), "SELECT host(inet_server_addr())") == "127.0.0.1"
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(server.tcp_url(), password="another")


def test_a_failed_start_shows_the_reason(server):
    server.stop()
    with pytest.raises(DatabaseUnreachable, match="shared_buffers"):
        Server(server.folder, settings={"shared_buffers": "plenty"}).start()


def test_a_base_backup_runs_as_a_standby(server, tmp_path):
    standby = TcpServer(tmp_path, password=server.password, settings=QUICK)
    backup = [server.programs() / "pg_basebackup", "-d", server.url(), "-D", standby.data, "-RN", "--checkpoint=fast"]
    subprocess.run(backup, check=True, capture_output=True)
    try:
        standby.start()
        assert execute(standby.tcp_url(), "SELECT pg_is_in_recovery()") is True
    finally:
        standby.kill()


def test_damaged_data_is_left_alone(tmp_path):
    server = Server(tmp_path)
    server.data.mkdir()
    (server.data / "precious").touch()
    with pytest.raises(UsageError, match="not a PostgreSQL data folder"):
        server.start()
    assert (server.data / "precious").exists()


def test_the_chosen_programs_must_match_the_data(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIX_LEDGER_PG_BIN", str(server.programs()))
    old = Server(tmp_path)
    old.data.mkdir()
    (old.data / "PG_VERSION").write_text("12\n")
    with pytest.raises(UsageError, match="no PostgreSQL 12"):
        old.start()


@pytest.fixture
def no_postgresql(monkeypatch):
    monkeypatch.delenv("PREFIX_LEDGER_PG_BIN", raising=False)
    monkeypatch.setattr(binaries, "_installed", list)


@pytest.fixture
def open_folder():
    """Unlike tmp_path, one that root's stand-in can reach."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def test_without_programs_it_says_what_to_install(no_postgresql, tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, "_prefix", lambda major: tmp_path / "none")
    monkeypatch.setattr(conda, "can_install", lambda: False)
    with pytest.raises(DatabaseUnreachable, match=r"apt install postgresql.*extra `embedded`"):
        binaries.find()


AS_AN_ORDINARY_USER = """
import os, pathlib, sys, psycopg
from prefix_ledger.postgres.embedded import binaries
from prefix_ledger.postgres.embedded.server import Server

folder = pathlib.Path(sys.argv[1])
if account := binaries.stand_in_for_root():
    os.chown(folder, account.pw_uid, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
server = Server(folder, settings={"fsync": "off"})
try:
    server.start()
    print(psycopg.connect(server.url()).execute("SHOW data_directory").fetchone()[0])
finally:
    server.kill()
"""


def test_a_caller_that_is_not_root_runs_it_itself(server, open_folder):
    done = run(sys.executable, "-c", AS_AN_ORDINARY_USER, open_folder, env={"PREFIX_LEDGER_PG_BIN": server.programs()})
    assert done.stdout.strip() == str(open_folder / "data"), done.stderr


@pytest.mark.peers
def test_it_fetches_programs_and_stays_with_their_version(no_postgresql, open_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, "_prefix", lambda major: open_folder / "cache" / str(major))
    server = Server(tmp_path, settings=QUICK)
    umask = os.umask(0o077)
    try:
        server.start()
        monkeypatch.setattr(binaries, "_installed", lambda: [tool("postgresql-15").parent])
        server.stop()
        server.start()
        assert execute(server.url(), "SHOW server_version").startswith(f"{binaries.NEWEST}.")
    finally:
        os.umask(umask)
        server.kill()
