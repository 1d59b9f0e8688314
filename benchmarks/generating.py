"""Generation on a real model with the ledger on, at the default flush, against the same loop without it."""

from __future__ import annotations

from collections.abc import Callable

from benchmarks.harness import Bench, in_turn, report_speed, timed
from prefix_ledger import CallRequest, Ledger, Run, Shard
from prefix_ledger.engines import Engine, Output, Request, open_engine

_MODEL = "distilbert/distilgpt2"


def _generate(
    engine: Engine, prompts: dict[str, list[int]], tokens: int, take: Callable[[list[Output]], object]
) -> None:
    for name, prompt in prompts.items():
        engine.add(Request(name, prompt, [], tokens))
    while engine.active:
        take(engine.step())


def _with_ledger(job: Run, shard: Shard, engine: Engine, prompts: dict[str, list[int]], tokens: int) -> None:
    job.admit(list(prompts), shard.name)
    rollouts = shard.rollouts()
    opened = shard.calls(CallRequest(each, "turn-0", prompts[each.name], max_tokens=tokens) for each in rollouts)
    calls = {rollout.name: call for rollout, call in zip(rollouts, opened, strict=True)}

    def record(outputs: list[Output]) -> None:
        for output in outputs:
            calls[output.key].append(output.ids, output.logprobs)
        if ended := {calls[output.key]: output.finish_reason for output in outputs if output.finish_reason}:
            shard.seal(ended)

    _generate(engine, prompts, tokens, record)
    shard.complete(rollouts)


def run(bench: Bench) -> None:
    calls, tokens, rounds = bench.size((8, 128, 5), (2, 4, 1))
    with bench.database() as url, Ledger.connect(url) as ledger, open_engine(_MODEL, capacity=calls) as engine:
        job = ledger.start_or_restore("job", ["w0"], bench.new_folder())
        shard = ledger.join("job", "w0")
        encoded = [
            engine.tokenizer.encode(f"Chapter {number}. It was late in the year when") for number in range(calls)
        ]
        generated: list[int] = []

        def prompts() -> dict[str, list[int]]:
            return {bench.new_name(): ids for ids in encoded}

        def count(outputs: list[Output]) -> None:
            generated.extend(len(output.ids) for output in outputs)

        on, off = in_turn(
            rounds,
            lambda: timed(lambda: _with_ledger(job, shard, engine, prompts(), tokens)),
            lambda: timed(lambda: _generate(engine, prompts(), tokens, count)),
        )
    report_speed("Tokens from distilgpt2 with the ledger on, against off", on, off, sum(generated) / (rounds + 1))
