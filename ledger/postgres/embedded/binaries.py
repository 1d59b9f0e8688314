"""Finding PostgreSQL's programs, or fetching them, and running them without privileges."""

from __future__ import annotations

import grp
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefix_ledger.core.errors import DatabaseUnreachable, UsageError
from prefix_ledger.postgres.embedded import conda

OLDEST = 15
NEWEST = 18

_SPARE_GROUPS = range(65533, 65519, -1)  # below `nogroup`, and above those that systemd lends to services

_USUAL_PLACES = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "usr/libexec/postgresql*",
    "usr/local/pgsql/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
)


def stand_in_for_root() -> pwd.struct_passwd | None:
    """The account that runs PostgreSQL, which refuses root. None where the caller can run it."""
    if os.geteuid() != 0:
        return None
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise DatabaseUnreachable("PostgreSQL does not run as root, and there is no user `postgres` or `nobody`: add one")


def process_options() -> dict[str, Any]:
    """Arguments for `subprocess.run`. The caller's PG* variables and secrets stay out of the server."""
    inherited = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH", "TZ") if name in os.environ}
    options: dict[str, Any] = {"env": {**inherited, "LC_ALL": "C"}, "cwd": "/", "stdin": subprocess.DEVNULL}
    if account := stand_in_for_root():
        options.update(user=account.pw_uid, group=_spare_group() or account.pw_gid, extra_groups=[account.pw_gid])
    return options


def _spare_group() -> int | None:
    """A group that is nobody's, where Linux has one to give.

    Other programs may run as root's stand-in too. Through /proc they could enter the server's folder, unless its
    group differs from theirs.
    """
    try:
        ranges = [list(map(int, line.split())) for line in Path("/proc/self/gid_map").read_text().splitlines()]
    except OSError:
        return None
    for group in _SPARE_GROUPS:
        try:
            grp.getgrgid(group)
        except KeyError:
            if any(first <= group < first + count for first, _, count in ranges):
                return group
    return None


def find(major: int | None = None) -> Path:
    """The folder that has `postgres` and `initdb`, of this major version if one is given."""
    wanted = f"PostgreSQL {major}" if major else f"PostgreSQL {OLDEST} or later"
    if chosen := os.environ.get("PREFIX_LEDGER_PG_BIN"):
        folder = Path(chosen).expanduser().resolve()
        if not _suits(folder, major):
            raise UsageError(f"PREFIX_LEDGER_PG_BIN names {chosen}, which has no {wanted} that {_runner()} can run")
        return folder
    for folder in _installed():
        if _suits(folder, major):
            return folder
    if not (conda.is_installed(_prefix(major or NEWEST)) or conda.can_install()):
        raise DatabaseUnreachable(
            f"the embedded server needs {wanted}, and this machine has none that {_runner()} can run. Install it "
            "(`apt install postgresql`, `brew install postgresql`), or install this package's extra `embedded` "
            "(`pip install py-rattler`) to have it fetched, or name a database with PREFIX_LEDGER_URL"
        )
    return fetch(major or NEWEST)


def fetch(major: int) -> Path:
    """conda-forge's build, downloaded once per user."""
    prefix = _prefix(major)
    conda.install(prefix, [f"postgresql {major}.*"])
    if not _suits(prefix / "bin", major):
        raise DatabaseUnreachable(f"{_runner()} cannot run the PostgreSQL that was fetched into {prefix}")
    return prefix / "bin"


def _prefix(major: int) -> Path:
    # Root's own cache is usually behind a home folder that the server's account cannot pass through.
    cache = Path("/var/cache" if os.geteuid() == 0 else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "prefix-ledger" / f"postgresql-{major}"


def _runner() -> str:
    account = stand_in_for_root()
    return f"the user {account.pw_name}" if account else "this user"


def _installed() -> Iterator[Path]:
    if on_path := shutil.which("postgres"):
        yield Path(on_path).resolve().parent
    for pattern in _USUAL_PLACES:
        yield from sorted(Path("/").glob(pattern), reverse=True)
    if reported := _output("pg_config", "--bindir"):
        yield Path(reported)


def _suits(folder: Path, major: int | None) -> bool:
    version = re.search(r"\(PostgreSQL\) (\d+)", _output(folder / "postgres", "--version"))
    if version is None or not (folder / "initdb").exists():
        return False
    return int(version[1]) == major if major else int(version[1]) >= OLDEST


def _output(*command: str | Path) -> str:
    """What the command prints, or nothing if the server's account cannot run it."""
    try:
        return os.fsdecode(subprocess.run(command, capture_output=True, **process_options()).stdout).strip()
    except OSError:
        return ""
