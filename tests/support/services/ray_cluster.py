"""Local Ray clusters, cut off from the network: Ray otherwise contacts a public address to learn its own."""

import itertools
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.processes import ROOT, run, spawn, wait_until

IS_ISOLATED = os.environ.get("PREFIX_LEDGER_TEST_ISOLATED") == "1"

_AGENTS = ("dashboard-agent-grpc", "dashboard-agent-listen", "runtime-env-agent", "metrics-export")
_STARTED = "Ray runtime started"
_ports = itertools.count(6379)  # the network is ours alone, and Ray picks its other ports from a higher range
_ENVIRONMENT = {
    "PREFIX_LEDGER_TEST_ISOLATED": "1",
    "PYTHONPATH": str(ROOT),
    "RAY_ADDRESS": None,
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
    "OMP_NUM_THREADS": "1",
}


def isolated(*command):
    """The command with only loopback for a network, and in a PID namespace, so that nothing outlives it."""
    as_self = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    script = 'PATH="$PATH:/usr/sbin" ip link set lo up && "$@"; exit $?'
    return ["unshare", *as_self, "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh", *command]


def run_isolated(cases, tmp_path, *options):
    """Runs a file of tests in isolation, where they get a PostgreSQL of their own."""
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/cases", "--durations=8"]
    inherited = dict.fromkeys(name for name in os.environ if name.startswith("PYTEST_"))
    result = run(*isolated(*pytest, *options, cases), env={**inherited, **_ENVIRONMENT}, cwd=ROOT, timeout=1500)
    print(result.stdout, result.stderr)
    return result


def kill_tree(pid):
    """All are stopped first, so that none sees another die and shuts down in good order."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for how in (signal.SIGSTOP, signal.SIGKILL):
            for process in [*root.children(recursive=True), root]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(how)


class Cluster:
    def __init__(self, stack):
        self._stack = stack
        # Not pytest's folder: the paths of Ray's sockets would be too long.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        self._port = next(_ports)
        self.address = f"127.0.0.1:{self._port}"
        self.env = {"RAY_ADDRESS": self.address}
        self._processes = []

    def spawn(self, *command, **options):
        """A process that dies with the cluster."""
        process = self._stack.enter_context(spawn(*command, **{"env": self.env, "cwd": ROOT, **options}))
        self._processes.append(process)
        return process

    def add_node(self, *options):
        head = ["--head", f"--port={self._port}", "--include-dashboard=false", f"--temp-dir={self.folder}"]
        role = [f"--address={self.address}"] if self._processes else [*head, "--no-monitor"]
        small = ["--object-store-memory=100000000", "--disable-usage-stats", "--include-log-monitor=false", "--block"]
        # Left to choose these, a node gives its agents only 15 s to do so, and dies on a busy machine.
        ports = [f"--{agent}-port={next(_ports)}" for agent in _AGENTS]
        log = self.folder / f"node-{len(self._processes)}.log"
        with log.open("w") as output:
            command = [Path(sys.executable).with_name("ray"), "start", *role, *small, *ports, *options]
            env = {"PYTHONUNBUFFERED": "1"}
            node = self.spawn(*command, env=env, stdout=output, stderr=subprocess.STDOUT)
        with suppress(AssertionError):
            wait_until(lambda: node.poll() is not None or _STARTED in log.read_text(), timeout=300)
        assert node.poll() is None and _STARTED in log.read_text(), log.read_text()
        return node

    def kill(self):
        for process in self._processes:
            if process.poll() is None:
                kill_tree(process.pid)


@contextmanager
def ray_cluster(*head_options):
    if not IS_ISOLATED:
        raise RuntimeError("Ray runs only within run_isolated")
    with ExitStack() as stack:
        cluster = Cluster(stack)
        try:
            cluster.add_node(*head_options)
            yield cluster
        finally:
            cluster.kill()
