"""The same calls through each way into the ledger, a few at once and many, with the database 2 ms away.

Generating costs nothing, so a call's time is the ledger's. Names, prompts and lengths are random.
"""

from __future__ import annotations

import asyncio
import json
import random
import resource
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import NamedTuple

from benchmarks.distance import at_a_distance
from benchmarks.harness import Bench, in_turn, report, timed
from benchmarks.jobs._serving import stand_in, stream
from prefix_ledger import AsyncEpisode, CallRequest, Job, open_async_job, open_job
from prefix_ledger.engines import Rest, Source, Tokens
from tests.support.services.gateway import Gateway

_MILLISECONDS = 2
_TOKENS = 128  # in a call, on average

_Steps = list[dict[str, list[int]]]  # each step's prompts, by rollout


class _Place(NamedTuple):
    bench: Bench
    url: str


def _steps(count: int, at_once: int) -> _Steps:
    def prompt() -> list[int]:
        return random.choices(range(150_000), k=random.randint(2, 2 * _TOKENS))

    return [{uuid.uuid4().hex: prompt() for _ in range(at_once)} for _ in range(count)]


def _in_batches(job: Job, prompts: dict[str, list[int]]) -> None:
    """Each call's output is its prompt again."""
    rollouts, shard = job.rollouts(list(prompts)), job.shard
    calls = shard.calls(CallRequest(each, "turn-0", prompts[each.name], max_tokens=2 * _TOKENS) for each in rollouts)
    for call, prompt in zip(calls, prompts.values(), strict=True):
        for token in prompt:
            call.append([token], [-1.0])
    shard.seal(dict.fromkeys(calls, "stop"))
    shard.once("reward", rollouts, lambda asked: [1.0] * len(asked))


def _one_by_one(job: Job, prompts: dict[str, list[int]]) -> None:
    for rollout in job.rollouts(list(prompts)):
        call = rollout.call("turn-0", prompts[rollout.name], max_tokens=2 * _TOKENS)
        for token in prompts[rollout.name]:
            call.append([token], [-1.0])
        call.seal("stop")
        rollout.once("reward", lambda: 1.0)


def _own_loop(generate: Callable[[Job, dict[str, list[int]]], None], place: _Place, steps: _Steps) -> float:
    with open_job(place.bench.new_name(), url=place.url, store=place.bench.new_folder()) as job:
        started = time.perf_counter()
        for prompts in steps:
            generate(job, prompts)
            job.retire(list(prompts))
        return time.perf_counter() - started


class _Echo(Source):
    async def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        for token in rest.prompt:
            yield Tokens([token], [-1.0])
        yield Tokens(finish_reason="stop")


async def _episodes(place: _Place, steps: _Steps) -> float:
    async def agent(prompt: list[int], episode: AsyncEpisode) -> None:
        await episode.reward(len, (await episode.generate(_Echo(), prompt, max_tokens=2 * _TOKENS)).ids)

    async with open_async_job(place.bench.new_name(), url=place.url, store=place.bench.new_folder()) as job:
        started = time.perf_counter()
        for prompts in steps:
            await asyncio.gather(*(job.play(name, partial(agent, prompt)) for name, prompt in prompts.items()))
            await job.retire(list(prompts))
        return time.perf_counter() - started


def _generate(place: _Place, steps: _Steps) -> float:
    """Less the time of a job of one row, which is that of starting and ending."""

    def seconds(rows: dict[str, list[int]]) -> float:
        (folder := place.bench.new_folder()).mkdir(parents=True)
        lines = (json.dumps({"id": name, "prompt": "x" * len(prompt)}) for name, prompt in rows.items())
        (folder / "in.jsonl").write_text("\n".join(lines))
        command = [sys.executable, "-m", "prefix_ledger.cli", "generate", "in.jsonl", "-o", "out.jsonl"]
        command += ["--model=synthetic", f"--max-tokens={2 * _TOKENS}", f"--concurrency={len(steps[0])}"]
        command += ["--store=store", f"--url={place.url}", f"--run={place.bench.new_name()}"]
        return timed(lambda: subprocess.run(command, cwd=folder, capture_output=True, check=True))

    return seconds({name: prompt for prompts in steps for name, prompt in prompts.items()}) - seconds({"one": [1]})


def _gateway(url: str, steps: _Steps) -> float:
    return stream(url, len(steps[0]), _TOKENS, len(steps))[0]


def run(bench: Bench) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2**16, most_files), most_files))
    (folder := bench.new_folder()).mkdir(parents=True)
    with (
        bench.database() as near,
        at_a_distance(near, _MILLISECONDS) as url,
        stand_in() as (engine, _),
        Gateway(url, folder, "--endpoint", engine) as gateway,
    ):
        place = _Place(bench, url)
        doors: dict[str, Callable[[_Steps], float]] = {
            "a shard's methods for batches": partial(_own_loop, _in_batches, place),
            "episodes under asyncio": lambda steps: asyncio.run(_episodes(place, steps)),
            "`generate`": partial(_generate, place),
            "the gateway": partial(_gateway, gateway.url),
            "one call after another": partial(_own_loop, _one_by_one, place),
        }
        for count, at_once in bench.size([(32, 8), (1, 1024)], [(1, 2)]):
            plays = (lambda door=door, size=(count, at_once): door(_steps(*size)) for door in doors.values())
            times = in_turn(bench.size(3, 1), *plays)
            for name, seconds in zip(doors, times, strict=True):
                ratios = [own / first for own, first in zip(seconds, times[0], strict=True)]
                detail = f"{1000 * statistics.median(seconds) / (count * at_once):.2f} ms a call"
                report(f"{at_once:,} calls at once through {name}", ratios, "x the time of batches", detail)
