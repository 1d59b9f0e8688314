"""Local Ray clusters, cut off from the network: Ray otherwise contacts a public address to learn its own."""

import itertools
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.isolation import require_isolation
from tests.support.processes import ROOT, spawn, wait_until

_AGENTS = ("dashboard-agent-grpc", "dashboard-agent-listen", "runtime-env-agent", "metrics-export")
_STARTED = "Ray runtime started"
_ports = itertools.count(6379)  # the network is ours alone, and Ray picks its other ports from a higher range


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
    require_isolation("Ray")
    with ExitStack() as stack:
        cluster = Cluster(stack)
        try:
            cluster.add_node(*head_options)
            yield cluster
        finally:
            cluster.kill()
