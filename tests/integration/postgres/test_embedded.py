"""The embedded server as its users meet it: from the command line, several at once, and killed."""

import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack

import psycopg
import pytest
import sqlalchemy

from prefix_ledger.core.errors import UsageError
from prefix_ledger.postgres import embedded, schema
from prefix_ledger.postgres.embedded import permissions
from tests.support.processes import kill_group, run, run_cli, spawn, spawn_cli, wait_until

START_AND_STAY = "import time; from prefix_ledger.postgres import embedded; print(embedded.start()); time.sleep(600)"


def value(url, query):
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchone()[0]


@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [
        ("/srv/ledger", "/xdg", "/srv/ledger"),
        ("~/ledger", "", "/home/ada/ledger"),
        ("", "/xdg", "/xdg/prefix-ledger"),
        ("", "relative", "/home/ada/.local/share/prefix-ledger"),
        ("", "", "/home/ada/.local/share/prefix-ledger"),
    ],
)
def test_home_follows_the_environment(own, xdg, expected):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", "/home/ada")
        patch.setenv("PREFIX_LEDGER_HOME", own)
        patch.setenv("XDG_DATA_HOME", xdg)
        assert str(embedded.home()) == expected


@pytest.mark.slow
def test_callers_at_once_share_one_durable_server_in_an_awkward_folder(tmp_path, monkeypatch):
    home = tmp_path / "Zoë's résumés, 100% & more" / ("long" * 30)
    monkeypatch.setenv("PREFIX_LEDGER_HOME", str(home))
    try:
        with ExitStack() as stack:
            callers = [stack.enter_context(spawn_cli("db", "url", stdout=subprocess.PIPE)) for _ in range(4)]
            (url,) = {caller.communicate(timeout=300)[0].strip() for caller in callers}
            assert [caller.returncode for caller in callers] == [0] * 4
        assert schema.is_current(url)
        for setting, expected in {"server_encoding": "UTF8", "fsync": "on", "listen_addresses": ""}.items():
            assert value(url, f"SHOW {setting}") == expected
        assert embedded.own_server().log.read_text().count("ready to accept connections") == 1
        alchemy = sqlalchemy.create_engine(url.replace(":", "+psycopg:", 1), poolclass=sqlalchemy.NullPool)
        with alchemy.connect() as connection:
            assert connection.scalar(sqlalchemy.text("SELECT 7")) == 7

        assert json.loads(run_cli("db", "start", "--json").stdout) == {"url": url, "home": str(home)}
        assert json.loads(run_cli("db", "stop", "--json").stdout) == {"stopped": True, "home": str(home)}
        assert "was not running" in run_cli("db", "stop").stdout
        with pytest.raises(psycopg.OperationalError):
            psycopg.connect(url)
    finally:
        embedded.stop()


def test_a_kill_during_initdb_is_forgotten_and_a_later_one_spares_the_server():
    server = embedded.own_server()
    with spawn(sys.executable, "-c", START_AND_STAY):
        wait_until((server.folder / "data.draft" / "PG_VERSION").exists, interval=0.005)
    assert not server.data.exists()

    with spawn(sys.executable, "-uc", START_AND_STAY, stdout=subprocess.PIPE) as caller:
        url = caller.stdout.readline().strip()
        pid = server.pid()
        kill_group(caller)
        assert caller.wait() == -signal.SIGKILL
        assert caller.stdout.read() == "", "the server must not hold its caller's pipes open"
    assert schema.is_current(url)
    assert embedded.start() == url
    assert server.pid() == pid


def test_it_is_closed_to_other_users_even_in_an_open_home(ledger_home):
    ledger_home.mkdir()
    (ledger_home / "postgres").mkdir()
    (ledger_home / "postgres").chmod(0o755)
    umask = os.umask(0)
    try:
        url = embedded.start()
    finally:
        os.umask(umask)
    server = embedded.own_server()
    for path in (server.folder, server.data, server.log, server.data / ".s.PGSQL.5432"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    assert server.data.stat().st_uid != 0
    assert value(url, "SHOW unix_socket_directories") == "."


def test_another_users_home_is_refused(ledger_home, monkeypatch):
    ledger_home.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(permissions.os, "geteuid", lambda: ledger_home.stat().st_uid + 1)
        with pytest.raises(UsageError, match="belongs to another user"):
            embedded.start()
    assert list(ledger_home.iterdir()) == []


def test_a_home_that_anyone_can_write_is_refused(ledger_home):
    ledger_home.mkdir()
    ledger_home.chmod(0o777)
    with pytest.raises(UsageError, match="chmod o-w"):
        embedded.start()


def test_a_file_for_a_home_is_wrong_usage(tmp_path):
    (tmp_path / "file").touch()
    done = run_cli("db", "start", env={"PREFIX_LEDGER_HOME": tmp_path / "file"})
    assert done.returncode == 2
    assert "as a folder" in done.stderr
    assert "Traceback" not in done.stderr


def test_stopping_what_never_ran_makes_nothing(ledger_home):
    assert run(sys.executable, "-m", "prefix_ledger.cli", "db", "stop").returncode == 0
    assert not ledger_home.exists()
