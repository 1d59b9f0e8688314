"""`generate` on a file of rows and on one ten times as long: the time for a row, and the job's peak memory."""

from __future__ import annotations

import json
import os

from benchmarks.harness import Bench, measure_command, report_growth

_ROWS_VARIABLE = "BENCHMARK_ROWS"


def _generate(bench: Bench, rows: int) -> tuple[float, float]:
    """Seconds a row, and the MiB of the largest process."""
    folder = bench.new_folder()
    folder.mkdir(parents=True)
    with (folder / "prompts.jsonl").open("w") as file:
        file.writelines(json.dumps({"id": f"q{row}", "prompt": f"Row {row}"}) + "\n" for row in range(rows))
    with bench.database() as url:
        arguments = ["generate", "prompts.jsonl", "-o", "out.jsonl"]
        arguments += ["--model=synthetic", "--max-tokens=2", "--concurrency=512", "--store=store"]
        seconds, memory, _ = measure_command(arguments, url, folder)
    with (folder / "out.jsonl").open("rb") as out:
        if sum(1 for _ in out) != rows:
            raise SystemExit("The job did not give a result for every row.")
    return seconds / rows, memory


def run(bench: Bench) -> None:
    rows = int(os.environ.get(_ROWS_VARIABLE) or bench.size(100_000, 10))
    small, large = _generate(bench, rows), _generate(bench, 10 * rows)
    report_growth("row", f"`generate`, {10 * rows:,} rows against {rows:,}", small, large)
