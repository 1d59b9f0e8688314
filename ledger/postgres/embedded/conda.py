"""Installing programs from conda-forge into a folder, with py-rattler."""

from __future__ import annotations

import importlib.util
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from prefix_ledger.core.errors import DatabaseUnreachable
from prefix_ledger.postgres.embedded import permissions

_RECEIPT = ".installed"
_log = logging.getLogger(__name__)


def can_install() -> bool:
    return importlib.util.find_spec("rattler") is not None


def is_installed(prefix: Path) -> bool:
    return (prefix / _RECEIPT).exists()


def install(prefix: Path, specs: Sequence[str]) -> None:
    """Installs the packages unless they are there. What a killed attempt left behind is thrown away."""
    permissions.own_folder(prefix.parent, 0o755)
    receipt, wanted = prefix / _RECEIPT, "\n".join(specs)
    with permissions.inheritable_lock(prefix.with_name(f"{prefix.name}.lock")) as lock:
        if receipt.exists() and receipt.read_text() == wanted:
            return
        _log.warning("Fetching %s from conda-forge into %s", ", ".join(specs), prefix)
        for leftover in (prefix, _downloads(prefix)):
            shutil.rmtree(leftover, ignore_errors=True)
        prefix.parent.chmod(0o755)
        # A process of its own has its own event loop, and a umask that lets the server's account run the result.
        command = [sys.executable, "-P", "-m", __name__, str(prefix), *specs]
        done = subprocess.run(command, capture_output=True, errors="replace", umask=0o022, pass_fds=[lock])
        shutil.rmtree(_downloads(prefix), ignore_errors=True)
        if done.returncode != 0:
            cause = done.stderr.strip()[-1000:] or f"exit code {done.returncode}"
            raise DatabaseUnreachable(f"could not fetch {', '.join(specs)} from conda-forge: {cause}")
        receipt.write_text(wanted)


def _downloads(prefix: Path) -> Path:
    # Files linked from rattler's shared cache would keep the modes that they were given there.
    return prefix.with_name(f"{prefix.name}.downloads")


async def _solve_and_install(prefix: Path, specs: Sequence[str]) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=_downloads(prefix), show_progress=False)


if __name__ == "__main__":
    import asyncio

    try:
        asyncio.run(_solve_and_install(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    # rattler's threads may outlive the interpreter's shutdown.
    os._exit(0)
