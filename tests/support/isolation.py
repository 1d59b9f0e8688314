"""Runs the tests of Ray, vLLM and the trainers with only loopback for a network.

Those programs contact a public address to learn their own, listen on every address, or report their use. A file of
such tests says `pytestmark = pytest.mark.isolated`. A session that is given such a file, a folder of nothing else, or
`-m isolated` puts each of its workers in a network namespace. Any other session leaves those files out, because some
of the other tests install packages and download models.

PYTEST_DONT_REWRITE, because `conftest.py` imports this before pytest loads it as a plug-in.
"""

import os
import re
import secrets
import shlex
import sys

import psutil
import pytest

from tests.support.processes import ROOT

IS_ISOLATED = os.environ.get("PREFIX_LEDGER_TEST_ISOLATED") == "1" and all(
    name == "lo" or not interface.isup for name, interface in psutil.net_if_stats().items()
)

# Most of these are read when their library is imported, so they are set before the workers start.
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_usage_threshold": "0.8",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # the default of 15 starves actors on a busy machine
    "RAY_prestart_worker_first_driver": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_raylet_start_wait_time_s": "300",
    "TQ_SIMPLE_STORAGE_MAX_ATTEMPTS": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}


def isolated(*command):
    """The command with only loopback for a network, and in a PID namespace, so that nothing outlives it."""
    as_self = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    script = 'PATH="$PATH:/usr/sbin" ip link set lo up && PREFIX_LEDGER_TEST_ISOLATED=1 "$@"; exit $?'
    return ["unshare", *as_self, "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh", *command]


def require_isolation(what):
    if not IS_ISOLATED:
        raise RuntimeError(f"{what} runs only in a file with `pytestmark = pytest.mark.isolated`")


def is_marked(path, mark):
    """Reads a file's `pytestmark` without importing the file."""
    return bool(re.search(rf"^pytestmark = (\[[^]]*)?pytest\.mark\.{mark}\b", path.read_text(), re.MULTILINE))


def _is_all_isolated(path):
    files = [path] if path.is_file() else list(path.rglob("test_*.py"))
    return bool(files) and all(is_marked(file, "isolated") for file in files)


def _must_enter(config):
    marks = config.getoption("markexpr")
    if "PREFIX_LEDGER_TEST_ISOLATED" in os.environ or marks.startswith(("not peers", "not isolated")):
        return False
    named = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
    return marks == "isolated" or any(map(_is_all_isolated, named))


def pytest_configure(config):
    config.addinivalue_line("markers", "isolated: a file of `peers` tests that run with only loopback for a network")
    if not _must_enter(config):
        return
    from prefix_ledger.postgres.embedded import binaries

    binaries.find()  # This may download PostgreSQL, which cannot be done inside.
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(ENVIRONMENT)
    if not config.getoption("numprocesses", None):
        # This process is the only worker, so it starts again inside.
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        os.execvp("unshare", isolated(sys.executable, "-m", "pytest", *config.invocation_params.args))


def pytest_xdist_setupnodes(config, specs):
    """Each worker gets a network of its own, so that their servers can use the same ports."""
    if _must_enter(config):
        for spec in specs:
            spec.python = shlex.join(isolated(sys.executable))


def pytest_ignore_collect(collection_path, config):
    if not collection_path.match("test_*.py"):
        return None
    if is_marked(collection_path, "isolated"):
        return not IS_ISOLATED or None
    return config.getoption("markexpr") == "isolated" or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("isolated"):
            item.add_marker("peers")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated"):
        require_isolation(item.name)


def pytest_report_header(config):
    if IS_ISOLATED or _must_enter(config):
        return "network: only loopback"
    return "network: open, so the files marked `isolated` are left out (`-m isolated` runs them)"
