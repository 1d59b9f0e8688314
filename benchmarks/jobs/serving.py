"""What the gateway costs in front of an engine that costs nothing."""

from __future__ import annotations

import resource
import statistics

import psutil

from benchmarks.harness import Bench, in_turn, report, report_speed
from benchmarks.jobs._serving import CHAT, ROUTES, bare_proxy, gateway, stand_in, stream


def run(bench: Bench) -> None:
    streams, tokens, rounds = bench.size((2000, 128, 3), (8, 8, 1))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2**16, most_files), most_files))
    with stand_in() as (engine, _), bare_proxy(engine) as (proxy, _), gateway(bench, engine) as ours:

        def first_token(url: str) -> float:
            return 1000 * statistics.median(stream(url, 1, 8, bench.size(50, 2))[1])

        through, direct = in_turn(rounds, lambda: first_token(ours.url), lambda: first_token(engine))
        added = [a - b for a, b in zip(through, direct, strict=True)]
        report(
            "Time that the gateway adds to the first token", added, "ms", f"{statistics.median(direct):.2f} ms direct"
        )

        memory = []

        def through_gateway() -> float:
            seconds, _ = stream(ours.url, streams, tokens)
            memory.append(psutil.Process(ours.process.pid).memory_info().rss / 2**20)
            return seconds

        times = in_turn(rounds, through_gateway, lambda: stream(proxy, streams, tokens)[0])
        report_speed(f"{streams:,} streams through the gateway, against a bare proxy", *times, streams * tokens)
        after_each = ", ".join(f"{each:.0f}" for each in memory)
        report(
            "The gateway's memory after the last round, against the second",
            [memory[-1] / memory[1]],
            "x",
            f"{after_each} MiB",
        )
        for route in (each for each in ROUTES if each != CHAT):
            timed = (
                lambda url=url, route=route: stream(url, streams, tokens, route=route)[0] for url in (ours.url, proxy)
            )
            times = in_turn(rounds, *timed)
            report_speed(f"{streams:,} {ROUTES[route]} streams, against a bare proxy", *times, streams * tokens)
