"""`prefix-ledger generate`: batch generation that survives any kill."""

from __future__ import annotations

from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefix_ledger.cli.options import AsJson, Url
from prefix_ledger.cli.output import note, progress, say, say_json
from prefix_ledger.core.errors import UsageError

if TYPE_CHECKING:
    from prefix_ledger.jobs.generate.lifecycle import Outcome
    from prefix_ledger.jobs.generate.shards.pool import ShardPool

app = typer.Typer()


@app.command()
def generate(
    prompts: Annotated[
        Path, typer.Argument(metavar="PROMPTS", help="JSON Lines (prompt or messages, and id), or a prompt a line.")
    ],
    out: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The results, as JSON Lines.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="A hub name, a folder, or `synthetic`.")],
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Default: made from OUT's path.")] = None,
    store: Annotated[str | None, typer.Option(help="A folder or URL. Default: in PREFIX_LEDGER_HOME.")] = None,
    endpoint: Annotated[str | None, typer.Option(metavar="URL", help="A vLLM, SGLang or llama.cpp server.")] = None,
    server: Annotated[str | None, typer.Option(help="vllm, sglang or llamacpp. Default: ask the endpoint.")] = None,
    shards: Annotated[int, typer.Option(help="Processes that generate.")] = 1,
    concurrency: Annotated[int | None, typer.Option(help="Calls at once in each. Default: the engine's.")] = None,
    samples: Annotated[int, typer.Option(help="Results for each prompt.")] = 1,
    max_tokens: Annotated[int, typer.Option(help="Generated tokens in a result, at most.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 1.0,
    seed: Annotated[int, typer.Option(help="Of the sampling noise.")] = 0,
    checkpoint_every: Annotated[float, typer.Option(metavar="SECONDS", help="The work that a kill can cost.")] = 5.0,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the shards on this Ray cluster.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Generate a result for each prompt. After any kill, the same command continues in mid-call."""
    from prefix_ledger.jobs.generate import lifecycle as jobs
    from prefix_ledger.jobs.generate.settings import Job

    job = Job(
        prompts,
        out,
        model,
        run=run,
        store=store,
        endpoint=endpoint,
        server=server,
        shards=shards,
        concurrency=concurrency,
        samples=samples,
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        checkpoint_every=checkpoint_every,
    )
    pool = None if ray is None else _ray_pool(ray, url)
    with progress("Results") as show:
        outcome = jobs.generate(job, url, pool=pool, note=note, progress=show)
    if as_json:
        say_json(asdict(outcome))
    else:
        say(*_summary(outcome))
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)


def _ray_pool(address: str, url: str | None) -> ShardPool:
    if find_spec("ray") is None:
        raise UsageError("--ray needs the extra `ray`: pip install '.[ray]' in prefix-ledger's folder")
    from prefix_ledger.integrations.ray.pool import RayPool

    return RayPool(address, url)


def _summary(outcome: Outcome) -> list[str]:
    if outcome.state == "stopped":
        return [
            f"Stopped with every token saved, and {outcome.results:,} of {outcome.total:,} results in {outcome.out}.",
            f"The same command continues run {outcome.run}.",
        ]
    results = f"{outcome.results:,} results ({outcome.tokens:,} tokens)"
    if outcome.state == "already_finished":
        return [f"Nothing to do: run {outcome.run} is already finished, and {outcome.out} has its {results}."]
    return [f"Wrote {results} to {outcome.out}.", f"To empty the run's store: prefix-ledger gc {outcome.run}"]
