"""What a killed AsyncGRPOTrainer needs to get back to where it was, with `durable` and in stock TRL.

It is the tests' tiny job on a real vLLM, which keeps its first weights. vLLM looks for its own address, so the
benchmark runs with only loopback for a network.
"""

from __future__ import annotations

import re
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, report

_SAVE_STEPS = 6
# The first job waits for its long completions. In the second, a pause in each step stands in for a large model.
_JOBS = {
    "waits on generation": {"max_completion_length": 256, "token_budget": 2400, "seconds_of_a_step": 0.0},
    "is always training": {"max_completion_length": 24, "token_budget": 330, "seconds_of_a_step": 3.0},
}


def _generated(url: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as page:
        return sum(map(float, re.findall(r"^vllm:generation_tokens_total\S* (\S+)", page.read().decode(), re.M)))


def _back_to_the_crash_point(job: Any, server: str, step: int, **how: Any) -> tuple[float, float, float]:
    """Seconds, tokens and scored groups. The kill there falls before the next step, and before another save."""
    from tests.support.trl.asynchronous import lines
    from tests.support.trl.launches import Kill

    time.sleep(1)  # for the server to drop the last launch's requests
    before = _generated(server)
    launch = job.launch(Kill("logged", step), **how)
    [began], [*_, ended] = lines(launch, "began"), lines(launch, "ended")
    return ended - began, _generated(server) - before, launch.counts["reward"]


def _compare(folder: Path, url: str, is_tiny: bool) -> None:
    from tests.support.engines.vllm_server import Vllm
    from tests.support.trl import asynchronous, tiny
    from tests.support.trl.launches import Job

    model, crash = tiny.write_model(folder / "model", width=128), _SAVE_STEPS + (1 if is_tiny else 5)
    with Vllm(model, folder / "log", "--logprobs-mode=processed_logprobs") as server:
        shared = {"make": asynchronous.trainer, "vllm_server_base_url": server.url, "save_steps": _SAVE_STEPS}
        shared |= {"max_steps": 100, "max_staleness": 4, "max_concurrent_rollouts": 16, "rows": 1000}
        for kind, settings in ({"is tiny": {}} if is_tiny else _JOBS).items():
            job = Job(model, folder / kind.replace(" ", "-"), url, **shared, **settings)  # type: ignore[no-untyped-call]
            _back_to_the_crash_point(job, server.url, crash)
            contenders: dict[str, dict[str, Any]] = {"with `durable`": {}, "in stock TRL": {"durable": None}}
            rounds = [
                [_back_to_the_crash_point(job, server.url, crash, **how) for how in contenders.values()]
                for _ in range(1 if is_tiny else 3)
            ]
            for name, results in zip(contenders, zip(*rounds, strict=True), strict=True):
                seconds, tokens, groups = zip(*results, strict=True)
                detail = (
                    f"{statistics.median(tokens):,.0f} tokens generated, {statistics.median(groups):.0f} groups scored"
                )
                report(f"Back to the crash point in a job that {kind}, {name}", seconds, "s", detail)


def run(bench: Bench) -> None:
    from tests.support.isolation import ENVIRONMENT, isolated

    (folder := bench.new_folder()).mkdir(parents=True)
    with bench.database() as url:
        command = isolated("env", *map("=".join, ENVIRONMENT.items()), sys.executable, "-m", __name__)
        subprocess.run([*command, str(folder), url, str(bench.tiny)], check=True)


if __name__ == "__main__":
    _compare(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "True")
