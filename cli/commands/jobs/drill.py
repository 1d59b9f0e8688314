"""`prefix-ledger drill`: proof that a killed job recovers, on this database and store."""

from __future__ import annotations

import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefix_ledger.cli.options import AsJson, Endpoint, ServerKind, ServerWait, Store, Url
from prefix_ledger.cli.output import EXIT_FAULT, note, say, say_json, say_table

if TYPE_CHECKING:
    from prefix_ledger.jobs.drill.report import DrillReport

app = typer.Typer()


@app.command()
def drill(
    model: Annotated[str, typer.Option(metavar="NAME", help="A hub name, a folder, or `synthetic`.")] = "synthetic",
    prompts: Annotated[Path | None, typer.Option(help="As for `generate`. Default: 18 built-in ones.")] = None,
    kills: Annotated[int, typer.Option(help="SIGKILLs of the whole job, 2 or more. One shard gets another.")] = 2,
    seed: Annotated[int, typer.Option(help="Of the sampling noise, and of where the kills fall.")] = 0,
    max_tokens: Annotated[int | None, typer.Option(help="Default: 256 for synthetic, else 48.")] = None,
    store: Store = None,
    endpoint: Endpoint = None,
    server: ServerKind = None,
    server_wait: ServerWait = 600.0,
    url: Url = None,
    collector_url: Annotated[
        str | None,
        typer.Option(envvar="PREFIX_LEDGER_COLLECTOR_URL", help="The same database, under the collector's role."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Kill a job in mid-call, with the collector running, and check that it loses and leaks nothing.

    Exits with 1 on any difference from an unbroken run, any loss and any leak.
    """
    from prefix_ledger.jobs.drill import compare as jobs

    options = jobs.DrillOptions(model, prompts, kills, seed, max_tokens, store, endpoint, server, server_wait)
    report = jobs.drill(options, url, collector_url, note)
    if as_json:
        say_json(asdict(report))
    else:
        _say_report(report)
    if not report.passed:
        raise typer.Exit(EXIT_FAULT)


def _say_report(report: DrillReport) -> None:
    say()
    if report.keys_leaked is not None:
        say_table([], _rows(report))
        say()
    for failure in report.failures:
        say(f"FAILED: {failure}")
    if report.passed:
        say(f"PASSED in {report.seconds:.0f} s: nothing differed, nothing was lost and nothing leaked.")
    say("", f"The events stay in the ledger, as run {report.run}:", *_next_commands(report.run))


def _next_commands(run: str) -> list[str]:
    """As they can be typed here: the machine may have no psql, and `make drill` does not put the program on PATH."""
    program = "prefix-ledger"
    if shutil.which(program) is None and Path(sys.argv[0]).name == program:
        program = shlex.quote(sys.argv[0])
    flag = " --url URL" if any(argument.partition("=")[0] == "--url" for argument in sys.argv) else ""
    return [
        f"  {program} sql \"SELECT type, count(*) FROM ledger.events WHERE run = '{run}' GROUP BY 1\"{flag}",
        f"  {program} report {run} -o report.html{flag}",
    ]


def _rows(report: DrillReport) -> list[list[str]]:
    whole = sum(kill.target == "job" for kill in report.kills)
    calls = sum(kill.calls_interrupted for kill in report.kills)
    gap, allowed = report.largest_logprob_difference, report.logprob_tolerance
    compared = f"{report.results:,} results, {report.tokens:,} tokens; log-probabilities "
    compared += f"within {gap:.1e} ({allowed:g} allowed)" if gap else "exact"
    share = (report.tokens_generated_again or 0) / (report.tokens_without_prefixes or 1)
    return [
        ["Outputs identical", "yes" if report.outputs_identical else "NO", compared],
        ["SIGKILLs", str(len(report.kills)), f"{whole} of the whole job, in {calls:,} running calls in all"],
        ["Tokens recovered", f"{report.tokens_recovered:,}", "from saved prefixes"],
        [
            "Tokens generated again",
            f"{report.tokens_generated_again:,}",
            f"counted at the engines: {share:.1%} of the next row",
        ],
        ["Restart from the prompt", f"{report.tokens_without_prefixes:,}", "tokens would have been generated again"],
        ["Keys collected", f"{report.keys_collected:,}", f"{report.keys_collected_during_job:,} of them in mid-job"],
        ["Keys leaked", f"{report.keys_leaked:,}", f"and {report.objects_leaked:,} objects left in the store"],
    ]
