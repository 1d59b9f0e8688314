"""PostgreSQL servers of a test's own, to kill, freeze and replace."""

import os
import secrets
import shutil
import signal
from contextlib import contextmanager, suppress
from urllib.parse import quote

import psycopg

from prefix_ledger.postgres.embedded.server import Server
from tests.support.processes import free_port, run


class TcpServer(Server):
    """It also listens on a free port of the loopback address, where it asks for `password`."""

    def __init__(self, folder, password=None, settings=None):
        self.port, self.password = free_port(), password or secrets.token_hex(12)
        super().__init__(folder, settings={"listen_addresses": "127.0.0.1", **(settings or {})})

    def tcp_url(self, database="postgres"):
        return f"postgresql://{self.user}:{quote(self.password, safe='')}@127.0.0.1:{self.port}/{quote(database)}"

    def start(self):
        super().start()
        # A standby is read-only, and has its primary's password.
        with psycopg.connect(self.url(), autocommit=True) as session, suppress(psycopg.errors.ReadOnlySqlTransaction):
            verifier = session.pgconn.encrypt_password(self.password.encode(), self.user.encode()).decode()
            session.execute("SET synchronous_commit = local")
            session.execute(psycopg.sql.SQL("ALTER ROLE CURRENT_USER PASSWORD {}").format(verifier))

    def restart(self):
        self.stop()
        self.start()


@contextmanager
def own_server(folder, *, standby_of=None, **settings):
    """Without fsync, since no test cuts the power: what a killed process wrote is still there."""
    server = TcpServer(folder, password="secret", settings={"fsync": "off", **settings})
    try:
        if standby_of:
            folder.mkdir(0o700)
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", f"--pgdata={server.data}"]
            copied = run(standby_of.programs() / "pg_basebackup", *options, f"--dbname={standby_of.tcp_url()}")
            assert copied.returncode == 0, copied.stderr
        server.start()
        yield server
    finally:
        server.kill()
        shutil.rmtree(server.data, ignore_errors=True)


def signal_server(server, number):
    """Each of its processes gets the signal."""
    main = server.pid()
    os.kill(main, signal.SIGSTOP)  # so that it starts no more, and hears of no child's end
    children = [int(pid) for pid in run("pgrep", "-P", main).stdout.split()]
    for pid in (*children, main):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Backup:
    """A dump of the test's database as it is now, which `restore` puts in its place."""

    def __init__(self, server, database, file):
        self._server, self._database, self._file = server, database, file
        self._run("pg_dump", "--format=custom", f"--file={file}", server.url(database))

    def _run(self, program, *args):
        result = run(self._server.programs() / program, *args)
        assert result.returncode == 0, result.stderr

    def restore(self):
        with psycopg.connect(self._server.url(), autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {self._database}_old")
            self._run("pg_restore", "--exit-on-error", "-d", self._server.url(f"{self._database}_old"), self._file)
            admin.execute(f"DROP DATABASE {self._database} WITH (FORCE)")
            admin.execute(f"ALTER DATABASE {self._database}_old RENAME TO {self._database}")
