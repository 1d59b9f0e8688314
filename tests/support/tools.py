"""The programs that tests marked `peers` need. `python -m tests.support.tools [NAME...]` fetches them."""

import os
import shutil
import sys
from pathlib import Path

from prefix_ledger.postgres.embedded import binaries, conda
from tests.support.processes import ROOT

TOOLS = ROOT / ".tools"

# name: (its program, conda-forge's packages). Each is installed in .tools/<name>.
FROM_CONDA_FORGE = {
    "weed": ("weed", ["seaweedfs"]),
    "llama-server": ("llama-server", ["llama.cpp * cpu*"]),
    "python3.13": ("python3.13", ["python 3.13.* *_cp313", "pip"]),
}
# These are links to the embedded server's own downloads, which root's stand-in can run wherever the checkout is.
POSTGRESQL = {"postgresql-15": 15, "postgresql-18": 18}


def tool(name):
    """A program from the tables above, or else from PATH or where .ci/run puts it (chromium, pgbouncer, promtool)."""
    if name in FROM_CONDA_FORGE or name in POSTGRESQL:
        program = "postgres" if name in POSTGRESQL else FROM_CONDA_FORGE[name][0]
        found = shutil.which(program, path=(TOOLS / name / "bin").resolve())
        advice = f"run `make tools`, or `python -m tests.support.tools {name}`"
    else:
        found = shutil.which(name) or shutil.which(name, path=f"/usr/sbin:{TOOLS}/debian/usr/bin")
        advice = "install it and put it on PATH"
    if found is None:
        raise FileNotFoundError(f"this test needs {name}: {advice}")
    return Path(found)


def fetch(name):
    if name in POSTGRESQL:
        prefix = binaries.fetch(POSTGRESQL[name]).parent
        TOOLS.mkdir(exist_ok=True)
        (TOOLS / name).unlink(missing_ok=True)
        os.symlink(prefix, TOOLS / name)
    else:
        conda.install(TOOLS / name, FROM_CONDA_FORGE[name][1])
    tool(name)


if __name__ == "__main__":
    for wanted in sys.argv[1:] or [*POSTGRESQL, *FROM_CONDA_FORGE]:
        fetch(wanted)
