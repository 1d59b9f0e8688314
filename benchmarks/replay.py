"""Folding against appending, in one run: python benchmarks/replay.py [--rollouts N] [--url URL]

It appends a job's life in full batches, which is the ledger at its fastest, and then replays it from the database and
from an export. CPU time is this process's own, so it leaves out the server's. The run stays in the database.
"""

from __future__ import annotations

import argparse
import secrets
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from prefix_ledger.audit import replay
from prefix_ledger.audit.export import export
from prefix_ledger.audit.history import LedgerHistory
from prefix_ledger.audit.report import write_report
from prefix_ledger.audit.verify import verify
from prefix_ledger.core.digests import fragment_digest
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.journal import Journal

BATCH = 8192
CUTS = 2
TOKENS = 256
DIGEST = "0" * 64
Command = dict[str, Any]


def life(run: str, rollouts: int, shard_count: int) -> Iterator[Command]:
    """All rollouts are live at once. They are cut, saved, restored, sealed, trained on and collected."""
    shards = [f"w{number}" for number in range(shard_count)]
    homes = {f"prompt{number // 8}.{number % 8}": shards[number % shard_count] for number in range(rollouts)}

    def send(op: str, **fields: object) -> Command:
        return {"op": op, "run": run, "id": secrets.token_hex(12), **fields}

    def on_calls(op: str, launch: int, key: str | None = None, **fields: object) -> Iterator[Command]:
        for name in homes:
            payload = {"key": f"{name}/{key}", "digest": DIGEST, "weight_version": 0, "bytes": 3072} if key else {}
            yield send(op, launch=launch, rollout=name, attempt=launch, call="turn-0", **payload, **fields)

    yield send("start", shards=shards)
    yield from (send("join", launch=1, shard=shard) for shard in shards)
    yield from (send("admit", launch=1, rollout=name, shard=shard) for name, shard in homes.items())
    yield from on_calls("begin", 1, admission=DIGEST, prompt_tokens=64, max_tokens=4096)
    for cut in range(CUTS):
        yield from on_calls("cut", 1, f"c{cut}", offset=cut * TOKENS, tokens=TOKENS)
    yield send("prepare", launch=1, weight_version=0)
    end = {"call": "turn-0", "attempt": 1, "tokens": CUTS * TOKENS, "digest": DIGEST}
    for shard in shards:
        calls = [{"rollout": name, **end} for name, home in homes.items() if home == shard]
        fragment = send("fragment", launch=1, checkpoint=1, shard=shard, incarnation=1, calls=calls)
        yield {**fragment, "digest": fragment_digest(fragment)}
    yield send("commit", launch=1, checkpoint=1)
    yield send("restore")
    yield from on_calls("consume", 2, admission=DIGEST, prompt_tokens=64, weight_version=0)
    proof = {"prefix_tokens": CUTS * TOKENS, "prefix_digest": DIGEST}
    yield from on_calls("seal", 2, "t", tokens=1000, finish_reason="stop", **proof)
    yield from (send("retire", launch=2, rollout=name, outcome="trained") for name in homes)
    yield send("finish", launch=2)
    yield send("release", checkpoint=1)
    keys = (f"{name}/{key}" for name in homes for key in ("t", *(f"c{cut}" for cut in range(CUTS))))
    while some := list(islice(keys, 1000)):
        yield send("condemn", keys=some)
        yield send("deleted", keys=some)


def timed(work: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def append(journal: Journal, commands: Iterator[Command]) -> tuple[float, float]:
    """Times only the ledger, and not the making of the commands."""
    times = []
    while batch := list(islice(commands, BATCH)):
        times.append(timed(lambda: require(all(answer["ok"] for answer in journal.apply(batch)))))
    return sum(wall for wall, _ in times), sum(cpu for _, cpu in times)


def require(sound: bool) -> None:
    if not sound:
        raise SystemExit("the ledger refused the benchmark's run, or found it at fault")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=8192)
    parser.add_argument("--shards", type=int, default=64)
    parser.add_argument("--url")
    options = parser.parse_args()
    run, url = f"replay-benchmark-{secrets.token_hex(4)}", options.url
    with Database(url) as database, Journal(database) as journal, tempfile.TemporaryDirectory() as folder:
        file, page = Path(folder, "run.jsonl"), Path(folder, "run.html")
        times = {"append": append(journal, life(run, options.rollouts, options.shards))}
        history = LedgerHistory(database, run)
        times["replay"] = timed(lambda: deque(replay(run, url=url), maxlen=0))
        times["export"] = timed(lambda: export(history, file))
        times["replay --file"] = timed(lambda: deque(replay(file=file), maxlen=0))
        times["verify"] = timed(lambda: require(verify(run, url).ok))
        times["report"] = timed(lambda: write_report(history, page))
        print(f"{run}: {history.last:,} events, {options.rollouts:,} rollouts")
        print(f"export {file.stat().st_size / 2**20:,.0f} MiB, report {page.stat().st_size / 2**10:,.0f} KiB")
    print(f"{'':14}{'events/s':>10}{'wall s':>9}{'CPU s':>9}{'x append, wall':>16}{'x append, CPU':>15}")
    append_wall, append_cpu = times["append"]
    for name, (wall, cpu) in times.items():
        ratios = f"{append_wall / wall:16.1f}{append_cpu / cpu:15.1f}"
        print(f"{name:14}{history.last / wall:10,.0f}{wall:9.1f}{cpu:9.1f}{ratios}")


if __name__ == "__main__":
    main()
