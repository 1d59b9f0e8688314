"""`generate` on a file of rows and on one ten times as long: the time for a row, and the job's peak memory."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time

from benchmarks.harness import Bench, report

_ROWS_VARIABLE = "BENCHMARK_ROWS"


def _generate(bench: Bench, rows: int) -> tuple[float, float]:
    """Seconds a row, and the MiB of the largest process."""
    folder = bench.new_folder()
    folder.mkdir(parents=True)
    with (folder / "prompts.jsonl").open("w") as file:
        file.writelines(json.dumps({"id": f"q{row}", "prompt": f"Row {row}"}) + "\n" for row in range(rows))
    with bench.database() as url:
        command = [sys.executable, "-m", "prefix_ledger.cli", "generate", "prompts.jsonl", "-o", "out.jsonl"]
        command += ["--model=synthetic", "--max-tokens=2", "--concurrency=512", "--store=store"]
        started = time.perf_counter()
        environment = {**os.environ, "PREFIX_LEDGER_URL": url}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as job:
            _, status, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - started
    with (folder / "out.jsonl").open("rb") as out:
        if status or sum(1 for _ in out) != rows:
            raise SystemExit("The job did not give a result for every row.")
    return seconds / rows, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run(bench: Bench) -> None:
    rows = int(os.environ.get(_ROWS_VARIABLE) or bench.size(100_000, 10))
    (few_seconds, few_memory), (many_seconds, many_memory) = _generate(bench, rows), _generate(bench, 10 * rows)
    sizes = f"{10 * rows:,} rows against {rows:,}"
    times = f"{many_seconds * 1e3:.2f} ms against {few_seconds * 1e3:.2f} ms"
    report(f"Time for a row of `generate`, {sizes}", [many_seconds / few_seconds], "x the time", times)
    memory = f"{many_memory:,.0f} MiB against {few_memory:,.0f} MiB"
    report(f"Peak memory of `generate`, {sizes}", [many_memory / few_memory], "x the memory", memory)
