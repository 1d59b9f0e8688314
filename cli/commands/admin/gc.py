"""`prefix-ledger gc`: the collector."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from prefix_ledger.cli.options import AsJson, Url
from prefix_ledger.cli.output import EXIT_FAULT, EXIT_UNREACHABLE, note, progress, say, say_json, say_table, size
from prefix_ledger.core.durations import seconds_in
from prefix_ledger.core.errors import LedgerError, UsageError
from prefix_ledger.core.text import counted

if TYPE_CHECKING:
    from prefix_ledger.gc import Report

app = typer.Typer()


@app.command()
def gc(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Default: every run.", show_default=False)] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep collecting until SIGTERM or SIGINT.")] = False,
    interval: Annotated[str, typer.Option(metavar="TIME", help="The pause between passes, with --watch.")] = "2s",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be freed, and change nothing.")] = False,
    min_age: Annotated[str, typer.Option(metavar="TIME", help="Keep collectable data this long: 90s, 10m, 2d.")] = "0",
    ignore_keep_for: Annotated[
        bool, typer.Option("--ignore-keep-for", help="Also delete the rollouts that RUN's job asked to keep.")
    ] = False,
    metrics_port: Annotated[int | None, typer.Option(help="Serve Prometheus metrics, with --watch.")] = None,
    metrics_host: Annotated[str, typer.Option(help="The address to serve them on.")] = "127.0.0.1",
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Delete the payloads that no call and no checkpoint can need again.

    One pass exits with 3 if the database or a store was unreachable, else with 1 if it found a fault.
    """
    pause, age = seconds_in("--interval", interval), seconds_in("--min-age", min_age)
    if ignore_keep_for and run is None:
        raise UsageError("--ignore-keep-for needs a RUN, so that it takes no other job's rollouts")
    if metrics_port is not None and not watch:
        raise UsageError("--metrics-port needs --watch: one pass would end before the first scrape")

    from prefix_ledger.gc import Collector
    from prefix_ledger.gc.signals import stop_on_signals

    stop = stop_on_signals()
    with Collector(url, for_operator=True, ignore_keep_for=ignore_keep_for) as collector:
        if watch:
            _log_as_json_lines()
            collector.watch(
                stop,
                pause,
                run=run,
                dry_run=dry_run,
                min_age=age,
                on_report=lambda report: _say_work(report, as_json),
                metrics_port=metrics_port,
                metrics_host=metrics_host,
            )
            return
        freed: dict[str, int] = {}
        with progress("Keys to free" if dry_run else "Keys freed") as show:

            def advance(report: Report) -> None:
                freed[report.run] = report.keys_freed
                show(sum(freed.copy().values()), None)

            reports = collector.collect(run, dry_run=dry_run, min_age=age, stop=stop, progress=advance)
    _say_reports(reports, as_json)
    _exit_for(reports)


def _log_as_json_lines() -> None:
    from prefix_ledger.gc.logs import JsonLines

    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.getLogger().addHandler(handler)
    logging.getLogger("prefix_ledger").setLevel(logging.INFO)


def _say_work(report: Report, as_json: bool) -> None:
    if not (report.keys_freed or report.bytes_freed):
        return
    with suppress(BrokenPipeError, LedgerError):  # collecting goes on without a reader, and the log has the same
        if as_json:
            say_json(asdict(report))
        else:
            verb = "would free" if report.dry_run else "freed"
            say(f"{report.run}: {verb} {counted(report.keys_freed, 'key')}, {size(report.bytes_freed)}")


def _say_reports(reports: list[Report], as_json: bool) -> None:
    if as_json:
        totals = {name: sum(getattr(report, name) for report in reports) for name in ("keys_freed", "bytes_freed")}
        say_json({**totals, "runs": [asdict(report) for report in reports]})
    elif reports:
        freed = "TO FREE" if reports[0].dry_run else "FREED"
        say_table(["RUN", f"KEYS {freed}", f"BYTES {freed}", "KEPT", "NOTE"], map(_row, reports))
    else:
        say("No run was collected.")
    for report in reports:
        for cause, problem in report.problems.items():
            note(f"{report.run}: {cause} ({problem.count:,}): {problem.message}")


def _row(report: Report) -> list[object]:
    kept = ", ".join(f"{count:,} {reason}" for reason, count in report.kept.items())
    notes = [report.skipped and f"left alone: {report.skipped}", report.interrupted and "interrupted", *report.problems]
    remark = ", ".join(str(each) for each in notes if each)
    return [report.run, f"{report.keys_freed:,}", size(report.bytes_freed), kept or None, remark]


def _exit_for(reports: list[Report]) -> None:
    from prefix_ledger.gc.report import UNREACHABLE

    if causes := {cause for report in reports for cause in report.problems}:
        raise typer.Exit(EXIT_UNREACHABLE if causes & UNREACHABLE else EXIT_FAULT)
