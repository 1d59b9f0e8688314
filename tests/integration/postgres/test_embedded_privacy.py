"""Other accounts of the machine really try the embedded server that the test has started. It takes root."""

import json
import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from prefix_ledger import Ledger
from prefix_ledger.postgres import embedded
from prefix_ledger.postgres.embedded import binaries
from tests.support.job import ask, generate
from tests.support.processes import run

pytestmark = pytest.mark.peers

# It drops its privileges only after starting, since the interpreter may lie where the account cannot go.
TRY_AS = """
import json, os, socket, stat, sys

uid, gid, paths = json.load(sys.stdin)
os.setgroups([])
os.setgid(gid)
os.setuid(uid)
reached = []
for path in paths:
    try:
        if stat.S_ISSOCK(os.stat(path).st_mode):
            socket.socket(socket.AF_UNIX).connect(path)
        else:
            os.close(os.open(path, os.O_RDONLY))
        reached.append(path)
    except PermissionError:
        pass
print(json.dumps(reached))
"""


def reached_by(account, paths):
    done = run(sys.executable, "-I", "-c", TRY_AS, input=json.dumps([account.pw_uid, account.pw_gid, paths]))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module", params=["short", "with a space, so that a link is made"])
def ways_in(request):
    """Paths to the socket, the data, the log and the tokens, for a server in a home that anyone may enter."""
    assert os.geteuid() == 0, "only root can act as other accounts"
    home = Path(tempfile.mkdtemp(request.param, dir="/tmp"))
    home.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFIX_LEDGER_HOME", str(home))
        server = embedded.own_server()
        try:
            with Ledger.connect() as ledger:
                ledger.start_or_restore("job", ["w0"]).admit(["a"], "w0")
                generate(ask(*ledger.join("job", "w0").rollouts()), 1, 2).seal("stop")
            process = Path(f"/proc/{server.pid()}")
            handles = [handle for handle in (process / "fd").iterdir() if handle.is_dir()]
            folders = [server.data, Path(server.host), process / "cwd", *handles]
            paths = [folder / name for folder in folders for name in (".s.PGSQL.5432", "global/pg_control")]
            [pack] = home.glob("store/job/.packs/t-*")
            yield [str(path) for path in (*paths, server.log, process / "fd/2", process / "mem", pack)]
        finally:
            server.kill()
            shutil.rmtree(home)


def test_another_account_can_neither_connect_nor_read(ways_in):
    other = pwd.getpwnam("daemon" if binaries.stand_in_for_root().pw_name == "nobody" else "nobody")
    assert reached_by(other, [*ways_in, "/etc/passwd"]) == ["/etc/passwd"]


def test_nor_can_another_program_of_the_account_that_runs_the_server(ways_in):
    assert reached_by(binaries.stand_in_for_root(), ways_in) == []


def test_those_paths_do_lead_there(ways_in):
    # Root in a container may lack the capability that /proc asks for.
    direct = [path for path in ways_in if not path.startswith("/proc")]
    assert reached_by(pwd.getpwuid(0), direct) == direct
