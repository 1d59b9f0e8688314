"""Runs the benchmarks, each in a process of its own, on one server, and prints a Markdown table."""

from __future__ import annotations

import argparse
import importlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import Bench, Figure, Generation

# Every module in a folder of this package is a benchmark. None is imported here, since each may need its own peers.
MODULES = {
    path.stem: f"benchmarks.{path.parent.name}.{path.stem}" for path in sorted(Path(__file__).parent.glob("*/[!_]*.py"))
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _row(name: str, figure: Figure) -> str:
    spread = f"{_number(figure.least)} to {_number(figure.greatest)} ({figure.samples})" if figure.samples > 1 else ""
    return f"| {name} | {figure.what} | {_number(figure.median)} {figure.unit} | {spread} | {figure.detail} |"


def _run_apart(python: str, name: str, bench: Bench) -> None:
    command = [python, "-m", "benchmarks", name, "--within", str(bench.folder), *["--tiny"] * bench.tiny]
    command += [f"--{option}={value}" for option, value in bench.generation._asdict().items()]
    command.append(f"--pretrained={bench.pretrained}")
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    print(*(_row(name, Figure(**json.loads(line))) for line in lines), sep="\n", flush=True)
    shutil.rmtree(bench.folder / "stores", ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(MODULES)}; by default all")
    parser.add_argument("--tiny", action="store_true", help="only check that they work")
    parser.add_argument("--gym-python", default=sys.executable, help="a Python that has NeMo Gym, for `sealing`")
    parser.add_argument("--pretrained", default="", help="a hub name or a folder, for `rounding` to train instead")
    parser.add_argument("--within", type=Path, help=argparse.SUPPRESS)
    group = parser.add_argument_group("for `generating`, which uses a GPU if there is one")
    group.add_argument("--model", help="a hub name or a folder (%(default)s)")
    group.add_argument("--calls", type=int, help="at once (%(default)s)")
    group.add_argument("--tokens", type=int, help="in each call (%(default)s)")
    group.add_argument("--rounds", type=int, help="each over 20 s with the ledger, and as long without (%(default)s)")
    parser.set_defaults(**Generation()._asdict())
    options = parser.parse_args()
    generation = Generation(options.model, options.calls, options.tokens, options.rounds)
    if min(generation.calls, generation.tokens, generation.rounds) < 1:
        parser.error("--calls, --tokens and --rounds must be 1 or more")
    if unknown := set(options.names) - set(MODULES):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    if options.within:
        bench = Bench(options.within, options.tiny, generation, options.pretrained)
        importlib.import_module(MODULES[options.names[0]]).run(bench)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the server would outlive a stopped run
    with tempfile.TemporaryDirectory(prefix="prefix-ledger-bench-") as folder, ExitStack() as stack:
        bench = Bench(Path(folder), options.tiny, generation, options.pretrained)
        if options.names != ["rounding"]:  # which needs no database
            bench.server.start()
            stack.callback(bench.server.kill)
        print("| Benchmark | What | Median | Least to greatest (samples) | Behind it |\n|---|---|---|---|---|")
        for name in options.names or MODULES:
            _run_apart(options.gym_python if name == "sealing" else sys.executable, name, bench)


if __name__ == "__main__":
    main()
