"""The real vLLM's throughput through the gateway, against its own. `--tiny` has a stand-in in its place."""

from __future__ import annotations

import subprocess
import sys

from benchmarks.harness import Bench, in_turn, report_speed
from benchmarks.jobs._serving import ROUTES, gateway, stand_in, stream
from tests.support.engines.vllm_server import Vllm
from tests.support.isolation import IS_ISOLATED, isolated

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _compare(bench: Bench, engine: str) -> None:
    streams, tokens, rounds = bench.size((16, 64, 5), (2, 4, 1))
    with gateway(bench, engine) as ours:
        for route, name in ROUTES.items():
            timed = (
                lambda url=url, route=route: stream(url, streams, tokens, route=route)[0] for url in (ours.url, engine)
            )
            times = in_turn(rounds, *timed)
            report_speed(
                f"{streams} {name} streams on vLLM through the gateway, against direct", *times, streams * tokens
            )


def run(bench: Bench) -> None:
    if bench.tiny:
        with stand_in() as (engine, _):
            _compare(bench, engine)
    elif IS_ISOLATED:
        with Vllm(MODEL, bench.folder / "vllm.log", "--served-model-name=tiny") as server:
            _compare(bench, server.url)
    else:
        from huggingface_hub import snapshot_download

        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        subprocess.run(isolated(sys.executable, "-m", "benchmarks", *sys.argv[1:]), check=True)
