"""`prefix-ledger generate`: batch generation that survives any kill."""

from __future__ import annotations

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefix_ledger.cli.options import AsJson, Endpoint, ServerKind, ServerWait, Store, Url
from prefix_ledger.cli.output import note, progress, say_result
from prefix_ledger.core.errors import UsageError
from prefix_ledger.runtime.extras import require

if TYPE_CHECKING:
    from prefix_ledger.jobs.generate.lifecycle import Outcome
    from prefix_ledger.jobs.generate.shards.pool import ShardPool

app = typer.Typer()


EXIT_ROWS_FAILED = 4
_INPUT, _SAMPLING, _OUTPUT = "Reading PROMPTS", "Sampling", "Writing OUT"


def _option(text: str, panel: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar)


@app.command()
def generate(
    prompts: Annotated[
        Path, typer.Argument(metavar="PROMPTS", help="JSON Lines, JSON, CSV, TSV, Parquet, or a prompt a line.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="OUT", help="The results, as JSON Lines, or as Parquet if the name ends so."
        ),
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help="A hub name, a folder, a served name, or `synthetic`.")],
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Default: made from OUT's path.")] = None,
    store: Store = None,
    endpoint: Endpoint = None,
    server: ServerKind = None,
    server_wait: ServerWait = 600.0,
    shards: Annotated[int, typer.Option(help="Processes that generate.")] = 1,
    concurrency: Annotated[int | None, typer.Option(help="Calls at once in each. Default: the engine's.")] = None,
    prompt_field: Annotated[str | None, _option("The field with the prompt.", _INPUT, metavar="NAME")] = None,
    template: Annotated[
        str | None, _option("Builds the prompt from fields, as in 'Q: {question}'. Or its file.", _INPUT)
    ] = None,
    id_field: Annotated[str | None, _option("The field with the id.", _INPUT, metavar="NAME")] = None,
    ignore_field: Annotated[list[str] | None, _option("Give this field no meaning.", _INPUT, metavar="NAME")] = None,
    encoding: Annotated[str | None, _option("Of a file that is not Unicode: cp1252.", _INPUT, metavar="NAME")] = None,
    chat: Annotated[bool | None, _option("Whether a text is a user's message. Default: by its field.", _INPUT)] = None,
    system: Annotated[str | None, _option("A system message for rows that have none.", _INPUT)] = None,
    chat_template_kwargs: Annotated[str | None, _option("Arguments of the template.", _INPUT, metavar="JSON")] = None,
    skip_too_long: Annotated[bool, _option("Skip prompts that do not fit.", _INPUT, "--skip-too-long")] = False,
    samples: Annotated[int, _option("Results for each prompt.", _SAMPLING)] = 1,
    max_tokens: Annotated[int, _option("Generated tokens in a result, at most.", _SAMPLING)] = 256,
    temperature: Annotated[float, _option("0 is greedy.", _SAMPLING)] = 1.0,
    top_p: Annotated[float, _option("Keep the likeliest tokens that make up this share.", _SAMPLING)] = 1.0,
    top_k: Annotated[int, _option("Keep this many tokens. 0 keeps all.", _SAMPLING)] = 0,
    min_p: Annotated[float, _option("Drop tokens below this share of the likeliest.", _SAMPLING)] = 0.0,
    repetition_penalty: Annotated[float, _option("Above 1, it discourages tokens seen before.", _SAMPLING)] = 1.0,
    stop: Annotated[list[str] | None, _option("End a result before this text. Repeatable.", _SAMPLING)] = None,
    json_schema: Annotated[
        str | None, _option("A schema, or its file. Servers only.", _SAMPLING, metavar="JSON")
    ] = None,
    seed: Annotated[int, _option("Of the sampling noise.", _SAMPLING)] = 0,
    keep_columns: Annotated[bool, _option("Copy each row's fields to OUT.", _OUTPUT, "--keep-columns")] = False,
    text_only: Annotated[bool, _option("Leave out token ids and log-probabilities.", _OUTPUT, "--text-only")] = False,
    output_format: Annotated[str, _option("plain, or openai for a batch's output.", _OUTPUT)] = "plain",
    checkpoint_every: Annotated[float, _option("How far OUT may lag.", _OUTPUT, metavar="SECONDS")] = 5.0,
    restart: Annotated[bool, typer.Option("--restart", help="Discard the job if it is unfinished.")] = False,
    collect: Annotated[bool, typer.Option(help="Delete from the store what the job no longer needs.")] = True,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the shards on this Ray cluster.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Generate a result for each prompt. After any kill, the same command continues in mid-call.

    Exits with 4 if it finished, but some rows failed.
    """
    given = dict(locals())  # most of the job's settings are simply the parameters of their names

    from prefix_ledger.jobs.generate import lifecycle as jobs
    from prefix_ledger.jobs.generate.prompts.row_template import template_text
    from prefix_ledger.jobs.generate.settings import Job

    given.update(
        template=None if template is None else template_text(template),
        ignore_fields=tuple(ignore_field or ()),
        system=system or None,
        template_arguments=_json_object("--chat-template-kwargs", chat_template_kwargs) or {},
        stop=tuple(stop or ()),
        json_schema=_json_object("--json-schema", json_schema),
        parquet=None,
    )
    job = Job(**{setting.name: given[setting.name] for setting in fields(Job)})
    pool = None if ray is None else _ray_pool(ray, url)
    with progress("Results") as show:
        outcome = jobs.generate(
            job, url, pool=pool, note=note, progress=lambda now: show(now.done, now.total, now.detail)
        )
    say_result(as_json, asdict(outcome), *_summary(outcome))
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)
    if outcome.failed:
        raise typer.Exit(EXIT_ROWS_FAILED)


def _json_object(flag: str, given: str | None) -> dict[str, Any] | None:
    """The JSON itself, or the name of a file that has it."""
    if given is None:
        return None
    try:
        value = json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
    except (OSError, ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise UsageError(f"{flag} takes a JSON object, or the name of a file that has one")
    return value


def _ray_pool(address: str, url: str | None) -> ShardPool:
    require("ray", "ray", by="--ray")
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
        lines = [f"Nothing to do: run {outcome.run} is already finished, and {outcome.out} has its {results}."]
    else:
        lines = [f"Wrote {results} to {outcome.out}."]
    for count, what in ((outcome.failed, "failed"), (outcome.skipped, "were skipped as too long")):
        lines += [f"{count:,} of them {what}. Each such line has the cause in `error`."] * bool(count)
    if outcome.cut_off:
        lines.append(
            f"{outcome.cut_off:,} of them were cut off by --max-tokens, a row's own limit or the end of the model's "
            "context. Each such line has `length` as its `finish_reason`."
        )
    return lines
