"""What the plug-in costs the requests of a vLLM server that do not ask for it. `--tiny` has stand-ins for both."""

from __future__ import annotations

import subprocess
import sys

from benchmarks.harness import Bench, in_turn, report_speed
from benchmarks.jobs._serving import stand_in, stream
from tests.support.engines.scripted_model import write_scripted_model
from tests.support.engines.vllm_server import Vllm
from tests.support.isolation import IS_ISOLATED, isolated


def _compare(bench: Bench, ours: str, plain: str) -> None:
    # The plug-in's cost is for each request, so short answers from a model that costs almost nothing show it most.
    streams, tokens, requests, rounds = bench.size((16, 8, 2, 201), (2, 4, 1, 1))
    times = in_turn(rounds, *(lambda url=url: stream(url, streams, tokens, requests)[0] for url in (ours, plain)))
    report_speed("other requests on vLLM with the plug-in, against without", *times, streams * tokens * requests)


def run(bench: Bench) -> None:
    if bench.tiny:
        with stand_in() as (engine, _):
            _compare(bench, engine, engine)
    elif IS_ISOLATED:
        model, name = write_scripted_model(bench.folder / "tiny"), "--served-model-name=tiny"
        ours, plain = (Vllm(model, bench.folder / f"{plugin}.log", name, plugin=plugin) for plugin in (True, False))
        with ours, plain:
            _compare(bench, ours.url, plain.url)
    else:
        subprocess.run(isolated(sys.executable, "-m", "benchmarks", *sys.argv[1:]), check=True)
