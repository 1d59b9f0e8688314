"""What every benchmark uses: a durable server, timing, and figures with their spread.

The database's driver is imported where it is used, so that `rounding` runs on a machine that has only torch.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from prefix_ledger.postgres.embedded.server import Server

T = TypeVar("T")

SERVER_SETTINGS = {"fsync": "on", "synchronous_commit": "on", "shared_buffers": "2GB", "max_wal_size": "8GB"}

_numbers = itertools.count()


class Generation(NamedTuple):
    """What `generating` runs. The defaults suit a CPU."""

    model: str = "distilbert/distilgpt2"
    calls: int = 8
    tokens: int = 128
    rounds: int = 3


@dataclass(frozen=True)
class Bench:
    """One run of the benchmarks. `tiny` only shows that they still work."""

    folder: Path
    tiny: bool
    generation: Generation
    pretrained: str = ""

    @property
    def server(self) -> Server:
        from prefix_ledger.postgres.embedded.server import Server

        small = {"shared_buffers": "32MB"} if self.tiny else {}
        return Server(self.folder / "postgres", settings=SERVER_SETTINGS | small)

    def size(self, full: T, tiny: T) -> T:
        return tiny if self.tiny else full

    def new_name(self) -> str:
        return f"b{os.getpid()}_{next(_numbers)}"

    def new_folder(self) -> Path:
        return self.folder / "stores" / self.new_name()

    @contextmanager
    def database(self, *, migrated: bool = True) -> Iterator[str]:
        """A fresh ledger, which is dropped afterwards so that its upkeep slows no later benchmark."""
        import psycopg

        from prefix_ledger.postgres import schema

        name = self.new_name()
        with psycopg.connect(self.server.url(), autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
            try:
                if migrated:
                    schema.migrate(self.server.url(name))
                yield self.server.url(name)
            finally:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@dataclass(frozen=True)
class Figure:
    """A median with the least and the greatest sample. `detail` has the rates or times behind a ratio."""

    what: str
    median: float
    least: float
    greatest: float
    unit: str
    samples: int
    detail: str


def report(what: str, samples: Sequence[float], unit: str, detail: str = "") -> None:
    figure = Figure(what, statistics.median(samples), min(samples), max(samples), unit, len(samples), detail)
    print(json.dumps(asdict(figure)), flush=True)


def report_speed(what: str, ours: Sequence[float], theirs: Sequence[float], count: float) -> None:
    """Our rate over theirs, round by round, from the seconds that each took for `count` items."""
    rates = (count / statistics.median(seconds) for seconds in (ours, theirs))
    report(
        what,
        [b / a for a, b in zip(ours, theirs, strict=True)],
        "x as fast",
        "{:,.0f}/s against {:,.0f}/s".format(*rates),
    )


def report_cost(what: str, ours: Sequence[float], theirs: Sequence[float]) -> None:
    """Our time over theirs, round by round."""
    times = (1000 * statistics.median(seconds) for seconds in (ours, theirs))
    report(
        what,
        [a / b for a, b in zip(ours, theirs, strict=True)],
        "x the time",
        "{:,.3f} ms against {:,.3f} ms".format(*times),
    )


def measure_command(arguments: Sequence[str], url: str, folder: Path) -> tuple[float, float, bytes]:
    """Runs `prefix-ledger` in a folder, and gives its seconds, the MiB of its largest process, and its output."""
    command, environment = [sys.executable, "-m", "prefix_ledger.cli"], {**os.environ, "PREFIX_LEDGER_URL": url}
    started = time.perf_counter()
    with subprocess.Popen([*command, *arguments], cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`prefix-ledger {arguments[0]}` failed.")
    return time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), output


def report_growth(item: str, what: str, small: tuple[float, float], large: tuple[float, float]) -> None:
    """A large job over a small one, from the seconds for an item and the peak MiB of each."""
    times = f"{large[0] * 1e3:.2f} ms against {small[0] * 1e3:.2f} ms"
    report(f"Time for a {item} of {what}", [large[0] / small[0]], "x the time", times)
    memory = f"{large[1]:,.0f} MiB against {small[1]:,.0f} MiB"
    report(f"Peak memory of {what}", [large[1] / small[1]], "x the memory", memory)


def table_bytes(url: str, *tables: str) -> int:
    """Of these private tables, with their indexes."""
    import psycopg

    query = "SELECT sum(pg_total_relation_size('ledger_state.' || name)) FROM unnest(%s::text[]) AS name"
    with psycopg.connect(url) as sql:
        return int(sql.execute(query, [list(tables)]).fetchall()[0][0])


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_turn(rounds: int, *contenders: Callable[[], T]) -> list[list[T]]:
    """Each one's results. They take turns, so that a slow spell of the machine hits all; a first round warms up."""
    results = [[contender() for contender in contenders] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*results[1:], strict=True)]
