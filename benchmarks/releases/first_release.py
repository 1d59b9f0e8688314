"""Flushing, collecting and the operators' questions, against the first release. `--tiny` has this code as both."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, in_turn, report_cost, report_speed

_COMMIT = "594772be3c08a2f2d0ee886c440468472d8e08f2"
_ROOT = Path(__file__).parents[2]
_QUESTIONS = ("`why` of a deleted key", "`why` of a rollout", "`status`", "A rollout's events")


def _install(folder: Path) -> list[Path]:
    """Its package, and its source for its own `benchmarks`. It shares this environment's dependencies."""
    source, package = folder / "source", folder / "package"
    source.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", _COMMIT], cwd=_ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=source, input=archive, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(package), str(source)]
    subprocess.run(pip, stdout=sys.stderr, check=True)
    return [package, source]


@contextmanager
def _contender(bench: Bench, path: list[Path]) -> Iterator[Callable[..., Any]]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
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
    calls, flushes, singles = bench.size((8192, 25, 500), (16, 2, 4))
    released = [_ROOT] if bench.tiny else _install(bench.new_folder())
    with _contender(bench, [_ROOT]) as ours, _contender(bench, released) as theirs:

        def both(rounds: int, *request: object) -> list[list[float]]:
            return in_turn(bench.size(rounds, 1), partial(ours, *request), partial(theirs, *request))

        ours("open_shard", calls), theirs("open_shard", calls)
        report_speed(f"A shard's flush of {calls:,} calls, against the first release", *both(15, "flush"), calls)
        ours("close_shard"), theirs("close_shard")
        report_speed("One cut at a time, against the first release", *both(9, "one_at_a_time", singles), singles)
        what = f"Collecting {calls * flushes:,} keys, against the first release"
        report_speed(what, *both(3, "collect", calls, flushes), calls * flushes)
        for question in _QUESTIONS:
            report_cost(f"{question}, against the first release", *both(9, "ask", question))
        report_cost("Replaying the run, against the first release", *both(1, "replay"))
