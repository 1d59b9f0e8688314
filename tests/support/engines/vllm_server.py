"""The real vLLM on the CPU. It looks for its own address at the start, so it runs only in tests marked `isolated`."""

import subprocess
import tomllib
import urllib.request
from contextlib import ExitStack

from tests.support.isolation import require_isolation
from tests.support.processes import ROOT, free_port, spawn, wait_until
from tests.support.services.ray_cluster import kill_tree
from tests.support.tools import TOOLS, tool

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": None,  # or each start takes minutes
    "TORCHDYNAMO_DISABLE": "1",  # the first request for log-probabilities would wait 20 s for a compiler
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /pause and /resume
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}
_OPTIONS = (
    "--host=127.0.0.1 --dtype=float32 --enforce-eager --max-model-len=1024 --max-num-seqs=16 --enable-scale-out "
    "--kv-cache-memory-bytes=1000000000 --gpu-memory-utilization=0.1 --distributed-executor-backend=uni"
)
# On a CPU the V1 runner crashes if it splits a seeded request's prompt between steps, so a step has room for them all.
_V1_OPTIONS = ("--max-num-batched-tokens=32768",)
# On a CPU the V2 runner's kernels are interpreted, which is slow.
_V2 = {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
_V2 |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}  # or vLLM wants a driver for Triton


def beside_vllm(folder):
    """A folder for PYTHONPATH that installs our package with its entry points, and with none of its dependencies."""
    if not folder.exists():
        (record := folder / "prefix_ledger-0.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text("Name: prefix-ledger\nVersion: 0\n")
        points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
        lines = (f"{name} = {target}\n" for name, target in points.items())
        (record / "entry_points.txt").write_text("[vllm.general_plugins]\n" + "".join(lines))
        (folder / "prefix_ledger").symlink_to(ROOT / "ledger")
    return str(folder)


class Vllm:
    """`with Vllm(model, log) as server` gives `server.url`. After `kill`, `start` brings it back at the same URL."""

    def __init__(self, model, log, *options, plugin=False, v2=False, env=None):
        require_isolation("vLLM")
        port = free_port()
        self.model, self.url, self._log = str(model), f"http://127.0.0.1:{port}", log
        options = options if v2 else (*_V1_OPTIONS, *options)
        self._command = [tool("vllm"), "serve", model, f"--port={port}", *_OPTIONS.split(), *options]
        self._environment = _ENVIRONMENT | (_V2 if v2 else {}) | (env or {})
        folders = [beside_vllm(log.parent / "beside-vllm")] if plugin else []
        self._environment["PYTHONPATH"] = ":".join(folders + [str(TOOLS / "triton")] * v2) or None
        self._stack = ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        output = self._stack.enter_context(self._log.open("a"))
        process = spawn(*self._command, env=self._environment, stdout=output, stderr=subprocess.STDOUT)
        self._process = self._stack.enter_context(process)
        wait_until(lambda: self._process.poll() is not None or self._is_up(), timeout=900, interval=0.5)
        assert self._process.poll() is None, self._log.read_text()[-4000:]

    def kill(self):
        kill_tree(self._process.pid)
        self._stack.close()

    def _is_up(self):
        try:
            return urllib.request.urlopen(f"{self.url}/health", timeout=60).status == 200
        except OSError:
            return False
