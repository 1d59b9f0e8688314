"""Flushing and collecting, against the first release. `--tiny` has this code as both."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, in_turn, report_speed
from benchmarks.releases._installing import environment_of


@contextmanager
def _contender(bench: Bench, release: str | None) -> Iterator[Callable[..., Any]]:
    environment = environment_of(bench, release)
    with bench.database(migrated=False) as url:
        command = [sys.executable, "-P", str(Path(__file__).with_name("_contender.py")), url, str(bench.new_folder())]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            requests, answers = process.stdin, process.stdout
            if requests is None or answers is None:
                raise RuntimeError("the contender has no pipes")

            def do(*request: object) -> Any:
                requests.write(json.dumps(request).encode() + b"\n")
                requests.flush()
                return json.loads(answers.readline())

            yield do


def run(bench: Bench) -> None:
    calls, flushes = bench.size((8192, 25), (16, 2))
    with _contender(bench, None) as ours, _contender(bench, "0.1.0") as theirs:

        def both(rounds: int, *request: object) -> list[list[float]]:
            return in_turn(bench.size(rounds, 1), partial(ours, *request), partial(theirs, *request))

        ours("open_shard", calls), theirs("open_shard", calls)
        report_speed(f"A shard's flush of {calls:,} calls, against the first release", *both(15, "flush"), calls)
        ours("close_shard"), theirs("close_shard")
        what = f"Collecting {calls * flushes:,} keys, against the first release"
        report_speed(what, *both(3, "collect", calls, flushes), calls * flushes)
