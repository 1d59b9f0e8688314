"""One PostgreSQL server in a folder: making its data, starting it and stopping it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from psycopg import pq

from prefix_ledger.core.errors import DatabaseUnreachable, UsageError
from prefix_ledger.postgres.embedded import binaries, permissions
from prefix_ledger.runtime.syncing import sync

_PATIENCE_SECONDS = 300.0
_LOG_BYTES = 16 << 20
# A socket's path has 103 bytes at most, and `/.s.PGSQL.65535.lock` takes 20.
_USABLE_SOCKET_FOLDER = re.compile(r"[A-Za-z0-9_./-]{1,83}")
_INITDB_OPTIONS = ("--encoding=UTF8", "--locale=C", "--auth-local=trust", "--auth-host=scram-sha-256")
_SETTINGS = {
    # The socket is in the data folder, whose mode is all that guards it.
    "listen_addresses": "",
    "unix_socket_directories": ".",
    "unix_socket_permissions": "0700",
    "fsync": "on",
    "max_connections": "200",
    # systemd removes the other kinds when their user logs out, and containers have little room for them.
    "dynamic_shared_memory_type": "mmap",
    "log_checkpoints": "off",
}


class Server:
    """A server that outlives its caller. Any number of processes may manage the same folder at once."""

    user = "postgres"
    port = 5432  # only a part of its socket's name, unless the settings have it listen on an address

    def __init__(self, folder: Path, *, settings: Mapping[str, str] | None = None) -> None:
        self.folder = Path(folder).absolute()
        self.data = self.folder / "data"
        self.log = self.folder / "server.log"
        self.settings = {**_SETTINGS, "port": str(self.port), **(settings or {})}
        # Every process of the server inherits a lock on this file. Unlike a pid file, that cannot go stale.
        self._alive = self.folder / "alive.lock"
        self._place = self.folder / "place"
        self._managing = self.folder / "manage.lock"

    @property
    def host(self) -> str:
        """The socket's folder, or a short link to it where its own path would not do."""
        if _USABLE_SOCKET_FOLDER.fullmatch(str(self.data)):
            return str(self.data)
        return f"/tmp/prefix-ledger-{os.geteuid()}/{hashlib.sha256(bytes(self.data)).hexdigest()[:24]}"

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://{self.user}@/{quote(database)}?host={self.host}&port={self.port}"

    def programs(self) -> Path:
        """The folder of PostgreSQL's programs, of the major version that made the data."""
        if not self.data.exists():
            return binaries.find()
        try:
            major = int((self.data / "PG_VERSION").read_text())
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.data} is not a PostgreSQL data folder: restore it, or move it away") from error
        return binaries.find(major)

    def pid(self) -> int | None:
        """The main process, while the server runs."""
        return self._recorded_pid() if permissions.is_locked(self._alive) else None

    def start(self) -> None:
        """Returns once the server takes connections."""
        with self._reporting("start"):
            permissions.closed_folder(self.folder)
            self._link_socket_folder()
            if self._ping() == pq.Ping.OK:
                return
            with permissions.locked(self._managing):
                self._refuse_if_elsewhere()
                # A killed caller's server may be on its way up, or a killed server's processes on their way out.
                self._wait(self._settled, "start")
                if self._ping() == pq.Ping.OK:
                    return
                programs = self.programs()
                if not self.data.exists():
                    self._make_data(programs)
                self._launch(programs)
                self._wait(self._settled, "start")
                if self._ping() != pq.Ping.OK:
                    raise self._failure("did not start")

    def stop(self) -> bool:
        """Shuts down cleanly, ending open connections. False if it was not running."""
        return self._end(signal.SIGINT)

    def kill(self) -> bool:
        """Crashes the server: nothing is flushed, and the next start has to recover."""
        return self._end(signal.SIGQUIT)

    def _end(self, how: signal.Signals) -> bool:
        with self._reporting("stop"):
            if not self.folder.exists():
                return False
            permissions.closed_folder(self.folder)
            with permissions.locked(self._managing):
                self._refuse_if_elsewhere()
                self._wait(lambda: self.pid() is not None or not permissions.is_locked(self._alive), "stop")
                if pid := self.pid():
                    with suppress(ProcessLookupError):
                        os.kill(pid, how)
                    self._wait(lambda: not permissions.is_locked(self._alive), "stop")
                if self.host != str(self.data):
                    permissions.closed_folder(Path(self.host).parent)
                    Path(self.host).unlink(missing_ok=True)
                return pid is not None

    def _recorded_pid(self) -> int | None:
        try:
            pid = int((self.data / "postmaster.pid").read_bytes().partition(b"\n")[0])
        except (FileNotFoundError, ValueError):
            return None
        return pid if pid > 1 else None

    def _refuse_if_elsewhere(self) -> None:
        """A cluster's machines share home folders, and another machine's process id means something else here."""
        if permissions.is_locked(self._alive) and self._place.exists() and self._place.read_text() != _this_place():
            raise DatabaseUnreachable(
                f"the embedded server in {self.folder} is running on another machine or in another container. "
                "Stop it there, or give every machine the same database with PREFIX_LEDGER_URL"
            )

    def _refuse_if_started_by_hand(self) -> None:
        with suppress(OSError):
            if (pid := self._recorded_pid()) and self.data.samefile(f"/proc/{pid}/cwd"):
                raise DatabaseUnreachable(f"process {pid} is already using {self.data}: stop it with pg_ctl first")

    def _link_socket_folder(self) -> None:
        link = Path(self.host)
        if link != self.data:
            permissions.closed_folder(link.parent)
            with suppress(FileExistsError):
                link.symlink_to(self.data)

    def _ping(self) -> int:
        return pq.PGconn.ping(f"{self.url()}&hostaddr=&connect_timeout=10".encode())

    def _settled(self) -> bool:
        answer = self._ping()
        return answer == pq.Ping.OK or (answer != pq.Ping.REJECT and not permissions.is_locked(self._alive))

    def _make_data(self, programs: Path) -> None:
        """The data gets its name only when it is whole, so a kill at any point leaves nothing to repair."""
        draft = self.folder / "data.draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(0o700)
        options = [*_INITDB_OPTIONS, "--username", self.user, "--data-checksums"]
        if self.settings["fsync"] == "off":
            options.append("--no-sync")
        if self._run([programs / "initdb", *options], draft) != 0:
            raise self._failure("could not make its data folder")
        draft.rename(self.data)
        sync(self.folder)

    def _launch(self, programs: Path) -> None:
        self._refuse_if_started_by_hand()
        # These name a process that is gone, and PostgreSQL would mistake a new one with the same id for it.
        for stale in (self.data / "postmaster.pid", *self.data.glob(".s.PGSQL.*")):
            stale.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            if self.log.stat().st_size > _LOG_BYTES:
                self.log.replace(self.log.with_suffix(".log.old"))
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        # The shell leaves at once, so the server is neither the caller's child nor in its process group.
        self._run(["/bin/sh", "-c", '"$@" &', "sh", programs / "postgres", *settings], self.data, detached=True)

    def _run(self, command: list[str | Path], data: Path, *, detached: bool = False) -> int:
        _hand_over(data)
        self._place.write_text(_this_place())
        with (
            permissions.inheritable_lock(self._alive) as alive,
            permissions.opened(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as log,
            permissions.opened(data) as descriptor,
        ):
            # Root's stand-in cannot pass through root's folders, but it can follow a descriptor that it was given.
            shortcut = Path(f"/proc/self/fd/{descriptor}")
            return subprocess.run(
                [*command, "-D", shortcut if os.geteuid() == 0 and shortcut.exists() else data],
                stdout=log,
                stderr=log,
                pass_fds=(alive, descriptor),
                start_new_session=detached,
                **binaries.process_options(),
            ).returncode

    def _wait(self, condition: Callable[[], bool], action: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise self._failure(f"did not {action} within {_PATIENCE_SECONDS:.0f} s")
            time.sleep(0.05)

    def _failure(self, what: str) -> DatabaseUnreachable:
        lines = self.log.read_text(errors="replace").splitlines()[-5:] if self.log.exists() else []
        return DatabaseUnreachable(f"the embedded server {what}. The end of {self.log}: {' | '.join(lines)}")

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DatabaseUnreachable(f"could not {action} the embedded server in {self.folder}: {error}") from error


def _this_place() -> str:
    """Gives a text that two processes share if they can signal each other by id. Outside Linux it is empty."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _hand_over(data: Path) -> None:
    """Gives data that root made or copied to the account that runs the server."""
    account = binaries.stand_in_for_root()
    if account and data.stat().st_uid != account.pw_uid:
        # The folder itself goes last, so that an interrupted handover is done again.
        for _, folders, files, parent in os.fwalk(data.resolve()):
            for name in (*folders, *files):
                os.chown(name, account.pw_uid, account.pw_gid, dir_fd=parent, follow_symlinks=False)
        os.chown(data, account.pw_uid, account.pw_gid)
    data.chmod(0o700)
