"""Generation on a model with the ledger on, at the default flush, against the same loop without it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

from benchmarks.harness import Bench, report
from prefix_ledger import CallRequest, Ledger, Run, Shard
from prefix_ledger.engines import Engine, Output, Request, open_engine
from prefix_ledger.postgres.database import Database

_ROUND_SECONDS = 20.5  # longer than the 15 s to which "auto" may stretch its interval, so that each round has a flush
_CUTS = "SELECT count(*) FROM ledger.events WHERE run = :run AND type = 'cut'"

Prompts = dict[str, list[int]]


def _generate(engine: Engine, prompts: Prompts, tokens: int, take: Callable[[list[Output]], object]) -> int:
    """Gives the number of tokens. It is greedy, because the fastest engine is the hardest on the ledger."""
    for name, prompt in prompts.items():
        engine.add(Request(name, prompt, [], tokens))
    generated = 0
    while engine.active:
        outputs = engine.step()
        generated += len(outputs)  # in this process, each has one token
        take(outputs)
    return generated


def _with_ledger(job: Run, shard: Shard, engine: Engine, prompts: Prompts, tokens: int) -> int:
    job.admit(list(prompts), shard.name)
    rollouts = shard.rollouts()
    opened = shard.calls(CallRequest(each, "turn-0", prompts[each.name], max_tokens=tokens) for each in rollouts)
    calls = {rollout.name: call for rollout, call in zip(rollouts, opened, strict=True)}

    def record(outputs: list[Output]) -> None:
        for output in outputs:
            calls[output.key].append(output.ids, output.logprobs)
        if ended := {calls[output.key]: output.finish_reason for output in outputs if output.finish_reason}:
            shard.seal(ended)

    generated = _generate(engine, prompts, tokens, record)
    shard.complete(rollouts)
    return generated


def _rate(batch: Callable[[], int], seconds: float) -> float:
    """Tokens a second, over as many whole batches as it takes to fill `seconds`."""
    started = time.perf_counter()
    generated = batch()
    while (elapsed := time.perf_counter() - started) < seconds:
        generated += batch()
    return generated / elapsed


def run(bench: Bench) -> None:
    model, calls, tokens, rounds = bench.size(bench.generation, bench.generation._replace(calls=2, tokens=4, rounds=1))
    with (
        bench.database() as url,
        Ledger.connect(url) as ledger,
        Database(url) as database,
        open_engine(model, capacity=calls) as engine,
    ):
        encoded = [
            engine.tokenizer.encode(f"Chapter {number}. It was late in the year when") for number in range(calls)
        ]

        def prompts() -> Prompts:
            return {bench.new_name(): ids for ids in encoded}

        def on(seconds: float) -> tuple[float, int]:
            name = bench.new_name()
            job = ledger.start_or_restore(name, ["w0"], bench.new_folder())
            # The shard lasts one round, or its polling would slow the rounds without the ledger too.
            with ledger.join(name, "w0") as shard:
                rate = _rate(lambda: _with_ledger(job, shard, engine, prompts(), tokens), seconds)
            [[cuts]] = database.rows(_CUTS, {"run": name})
            if seconds and not cuts:
                raise SystemExit("No call was cut in a whole round, so its rate leaves out the cost of a flush.")
            return rate, cuts

        def off(seconds: float) -> float:
            return _rate(lambda: _generate(engine, prompts(), tokens, lambda outputs: None), seconds)

        on(0)  # one batch warms up both the engine and the ledger
        seconds = bench.size(_ROUND_SECONDS, 0)
        ours, cuts, theirs = zip(*[(*on(seconds), off(seconds)) for _ in range(rounds)], strict=True)
    rates = f"{statistics.median(ours):,.0f}/s against {statistics.median(theirs):,.0f}/s"
    report(
        f"Tokens from {model}, {calls:,} calls of {tokens:,} at once, with the ledger on, against off",
        [a / b for a, b in zip(ours, theirs, strict=True)],
        "x as fast",
        f"{rates}; {min(cuts):,} or more cuts a round",
    )
